"""Trees through short convolutions and gated delta layers.

A recurrent state for each node would be large. So a `StateLayer` keeps each token's inputs in slots, which are moved
and dropped just as keys and values are. It updates its state with those inputs only once the tokens are settled.
"""

from typing import Any

import torch
from torch import Tensor

from anpd.kernels import recurrence
from anpd.model import compat
from anpd.model.cache.layers import Extent, Slots

# The state may lag this many settled tokens behind. Stepping through a few again is cheaper than saving the state.
_LAG = 6
_SPARE = 64  # A buffer grows by this many slots.
CONVOLUTION, DELTA_RULE = "convolution", "delta rule"  # the operations that can read a `StateLayer`


class StateLayer(Slots, compat.STATE_LAYER):
    """Takes the place of a real layer that holds a convolution's last inputs, and perhaps a delta rule's state."""

    record_past = False

    def __init__(self, real: Any) -> None:
        self.real, self.has_previous_state = real, real.has_previous_state
        self.state: Tensor | None = real.recurrent_states[0]
        # The model passes this entry to the delta rule as its state. Our delta rule needs the whole layer, and any
        # other code raises an error on it, which the probe catches.
        self.recurrent_states = {0: None if self.state is None else self}

    @staticmethod
    def needs(real: Any) -> set[str] | None:
        """The operations that must be fused for this layer to take trees, or None if it never can."""
        if type(real) is not compat.STATE_LAYER or len(real.conv_states) != 1 or real.conv_states[0] is None:
            return None
        state = real.recurrent_states[0]
        return {CONVOLUTION} if state is None else {CONVOLUTION, DELTA_RULE} if state.dim() == 4 else None

    def open(self, extent: Extent, number: int, room: int, on_kernel: bool) -> None:
        window = self.real.conv_states[0]  # [rows, channels, tokens]
        self._extent, self._number, self._on_kernel = extent, number, on_kernel
        self._taken = self._handed_back = extent.end  # The state holds the tokens before this slot.
        self._reach = window.shape[2]
        self.offset, self.buffers = extent.end - self._reach, [window.transpose(1, 2)[:, None]]
        if self.state is not None:
            rows, heads, depth, columns = self.state.shape
            self.buffers.append(window.new_zeros((rows, heads, self._reach, depth + columns + 2), dtype=torch.float32))
        self.grow(0, room)

    def starts(self) -> tuple[int, ...]:
        return (self._taken - self._reach, self._taken)[: len(self.buffers)]

    def grow(self, width: int, spare: int) -> None:
        self._reallocate(self._taken - self._reach, width + min(spare, _SPARE))

    @property
    def lags(self) -> bool:
        return self._extent.settled - self._taken > _LAG

    def hand_back(self, length: int) -> None:
        self.take(length)
        self.real.conv_states[0].copy_(self._between(length - self._reach, length)[0][:, 0].transpose(1, 2))
        compat.count_tokens(self.real, length - self._handed_back)

    def close(self) -> None:
        self.buffers, self.recurrent_states = [], {}

    def take(self, length: int) -> None:
        """Update the state with the tokens up to `length`, which must be settled."""
        if self.state is not None and length > self._taken:
            slots = self._between(self._taken, length)[1]
            if not (self._on_kernel and recurrence.advance(self.state, slots)):
                recurrence.advance_reference(self.state, slots)
        self._taken = length

    def lineage(self) -> Tensor:
        assert self._extent.lineage is not None
        return self._extent.lineage.to(self.buffers[0].device)

    def update_recurrent_state(self, state: Any, *args: Any, **kwargs: Any) -> None:
        if state is not self:
            raise TypeError("only the delta rule's state can take a tree")
