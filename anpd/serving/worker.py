"""Run jobs on the model.

One thread does all of this work. A second thread would start its own OpenMP threads, which would slow the kernels.
"""

import contextlib
import functools
import math
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from anpd.assistants import DraftTokens, assistant_for
from anpd.decode.stats import Stats
from anpd.frontend.models import Loaded, as_list
from anpd.ignored import warn_once
from anpd.model.compat import UNLIMITED
from anpd.model.prefill.prompt_cache import UNUSED, PromptCache, view_of
from anpd.ngram.memory import Memory
from anpd.serving import logits
from anpd.serving.grammar import GrammarProcessor, masking
from anpd.serving.job import Delta, Job
from anpd.serving.reading import Reader

_DEFAULT_POSITIONS = 1 << 17  # the limit for a model whose config sets none
_LOG_SECONDS = 10  # A prefill logs its progress this often.
_Send = Callable[[Delta], None]


@dataclass(frozen=True)
class Settings:
    draft_tokens: DraftTokens = "auto"
    draft_bits: int | str | None = None
    prompt_cache_megabytes: float = 0


class Abandoned(Exception):
    """Nobody waits for the answer any more."""


class Worker:
    """Runs one job at a time. Each choice gets a new assistant, so only the memory and the prompt cache keep text."""

    def __init__(self, loaded: Loaded, settings: Settings, memory: Memory | None = None) -> None:
        self._model, self._tokenizer, self._memory = loaded.model, loaded.tokenizer, memory
        self._assistant = functools.partial(assistant_for, settings.draft_bits, draft_tokens=settings.draft_tokens)
        self.positions = loaded.positions or _DEFAULT_POSITIONS
        if settings.prompt_cache_megabytes:
            self._model.generation_config.cache_implementation = None
        refusal = self._warm_up()
        self._can_cache = refusal is None
        self._cache = PromptCache(settings.prompt_cache_megabytes) if settings.prompt_cache_megabytes else None
        if self._cache and refusal:
            warn_once(f"{refusal}, so every prompt is read in full")

    def run(self, job: Job, send: _Send, gone: threading.Event) -> None:
        """Generate every choice of `job`, and pass each delta to `send`. Raise Abandoned soon after `gone` is set."""
        if job.seed is None:
            torch.seed()  # An earlier request's seed must not decide this answer.
        else:
            torch.manual_seed(job.seed)
        for prompt in job.prompts:
            # Even with no prompt cache, the choices of one request share the work on their prompt.
            cache = self._cache or (PromptCache(math.inf) if self._can_cache and job.n > 1 else None)
            for number in range(job.n):
                if gone.is_set():
                    raise Abandoned
                # Only the first choice is kept, since a large `n` would push all other requests out of the cache.
                keeps = not number and (job.may_cache or cache is not self._cache)
                reader = Reader(job, prompt, self._tokenizer, self._model.config)
                end_tokens = as_list(job.options.get("eos_token_id", self._model.generation_config.eos_token_id))
                choice = _Choice(job, reader, end_tokens, send, gone)
                stats = self._answer(job, prompt, cache and view_of(cache, job.cache_key, keeps), choice, gone)
                job.cached_tokens += 0 if number else stats.cached_tokens

    def _answer(
        self, job: Job, prompt: list[int], cache: PromptCache | None, choice: "_Choice", gone: threading.Event
    ) -> Stats:
        # A request with a prediction gets no memory. A memory stores the model's guesses under the drafted tokens, so
        # it would reveal the prediction to other clients.
        memory = self._memory if job.prediction is None else None
        assistant = self._assistant(prediction=job.prediction, memory=memory, prompt_cache=cache)
        try:
            self._generate(
                prompt,
                assistant=assistant,
                max_new_tokens=min(job.most_tokens or UNLIMITED, self.positions - len(prompt)),
                logits_processor=choice.processors,
                stopping_criteria=StoppingCriteriaList([choice]),
                streamer=_PrefillWatcher(gone),
                **job.options,
            )
        finally:
            if assistant.stats.tokens:
                log(assistant.stats)
        choice.end()
        return assistant.stats

    def _generate(self, prompt: list[int], **options: Any) -> None:
        ids = torch.tensor([prompt], device=self._model.device)
        # The reader applies stop strings itself, because it must also leave them out of the text.
        options |= {"attention_mask": torch.ones_like(ids), "stop_strings": None}
        self._model.generate(ids, tokenizer=self._tokenizer, **options)

    def _warm_up(self) -> str | None:
        """Compile the kernels, make any low-bit copy and probe the model, so that the first client does not wait.

        Return why the prompt cache cannot serve this model, or None.
        """
        ids = self._tokenizer("one two three one two three one")["input_ids"]
        for prompt, sampling in ((ids, False), ((ids * 64)[: min(64, self.positions // 2)], True)):
            assistant = self._assistant(prompt_cache=True)
            self._generate(prompt, assistant=assistant, max_new_tokens=16, do_sample=sampling, eos_token_id=None)
        return next((cause for cause in assistant.stats.slowed_by if cause.startswith(UNUSED.format(""))), None)


class _PrefillWatcher:
    """A streamer that stops a long prefill between chunks if the client has hung up, and logs its progress."""

    may_stop_the_prefill = True

    def __init__(self, gone: threading.Event) -> None:
        self._gone, self._logged = gone, time.monotonic()

    def put_progress(self, read: int, total: int) -> None:
        if self._gone.is_set():
            raise Abandoned
        if read < total and time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            log(f"{read:,} of {total:,} prompt tokens read")

    def put(self, ids: Tensor) -> None:
        """`_Choice` sees the tokens."""

    def end(self) -> None:
        pass


class _Choice:
    """One answer that is being generated.

    `generate` calls it as a stopping criterion, because a criterion sees each token and can still end the answer there.
    """

    def __init__(self, job: Job, reader: Reader, end_tokens: list[int], send: _Send, gone: threading.Event) -> None:
        self._reader, self._end_tokens, self._send, self._gone = reader, end_tokens, send, gone
        self._number, self._tokens, self._ended = len(job.answers), list[int](), False
        self._job, self._earlier_tokens = job, job.completion_tokens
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
        if self._gone.is_set():
            raise Abandoned
        if not (self._ended or self._reader.stopped):
            self._tokens.append(token := int(input_ids[0, -1]))
            self._job.check_size(self._earlier_tokens + len(self._tokens))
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


def log(message: object) -> None:
    with contextlib.suppress(OSError):  # The terminal may have closed.
        print(f"anpd: {message}", file=sys.stderr, flush=True)
