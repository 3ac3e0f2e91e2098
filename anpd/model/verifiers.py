"""Three ways to feed drafts to a model, from the least that it may allow to the most."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from anpd.draft import DraftTree
from anpd.kernels.selection import Kernels
from anpd.kernels.tiles import TOKENS
from anpd.model import compat, masks
from anpd.model.compat import Kwargs
from anpd.model.cuda_graph import Arena, GraphReplayer
from anpd.model.kv_cache import KVCache
from anpd.model.replay import Replayer

FIXED_WIDTHS = (1, 4, 16, 32, 64)

Paths = Sequence[Sequence[int]]


@dataclass
class State:
    """Where decoding stands between passes. The cache holds all of `ids` but the last column."""

    model: Any
    ids: Tensor  # [rows, length]
    kwargs: Kwargs  # as `generate` would hold them; masks and positions cover the last column
    kernels: Kernels

    def inputs(self, ids: Tensor, kwargs: Kwargs, width: int) -> Kwargs:
        return dict(self.model.prepare_inputs_for_generation(ids, next_sequence_length=width, **kwargs))

    def key(self, name: str) -> str:
        return f"decoder_{name}" if self.model.config.is_encoder_decoder else name

    def extended(self, ids: Tensor, tokens: Sequence[Sequence[int]]) -> Tensor:
        return torch.cat((ids, torch.tensor(tokens, dtype=torch.long, device=ids.device)), dim=1)


@dataclass(frozen=True)
class StandIn:
    """A cheaper variant of the model that can run on its cache."""

    model: Any
    name: Hashable = None  # under which its passes are captured; None if they must not be
    weights: dict[int, Any] = field(default_factory=dict)  # storages of its own that outlive the call, by address


class PlainVerifier:
    """One token a pass on the real cache, just as `generate` does it."""

    mode = "plain"
    backend: str  # of the last pass
    steady = True  # False if the last pass did work that says nothing of its width's cost
    slowed_by: str | None = None
    fixed = False  # whether all passes of one width have the same shapes

    def __init__(self, state: State, compiled: Callable[..., Any] | None = None) -> None:
        self._state, self._call = state, compiled or state.model
        self.backend = "compiled" if compiled else "eager"
        self._past, self.kwargs = state.ids[:, :-1], state.kwargs

    def run(self, trees: Sequence[DraftTree], width: int) -> Tensor:
        """The logits after every node, [rows, width, vocabulary], until the next pass. Smaller trees are filled up."""
        state = self._state
        self._past = state.extended(self._past, [tree.tokens.tolist() for tree in trees])
        outputs = self._call(**state.inputs(self._past, self.kwargs, 1), return_dict=True)
        self.kwargs = compat.one_token_on(state.model, self.kwargs, outputs)
        return outputs.logits[:, -1:]

    def rounded(self, width: int) -> int:
        """The width to ask for. Each one needs a plan, a graph or a compilation of its own, so they should be few."""
        return width

    def keep(self, paths: Paths) -> None:
        """Keep these nodes of the last pass, for each row, and forget the others."""

    def settle(self, tokens: int) -> None:
        """The first `tokens` since the start are final in every row."""

    def branch(self, stand_in: StandIn) -> contextlib.AbstractContextManager[Self]:
        """A verifier that goes on from here with `stand_in`. What it keeps is forgotten when the context ends."""
        raise NotImplementedError("A plain pass cannot be undone.")

    def close(self, tokens: int | None) -> None:
        """Leave the cache and `kwargs` `tokens` further on than at the start; None if nobody will look."""


Verifier = PlainVerifier  # Any of the three: each kind can do all that the one before it can.


class ChainVerifier(PlainVerifier):
    """Several tokens a pass, with the model's own masks and positions. All rows keep the same number."""

    mode = "chain"

    def __init__(self, state: State, room: int) -> None:
        super().__init__(state)
        self.cache = KVCache(compat.cache_in(state.kwargs))
        self.cache.open(len(state.ids), room, state.kernels)

    def run(self, trees: Sequence[DraftTree], width: int) -> Tensor:
        state = self._state
        self._fed = state.extended(self._past, [_filled(tree.tokens.tolist(), width) for tree in trees])
        self._steps = [self.kwargs]
        for _ in range(width):
            self._steps.append(compat.one_token_on(state.model, self._steps[-1]))
        self.cache.prepare(width)
        inputs = state.inputs(self._fed, self._steps[-2], width)
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = width
        return state.model(**inputs, return_dict=True).logits[:, -width:]

    def keep(self, paths: Paths) -> None:
        kept = len(paths[0])
        self.cache.keep(paths)
        self._past, self.kwargs = self._fed[:, : self._past.shape[1] + kept], self._steps[kept]

    def settle(self, tokens: int) -> None:
        self.cache.settle(self.cache.entered + tokens)

    @contextlib.contextmanager
    def branch(self, stand_in: StandIn) -> Iterator[Self]:
        other = copy.copy(self)
        other._state = dataclasses.replace(self._state, model=stand_in.model)
        with self.cache.provisional():
            yield other

    def close(self, tokens: int | None) -> None:
        self.cache.close(None if tokens is None else min(self.cache.lengths))


