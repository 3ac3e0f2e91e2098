"""Turn OpenAI's messages and tools into a prompt, adapting them to what the model's chat template supports."""

import contextlib
import itertools
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

from anpd.serving import checks, tools, wire

Message = dict[str, Any]
# A template supports a feature, such as tools, if this word appears in a trial prompt that uses the feature.
_MARK = "anpd_mark"
_QUESTION = {"role": "user", "content": "a"}
_KEPT = "name", "tool_call_id", "reasoning_content"
_ROLES = "system", "developer", "user", "assistant", "tool"
_MOST_SECONDS = 10.0  # of processor time, for one prompt


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        function = {"name": _MARK, "description": "a", "parameters": {"type": "object", "properties": {}}}
        self._has_tools = self._prints_mark([_QUESTION], tools=[{"type": "function", "function": function}])
        self._has_system = self._prints_mark([{"role": "system", "content": _MARK}, _QUESTION])
        # Many templates print any role that they are given. But the model was only trained on the roles that its
        # template names.
        self._has_developer = "developer" in str(tokenizer.chat_template) and self._prints_mark(
            [{"role": "developer", "content": _MARK}, _QUESTION]
        )

    def render(self, given: Any, offered: list[tools.Tool], variables: dict[str, Any]) -> str:
        checks.check_messages(given)
        if not self._tokenizer.chat_template:
            raise ValueError("This model has no chat template. Use /v1/completions, or serve a chat model.")
        messages = [self._message(message) for message in given]
        if offered and not self._has_tools:
            messages.insert(messages[0]["role"] == "system", {"role": "system", "content": tools.described(offered)})
        # A template takes at most one system message, so the leading ones are joined. If it takes none, their text goes
        # into the first turn.
        leading = next((i for i, message in enumerate(messages) if message["role"] != "system"), len(messages))
        if (joined := min(leading + (not self._has_system), len(messages))) > 1:
            text = "\n\n".join(message["content"] for message in messages[:joined])
            messages[:joined] = [messages[joined - 1] | {"content": text}]
        with _time_limit():
            prompt = self._apply(messages, tools=offered if offered and self._has_tools else None, **variables)
            for message in messages:
                _check_shown(message, prompt)
        return prompt

    def _message(self, given: Message) -> Message:
        role, content = given["role"], given.get("content") or str(given.get("refusal") or "")
        text = content if isinstance(content, str) else " ".join(part["text"] for part in content)
        calls = [_call(call) for call in given.get("tool_calls") or ()]
        if role == "developer" and not self._has_developer:
            role = "system"
        if not self._has_tools:
            if role == "tool":
                role, text = "user", f"The function returned: {text}"
            lines = [tools.written(call["function"]["name"], call["function"]["arguments"]) for call in calls]
            text, calls = "\n".join(filter(None, [text, *lines])), []
        kept = {name: given[name] for name in _KEPT if isinstance(given.get(name), str)}
        return {"role": role, "content": text, **kept, **({"tool_calls": calls} if calls else {})}

    def _apply(self, messages: list[Message], **options: Any) -> str:
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)

    def _prints_mark(self, messages: list[Message], **options: Any) -> bool:
        try:
            return _MARK in self._apply(messages, **options)
        except Exception:  # A template may raise any error.
            return False


def _check_shown(message: Message, prompt: str) -> None:
    """Many templates skip a message whose role they do not know."""
    if message["role"] not in _ROLES and message["content"].strip() not in prompt:
        raise ValueError(
            f"The model's chat template leaves out messages with the role {message['role'][:60]!r}. "
            f"Use one of {', '.join(_ROLES)}."
        )


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """Raise ValueError at the first Python call after the time is up. Some templates take quadratic time."""
    deadline, earlier, calls = time.thread_time() + _MOST_SECONDS, sys.gettrace(), itertools.count()

    def check(*_: object) -> None:
        if next(calls) % 64 == 0 and time.thread_time() > deadline:
            raise _TimeIsUp

    sys.settrace(check)
    try:
        yield
    except _TimeIsUp:
        raise ValueError(
            f"The chat template needs more than {_MOST_SECONDS:g} seconds for this prompt. "
            "Send fewer messages or tools."
        ) from None
    finally:
        sys.settrace(earlier)


class _TimeIsUp(BaseException):
    """This is no `Exception`, since Jinja catches those in places."""


def _call(given: dict[str, Any]) -> dict[str, Any]:
    """Convert an earlier tool call. OpenAI gives its arguments as a JSON string, but templates expect an object."""
    function = given.get("function", given)
    arguments = function["arguments"]
    with contextlib.suppress(ValueError, TypeError):  # A client may send back a call that was cut short.
        arguments = json.loads(arguments)
    wire.check("An earlier tool call", arguments)
    return given | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
