"""Check OpenAI's chat messages, and bring them into the form that `anpd.chat.history` describes."""

import contextlib
import json
from typing import Any

from anpd.chat.history import Message
from anpd.chat.reasoning import REASONING_KEYS
from anpd.serving import wire
from anpd.serving.checks import is_list_of, is_text

_MOST_MESSAGES = 16_384
_CALL = '{"id": "...", "type": "function", "function": {"name": "...", "arguments": "{}"}}'


def converted(messages: Any) -> list[Message]:
    if not (messages and is_list_of(messages, dict) and all(isinstance(m.get("role"), str) for m in messages)):
        raise ValueError('messages is not a list of messages. Give [{"role": "user", "content": "..."}].')
    if len(messages) > _MOST_MESSAGES:
        raise ValueError(f"There are {len(messages)} messages, and the limit is {_MOST_MESSAGES}. Join or drop some.")
    return list(map(_message, messages))


def _message(given: dict[str, Any]) -> Message:
    content: Any = given.get("content")
    if is_list_of(content, dict):
        content = [{"type": "text", "text": x.get("refusal")} if x.get("type") == "refusal" else x for x in content]
    if given.get("audio") or not (content is None or is_text(content)):
        raise ValueError('This server takes text only. Give content as a string, or as {"type": "text"} parts.')
    if given.get("function_call"):
        raise ValueError("function_call in a message is not supported. Give the call in tool_calls.")
    content = content or str(given.get("refusal") or "")
    text = content if isinstance(content, str) else " ".join(part["text"] for part in content)
    message = {"role": given["role"], "content": text}
    message |= {name: given[name] for name in ("name", "tool_call_id") if isinstance(given.get(name), str)}
    if reasoning := next((given[key] for key in REASONING_KEYS if given.get(key) and isinstance(given[key], str)), ""):
        message["reasoning"] = reasoning
    if calls := given.get("tool_calls"):
        if not is_list_of(calls, dict):
            raise ValueError(f"tool_calls is not a list of calls. Give [{_CALL}].")
        message["tool_calls"] = list(map(_call, calls))
    return message


def _call(given: dict[str, Any]) -> dict[str, Any]:
    """Convert an earlier tool call. OpenAI gives its arguments as a JSON string, but templates expect an object."""
    function = given.get("function", given)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f"An earlier tool call names no function. Give {_CALL}.")
    arguments: Any = function.get("arguments") or {}
    with contextlib.suppress(ValueError, TypeError):  # A client may send back a call that was cut short.
        arguments = json.loads(arguments)
    wire.check("An earlier tool call", arguments)
    function = {"name": function["name"], "arguments": {} if arguments is None else arguments}
    return {"id": str(given.get("id", "")), "type": "function", "function": function}
