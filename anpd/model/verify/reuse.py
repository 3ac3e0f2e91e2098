"""One call's prefill in parts: whether it is allowed and proved, and under which key the prompt cache holds it."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from anpd.model import compat, digest
from anpd.model.compat import UNLIMITED
from anpd.model.prefill import layers
from anpd.model.prefill.prompt import MASK, TOKEN_TYPES, Prompt
from anpd.model.prefill.prompt_cache import TOO_LONG, UNUSED, Entries, PromptCache
from anpd.model.prefill.reader import Chunks, ForwardFor, Pace, Reader
from anpd.model.verify import resuming, rules
from anpd.model.verify.keys import ResumeKey
from anpd.model.verify.prompt_rules import Refused, prompt_of, switches_passed, why_too_long
from anpd.model.verify.setup import Setup
from anpd.model.verify.verifier import State

CPU, GPU = Pace(least=256, most=2560, overhead=16), Pace(least=2048, most=4096, overhead=1024)


class Reuse:
    """`cache` may be None. A `streamer` that has `put_progress` is told of each chunk.

    `short_chunks` let other calls run in between. Calls that share `digests` take the model's checksum only once.
    """

    def __init__(
        self, cache: PromptCache | None = None, streamer: Any = None, short_chunks: bool = False,
        digests: dict[str, Any] | None = None,
    ) -> None:  # fmt: skip
        self._cache, self._progress = cache, getattr(streamer, "put_progress", None)
        self._short_chunks, self._digests = short_chunks, {} if digests is None else digests
        self._entries: Entries | None = None
        self._refusal: str | None = None
        self.cached_tokens = 0
        self.rows: list[int] | None = None  # If equal prompts are read once, this has each row's place among those.

    @property
    def keeps(self) -> bool:
        return self._entries is not None and self._entries.keeps

    @property
    def slowed_by(self) -> list[str]:
        if self._cache and self._refusal:
            return [UNUSED.format(self._refusal)]
        return [TOO_LONG] if self._entries and self._entries.overflowed else []

    def progress(self, read: int, total: int) -> None:
        if self._progress:
            self._progress(read, total)

    def open(self, setup: Setup, state: State, config: Any) -> bool:
        """Whether `read` is to do the prefill. Without a cache it does so only if chunks change no bit."""
        pace, self._setup = CPU if setup.original.device.type == "cpu" else GPU, setup
        most = min(pace.least if self._short_chunks else pace.most, config.prefill_chunk_size or UNLIMITED)
        self._pace = pace._replace(least=min(pace.least, most), most=most)
        self._end_tokens = compat.end_ids(config)
        if not (self._cache or ((self._progress or self._short_chunks) and state.ids.shape[1] > pace.least)):
            return False
        try:
            self._prompt = prompt = prompt_of(setup, state, config)
            verdict = _verdict(setup, state, prompt)
            if verdict.why_not:
                raise Refused(verdict.why_not)
            if self._cache:
                self._entries = self._entries_for(self._cache, prompt)
        except Refused as refusal:
            self._refusal = str(refusal)
            return False
        on_kernels = not (setup.kernels.why_none or setup.prefill_verdict or setup.context.torch_prefills)
        takes_trees = rules.may_take_trees(state, setup.limits, setup.context.fused)
        return self._cache is not None or (verdict.is_exact and on_kernels and takes_trees)

    def read(self, forward_for: ForwardFor, wanted: int) -> Chunks[tuple[Any, Tensor]]:
        prompt = self._prompt
        reader = Reader(self._setup.model, forward_for, self._entries, self._pace, self._end_tokens, self.progress)
        prefilled = yield from reader.read(prompt, compat.cache_in(prompt.kwargs), wanted)
        rows = self.rows if self.rows and self._entries else range(len(prompt.ids))
        self.cached_tokens = max(0, sum(prompt.length - prompt.pads[row] for row in rows) - reader.tokens)
        return prefilled

    def keep_answer(self, state: State, tokens: list[int]) -> None:
        """Keep each row's new `tokens` but the last, which the model has not read."""
        whole, limits = Prompt(state.ids, state.kwargs), self._setup.limits
        read = Prompt(state.ids[:, :-1], state.kwargs | {name: x[..., :-1] for name, x in whole.per_token.items()})
        if not (self._entries and read.is_regular) or self._setup.key != self._model_key or why_too_long(read, limits):
            return
        if switches_passed(read, limits) != switches_passed(self._prompt, limits):
            return
        for row, (pad, count) in enumerate(zip(read.pads, tokens)):
            end = self._prompt.length + count - 1
            # A processor may have written to the prompt's ids. A recurrent state has gone past a row that ended early.
            is_intact = np.array_equal(
                read.labels[row][: self._prompt.length - pad], self._prompt.labels[self.rows[row] if self.rows else row]
            )
            if is_intact and (end == read.length or not layers.is_recurrent(state.cache)):
                runs = layers.runs_of(state.cache, row, pad, end, len(tokens))
                self._entries.keep(read.labels[row], runs, layers.reach_of(state.cache))

    def _entries_for(self, cache: PromptCache, prompt: Prompt) -> Entries:
        setup = self._setup
        try:
            model = self._digests["model"] = self._digests.get("model") or digest.of_model(setup.original)
            inputs = digest.of_inputs(prompt.other_inputs)
        except digest.Unreadable as error:
            raise Refused(f"some weights are {error}, so a change to them could not be seen") from error
        self._model_key = setup.key
        key = _Key(
            arithmetic=dataclasses.replace(setup.key, settings=None),
            in_torch=setup.prefill_verdict is not None,
            settings=model.settings,
            inputs=inputs,
            labels=tuple((name, x.shape[:-2]) for name, x in prompt.per_token.items() if name != MASK),
            passed=switches_passed(prompt, setup.limits),
        )
        return Entries(cache, setup.original, model.values, key)


def can_resume(setup: Setup, state: State, config: Any) -> bool:
    """Whether the rules and the proof allow this call's prompts to be read in parts, or by single rows."""
    try:
        return _verdict(setup, state, prompt_of(setup, state, config)).why_not is None
    except Refused:
        return False


def _verdict(setup: Setup, state: State, prompt: Prompt) -> resuming.Verdict:
    types = tuple((name, int(x.flatten()[-1])) for name, x in prompt.per_token.items() if name in TOKEN_TYPES)
    key = ResumeKey(setup.key, frozenset(prompt.per_token) - {MASK}, types, prompt.is_batch)
    if key not in setup.runner.resumes:
        setup.runner.resumes[key] = resuming.judge(setup, state, prompt)
    return setup.runner.resumes[key]


class _Key(NamedTuple):
    """What a token's keys and values depend on, apart from the weights and the labels of the tokens up to it."""

    arithmetic: Hashable  # the code, dtype, device and kernels
    in_torch: bool  # whether the prefill is kept off our kernels
    settings: int  # the config and the modules' attributes, such as the active adapters
    inputs: digest.Digest  # the model's other arguments, such as an image
    labels: Hashable  # which inputs the labels hold
    passed: tuple[int, ...]  # the rope switches that the prompt has passed
