"""/v1/responses: turn its input items into messages, and a job's deltas into output items and events."""

import itertools
import json
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from anpd.serving import checks, namespaces
from anpd.serving.completions import Json, logprob_entry
from anpd.serving.job import Delta
from anpd.serving.planner import Planner
from anpd.warn import warn_once

_LOGPROBS = "message.output_text.logprobs"
_PARTS = {"message": "output_text", "reasoning": "reasoning_text"}
# A response repeats these fields of its request. The values here are their defaults.
_ECHOED: Json = {
    "instructions": None, "max_output_tokens": None, "metadata": {}, "parallel_tool_calls": True, "tools": [],
    "previous_response_id": None, "temperature": None, "tool_choice": "auto", "top_p": None,
    "text": {"format": {"type": "text"}},
}  # fmt: skip


class History:
    """Keeps the latest conversations for `previous_response_id`. If `most_bytes` is 0, it keeps nothing."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._size = most_bytes, 0
        self._kept: dict[str, bytes] = {}  # the oldest first
        self._lock = threading.Lock()  # Replies are built on several threads.

    def find(self, key: str | None, response_id: str) -> list[Json]:
        if not self._most_bytes:
            raise ValueError(
                "previous_response_id cannot be followed, as this server keeps no text. "
                "Send the whole conversation as input, or start the server with --prompt-cache."
            )
        kept_key, items = json.loads(self._kept.get(response_id, b"[null, null]"))
        if items is None or kept_key != key:
            raise ValueError(
                "previous_response_id names no response that is kept under this prompt_cache_key. "
                "Send the whole conversation as input."
            )
        return items

    def keep(self, key: str | None, response_id: str, items: list[Json]) -> None:
        kept = json.dumps([key, items]).encode()
        with self._lock:
            self._kept[response_id], self._size = kept, self._size + len(kept)
            while self._size > self._most_bytes:
                self._size -= len(self._kept.pop(next(iter(self._kept))))


class Response:
    """One request. `begin`, `add` and `end` yield a stream's events; `whole` is the unstreamed answer.

    An event refers to items that go on changing, so it must be encoded before the next event is taken.
    """

    def __init__(self, body: Json, planner: Planner, model: str, history: History) -> None:
        body = checks.checked(body, checks.RESPONSES, ResponseCreateParamsStreaming)
        self._planner, self._history = planner, history if body.get("store", True) else None
        previous, text, include = body.get("previous_response_id"), body.get("text", {}), body.get("include", [])
        self._input = (history.find(body.get("prompt_cache_key"), previous) if previous else []) + _items(body["input"])
        system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        flat, self._names = namespaces.flattened(body)
        self.job = planner.chat(flat, system + _messages(self._input), text.get("format"))
        # With a key, the client itself asks for caching, as Codex does while it stores nothing.
        self.job.may_cache = body.get("store", True) or bool(self.job.cache_key)
        if _LOGPROBS in include or body.get("top_logprobs"):
            self.job.top_logprobs = body.get("top_logprobs", 0)
        planner.check_size(self.job)
        if text.get("verbosity") or body.get("reasoning", {}).get("summary") or set(include) - {_LOGPROBS}:
            warn_once(
                "text.verbosity, reasoning.summary, and anything but logprobs in include, are hints that "
                "this server does not follow"
            )
        self._output: list[Json] = []
        self._response: Json = {name: body.get(name, default) for name, default in _ECHOED.items()} | {
            "id": _new_id("resp"), "object": "response", "created_at": int(time.time()), "model": model,
            "status": "in_progress", "output": self._output, "error": None, "incomplete_details": None, "usage": None,
        }  # fmt: skip
        self._numbers = itertools.count()

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def add(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._write("reasoning", delta.reasoning, [])
        if delta.text or delta.scores or (delta.finish and not (self._output or delta.calls)):
            yield from self._write("message", delta.text, [logprob_entry(s, self._planner) for s in delta.scores])
        for call in delta.calls:
            name = self._names.get(call.name, {"name": call.name})
            yield from self._open("function_call", call_id=_new_id("call"), **name, arguments="")
            self._output[-1]["arguments"] = call.arguments
            yield self._item_event("function_call_arguments.delta", delta=call.arguments)
        if delta.finish:
            cut_short = delta.finish == "length"
            self._response["status"] = status = "incomplete" if cut_short else "completed"
            self._response["incomplete_details"] = {"reason": "max_output_tokens"} if cut_short else None
            yield from self._close(status)

    def end(self) -> Iterator[Json]:
        yield self._event(self._response["status"], response=self.whole())

    def fail(self, error: Json) -> Iterator[Json]:
        """Some clients wait for `response.failed`, and OpenAI's raises only at an event with the key "error"."""
        cause = error["error"]
        code = "invalid_prompt" if cause["type"] == "invalid_request_error" else "server_error"
        self._response |= {"status": "failed", "error": {"code": code, "message": cause["message"]}}
        yield self._event("failed", response=self._response)
        yield cause | error | {"type": "error", "sequence_number": next(self._numbers)}

    def whole(self) -> Json:
        job = self.job
        if self._history is not None:
            self._history.keep(job.cache_key, self._response["id"], self._input + self._output)
        usage: Json = {"input_tokens": job.prompt_tokens, "output_tokens": job.completion_tokens}
        usage |= {"total_tokens": sum(usage.values()), "input_tokens_details": job.cache_usage}
        return self._response | {"usage": usage | {"output_tokens_details": {"reasoning_tokens": job.reasoning_tokens}}}

    def _write(self, item_type: str, text: str, logprobs: list[Json]) -> Iterator[Json]:
        """Append text to the last output item, or to a new item if the last one has another type."""
        is_message = item_type == "message"
        if not self._output or self._output[-1]["type"] != item_type:
            extra: Json = {"role": "assistant"} if is_message else {"summary": []}
            yield from self._open(item_type, content=[], **extra)
            part: Json = {"type": _PARTS[item_type], "text": ""}
            part |= {"annotations": [], "logprobs": []} if is_message else {}
            self._output[-1]["content"].append(part)
            yield self._item_event("content_part.added", content_index=0, part=part)
        written = self._output[-1]["content"][0]
        written["text"] += text
        written.get("logprobs", []).extend(logprobs)
        yield self._item_event(f"{_PARTS[item_type]}.delta", content_index=0, delta=text, logprobs=logprobs)

    def _open(self, item_type: str, **fields: Any) -> Iterator[Json]:
        yield from self._close("completed")
        self._output.append({"type": item_type, **fields, "id": _new_id("item"), "status": "in_progress"})
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _close(self, status: str) -> Iterator[Json]:
        if not self._output:
            return
        item = self._output[-1]
        item["status"] = status
        if item["type"] == "function_call":
            yield self._item_event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            part = item["content"][0]
            logprobs = part.get("logprobs", [])
            yield self._item_event(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=logprobs)
            yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _item_event(self, event_type: str, **fields: Any) -> Json:
        return self._event(event_type, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, event_type: str, **fields: Any) -> Json:
        return {"type": f"response.{event_type}", "sequence_number": next(self._numbers), **fields}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _items(given: Any) -> list[Json]:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not checks.is_list_of(given, dict):
        raise ValueError("input is neither text nor items. Give a string, or a list of objects.")
    is_content = given and given[0].get("type") in ("text", "input_text", "input_image", "input_file")
    return [{"role": "user", "content": given}] if is_content else given


