"""Turn the parts of a reply into deltas: apply the stop strings, hold bare calls back, and attach the scores."""

from typing import Any

from anpd.chat.reply import Part, Reply
from anpd.frontend.text_stream import TextStream
from anpd.serving import wire
from anpd.serving.job import Call, Delta, Job, Scored

_CONTEXT = 4  # the prompt's last tokens, which decide whether a completion begins with a space


class Reader:
    """Turns one answer's tokens into deltas.

    A stream cannot take text back. So text is held while it may be the start of a stop string, and so is a bare call
    while other text may still follow it.
    """

    def __init__(self, job: Job, prompt: list[int], tokenizer: Any) -> None:
        self._reply = job.new_reply() if job.new_reply else Reply(TextStream(tokenizer, prompt[-_CONTEXT:]))
        self._job, self._held, self._sent = job, "", 0
        self._bare: list[Call] = []
        # After a call, `_held` begins with this many characters that spell the calls in `_bare`. If more than white
        # space follows them, they become text, and this is None again.
        self._call_end: int | None = None
        self._called = self._after_reasoning = False
        self._scores: list[tuple[int, int, Scored]] = []  # each with the offset and the length of its token's text
        self.stopped, self.strict = False, job.strict_calls() if job.strict_calls else None

    def read(self, token: int, score: Scored | None) -> Delta:
        parts = self._reply.read(token)
        self._job.reasoning_tokens += self._reply.is_reasoning
        if score is not None:
            self._scores.append((self._sent + len(self._held), len(self._reply.latest), score))
        delta = self._take(parts)
        if self.strict:
            self.strict.read(token, self._reply.is_reasoning, may_be_bare=not self._reply.has_text)
        return delta

    def end(self, cut_short: bool) -> Delta:
        parts = [] if self.stopped else self._reply.end(cut_short)
        # In a forced call that is cut short, even text that is too short to name a tool is part of the call.
        delta = self._take([part for part in parts if part.calls or not (cut_short and self._job.must_call)])
        self._release(delta, last=True)
        if self._bare:
            self._pass_on(delta, self._bare)
        delta.finish = "length" if cut_short and not self.stopped else "tool_calls" if self._called else "stop"
        return delta

    def _take(self, parts: list[Part]) -> Delta:
        delta = Delta()
        for part in parts:
            if self.stopped:
                break
            if part.is_reasoning:
                delta.reasoning += part.text
            elif not part.calls:
                self._add_text(delta, part.text)
            else:
                calls = [Call(name, wire.dumps(arguments)) for name, arguments in part.calls]
                if part.is_bare:
                    self._bare, self._held = self._bare + calls, self._held + part.text
                else:
                    self._release(delta, last=True)
                    self._pass_on(delta, self._bare + calls)
                self._call_end = len(self._held)
            self._after_reasoning = part.is_reasoning
        return delta

    def _add_text(self, delta: Delta, text: str) -> None:
        if self._after_reasoning:
            self._keep_scores_of(text)
        self._held += text
        self._release(delta, last=False)

    def _pass_on(self, delta: Delta, calls: list[Call]) -> None:
        calls = calls[:1] if self._job.one_call else calls
        delta.calls += map(self.strict.vouched, calls) if self.strict else calls
        self._bare, self._held, self._scores, self._called = [], "", [], True
        self.stopped |= self._job.one_call

    def _release(self, delta: Delta, last: bool) -> None:
        """Move the held text to `delta`, with its scores, up to a stop string or a possible start of one."""
        if self._call_end is not None:
            end, stops = self._sendable(after := self._held[self._call_end :], last)
            if not after[:end].strip():
                if stops:
                    self._held, self.stopped = self._held[: self._call_end], True
                return
            self._bare, self._call_end = [], None
        end, stops = self._sendable(self._held, last)
        delta.text += self._held[:end]
        self._held, self._sent = "" if stops else self._held[end:], self._sent + end
        self.stopped |= stops
        ready = [score for start, _, score in self._scores if start < self._sent]
        delta.scores += ready
        del self._scores[: len(ready)]

    def _sendable(self, text: str, last: bool) -> tuple[int, bool]:
        """How many characters of `text` can be sent, and whether a stop string follows them."""
        stops = self._job.stops
        if found := [place for stop in stops if (place := text.find(stop)) >= 0]:
            return min(found), True
        starts = () if last or not stops else range(max(0, len(text) - max(map(len, stops))), len(text))
        return next((i for i in starts if any(stop.startswith(text[i:]) for stop in stops)), len(text)), False

    def _keep_scores_of(self, text: str) -> None:
        """Drop the scores of the reasoning and its markers. `text` comes after them, from the latest tokens."""
        first, covered = len(self._scores), 0
        while first and (covered < len(text) or not self._scores[first - 1][1]):
            first -= 1
            covered += self._scores[first][1]
        del self._scores[:first]
