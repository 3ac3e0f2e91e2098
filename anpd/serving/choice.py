"""One answer of a job while it is generated: its logits processors, and its tokens on their way to the client."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from anpd.serving import logits
from anpd.serving.grammar import GrammarProcessor, masking
from anpd.serving.job import Delta, Job
from anpd.serving.reading import Reader

Send = Callable[[Delta], None]


class Choice:
    """`generate` calls it as a stopping criterion, because a criterion sees each token and can end the answer there.

    `count` is called for each token, and may raise.
    """

    def __init__(self, job: Job, reader: Reader, end_tokens: list[int], send: Send, count: Callable[[], None]) -> None:
        self._reader, self._end_tokens, self._send, self._count = reader, end_tokens, send, count
        self._number, self._tokens, self._ended = len(job.answers), list[int](), False
        job.answers.append(self._tokens)
        self._logprobs = None if job.top_logprobs is None else logits.Logprobs(job.top_logprobs)
        penalties = logits.Penalties(job) if job.biases or job.frequency_penalty or job.presence_penalty else None
        grammar = None if job.matcher is None else GrammarProcessor(job.matcher.deep_copy())
        calls = reader.strict
        strict = masking(lambda: calls.matcher) if calls else None
        may_ban_all = job.options.get("no_repeat_ngram_size") or job.options.get("min_new_tokens")
        guard = logits.require_a_token if may_ban_all else None
        self.processors = LogitsProcessorList(filter(None, (self._logprobs, penalties, grammar, strict, guard)))

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        if not (self._ended or self._reader.stopped):
            self._tokens.append(token := int(input_ids[0, -1]))
            self._count()
            self._ended = token in self._end_tokens
            score = self._logprobs.of(token) if self._logprobs and not self._ended else None
            self._pass_on(self._reader.read(token, score))
        return input_ids.new_full((1,), self._reader.stopped, dtype=torch.bool)

    def end(self) -> None:
        self._pass_on(self._reader.end(cut_short=not self._ended))

    def _pass_on(self, delta: Delta) -> None:
        if delta:
            delta.choice = self._number
            self._send(delta)
