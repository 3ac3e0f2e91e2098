"""Three ways to feed drafts to a model, from the most that it can allow to the least."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anpd.draft import DraftTree
from anpd.model import compat, masks
from anpd.model import kv_cache as store
from anpd.model.compat import Kwargs
from anpd.model.replay import Replayer

Paths = Sequence[Sequence[int]]


@dataclass
class State:
    """Where decoding stands between passes. The cache holds all of `ids` but the last column."""

    model: Any
    ids: Tensor  # [rows, length]
    kwargs: Kwargs  # as `generate` would hold them; masks and positions cover the last column
    native: bool  # whether our kernels may run

    def inputs(self, ids: Tensor, kwargs: Kwargs, width: int) -> Kwargs:
        return dict(self.model.prepare_inputs_for_generation(ids, next_sequence_length=width, **kwargs))

    def key(self, name: str) -> str:
        return f"decoder_{name}" if self.model.config.is_encoder_decoder else name

    def extended(self, ids: Tensor, tokens: Sequence[Sequence[int]]) -> Tensor:
        return torch.cat((ids, torch.tensor(tokens, dtype=torch.long, device=ids.device)), dim=1)


@dataclass(frozen=True)
class StandIn:
    """A variant of the model that can run on its cache."""

    model: Any
    replayer: Replayer | None


class PlainVerifier:
    """One token a pass on the real cache, just as `generate` does it."""

    mode = "plain"
    steady = True  # False if the last pass did work that says nothing of its width's cost

    def __init__(self, state: State) -> None:
        self._state = state
        self._past, self.kwargs = state.ids[:, :-1], state.kwargs

    def run(self, trees: Sequence[DraftTree], width: int) -> Tensor:
        """The logits after every node, [rows, width, vocabulary]. Smaller trees are filled up."""
        state = self._state
        self._past = state.extended(self._past, [tree.tokens.tolist() for tree in trees])
        outputs = state.model(**state.inputs(self._past, self.kwargs, 1), return_dict=True)
        self.kwargs = compat.one_token_on(state.model, self.kwargs, outputs)
        return outputs.logits[:, -1:]

    def peek(self, stand_in: StandIn, trees: Sequence[DraftTree], width: int) -> Tensor:
        """`run` on a stand-in, leaving the cache as it was."""
        raise NotImplementedError("A plain pass cannot be undone.")

    def keep(self, paths: Paths) -> None:
        """Keep these nodes of the last pass, for each row, and forget the others."""

    def close(self, tokens: int | None) -> None:
        """Leave the cache and `kwargs` `tokens` further on than at the start; None if nobody will look."""


class ChainVerifier(PlainVerifier):
    """Several tokens a pass, with the model's own masks and positions. All rows keep the same number."""

    mode = "chain"

    def __init__(self, state: State, room: int) -> None:
        super().__init__(state)
        cache = compat.cache_in(state.kwargs)
        self._others = store.other_layers(cache)
        self._unkept: list[tuple[Any, Any, int, Callable[[], None]]] = []
        self._store = store.Store(cache, len(state.ids), room, state.native)
        self._store.open()

    def run(self, trees: Sequence[DraftTree], width: int) -> Tensor:
        state = self._state
        self._fed = state.extended(self._past, [_filled(tree.tokens.tolist(), width) for tree in trees])
        self._steps = [self.kwargs]
        for _ in range(width):
            self._steps.append(compat.one_token_on(state.model, self._steps[-1]))
        self._store.prepare(width)
        for layer in self._others:
            compat.record_past(layer, width)
        self._unkept = [(layer, compat.extent(layer), width, compat.snapshot(layer)) for layer in self._others]
        inputs = state.inputs(self._fed, self._steps[-2], width)
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = width
        return state.model(**inputs, return_dict=True).logits[:, -width:]

    def peek(self, stand_in: StandIn, trees: Sequence[DraftTree], width: int) -> Tensor:
        # Which recurrent layers a stand-in reaches is not known, so it is given copies.
        layers = store.decoder_cache(compat.cache_in(self.kwargs)).layers
        real, copies = list(layers), {id(layer): copy.deepcopy(layer) for layer in self._others}
        other = copy.copy(self)
        other._state, other._others = dataclasses.replace(self._state, model=stand_in.model), list(copies.values())
        try:
            layers[:] = [copies.get(id(layer), layer) for layer in real]
            return other.run(trees, width)
        finally:
            layers[:] = real

    def keep(self, paths: Paths) -> None:
        kept, self._unkept = len(paths[0]), []
        for layer in self._others:
            layer.crop(kept - (len(self._steps) - 1))
        self._store.keep(paths)
        self._past, self.kwargs = self._fed[:, : self._past.shape[1] + kept], self._steps[kept]

    def close(self, tokens: int | None) -> None:
        for layer, extent, width, restore in self._unkept:  # A pass was interrupted: undo the layers that it reached.
            if compat.extent(layer) != extent:
                with contextlib.suppress(IndexError, RuntimeError):  # The one that it stopped in is past help.
                    layer.crop(-width)
            restore()
        for layer in self._others:
            compat.stop_recording(layer)
        self._store.close(None if tokens is None else min(self._store.lengths))


