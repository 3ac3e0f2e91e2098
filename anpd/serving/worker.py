"""Run jobs on the model.

One thread does all of this work. A second thread would start its own OpenMP threads, which would slow the kernels.
"""

import contextlib
import copy
import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from anpd.assistants import DraftTokens, assistant_for
from anpd.frontend.models import Loaded, as_list
from anpd.frontend.prompt_cache import PromptCache, can_keep
from anpd.ignored import warn_once
from anpd.model.compat import CACHE_NAME, UNLIMITED
from anpd.ngram.memory import Memory
from anpd.serving import logits
from anpd.serving.grammar import GrammarProcessor, masking
from anpd.serving.job import Delta, Job
from anpd.serving.prefill import Prefill
from anpd.serving.reading import Reader

_DEFAULT_POSITIONS = 1 << 17  # the limit for a model whose config sets none
_Send = Callable[[Delta], None]


@dataclass(frozen=True)
class Settings:
    draft_tokens: DraftTokens = "auto"
    draft_bits: int | str | None = None
    prompt_cache_bytes: int = 0


class Abandoned(Exception):
    """Nobody waits for the answer any more."""


class Worker:
    """Runs one job at a time. Each choice gets a new assistant, so only the memory and the prompt cache keep text."""

    def __init__(self, loaded: Loaded, settings: Settings, memory: Memory | None = None) -> None:
        self._model, self._tokenizer, self._memory = loaded.model, loaded.tokenizer, memory
        self._assistant = functools.partial(assistant_for, settings.draft_bits, draft_tokens=settings.draft_tokens)
        self.positions = loaded.positions or _DEFAULT_POSITIONS
        if settings.prompt_cache_bytes:
            self._model.generation_config.cache_implementation = None
        self._prefill = Prefill(self._generate, self._model.config)
        self._reusable, self._cache = self._warm_up(), None
        if settings.prompt_cache_bytes and self._reusable:
            self._cache = PromptCache(settings.prompt_cache_bytes, self._model.config)
        elif settings.prompt_cache_bytes:
            warn_once("the prompt cache cannot keep this model's type of state, so every prompt is read in full")

    def run(self, job: Job, send: _Send, gone: threading.Event) -> None:
        """Generate every choice of `job`, and pass each delta to `send`. Raise Abandoned soon after `gone` is set."""
        if job.seed is None:
            torch.seed()  # An earlier request's seed must not decide this answer.
        else:
            torch.manual_seed(job.seed)
        for prompt in job.prompts:
            cache = self._cache
            # Even with no prompt cache, the choices of one request share the work on their prompt.
            if cache is None and self._reusable and job.n > 1:
                cache = PromptCache(UNLIMITED, self._model.config)
            for number in range(job.n):
                if gone.is_set():
                    raise Abandoned
                # Only the first choice is kept. Each entry holds the whole prompt, so a large `n` would otherwise push
                # all other requests out of the cache.
                keeper = cache if not number and (job.may_cache or cache is not self._cache) else None
                past, length = cache.find(job.cache_key, prompt) if cache else (None, 0)
                job.cached_tokens += 0 if number else length
                past = self._read_ahead(job, prompt, past, length, keeper, gone)
                reader = Reader(job, prompt, self._tokenizer, self._model.config)
                end_tokens = as_list(job.options.get("eos_token_id", self._model.generation_config.eos_token_id))
                output = self._answer(job, prompt, past, _Choice(job, reader, end_tokens, send, gone))
                if keeper:
                    tokens = output.sequences[0].tolist()
                    keeper.keep(job.cache_key, tokens, output.get(CACHE_NAME), self._prefill.is_exact)

    def _read_ahead(
        self, job: Job, prompt: list[int], past: Any, length: int, keeper: PromptCache | None, gone: threading.Event
    ) -> Any:
        """Extend `past`, which holds `length` tokens, to all of `prompt` but its last chunk, and return that cache."""
        read = length
        for chunk in self._prefill.chunks(prompt, past, length):
            past, read = chunk
            if gone.is_set():
                break
        # The chunks are kept now, since the client may still hang up during the last chunk or the answer.
        if keeper and read > length:
            keeper.keep(job.cache_key, prompt[: read + 1], copy.deepcopy(past), resumable=True)
        if gone.is_set():
            raise Abandoned
        return past

    def _answer(self, job: Job, prompt: list[int], past: Any, choice: "_Choice") -> Any:
        # A request with a prediction gets no memory. A memory stores the model's guesses under the drafted tokens, so
        # it would reveal the prediction to other clients.
        assistant = self._assistant(prediction=job.prediction, memory=self._memory if job.prediction is None else None)
        options = job.options | ({} if past is None else {CACHE_NAME: past})
        try:
            output = self._generate(
                prompt,
                assistant=assistant,
                max_new_tokens=min(job.most_tokens or UNLIMITED, self.positions - len(prompt)),
                logits_processor=choice.processors,
                stopping_criteria=StoppingCriteriaList([choice]),
                **options,
            )
        finally:
            if assistant.stats.passes:
                log(assistant.stats)
        choice.end()
        return output

    def _generate(self, prompt: list[int], **options: Any) -> Any:
        ids = torch.tensor([prompt], device=self._model.device)
        # The reader applies stop strings itself, because it must also leave them out of the text.
        options |= {"attention_mask": torch.ones_like(ids), "return_dict_in_generate": True, "stop_strings": None}
        return self._model.generate(ids, tokenizer=self._tokenizer, **options)

    def _warm_up(self) -> bool:
        """Compile the kernels, make any low-bit copy and probe the model, so that the first client does not wait.

        Return whether the model's cache can be reused by later requests.
        """
        ids = self._tokenizer("one two three one two three one")["input_ids"]
        for prompt, sampling in ((ids, False), ((ids * 64)[: min(64, self.positions // 2)], True)):
            options = {"max_new_tokens": 16, "do_sample": sampling, "eos_token_id": None}
            output = self._generate(prompt, assistant=(assistant := self._assistant()), **options)
        # Only where passes are replayed does a token have the same bits whatever is read with it.
        if assistant.stats.backend == "replay":
            self._prefill.prove(ids)
        return can_keep(output.get(CACHE_NAME)) or self._prefill.is_exact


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
