"""The user's cache while we speculate on it.

A pass writes every row's nodes at the end of the longest row. Then each row's accepted path moves down to that
row's own length. When the segment ends, the user's own layers are given the tokens that were kept.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import Cache, EncoderDecoderCache

from anpd.kernels import slots
from anpd.kernels.launch import dense
from anpd.kernels.selection import Kernels
from anpd.model.cache.checkpoint import Checkpoint
from anpd.model.cache.layers import ATTENTION_LAYERS, Extent, other_layer
from anpd.model.cache.state_layer import StateLayer
from anpd.model.code import is_from_a_library
from anpd.model.replay.arena import Arena
from anpd.model.snapshot import Undoing

_Method = TypeVar("_Method", bound=Callable[..., None])


def decoder_cache(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def why_no_rollback(cache: Any, padded: bool) -> str | None:
    inner = decoder_cache(cache)
    if not isinstance(inner, Cache) or not getattr(inner, "layers", None):
        return "the model keeps its state outside a cache that can be rolled back"
    if not is_from_a_library(inner.update):
        return f"{type(inner).__name__} updates itself in a way of its own, which may not be undone"
    if inner.offloading:
        return "the cache is offloaded"
    causes = (layer.why_no_chain(padded) for layer in map(other_layer, inner.layers) if layer)
    return next(filter(None, causes), None)


def _update(method: _Method) -> _Method:
    """Marks a method that changes several layers, and so leaves the cache broken if Ctrl-C stops it half-way."""

    @functools.wraps(method)
    def run(cache: "KVCache", *args: Any) -> None:
        cache._unfinished += 1
        method(cache, *args)
        cache._unfinished -= 1

    return cast(_Method, run)


class KVCache:
    """The constructor only inspects the user's `cache`. Between `open` and `close`, our layers stand in that cache."""

    def __init__(self, cache: Any) -> None:
        self._real = decoder_cache(cache).layers
        usual = {i: real for i, real in enumerate(self._real) if type(real) in ATTENTION_LAYERS and real.is_initialized}
        lengths = {i: int(real.get_seq_length()) for i, real in usual.items()}
        # This is the length at the segment's start. A layer of any other length attends to an image.
        self.start = next(iter(lengths.values()), 0)
        self.attention = {
            i: ATTENTION_LAYERS[type(real)](real)
            for i, real in usual.items()
            if lengths[i] == self.start > 0 and real.keys.dim() == 4
        }
        self.recurrent = {i: layer for i, layer in enumerate(map(other_layer, self._real)) if layer}
        self.states: dict[int, StateLayer] = {}  # For trees, `open` moves the recurrent layers here.
        cross = cache.cross_attention_cache.layers if isinstance(cache, EncoderDecoderCache) else ()
        self._crossed = [getattr(real, name, None) for real in cross for name in ("keys", "values")]
        self.extent = Extent(self.start, self.start, self.start)
        self.pending: list[slots.Move] = []  # Moves wait for the next pass, and go to a GPU with its inputs.
        self._buffers: list[tuple[Tensor, int]] = []  # Each buffer comes with the slot at which it begins.
        self._table: slots.Buffers | None = None  # the same buffers, if our kernel can move their slots
        self._free_until = self._unfinished = 0

    @property
    def is_intact(self) -> bool:
        return not self._unfinished

    def keys_and_values(self) -> list[Tensor]:
        return [part for layer in self.attention.values() for part in (layer.real.keys, layer.real.values)]

    def open(self, rows: int, room: int, kernels: Kernels, trees: bool = False, arena: Arena | None = None) -> None:
        """Make `room` for new tokens. With an `arena`, the layers use its buffers and never grow."""
        self.lengths, self._on_kernel = [self.start] * rows, "cache" in kernels
        if trees:
            self.states, self.recurrent = {i: StateLayer(layer.real) for i, layer in self.recurrent.items()}, {}
        self._slotted: dict[int, Any] = self.attention | self.states
        self._arena, number = arena, 0
        for i, layer in self._slotted.items():
            static = arena.slots[number : number + 2] if arena else []
            layer.open(self.extent, number, room, static if i in self.attention else kernels.check("recurrence"))
            number += len(layer.buffers)
        self._index_buffers()
        for i, layer in self._slotted.items():
            self._real[i] = layer

    @_update
    def prepare(self, width: int, moves: Tensor | None = None) -> None:
        """Get ready for a pass. If the caller has put `pending` on the device, it is given as `moves`, [3, moves]."""
        self._move(moves)
        extent = self.extent
        extent.shortest, extent.end = min(self.lengths), max(self.lengths)
        if any(state.lags for state in self.states.values()):
            for state in self.states.values():
                state.take(extent.settled)
        if extent.end + width > self._free_until:
            self._buffers, self._table = [], None  # Each old buffer is then freed as soon as it is replaced.
            for layer in self._slotted.values():
                if extent.end + width > layer.capacity:
                    layer.grow(width, min(extent.end, 1024))
            self._index_buffers()
        for other in self.recurrent.values():
            other.prepare(width)

    @property
    def constants(self) -> list[Tensor]:
        """What a pass reads of the cache and never writes: recurrent states, and an encoder's keys and values."""
        tensors = (*(layer.state for layer in self.states.values()), *self._crossed)
        return [tensor for tensor in tensors if tensor is not None and tensor.dim() == 4 and tensor.stride(3) == 1]

    def describe(self, width: int) -> NDArray[np.int64]:
        """For a replay: the descriptors of the slots that the next pass sees, in every buffer."""
        assert self._table is not None
        starts = [start for layer in self._slotted.values() for start in layer.starts()]
        return self._table.describe(np.array(starts), self.extent.end + width)

    @_update
    def keep(self, paths: Sequence[Sequence[int]]) -> None:
        """Keep these nodes of the last pass, for each row."""
        for other in self.recurrent.values():
            other.keep(len(paths[0]))
        for row, path in enumerate(paths):
            moves = [(row, self.extent.end + node, self.lengths[row] + i) for i, node in enumerate(path)]
            self.pending += [move for move in moves if move[1] != move[2]]
            self.lengths[row] += len(path)

    @_update
    def reorder(self, rows: Tensor, tokens: int) -> None:
        """Give row i the last `tokens` slots and the states of `rows[i]`. All rows must be of one length."""
        self._move(None)
        targets = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        sources, end = rows[targets], self.lengths[0]
        for buffer, offset in self._buffers:
            slots = buffer[:, :, max(0, end - tokens - offset) : end - offset]
            slots[targets] = slots[sources]
        for layer in self.states.values():
            if layer.state is not None:
                layer.state[targets] = layer.state[sources]

    def settle(self, length: int) -> None:
        """Promise that no row will be cut to below `length`. A shorter row has ended, so its slots no longer matter."""
        self.extent.settled = length
        self.lengths = [max(own, length) for own in self.lengths]

    @_update
    def discard(self) -> None:
        """Forget the last pass, and zero every slot that holds no kept token. A mask cannot hide a NaN from torch."""
        for other in self.recurrent.values():
            other.undo()
        for layer in self._slotted.values():
            for buffer, (row, length) in itertools.product(layer.buffers, enumerate(self.lengths)):
                buffer[row, :, max(0, length - layer.offset) :] = 0

    def provisional(self) -> Undoing:
        """Undo, when the context ends, whatever passes have kept within it."""
        self._unfinished += 1
        self._move(None)
        lengths, checkpoints = list(self.lengths), [Checkpoint(other.real) for other in self.recurrent.values()]

        def undo() -> None:
            for other, checkpoint in zip(self.recurrent.values(), checkpoints):
                other.undo()
                checkpoint.restore()
            self.lengths, self.pending = lengths, []
            self._unfinished -= 1

        return Undoing(undo)

    @_update
    def close(self, length: int | None) -> None:
        """Put the user's layers back, with the first `length` tokens. Give None if nobody will read the cache again."""
        for other in self.recurrent.values():
            other.close()
        for i, layer in self._slotted.items():
            self._real[i] = layer.real
        if length is not None:
            self._move(None)
        self._buffers, self._table, self._arena = [], None, None
        for layer in self._slotted.values():
            if length is not None:
                layer.hand_back(min(length, *self.lengths))
            layer.close()

    def _index_buffers(self) -> None:
        layers = self._slotted.values()
        self._buffers = [(buffer, layer.offset) for layer in layers for buffer in layer.buffers]
        self._free_until = min((layer.capacity for layer in layers), default=1 << 62)
        self.capacity = max((layer.capacity for layer in self.attention.values()), default=0)
        readable = self._on_kernel and self._buffers and all(dense(buffer, buffer.dtype) for buffer, _ in self._buffers)
        self._table = slots.Buffers(self._buffers) if readable else None
        if self._arena:
            self._buffers = [(stack, 0) for stack in self._arena.buffers]

    def _move(self, moves: Tensor | None) -> None:
        pending, self.pending = self.pending, []
        if pending and self._table:
            self._table.move(pending)
        elif pending:
            moves = torch.tensor(pending, device="cpu").T if moves is None else moves
            for buffer, offset in self._buffers:
                slots.move_reference(buffer, offset, moves)
