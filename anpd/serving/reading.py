"""Read an answer token by token: its text, its reasoning and its tool calls, up to a stop string."""

import json
from typing import Any

import transformers

# This function is not public. But it knows how each family of models writes reasoning and tool calls, even where the
# tokenizer does not say.
from transformers.cli.serving.utils import build_response_parser

from anpd.frontend.text_stream import TextStream
from anpd.serving import tools, wire
from anpd.serving.job import Call, Delta, Job, Scored

if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 25):
    raise ImportError("serving needs 5.25 or later")

_CONTEXT = 4  # the prompt's last tokens, which decide whether a completion begins with a space
_LONGEST_OPENING = 1024  # the most characters that a call may have before its arguments
_REASONING = "reasoning_content", "reasoning", "thinking"


class Reader:
    """Turns one answer's tokens into deltas.

    A stream cannot take text back, so any text that may be the start of a stop string is held until that is decided.
    """

    def __init__(self, job: Job, prompt: list[int], tokenizer: Any, config: Any) -> None:
        text = TextStream(tokenizer, [] if job.is_chat else prompt[-_CONTEXT:])
        unconstrained = job.is_chat and job.matcher is None
        parser = build_response_parser(tokenizer, config, prompt, tools=job.tools or None) if unconstrained else None
        self._source = _JsonCalls(text, job) if parser is None else _NativeCalls(text, parser)
        self._job, self._held, self._sent, self._called = job, "", 0, False
        self._scores: list[tuple[int, Scored]] = []  # each with the offset at which its token's text begins
        self.stopped, self.strict = False, job.strict_calls() if job.strict_calls else None

    def read(self, token: int, score: Scored | None) -> Delta:
        if score is not None:
            self._scores.append((self._sent + len(self._held), score))
        delta = self._source.read(token)
        if self.strict:
            self.strict.read(token, self._source.in_call)
        return self._release(delta, last=False)

    def end(self, cut_short: bool) -> Delta:
        cut_short &= not self.stopped
        delta = self._release(Delta() if self.stopped else self._source.end(), last=True)
        delta.finish = "length" if cut_short else "tool_calls" if self._called else "stop"
        return delta

    def _release(self, delta: Delta, last: bool) -> Delta:
        """Cut `delta` at a stop string, hold back a possible start of one, and attach the scores of what is sent."""
        text, stops = self._held + delta.text, self._job.stops
        if self.strict:
            delta.calls = [self.strict.vouched(call, last) for call in delta.calls]
        self._called |= bool(delta.calls)
        self._job.reasoning_tokens += bool(delta.reasoning)
        self.stopped |= self._called and self._job.one_call
        if found := [place for stop in stops if (place := text.find(stop)) >= 0]:
            text, last, self.stopped = text[: min(found)], True, True
        starts = range(0 if last or not stops else len(text))
        end = next((i for i in starts if any(stop.startswith(text[i:]) for stop in stops)), len(text))
        delta.text, self._held = text[:end], text[end:]
        self._sent += end
        delta.scores = [score for start, score in self._scores if start < self._sent]
        self._scores = [] if delta.reasoning or delta.calls else self._scores[len(delta.scores) :]
        return delta


class _JsonCalls:
    """Reads tool calls of the form {"name": ..., "arguments": ...}.

    The answer counts as calls only if it holds nothing else before any stop string. So its text is held back for as
    long as it begins like a call.
    """

    def __init__(self, text: TextStream, job: Job) -> None:
        self._text, self._job, self._held = text, job, ""
        self._names = {tools.opening(name): name for name in map(tools.name_of, job.tools)}
        self._openings = [_without_spaces(opening) for opening in self._names]

    @property
    def in_call(self) -> bool:
        return bool(self._openings)

    def read(self, token: int) -> Delta:
        self._held += self._text.add(token)
        start = _without_spaces(self._held[:_LONGEST_OPENING])
        if not any(opening.startswith(start[: len(opening)]) for opening in self._openings):
            text, self._held, self._names, self._openings = self._held, "", {}, []
            return Delta(text)
        for stop in self._job.stops:
            if stop in self._held and (calls := self._calls(self._held.partition(stop)[0])):
                return Delta(stop, calls=calls)  # `Reader` finds the stop string, and ends the answer.
        return Delta()

    def end(self) -> Delta:
        text = self._held + self._text.held_back()
        if calls := self._calls(text):
            return Delta(calls=calls)
        if not self._job.must_call:
            return Delta(text)
        begun = [Call(name, text.removeprefix(x)) for x, name in self._names.items() if text.startswith(x)]
        return Delta(calls=begun)  # The forced call was cut short, so its arguments are incomplete.

    def _calls(self, text: str) -> list[Call]:
        """The calls that make up all of `text`. Empty if `text` holds anything else."""
        calls, decoder = [], json.JSONDecoder()
        while self._names and (text := text.lstrip()):
            try:
                call, length = decoder.raw_decode(text)
            except (ValueError, RecursionError):
                return []
            if not (
                isinstance(call, dict) and call.keys() == {"name", "arguments"} and call["name"] in self._names.values()
            ):
                return []
            calls.append(Call(call["name"], wire.dumps(call["arguments"])))
            text = text[length:]
        return calls[:1] if self._job.one_call else calls


class _NativeCalls:
    """Reads reasoning and tool calls in the model's own form. After a malformed call, the rest is plain text."""

    def __init__(self, text: TextStream, parser: Any) -> None:
        self._text, self._parser, self._unparsed = text, parser, ""
        self._events, self._begun = list(parser.initial_events), set[str]()
        self._field: str | None = None  # the region that the parser is in
        self._is_holding = False  # whether the latest token is outside the reasoning, and was not passed on as text

    @property
    def in_call(self) -> bool:
        """Whether a call may be under way. The parser reports a call only some tokens after it has begun."""
        return self._parser is not None and (self._field == "tool_calls" or self._is_holding)

    def read(self, token: int) -> Delta:
        self._unparsed += self._text.add(token)
        self._is_holding = self._field not in _REASONING
        return self._step([token])

    def end(self) -> Delta:
        return self._step(None)

    def _step(self, tokens: list[int] | None) -> Delta:
        """Feed `tokens` to the parser, or finish parsing if `tokens` is None."""
        if self._parser is not None:
            try:
                events, self._events = self._events, []
                return self._delta(events + (self._parser.feed(tokens) if tokens else self._parser.finalize()[1]))
            except (ValueError, RuntimeError, KeyError, TypeError):
                self._parser = None
        text, self._unparsed = self._unparsed, ""
        return Delta(text)

    def _delta(self, events: list[dict[str, Any]]) -> Delta:
        delta = Delta()
        for event in events:
            field = event.get("field", "")
            self._field = None if event["type"] == "region_close" else field
            self._is_holding = False
            if event["type"] == "region_close" and field == "tool_calls":
                for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                    name, arguments = call["function"]["name"], call["function"]["arguments"]
                    delta.calls.append(Call(name, arguments if isinstance(arguments, str) else wire.dumps(arguments)))
            elif event["type"] == "region_chunk" and not event.get("dirty"):
                text = event["text"] if field in self._begun else event["text"].lstrip()
                if text:
                    self._begun.add(field)
                    delta.add(Delta(text if field == "content" else "", text if field in _REASONING else ""))
        if delta:
            self._unparsed = ""
        return delta


def _without_spaces(text: str) -> str:
    return "".join(text.split())
