"""Preallocated keys and values, which stand in for a cache's attention layers while we speculate.

A pass writes every row's nodes at `end`, the length of the longest row. Then each row's accepted path
moves down to that row's own length. On closing, the real layers are handed what was kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer, EncoderDecoderCache

from anpd.kernels import slots
from anpd.model import capture as tape
from anpd.model import compat
from anpd.model.patch import is_from_a_library

Move = tuple[int, int, int]  # row, source slot, target slot


def decoder_cache(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def attention_layers(cache: Any) -> dict[int, Any]:
    """The layers that hold one key and one value for each token, and nothing else."""
    layers = decoder_cache(cache).layers
    usual = {i: layer for i, layer in enumerate(layers) if type(layer) in compat.ATTENTION_LAYERS}
    lengths = {i: int(layer.get_seq_length()) for i, layer in usual.items() if layer.is_initialized}
    length = next(iter(lengths.values()), 0)  # A layer of another length attends to an image.
    return {i: usual[i] for i in lengths if lengths[i] == length > 0 and usual[i].keys.dim() == 4}


def other_layers(cache: Any) -> list[Any]:
    """The layers with state of another kind, which must roll themselves back."""
    layers = decoder_cache(cache).layers
    stateless = (*compat.ATTENTION_LAYERS, StoredLayer)
    return [layer for layer in layers if type(layer) not in stateless and type(layer).__name__ != "DummyLayer"]


def why_no_rollback(cache: Any, padded: bool) -> str | None:
    inner = decoder_cache(cache)
    if not isinstance(inner, Cache) or not getattr(inner, "layers", None):
        return "the model keeps its state outside a cache that can be rolled back"
    if not is_from_a_library(inner.update):
        return f"{type(inner).__name__} updates itself in a way of its own, which may not be undone"
    if inner.offloading:
        return "the cache is offloaded"
    for layer in other_layers(cache):
        if "Quantized" in type(layer).__name__:
            return "the cache is quantised, and how it rounds depends on how many tokens a pass adds"
        if not getattr(layer, "is_croppable", False):
            return f"the cache's {type(layer).__name__} cannot be rolled back"
        # Its mask may slide over the padding by the pass and not by the token, long after the probe.
        if padded and getattr(layer, "is_sliding", False) and type(layer).__module__ != Cache.__module__:
            return f"the cache's {type(layer).__name__} has a window of its own kind, and the prompt is padded"
    return None


def window_of(layer: Any) -> int:
    """How many tokens a real layer lets a query see, itself included; 0 for all."""
    return int(layer.get_max_length()) if layer.is_sliding else 0


@dataclass(slots=True)
class Span:
    """Where the next pass stands. All layers read it."""

    shortest: int
    end: int
    slots: Tensor | None = None  # where a compiled pass writes, since an int would be compiled in

    def start(self, window: int) -> int:
        return max(0, self.shortest - window + 1) if window and self.slots is None else 0


class StoredLayer(DynamicLayer):
    """Its buffers hold the slots from `offset` on: a sliding layer has forgotten the earlier ones."""

    def __init__(self, real: Any, span: Span, capacity: int, fixed: bool) -> None:
        self.real, self.span, self.window = real, span, window_of(real)
        self.is_sliding, self.is_initialized = real.is_sliding, True
        self.dtype, self.device = real.keys.dtype, real.keys.device
        held = min(span.end, real.keys.shape[2])
        self.offset, self._entered = span.end - held, span.end
        self.buffers = [real.keys[:, :, :held], real.values[:, :, :held]]
        if fixed:  # One mask then fits every layer.
            self.buffers = [torch.nn.functional.pad(b, (0, 0, self.offset, capacity - span.end)) for b in self.buffers]
            self.offset = 0
            for buffer in self.buffers:
                torch._dynamo.mark_static_address(buffer)
        else:
            self.resize(capacity)

    def resize(self, capacity: int) -> None:
        held, old = self.span.end - self.offset, self.buffers
        self.buffers = [b.new_empty((*b.shape[:2], capacity - self.offset, b.shape[3])) for b in old]
        for new, buffer in zip(self.buffers, old):
            new[:, :, :held] = buffer[:, :, :held]
        if not isinstance(self.real, compat.STATIC_LAYERS):  # Let go of the real layer's copy.
            self.real.keys, self.real.values = (b[:, :, : self._entered - self.offset] for b in self.buffers)

    @property
    def keys(self) -> Tensor:
        return self.buffers[0][:, :, : self._end() - self.offset]

    @property
    def values(self) -> Tensor:
        return self.buffers[1][:, :, : self._end() - self.offset]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.span.slots is None and (recorder := tape.recording()):
            return recorder.update(self._update, key_states, value_states)
        return self._update(key_states, value_states)

    def _update(self, key_states: Tensor, value_states: Tensor) -> tuple[Tensor, Tensor]:
        (keys, values), span = self.buffers, self.span
        if span.slots is not None:
            return keys.index_copy_(2, span.slots, key_states), values.index_copy_(2, span.slots, value_states)
        start, end, width = span.start(self.window) - self.offset, span.end - self.offset, key_states.shape[2]
        keys.narrow(2, end, width).copy_(key_states)
        values.narrow(2, end, width).copy_(value_states)
        return keys.narrow(2, start, end + width - start), values.narrow(2, start, end + width - start)

    def get_seq_length(self) -> Any:
        return self._end() if self.span.slots is None else self.span.slots[0]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        start = self.span.start(self.window)
        return self._end() + query_length - start, start

    def _end(self) -> int:
        """The length, for a model that asks. What it does with the number cannot be replayed."""
        if self.span.slots is None and (recorder := tape.recording()):
            recorder.spoilt = True
        return self.span.end

    def hand_back(self, length: int) -> None:
        if length > self._entered:
            self.real.update(*(b[:, :, self._entered - self.offset : length - self.offset] for b in self.buffers))
        self.buffers = []


class Store:
    """Takes over `cache` until it is closed. With `fixed`, it never grows past `room` further slots."""

    def __init__(self, cache: Any, rows: int, room: int, native: bool, fixed: bool = False) -> None:
        self._layers, self._native = decoder_cache(cache).layers, native
        real = attention_layers(cache)
        length = int(next(iter(real.values())).get_seq_length()) if real else 0
        self.lengths = [length] * rows
        self.span = Span(length, length)
        self.capacity = _round_up(length + room, 256) if fixed else _round_up(length + min(room, 256), 64)
        self._stored = {i: StoredLayer(layer, self.span, self.capacity, fixed) for i, layer in real.items()}
        self._buffers: list[tuple[Tensor, int]] = []
        self._mover: slots.Mover | None = None
        self.pending: list[Move] = []  # Moves wait for the next pass, so as to share its one transfer.
        self._index_buffers()

    def open(self) -> None:
        for i, layer in self._stored.items():
            self._layers[i] = layer

    def prepare(self, width: int, moves: Tensor | None = None) -> None:
        """Get ready for a pass. `moves` is `pending` as [3, moves], if the caller has it on the device."""
        self._move(moves)
        self.span.shortest, self.span.end = min(self.lengths), max(self.lengths)
        if self.span.end + width > self.capacity:
            self.capacity = _round_up(self.span.end + width + min(self.span.end, 1024), 64)
            self._buffers, self._mover = [], None  # so that each old buffer goes as its new one comes
            for layer in self._stored.values():
                layer.resize(self.capacity)
            self._index_buffers()

    def keep(self, paths: Sequence[Sequence[int]]) -> None:
        """Keep these nodes of the last pass, for each row."""
        for row, path in enumerate(paths):
            moves = [(row, self.span.end + node, self.lengths[row] + i) for i, node in enumerate(path)]
            self.pending += [move for move in moves if move[1] != move[2]]
            self.lengths[row] += len(path)

    def close(self, length: int | None) -> None:
        """Put the real layers back, holding the first `length` tokens; with None, as they were."""
        for i, layer in self._stored.items():
            self._layers[i] = layer.real
        if length is not None:
            self._move(None)
            self._buffers, self._mover = [], None
            for layer in self._stored.values():
                layer.hand_back(length)

    def _index_buffers(self) -> None:
        self._buffers = [(buffer, layer.offset) for layer in self._stored.values() for buffer in layer.buffers]
        readable = self._native and self._buffers and slots.Mover.can_read(self._buffers)
        self._mover = slots.Mover(self._buffers) if readable else None

    def _move(self, moves: Tensor | None) -> None:
        pending, self.pending = self.pending, []
        try:
            if pending and self._mover:
                self._mover(pending)
            elif pending:
                moves = torch.tensor(pending, device="cpu").T if moves is None else moves
                for buffer, offset in self._buffers:
                    slots.move_reference(buffer, offset, moves)
        except BaseException:
            # Ctrl-C between two layers. Moving twice is not safe, so give up the tokens on the move.
            for row, _, target in pending:
                self.lengths[row] = min(self.lengths[row], target)
            raise


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step