class TreeVerifier(ChainVerifier):
    """A tree for each row, with our masks and positions. Rows keep what they like, and have their own length.

    With an `arena`, every pass of one width has the same shapes, as `compiled` and CUDA graphs need.
    """

    mode = "tree"

    def __init__(
        self, state: State, room: int, windows: dict[str, int | None],
        arena: Arena | None = None, compiled: Callable[..., Any] | None = None,
    ) -> None:  # fmt: skip
        PlainVerifier.__init__(self, state, compiled)
        self.fixed, self._windows = arena is not None, windows
        self._unmasked = {kind: None for kind, window in windows.items() if window is None}
        masked = {kind: window for kind, window in windows.items() if window is not None}
        self._inputs = state.inputs(state.ids, state.kwargs, 1)
        self._device = self._inputs[state.key("input_ids")].device
        self.cache = KVCache(compat.cache_in(state.kwargs))
        rows, entered = len(state.ids), self.cache.entered
        real = state.kwargs.get(state.key("attention_mask"))
        real = torch.ones((rows, entered), device=self._device) if real is None else real[:, :-1]
        if real.shape != (rows, entered):
            raise ValueError(f"its mask covers {real.shape[1]} tokens and its cache {entered}")
        self._masks = masks.Masks(real.to(self._device, torch.bool), masked, state.model.dtype)
        # What a node's position id is above its slot: padding and images set the two apart.
        first = self._inputs.get(state.key("position_ids"))
        self._shift = 0 if first is None else first - entered
        self._per_token = [name for name, value in self._inputs.items() if "token_type" in name and value is not None]
        if "logits_to_keep" in self._inputs:
            self._inputs["logits_to_keep"] = 0
        self.cache.open(rows, room, state.kernels, True, arena)
        self.replayer: Replayer | GraphReplayer | None = None
        self._variants: dict[Hashable, Replayer | GraphReplayer] = {}

    @property
    def layout(self) -> Hashable:
        """What decides a pass's operations, beside the model and the kind of call."""
        settings = [(name, x if isinstance(x, int | float | str) else type(x)) for name, x in self._inputs.items()]
        layers = *self._windows.items(), *self.cache.attention, len(self.cache.constants)
        return *settings, *layers, getattr(self._shift, "shape", None)

    def rounded(self, width: int) -> int:
        if self.fixed:
            return next((fixed for fixed in FIXED_WIDTHS if fixed >= width), width)
        return width + -width % max(1, TOKENS // len(self._state.ids)) if self.replayer and width > 1 else width

    @staticmethod
    def takes_positions(state: State) -> bool:
        return state.key("position_ids") in inspect.signature(type(state.model).forward).parameters

    def run(self, trees: Sequence[DraftTree], width: int) -> Tensor:
        cache, extent, key = self.cache, self.cache.extent, self._state.key
        tokens, positions, visible, moves, lineage = upload(
            self._device,
            [_filled(tree.tokens.tolist(), width) for tree in trees],
            [[length + depth for depth in _filled(tree.depths, width)] for tree, length in zip(trees, cache.lengths)],
            masks.tail(trees, cache.lengths, width),
            cache.pending,
            _lineage(trees, cache.lengths, width) if cache.states else (),
        )
        cache.prepare(width, moves.T if cache.pending else None)
        # All that changes from pass to pass, by the name under which the model or the cache reads it.
        named = {key("input_ids"): tokens, key("position_ids"): positions + self._shift}
        named |= {name: self._inputs[name][:, -1:].expand(tokens.shape) for name in self._per_token}
        own = {"lineage": lineage} if cache.states else {}
        if self.fixed:
            extent.fixed_slots = own["slots"] = torch.arange(extent.end, extent.end + width, device=self._device)
            named[key("input_ids")] = tokens.clone()  # A view's offset would be compiled in.
        by_type = self._masks.build(extent, cache.capacity, visible.bool(), positions)
        own |= by_type if self.fixed else {}

        def call(*tensors: Tensor) -> Tensor:
            given = by_type | dict(zip(own, tensors[len(named) :]))
            extent.lineage, extent.fixed_slots = given.pop("lineage", None), given.pop("slots", None)
            mask = given | self._unmasked if len(given) > 1 else next(iter(given.values()))
            inputs = self._inputs | dict(zip(named, tensors)) | {key("attention_mask"): mask}
            return self._call(**inputs, return_dict=True).logits

        inputs, replayer = [*named.values(), *own.values()], self.replayer
        if replayer is None:
            return call(*inputs)
        logits = replayer.run(call, inputs, [*by_type.values(), *cache.constants], lambda: cache.describe(width))
        self.backend, self.steady, self.slowed_by = replayer.backend, replayer.steady, replayer.slowed_by
        return logits

    def keep(self, paths: Paths) -> None:
        self.cache.keep(paths)

    def rewind(self, row: int, tokens: int) -> None:
        """Let `row` keep only its first `tokens` since the start, which must not be fewer than are settled."""
        self.cache.lengths[row] = min(self.cache.lengths[row], self.cache.entered + tokens)

    @contextlib.contextmanager
    def branch(self, stand_in: StandIn) -> Iterator[Self]:
        if self.replayer and stand_in.name is not None and stand_in.name not in self._variants:
            self._variants[stand_in.name] = self.replayer.variant(stand_in.name, stand_in.weights)
        other = copy.copy(self)
        other._call, other.replayer = stand_in.model, self._variants.get(stand_in.name)
        with self.cache.provisional():
            yield other

    def close(self, tokens: int | None) -> None:
        self.cache.close(None if tokens is None else self.cache.entered + tokens)
        for replayer in filter(None, (self.replayer, *self._variants.values())):
            replayer.close()
        for _ in range(tokens or 0):
            self.kwargs = compat.one_token_on(self._state.model, self.kwargs)


def _filled(values: list[int], width: int) -> list[int]:
    return values + values[:1] * (width - len(values))


def _lineage(trees: Sequence[DraftTree], lengths: Sequence[int], width: int) -> list[list[int]]:
    return [[*_filled(tree.parents.tolist(), width), max(lengths) - length] for tree, length in zip(trees, lengths)]


def upload(device: torch.device, *values: Any) -> list[Tensor]:
    """Arrays of integers as tensors on `device`, in one transfer."""
    arrays = [np.asarray(value, np.int64) for value in values]
    if device.type == "cpu":
        return [torch.from_numpy(array) for array in arrays]
    packed = torch.from_numpy(np.concatenate([array.ravel() for array in arrays]))
    packed = packed.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else packed.to(device)
    return [part.view(array.shape) for part, array in zip(packed.split([a.size for a in arrays]), arrays)]