def _messages(items: list[Json]) -> list[Json]:
    """The assistant's reasoning, text and calls are items of their own, but belong in one message."""
    messages: list[Json] = []
    for item in items:
        item_type, last = item.get("type"), messages[-1] if messages else {}
        # A message with calls goes on until their results come, which templates expect directly after it.
        is_open = "tool_calls" in last or last.keys() == {"role", "reasoning"}
        if item_type == "reasoning":
            text = "".join(part["text"] for part in item.get("content") or item.get("summary") or ())
            if text and is_open:
                last["reasoning"] = f"{last.get('reasoning', '')}\n\n{text}".lstrip()
            elif text:
                messages.append({"role": "assistant", "reasoning": text})
        elif item.get("role") == "assistant" and is_open:
            last["content"] = _parts(last.get("content")) + _parts(item.get("content"))
        elif "role" in item:
            messages.append({"role": item["role"], "content": item.get("content")})
        elif item_type == "function_call":
            if last.get("role") != "assistant":
                messages.append(last := {"role": "assistant"})
            function = {"name": namespaces.flat_name(item), "arguments": item.get("arguments")}
            last.setdefault("tool_calls", []).append({"id": item["call_id"], "function": function})
        elif item_type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        else:
            raise ValueError(f"An input item has the type {str(item_type)[:60]!r}. Give messages and function calls.")
    return messages


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []
