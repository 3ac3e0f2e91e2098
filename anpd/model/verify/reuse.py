"""Decide whether a call may use the prompt cache, and under which key, or may read its prompt in chunks."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anpd.model import compat, digest
from anpd.model.compat import UNLIMITED, Kwargs
from anpd.model.prefill import layers
from anpd.model.prefill.prompt import FEATURES, MASK, PER_TOKEN, POSITIONS, TOKEN_TYPES, Prompt
from anpd.model.prefill.prompt_cache import TOO_LONG, UNUSED, Entries, PromptCache
from anpd.model.prefill.reader import ForwardFor, Pace, Reader
from anpd.model.ranks import Ranks
from anpd.model.verify import resuming, rules
from anpd.model.verify.keys import ResumeKey
from anpd.model.verify.limits import Limits
from anpd.model.verify.setup import Setup
from anpd.model.verify.verifier import State

CPU, GPU = Pace(least=256, most=2560, overhead=16), Pace(least=2048, most=4096, overhead=1024)
_SCALARS = bool | int | float | str | None
_MASKED = {"sliding_attention", "chunked_attention"}  # The masks of these layer types allow for padding.


class _Refused(Exception):
    """The prompt must be read whole and afresh. The message says why."""


class Reuse:
    """One call's use of the prompt cache, which may be None."""

    def __init__(self, cache: PromptCache | None = None, streamer: Any = None) -> None:
        self._cache, self._progress = cache, getattr(streamer, "put_progress", None)
        self._is_urgent = getattr(streamer, "may_stop_the_prefill", False)  # All chunks are then short.
        self._entries: Entries | None = None
        self._refusal: str | None = None
        self.cached_tokens = 0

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
        most = min(pace.least if self._is_urgent else pace.most, config.prefill_chunk_size or UNLIMITED)
        self._pace = pace._replace(least=min(pace.least, most), most=most)
        self._end_tokens = compat.end_ids(config)
        if not (self._cache or (self._progress and state.ids.shape[1] > pace.least)):
            return False
        try:
            self._prompt = prompt = _prompt_of(setup, state, config)
            verdict = self._verdict(state, prompt)
            if verdict.why_not:
                raise _Refused(verdict.why_not)
            if self._cache:
                self._entries = self._entries_for(self._cache, prompt)
        except _Refused as refusal:
            self._refusal = str(refusal)
            return False
        on_kernels = not (setup.kernels.why_none or setup.prefill_verdict or setup.context.torch_prefills)
        takes_trees = rules.may_take_trees(state, setup.limits, setup.context.recurrences)
        return self._cache is not None or (verdict.is_exact and on_kernels and takes_trees)

    def read(self, forward_for: ForwardFor, wanted: int) -> tuple[Any, Tensor]:
        prompt = self._prompt
        reader = Reader(self._setup.model, forward_for, self._entries, self._pace, self._end_tokens, self.progress)
        prefilled = reader.read(prompt, compat.cache_in(prompt.kwargs), wanted)
        self.cached_tokens = max(0, prompt.ids.numel() - sum(prompt.pads) - reader.tokens)
        return prefilled

    def keep_answer(self, state: State, tokens: list[int]) -> None:
        """Keep each row's new `tokens` but the last, which the model has not read."""
        whole, limits = Prompt(state.ids, state.kwargs), self._setup.limits
        read = Prompt(state.ids[:, :-1], state.kwargs | {name: x[..., :-1] for name, x in whole.per_token.items()})
        is_same = self._setup.key == self._model_key and _passed(read, limits) == _passed(self._prompt, limits)
        if not (self._entries and is_same and _fits(read)) or _why_too_long(read, limits):
            return
        for row, (pad, count) in enumerate(zip(read.pads, tokens)):
            end = self._prompt.length + count - 1
            runs = layers.runs_of(state.cache, row, pad, end, len(tokens), True if end == read.length else None)
            self._entries.keep(read.labels[row], runs, layers.reach_of(state.cache))

    def _verdict(self, state: State, prompt: Prompt) -> resuming.Verdict:
        setup = self._setup
        types = tuple((name, int(x.flatten()[-1])) for name, x in prompt.per_token.items() if name in TOKEN_TYPES)
        key = ResumeKey(setup.key, frozenset(prompt.per_token) - {MASK}, types, prompt.is_batch)
        if key not in setup.runner.resumes:
            setup.runner.resumes[key] = resuming.judge(setup, state, prompt)
        return setup.runner.resumes[key]

    def _entries_for(self, cache: PromptCache, prompt: Prompt) -> Entries:
        setup = self._setup
        try:
            model, inputs = digest.of_model(setup.original), digest.of_inputs(_other_inputs(prompt))
        except digest.Unreadable as error:
            raise _Refused(f"some weights are {error}, so a change to them could not be seen") from error
        self._model_key = setup.key
        key = _Key(
            arithmetic=dataclasses.replace(setup.key, settings=None),
            in_torch=setup.prefill_verdict is not None,
            settings=model.settings,
            inputs=inputs,
            labels=tuple((name, x.shape[:-2]) for name, x in prompt.per_token.items() if name != MASK),
            passed=_passed(prompt, setup.limits),
        )
        return Entries(cache, setup.original, model.values, key)


class _Key(NamedTuple):
    """What a token's keys and values depend on, apart from the weights and the labels of the tokens up to it."""

    arithmetic: Hashable  # the code, dtype, device and kernels
    in_torch: bool  # whether the prefill is kept off our kernels
    settings: int  # the config and the modules' attributes, such as the active adapters
    inputs: digest.Digest  # the model's other arguments, such as an image
    labels: Hashable  # which inputs the labels hold
    passed: tuple[int, ...]  # the rope switches that the prompt has passed


