"""/v1/responses: from its items to messages, and from a job's deltas to items and events."""

import copy
import itertools
import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from anpd.ignored import warn_once
from anpd.serving import checks
from anpd.serving.completions import Json, scored
from anpd.serving.job import Delta
from anpd.serving.planner import Planner

_LOGPROBS = "message.output_text.logprobs"
_PARTS = {"message": "output_text", "reasoning": "reasoning_text"}
_ECHOED: Json = {
    "instructions": None, "max_output_tokens": None, "metadata": {}, "parallel_tool_calls": True, "tools": [],
    "previous_response_id": None, "temperature": None, "tool_choice": "auto", "top_p": None,
    "text": {"format": {"type": "text"}},
}  # fmt: skip


class History:
    """The items of the latest conversations, for `previous_response_id`. With no room, it keeps nothing."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._size = most_bytes, 0
        self._kept: dict[str, bytes] = {}  # the oldest first

    def find(self, key: str | None, name: str) -> list[Json]:
        if not self._most_bytes:
            warn_once("previous_response_id has no effect, as no text is kept; start the server with --prompt-cache")
            return []
        kept_key, items = json.loads(self._kept.get(name, b"[null, null]"))
        if items is None or kept_key != key:
            raise ValueError(
                "previous_response_id names no response that is kept under this prompt_cache_key. "
                "Send the whole conversation as input."
            )
        return items

    def keep(self, key: str | None, name: str, items: list[Json]) -> None:
        self._kept[name] = json.dumps([key, items]).encode()
        self._size += len(self._kept[name])
        while self._size > self._most_bytes:
            self._size -= len(self._kept.pop(next(iter(self._kept))))


class Response:
    def __init__(self, body: Json, planner: Planner, model: str, history: History) -> None:
        body = checks.checked(body, checks.RESPONSES, ResponseCreateParamsStreaming)
        self._planner, self._history = planner, history if body.get("store", True) else None
        previous, text, include = body.get("previous_response_id"), body.get("text", {}), body.get("include", [])
        self._input = (history.find(body.get("prompt_cache_key"), previous) if previous else []) + _items(body["input"])
        system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        self.job = planner.chat(body, system + _messages(self._input), text.get("format"))
        self.job.may_cache = body.get("store", True)
        if _LOGPROBS in include or body.get("top_logprobs"):
            self.job.top_logprobs = body.get("top_logprobs", 0)
        if text.get("verbosity") or set(include) - {_LOGPROBS}:
            warn_once("text.verbosity, and anything but logprobs in include, are not supported, and have no effect")
        self._output: list[Json] = []
        self._response: Json = {name: body.get(name, default) for name, default in _ECHOED.items()} | {
            "id": _name("resp"), "object": "response", "created_at": int(time.time()), "model": model,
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
            yield from self._write("message", delta.text, [scored(score, self._planner) for score in delta.scores])
        for call in delta.calls:
            yield from self._open(
                {"type": "function_call", "call_id": _name("call"), "name": call.name, "arguments": ""}
            )
            self._output[-1]["arguments"] = call.arguments
            yield self._item_event("function_call_arguments.delta", delta=call.arguments)
        if delta.finish:
            cut_short = delta.finish == "length"
            self._response["status"] = status = "incomplete" if cut_short else "completed"
            self._response["incomplete_details"] = {"reason": "max_output_tokens"} if cut_short else None
            yield from self._close(status)

    def end(self) -> Iterator[Json]:
        yield self._event(self._response["status"], response=self.whole())

    def whole(self) -> Json:
        job = self.job
        if self._history is not None:
            self._history.keep(job.cache_key, self._response["id"], self._input + self._output)
        usage: Json = {"input_tokens": job.prompt_tokens, "output_tokens": job.completion_tokens}
        usage |= {"total_tokens": sum(usage.values()), "input_tokens_details": {"cached_tokens": job.cached_tokens}}
        return self._response | {"usage": usage | {"output_tokens_details": {"reasoning_tokens": job.reasoning_tokens}}}

    def _write(self, kind: str, text: str, logprobs: list[Json]) -> Iterator[Json]:
        is_message = kind == "message"
        if not self._output or self._output[-1]["type"] != kind:
            extra: Json = {"role": "assistant"} if is_message else {"summary": []}
            yield from self._open({"type": kind, "content": [], **extra})
            part: Json = {"type": _PARTS[kind], "text": ""}
            part |= {"annotations": [], "logprobs": []} if is_message else {}
            self._output[-1]["content"].append(part)
            yield self._item_event("content_part.added", content_index=0, part=part)
        written = self._output[-1]["content"][0]
        written["text"] += text
        written.get("logprobs", []).extend(logprobs)
        yield self._item_event(f"{_PARTS[kind]}.delta", content_index=0, delta=text, logprobs=logprobs)

    def _open(self, item: Json) -> Iterator[Json]:
        yield from self._close("completed")
        self._output.append(item | {"id": _name("item"), "status": "in_progress"})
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

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **copy.deepcopy(fields)}


def _name(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _items(given: Any) -> list[Json]:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not (isinstance(given, list) and all(isinstance(item, dict) for item in given)):
        raise ValueError("input is neither text nor items. Give a string, or a list of objects.")
    is_content = given and given[0].get("type") in ("text", "input_text", "input_image", "input_file")
    return [{"role": "user", "content": given}] if is_content else given


def _messages(items: list[Json]) -> list[Json]:
    messages: list[Json] = []
    thought: Json = {}  # for the assistant's next message
    for item in items:
        kind = item.get("type")
        if kind == "reasoning":
            thought = {"reasoning_content": "".join(part["text"] for part in item.get("content") or ())}
            continue
        if "role" in item:
            messages.append({"role": item["role"], "content": item.get("content"), **thought})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", **thought})
            function = {"name": item["name"], "arguments": item["arguments"]}
            messages[-1].setdefault("tool_calls", []).append({"id": item["call_id"], "function": function})
        elif kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        else:
            raise ValueError(f"input has an item of type {str(kind)[:60]!r}. Give messages and function calls only.")
        thought = {}
    return messages
