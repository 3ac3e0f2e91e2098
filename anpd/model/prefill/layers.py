"""A call's KV cache while a prompt is read in chunks, and the ways between that cache and the prompt cache's runs."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import DynamicCache, DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer

from anpd.model import compat
from anpd.model.cache.checkpoint import tensors_in
from anpd.model.prefill.prefix_tree import RecurrentState, Run, Tensors, between

_ATTENTION = (DynamicLayer, DynamicSlidingWindowLayer)


def why_not_kept(cache: Any, is_batch: bool) -> str | None:
    """Why the prompt cache cannot hold what this empty cache will. One row with padding counts as a batch."""
    if type(cache) is not DynamicCache or cache.offloading or not cache.layers:
        if compat.is_chosen_by_setting(cache):
            return "the call's KV cache is static, quantised or offloaded; pass cache_implementation=None"
        return "the model keeps its state in a way of its own"
    for layer in cache.layers:
        cls = type(layer)
        is_recurrent = isinstance(layer, compat.RECURRENT_LAYERS) and cls.__module__ == DynamicCache.__module__
        if not (cls in _ATTENTION or is_recurrent or isinstance(layer, compat.EMPTY_LAYERS)):
            return f"the model keeps its state in a {cls.__name__}"
        if is_recurrent and is_batch and cls is not compat.STATE_LAYER:
            return f"the rows of a {cls.__name__} cannot be taken apart; pass one prompt a call"
    return None


def reach_of(cache: Any) -> int:
    """How many earlier tokens the cache's widest sliding window sees. With no windows this is 0."""
    return max((_reach(layer) for layer in _attention(cache).values() if layer.is_sliding), default=0)


def is_recurrent(cache: Any) -> bool:
    return bool(_recurrent(cache))


def runs_of(cache: Any, row: int, pad: int, end: int, rows: int, lasting: bool = True) -> list[Run]:
    """A row's text in `cache`, between its padding and the slot `end`. Keys and values are views.

    Recurrent layers are copied as a checkpoint, so with those `end` must be the last slot.
    """
    layers = {index: layer for index, layer in _attention(cache).items() if layer.is_initialized}
    starts = {index: layer.get_seq_length() - layer.keys.shape[2] for index, layer in layers.items()}
    first = min(max([pad, *starts.values()]), end)  # The windows have dropped the tokens before this slot.

    def tensors(start: int, end: int, sliding: bool) -> Tensors:
        return {
            (index, part): x[row, :, start - starts[index] : end - starts[index]]
            for index, layer in layers.items()
            if layer.is_sliding == sliding
            for part, x in enumerate((layer.keys, layer.values))
        }

    state = None
    if recurrent := _recurrent(cache):
        own = _mapped(recurrent, lambda x: (x[row : row + 1] if x.dim() and rows > 1 else x).clone())
        for layer in own.values():
            compat.count_tokens(layer, -pad)
        state = RecurrentState(own, sum(x.nbytes for x in tensors_in(own)), lasting)
    runs = (
        Run(0, first - pad, tensors(pad, first, False), None, state if first == end else None),
        Run(first - pad, end - pad, tensors(first, end, False), tensors(first, end, True), state),
    )
    return [run for run in runs if run.end > run.start]


