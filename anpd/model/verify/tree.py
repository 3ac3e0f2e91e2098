"""Verify a tree for each row, with our own masks and positions. Each row keeps its own number of tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anpd.draft import DraftTree
from anpd.model import compat
from anpd.model.replay.backend import Backend, Forward, Pass
from anpd.model.verify import masks
from anpd.model.verify.verifier import NodePaths, Output, RollbackVerifier, State, filled


class _Layout(NamedTuple):
    """What decides a pass's operations, apart from the model, the call's key and the pass's shape."""

    arguments: tuple[tuple[str, object], ...]  # each argument's name, with its value or its type
    windows: tuple[tuple[str, int | None], ...]
    attention_layers: tuple[int, ...]
    constants: int
    positions: torch.Size | None


class TreeVerifier(RollbackVerifier):
    mode = "tree"

    def __init__(self, state: State, backend: Backend, windows: dict[str, int | None]) -> None:
        """`windows` has the window of each layer type: 0 for full attention, or None if the type takes no mask."""
        self._unmasked = {layer_type: None for layer_type, window in windows.items() if window is None}
        masked = {layer_type: window for layer_type, window in windows.items() if window is not None}
        self._inputs = state.inputs(state.ids, state.kwargs, 1)
        self._device = self._inputs[state.key("input_ids")].device
        super().__init__(state, backend)
        cache, rows, work = self._cache, len(state.ids), backend.work
        real = state.kwargs.get(state.key("attention_mask"))
        real = torch.ones((rows, cache.start), device=self._device) if real is None else real[:, :-1]
        if real.shape != (rows, cache.start):
            raise ValueError(f"its mask covers {real.shape[1]} tokens and its cache {cache.start}")
        self._masks = masks.Masks(real.to(self._device, torch.bool), masked, state.model.dtype)
        # Padding and images make a token's position differ from its slot. The difference stays the same from here on.
        first = self._inputs.get(state.key("position_ids"))
        self._shift = 0 if first is None else first - cache.start
        self._per_token = [name for name, value in self._inputs.items() if "token_type" in name and value is not None]
        self._counts_positions = not compat.takes_position_ids(state.model)
        self._source_mask = self._take_source_mask(state) if self._counts_positions else []
        if "logits_to_keep" in self._inputs:
            self._inputs["logits_to_keep"] = 0
        cache.open(rows, min(work.slots, work.tokens + work.widest), work.kernels, trees=True, arena=backend.arena)
        self.layout = _Layout(
            arguments=tuple(
                (name, x if isinstance(x, int | float | str) else type(x)) for name, x in self._inputs.items()
            ),
            windows=tuple(windows.items()),
            attention_layers=tuple(cache.attention),
            constants=len(cache.constants),
            positions=getattr(self._shift, "shape", None),
        )
        self._static = backend.arena is not None

    def run(self, trees: Sequence[DraftTree], width: int) -> Output:
        logits, report = self.backend.run(self.prepare(trees, width))
        return Output.of_rows(logits, [*map(len, trees)], report)

    def prepare(self, trees: Sequence[DraftTree], width: int) -> Pass:
        """Get the cache ready for a pass, and build its inputs. The result is valid until the next call."""
        cache, extent, key = self._cache, self._cache.extent, self._state.key
        tokens, positions, visible, moves, lineage = upload(
            self._device,
            [filled(tree.tokens.tolist(), width) for tree in trees],
            [[length + depth for depth in filled(tree.depths, width)] for tree, length in zip(trees, cache.lengths)],
            masks.tail(trees, cache.lengths, width),
            cache.pending,
            _lineage(trees, cache.lengths, width) if cache.states else (),
        )
        cache.prepare(width, moves.T if cache.pending else None)
        # These two hold every tensor that changes from pass to pass: the model's arguments, and what only we read.
        arguments = {key("input_ids"): tokens, key("position_ids"): positions + self._shift}
        arguments |= {name: self._inputs[name][:, -1:].expand(tokens.shape) for name in self._per_token}
        ours = {"lineage": lineage} if cache.states else {}
        if self._counts_positions:
            ours["offsets"] = arguments.pop(key("position_ids")) - torch.arange(width, device=self._device)
        if self._static:
            extent.static_slots = ours["slots"] = torch.arange(extent.end, extent.end + width, device=self._device)
            arguments[key("input_ids")] = tokens.clone()  # A view's offset would be compiled in.
        by_type = self._masks.build(extent, cache.capacity, visible.bool(), positions)
        ours |= by_type if self._static else {}

        def run(forward: Forward, *tensors: Tensor) -> Tensor:
            given = by_type | dict(zip(ours, tensors[len(arguments) :]))
            extent.lineage, extent.static_slots = given.pop("lineage", None), given.pop("slots", None)
            extent.offsets = given.pop("offsets", None)
            mask = given | self._unmasked if len(given) > 1 else next(iter(given.values()))
            inputs = self._inputs | dict(zip(arguments, tensors)) | {key("attention_mask"): mask}
            try:
                return forward(**inputs, return_dict=True).logits
            finally:
                extent.offsets = None

        inputs, moving = (
            [*arguments.values(), *ours.values()],
            [*by_type.values(), *cache.constants, *self._source_mask],
        )
        return Pass(run, inputs, moving, lambda: cache.describe(width), self.layout)

    def keep(self, paths: NodePaths) -> None:
        self._cache.keep(paths)

    def rewind(self, row: int, tokens: int) -> None:
        self._cache.lengths[row] = min(self._cache.lengths[row], self._cache.start + tokens)

    def reorder(self, rows: Tensor, tokens: int) -> None:
        self._cache.reorder(rows, tokens)

    def close(self, tokens: int | None) -> None:
        self._cache.close(None if tokens is None else self._cache.start + tokens)
        for _ in range(tokens or 0):
            self.kwargs = compat.one_token_on(self._state.model, self.kwargs)

    def _take_source_mask(self, state: State) -> list[Tensor]:
        """Put the mask for an encoder's output in its final form, since building that reads its values in each pass."""
        mask = self._inputs.get("attention_mask")
        if not (state.model.config.is_encoder_decoder and isinstance(mask, Tensor) and mask.dim() == 2):
            return []
        dtype, is_hidden = state.model.dtype, mask[:, None, None] == 0
        added = torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, torch.finfo(dtype).min)
        self._inputs["attention_mask"] = added if is_hidden.any() else None
        return [added] if is_hidden.any() else []


def _lineage(trees: Sequence[DraftTree], lengths: Sequence[int], width: int) -> list[list[int]]:
    """The trees in the form that `kernels.recurrence` describes."""
    return [filled([n - max(lengths) - 1, *tree.parents.tolist()[1:]], width) for tree, n in zip(trees, lengths)]


def upload(device: torch.device, *values: Any) -> list[Tensor]:
    """Arrays of integers as tensors on `device`, in one transfer."""
    arrays = [np.asarray(value, np.int64) for value in values]
    packed = torch.from_numpy(np.concatenate([array.ravel() for array in arrays]))
    packed = packed.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else packed.to(device)
    return [part.view(array.shape) for part, array in zip(packed.split([a.size for a in arrays]), arrays)]