def _prompt_of(setup: Setup, state: State, config: Any) -> Prompt:
    """The call's prompt, if rules allow it to be read in parts."""
    prompt, limits = Prompt(state.ids, state.kwargs), setup.limits
    if cause := _why_not_this_model(setup) or _why_not_these_inputs(prompt) or _why_too_long(prompt, limits):
        raise _Refused(cause)
    if cause := layers.why_not_kept(state.cache, prompt.is_batch):
        raise _Refused(cause)

    # An image's tokens may see one another, and so may the tokens of one type. All must then share a pass.
    special = torch.isin(prompt.ids, prompt.ids.new_tensor(list(limits.placeholders))).cpu()
    if FEATURES in _other_inputs(prompt) and not special.any():
        raise _Refused("no token of the prompt marks the place of its image or audio")
    for name in prompt.per_token.keys() & set(TOKEN_TYPES):
        special |= ((x := prompt.per_token[name].cpu()) != x[:, -1:]) & _mask_of(prompt)
    floor = int(special.any(0).nonzero().max()) + 2 if special.any() else 0
    if floor and prompt.is_batch:
        raise _Refused("the batch has images, audio or several token types; pass one prompt a call")

    # Past a switch, LongRoPE rotates all tokens of a pass another way. So even the first pass must end past it.
    if passed := _passed(prompt, limits):
        if prompt.is_batch or config.prefill_chunk_size:
            cure = "pass one prompt a call" if prompt.is_batch else "leave out prefill_chunk_size"
            raise _Refused(f"the model's positions change at {max(passed)} tokens; {cure}")
        positions = prompt.per_token.get(POSITIONS, torch.arange(prompt.length)).reshape(-1, prompt.length).amax(0)
        floor = max(floor, *(max(switch, int((positions >= switch).int().argmax())) + 1 for switch in passed))
    return dataclasses.replace(prompt, floor=min(floor, prompt.length))


def _why_not_this_model(setup: Setup) -> str | None:
    if setup.original.config.is_encoder_decoder:
        return "an encoder reads its whole input at once"
    if Ranks(setup.original).are_several:
        return "the model is spread over several processes"
    if code := setup.findings.users or setup.patched.hook():
        return f"{code} may act otherwise in each call"
    if not setup.is_stable:
        return "the model's own code may act otherwise in each call"
    if setup.patched.rounds_activations:
        return "the model quantises its activations, whose rounding depends on the whole prompt"
    return "the model is compiled" if setup.compiled else None


def _why_not_these_inputs(prompt: Prompt) -> str | None:
    if (cache := compat.cache_in(prompt.kwargs)) is not None and compat.is_users(cache):
        return "the call brings its own KV cache"
    for name, value in _other_inputs(prompt).items():
        if name != FEATURES and not isinstance(value, _SCALARS):
            return f"the call gives {name}, whose effect on each token is unknown"
    if not _fits(prompt):
        return "the call's masks or positions do not match its tokens"
    mask = _mask_of(prompt)
    if (mask[:, :-1] > mask[:, 1:]).any() or not mask[:, -1].all():
        return "the prompt's padding is not all on the left"
    return None


def _why_too_long(prompt: Prompt, limits: Limits) -> str | None:
    length = max(prompt.length, _span(prompt))
    if length >= (limit := limits.dynamic_rope_from or UNLIMITED):
        return f"past {limit} tokens the model's rope changes with every token"
    if length >= (limit := limits.ties_from or UNLIMITED):
        return f"past {limit} tokens the model's indexer breaks ties anew in every pass"
    if any(prompt.pads) and length > (horizon := limits.tree_horizon(_MASKED) or (UNLIMITED, ""))[0]:
        return f"past {horizon[0]} tokens the model's {horizon[1]} may depend on the padding; pass one prompt a call"
    return None


def _other_inputs(prompt: Prompt) -> Kwargs:
    """The arguments that are neither for each token, nor the cache, nor a number of logits."""
    cache = compat.cache_in(prompt.kwargs)
    others = {name: x for name, x in sorted(prompt.kwargs.items()) if name not in PER_TOKEN and x is not cache}
    others.pop("tokenizer", None)  # `generate` hands it on, and no model reads it.
    if isinstance(others.get("logits_to_keep"), int):
        del others["logits_to_keep"]
    return {name: x for name, x in others.items() if not (x is None or (isinstance(x, dict) and not any(x.values())))}


def _fits(prompt: Prompt) -> bool:
    """Whether each of the inputs for tokens has a whole number for every token."""
    shapes = (1, prompt.length), prompt.ids.shape
    return prompt.length > 0 and all(
        isinstance(x, Tensor)
        and x.shape[-2:] in shapes
        and (x.dim() == 2 or name == POSITIONS)
        and (not x.is_floating_point() or (name == MASK and bool((x == x.bool()).all())))
        for name, x in prompt.per_token.items()
    )


def _mask_of(prompt: Prompt) -> Tensor:
    return prompt.per_token.get(MASK, torch.ones_like(prompt.ids)).bool().cpu()


def _span(prompt: Prompt) -> int:
    """One more than the highest position."""
    return int(prompt.per_token[POSITIONS].max()) + 1 if POSITIONS in prompt.per_token else prompt.length


def _passed(prompt: Prompt, limits: Limits) -> tuple[int, ...]:
    """The switches that the prompt's length has passed, and then those that its positions have."""
    return tuple(switch for count in (prompt.length, _span(prompt)) for switch in limits.switches if count > switch)