class PromptLayers:
    """Puts layers with room for `slots` tokens into an empty `cache`, so that no chunk copies the earlier ones.

    The cache then counts as holding `start` tokens, which `fill` must provide for every row that is not padding there.
    """

    def __init__(self, cache: Any, pads: list[int], slots: int, start: int) -> None:
        self._cache, self._pads, self._start, self._has_states = cache, pads, start, False
        self._window_start = max(0, start - reach_of(cache))
        self._layers = {
            index: _PromptLayer(real, pads, self._window_start if real.is_sliding else 0, start, slots)
            for index, real in _attention(cache).items()
        }
        for index, layer in self._layers.items():
            cache.layers[index] = layer

    def fill(self, row: int, runs: list[Run]) -> None:
        """Copy in a row's text, which follows its padding and ends at `start`."""
        pad, rows = self._pads[row], len(self._pads)
        for run in runs:
            self._write(row, pad + run.start, run.full)
        for run in between(runs, self._window_start - pad, self._start):
            assert run.window is not None
            self._write(row, pad + run.start, run.window)
        if (state := runs[-1].state) is None:
            return
        if not self._has_states:  # A row that is all padding so far keeps a state of zeros.
            self._has_states = True
            whole = _mapped(
                state.layers, lambda x: x.new_zeros((rows, *x.shape[1:])) if x.dim() and rows > 1 else x.clone()
            )
            for index, layer in whole.items():
                compat.count_tokens(layer, pad)
                self._cache.layers[index] = layer
        if rows > 1:
            for target, own in zip(tensors_in(_recurrent(self._cache)), tensors_in(state.layers), strict=True):
                if own.dim():
                    target[row] = own[0]

    def close(self) -> None:
        """Put the cache's own layers back, with all that was read."""
        for index, layer in self._layers.items():
            self._cache.layers[index] = layer.hand_back()

    def _write(self, row: int, slot: int, tensors: Tensors) -> None:
        for (index, part), x in tensors.items():
            layer = self._layers[index]
            layer.buffer(part, x)[row].narrow(1, slot - layer.first, x.shape[1]).copy_(x)


class _PromptLayer(DynamicLayer):
    """Holds the slots from `first` on. A sliding window shows the model fewer, but drops none."""

    def __init__(self, real: Any, pads: list[int], first: int, length: int, slots: int) -> None:
        self.real, self.is_sliding, self.first = real, real.is_sliding, first
        self._pads, self._length, self._slots = pads, length, slots
        self._buffers: dict[int, Tensor] = {}  # A layer that reads another's keys and values never has any.

    def buffer(self, part: int, like: Tensor) -> Tensor:
        if part not in self._buffers:
            shape = len(self._pads), like.shape[-3], self._slots - self.first, like.shape[-1]
            self._buffers[part] = like.new_empty(shape)
            self.dtype, self.device = like.dtype, like.device
            for row, pad in enumerate(self._pads):  # torch's attention would let a NaN in the padding through its mask.
                self._buffers[part][row, :, : max(0, pad - self.first)] = 0
        return self._buffers[part]

    def hand_back(self) -> Any:
        if self.is_initialized:
            self.real.lazy_initialization(self.keys, self.values)
            self.real.keys, self.real.values = self._from(self._visible())
            if self.is_sliding:
                self.real.cumulative_length = self._length
        return self.real

    def _visible(self) -> int:
        """The first slot that the next token sees."""
        return max(0, self._length - _reach(self)) if self.is_sliding else 0

    def _from(self, start: int) -> tuple[Tensor, Tensor]:
        keys, values = (self._buffers[part].narrow(2, start - self.first, self._length - start) for part in (0, 1))
        return keys, values

    # A model calls the methods below.

    @property
    def is_initialized(self) -> bool:
        return bool(self._buffers)

    @property
    def keys(self) -> Tensor:
        return self._from(self.first)[0]

    @property
    def values(self) -> Tensor:
        return self._from(self.first)[1]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        visible, count = self._visible(), key_states.shape[2]
        for part, new in enumerate((key_states, value_states)):
            self.buffer(part, new).narrow(2, self._length - self.first, count).copy_(new)
        self._length += count
        return self._from(visible)

    def get_seq_length(self) -> int:
        return self._length if self._buffers else 0

    def get_max_length(self) -> int:
        return int(self.real.get_max_length())

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        start = self._visible() if self._buffers else 0
        return self.get_seq_length() + query_length - start, start


def _reach(layer: Any) -> int:
    return int(layer.get_max_length()) - 1


def _attention(cache: Any) -> dict[int, Any]:
    return {index: layer for index, layer in enumerate(cache.layers) if type(layer) in (*_ATTENTION, _PromptLayer)}


def _recurrent(cache: Any) -> dict[int, Any]:
    return {index: layer for index, layer in enumerate(cache.layers) if isinstance(layer, compat.RECURRENT_LAYERS)}


def _mapped(layers: dict[int, Any], change: Callable[[Tensor], Tensor]) -> dict[int, Any]:
    """A copy of the layers, in which `change` has replaced each tensor."""
    return copy.deepcopy(layers, {id(x): change(x) for x in tensors_in(layers)})
