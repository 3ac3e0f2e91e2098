"""One class for each type of layer in a transformers cache: what it allows, and how it keeps an accepted path."""

import contextlib
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import Cache, DynamicLayer, cache_utils

from anpd.kernels import slots
from anpd.model import compat
from anpd.model.cache.checkpoint import Checkpoint
from anpd.model.replay import capture


@dataclass(slots=True)
class Extent:
    """Which slots the next pass reads and writes. All layers of a cache share one extent."""

    settled: int  # No row will be cut back to fewer slots than this.
    shortest: int  # the length of the shortest row
    end: int  # the length of the longest row, which is where the pass writes
    static_slots: Tensor | None = None  # With static shapes a pass writes here, since an int would be compiled in.
    lineage: Tensor | None = None  # the trees, as `kernels.recurrence` reads them
    offsets: Tensor | None = None  # what a model that takes no position ids is given as the cache's length

    def start(self, window: int) -> int:
        """The first slot that any node can see."""
        return max(0, self.shortest - window + 1) if window and self.static_slots is None else 0


class Slots:
    """Replaces the user's `real` layer for a segment. A pass appends to `buffers`, [rows, heads, slots, size]."""

    real: Any
    buffers: list[Tensor]
    offset: int  # the slot at which the buffers begin
    _extent: Extent
    _number: int  # the index of the first buffer among all the buffers of the cache

    @property
    def capacity(self) -> int:
        return self.offset + int(self.buffers[0].shape[2])

    def starts(self) -> tuple[int, ...]:
        """For each buffer, the first slot that the next pass reads."""
        raise NotImplementedError

    def append(self, buffer: int, new: Tensor) -> Tensor:
        """Write this pass's `new` slots into a buffer, and return all the slots of that buffer that the pass reads."""
        recorder, width = capture.capturing(), new.shape[2]
        with capture.unrecorded() if recorder else contextlib.nullcontext():
            start = self.starts()[buffer]
            visible = self.buffers[buffer].narrow(2, start - self.offset, self._extent.end + width - start)
        if recorder:
            recorder.slots_move(visible, self._number + buffer)
        if not recorder or not slots.append(visible, new):
            visible[:, :, -width:] = new
        return visible

    def get_seq_length(self) -> Any:
        if self._extent.offsets is not None:
            return self._extent.offsets
        if self._extent.static_slots is not None:
            return self._extent.static_slots[0]
        recorder = capture.capturing()
        return recorder.length() if recorder else self._extent.end

    def close(self) -> None:
        self.buffers = []

    def _reallocate(self, first: int, free: int) -> None:
        held, new = self._extent.end - first, []
        for old in self._between(first, self._extent.end):
            new.append(old.new_empty((*old.shape[:2], (held + free) // 16 * 16 + 16, old.shape[3])))
            new[-1][:, :, :held] = old
        self.buffers, self.offset = new, first

    def _between(self, start: int, end: int) -> list[Tensor]:
        return [buffer.narrow(2, start - self.offset, end - start) for buffer in self.buffers]


class FullLayer(Slots, DynamicLayer):
    """Keys and values for every token."""

    window = 0  # A query sees this many tokens, itself included. With 0 it sees all.
    last_slot: int | None = None  # the length at which the real layer is full, if it has one

    def __init__(self, real: Any) -> None:
        self.real, self.is_sliding, self.is_initialized = real, real.is_sliding, True
        self.dtype, self.device = real.keys.dtype, real.keys.device

    def open(self, extent: Extent, number: int, room: int, static: list[Tensor]) -> None:
        """`static` is empty, or the two buffers of an arena. Those begin at slot 0, so one mask fits every layer."""
        held = min(extent.end, self.real.keys.shape[2])
        self._extent, self._number, self._handed_back = extent, number, extent.end
        self.offset, self.buffers = extent.end - held, [self.real.keys[:, :, :held], self.real.values[:, :, :held]]
        for buffer, own in zip(static, self.buffers):
            buffer[:, :, self.offset : extent.end] = own
        if static:
            self.offset, self.buffers = 0, static
        else:
            self.grow(0, min(room, 256))

    def starts(self) -> tuple[int, ...]:
        return (self._extent.start(self.window),) * 2

    def grow(self, width: int, spare: int) -> None:
        """Make room for a pass of `width`, and about `spare` slots more."""
        self._reallocate(self.offset, width + spare)
        self._share()

    def _share(self) -> None:
        """Point the real layer at our buffers, so that its own copy of the keys and values is freed."""
        self.real.keys, self.real.values = self._between(self.offset, max(self._handed_back, self.offset))

    def hand_back(self, length: int) -> None:
        """Have the real layer hold the first `length` tokens."""
        if length > self._handed_back:
            self.real.update(*self._between(self._handed_back, length))
            self._handed_back = length

    # A model calls the methods below.

    @property
    def keys(self) -> Tensor:
        return self._between(self.offset, self._length())[0]

    @property
    def values(self) -> Tensor:
        return self._between(self.offset, self._length())[1]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if (at := self._extent.static_slots) is not None:
            return self.buffers[0].index_copy_(2, at, key_states), self.buffers[1].index_copy_(2, at, value_states)
        return self.append(0, key_states), self.append(1, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        start = self._extent.start(self.window)
        return self._length() + query_length - start, start

    def _length(self) -> int:
        if self._extent.static_slots is None and (recorder := capture.capturing()):
            recorder.refuse("the model uses the cache's length")
        return self._extent.end


class SlidingLayer(FullLayer):
    """Keys and values for a window of tokens. When its buffers are full, it drops what no row can see again."""

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.window = int(real.get_max_length())

    def grow(self, width: int, spare: int) -> None:
        if getattr(self.real, "record_past", False):  # The user will crop the layer, so nothing may be dropped.
            return super().grow(width, spare)
        self._reallocate(max(self.offset, self._extent.settled - self.window + 1), width + min(spare, self._spare()))
        self._share()

    def _spare(self) -> int:
        return max(32, self.window // 4)

    def hand_back(self, length: int) -> None:
        if getattr(self.real, "record_past", False):
            return super().hand_back(length)
        last = self._between(max(self.offset, length - self.window + 1), length)
        self.real.keys, self.real.values, self.real.cumulative_length = last[0].clone(), last[1].clone(), length


class StaticLayer(FullLayer):
    """The real layer's tensors are allocated once, and must stay as they are."""

    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.last_slot = real.max_cache_len

    def _share(self) -> None:
        pass


class StaticSlidingLayer(SlidingLayer):
    def grow(self, width: int, spare: int) -> None:
        self.hand_back(self._extent.settled)  # This must happen before the oldest slots are dropped.
        super().grow(width, spare)

    def _share(self) -> None:
        pass

    def hand_back(self, length: int) -> None:
        FullLayer.hand_back(self, length)


class RecurrentLayer:
    """A layer that can take a chain but not a tree, such as a recurrent state. The real layer rolls itself back."""

    def __init__(self, real: Any) -> None:
        self.real, self._name = real, type(real).__name__
        self.why_no_tree = f"the cache's {self._name} follows one sequence"
        self.last_slot = None if getattr(real, "is_sliding", False) else getattr(real, "max_cache_len", None)
        self._before: Checkpoint | None = None  # the layer before the last pass, until some of that pass is kept

    def why_no_chain(self, padded: bool) -> str | None:
        if not getattr(self.real, "is_croppable", False):
            return f"the cache's {self._name} cannot be rolled back"
        # Such a layer's mask may move past the padding once a pass and not once a token, which a short probe misses.
        if padded and getattr(self.real, "is_sliding", False) and type(self.real).__module__ != Cache.__module__:
            return f"the cache's {self._name} has an unusual window, and the prompt is padded"
        return None

    def prepare(self, width: int) -> None:
        compat.record_past(self.real, width)
        self._before, self._width = Checkpoint(self.real), width

    def keep(self, tokens: int) -> None:
        if tokens:
            self._before = None
            self.real.crop(tokens - self._width)
        self.undo()

    def undo(self) -> None:
        """Forget a pass of which nothing was kept, however far it got. Not every layer can crop a whole pass."""
        if self._before:
            self._before.restore()
            self._before = None

    def close(self) -> None:
        self.undo()
        compat.stop_recording(self.real)


class QuantizedLayer(RecurrentLayer):
    def why_no_chain(self, padded: bool) -> str | None:
        return "the cache is quantised, and how it rounds depends on how many tokens a pass adds"


# A layer is looked up by its exact type, since a subclass may hold more than keys and values.
ATTENTION_LAYERS: dict[type, type[FullLayer]] = {
    cache_utils.DynamicLayer: FullLayer,
    cache_utils.DynamicSlidingWindowLayer: SlidingLayer,
    cache_utils.StaticLayer: StaticLayer,
    cache_utils.StaticSlidingWindowLayer: StaticSlidingLayer,
}


def other_layer(real: Any) -> RecurrentLayer | None:
    """The wrapper for a layer that is not in ATTENTION_LAYERS. It is None for those layers, and for an empty one."""
    if type(real) in ATTENTION_LAYERS or isinstance(real, compat.EMPTY_LAYERS):
        return None
    return QuantizedLayer(real) if isinstance(real, compat.QUANTIZED_LAYERS) else RecurrentLayer(real)