class TreeVerifier(PlainVerifier):
    """A tree for each row, with our masks and positions. Rows keep what they like, and have their own length.

    With `compiled`, every pass of one width has the same shapes, so that CUDA graphs can replay it.
    """

    mode = "tree"

    def __init__(
        self,
        state: State,
        room: int,
        windows: dict[str, int],
        compiled: Callable[..., Any] | None = None,
        replayer: Replayer | None = None,
    ) -> None:
        super().__init__(state)
        self._replayer = replayer
        self._call, self._fixed = compiled or state.model, compiled is not None
        self._inputs = state.inputs(state.ids, state.kwargs, 1)
        self._device = self._inputs[state.key("input_ids")].device
        rows = len(state.ids)
        self._store = store.Store(compat.cache_in(state.kwargs), rows, room, state.native, self._fixed)
        self._entered = self._store.span.end
        real = state.kwargs.get(state.key("attention_mask"))
        real = torch.ones((rows, self._entered), device=self._device) if real is None else real[:, :-1]
        if real.shape != (rows, self._entered):
            raise ValueError(f"its mask covers {real.shape[1]} tokens and its cache {self._entered}")
        self._masks = masks.Masks(real.to(self._device, torch.bool), windows, state.model.dtype)
        # What a node's position id is above its slot: padding and images set the two apart.
        first = self._inputs.get(state.key("position_ids"))
        self._shift = 0 if first is None else first - self._entered
        self._per_token = [name for name, value in self._inputs.items() if "token_type" in name and value is not None]
        if "logits_to_keep" in self._inputs:
            self._inputs["logits_to_keep"] = 0
        self._store.open()

    @staticmethod
    def takes_positions(state: State) -> bool:
        return state.key("position_ids") in inspect.signature(type(state.model).forward).parameters

    def run(self, trees: Sequence[DraftTree], width: int) -> Tensor:
        stored, key = self._store, self._state.key
        tokens, places, visible, moves = upload(
            self._device,
            [_filled(tree.tokens.tolist(), width) for tree in trees],
            [[length + depth for depth in _filled(tree.depths, width)] for tree, length in zip(trees, stored.lengths)],
            masks.tail(trees, stored.lengths, width),
            stored.pending,
        )
        stored.prepare(width, moves.T if stored.pending else None)
        if self._fixed:
            stored.span.slots = torch.arange(stored.span.end, stored.span.end + width, device=self._device)
            tokens = tokens.clone()  # A view's offset would be compiled in.
        mask = self._masks.build(stored.span, stored.capacity, visible.bool(), places)

        def call(ids: Tensor, positions: Tensor) -> Tensor:
            inputs = {name: self._inputs[name][:, -1:].expand(ids.shape) for name in self._per_token}
            inputs |= {key("input_ids"): ids, key("position_ids"): positions, key("attention_mask"): mask}
            return self._call(**self._inputs | inputs, return_dict=True).logits

        fed = [tokens, places + self._shift]
        if self._replayer is None:
            return call(*fed)
        all_masks = list(mask.values()) if isinstance(mask, dict) else [mask]
        logits = self._replayer.run(call, fed, all_masks, stored.span.shortest - self._entered)
        self.steady = self._replayer.steady
        return logits

    def peek(self, stand_in: StandIn, trees: Sequence[DraftTree], width: int) -> Tensor:
        other = copy.copy(self)
        other._call, other._replayer = stand_in.model, None if self._fixed else stand_in.replayer
        return other.run(trees, width)

    def keep(self, paths: Paths) -> None:
        self._store.keep(paths)

    def rewind(self, row: int, tokens: int) -> None:
        """Let `row` keep only its first `tokens` since the start."""
        self._store.lengths[row] = min(self._store.lengths[row], self._entered + tokens)

    def close(self, tokens: int | None) -> None:
        self._replayer = None  # Its tapes would keep the store's buffers alive beside the cache's.
        self._store.close(None if tokens is None else min(self._entered + tokens, *self._store.lengths))
        for _ in range(tokens or 0):
            self.kwargs = compat.one_token_on(self._state.model, self.kwargs)


def _filled(values: list[int], width: int) -> list[int]:
    return values + values[:1] * (width - len(values))


def upload(device: torch.device, *values: Any) -> list[Tensor]:
    """Arrays of integers as tensors on `device`, in one transfer."""
    arrays = [np.asarray(value, np.int64) for value in values]
    if device.type == "cpu":
        return [torch.from_numpy(array) for array in arrays]
    packed = torch.from_numpy(np.concatenate([array.ravel() for array in arrays]))
    packed = packed.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else packed.to(device)
    return [part.view(array.shape) for part, array in zip(packed.split([a.size for a in arrays]), arrays)]
