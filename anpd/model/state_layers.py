"""Trees through short convolutions and gated delta layers.

A state for each node would be large. So such a layer keeps each token's inputs in slots, which are moved and dropped
just as keys and values are, and takes them into its state only once they are final.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from anpd.kernels import recurrence
from anpd.kernels.selection import Kernels
from anpd.model import compat
from anpd.model.cache_layers import Extent, Slots

_LAG = 6  # final tokens that may wait. Every pass steps through them again, which is cheaper than saving the state.
_SPARE = 64  # slots


class StateLayer(Slots, compat.STATE_LAYER):
    """Takes the place of a real layer that holds a convolution's last inputs, and perhaps a delta rule's state."""

    record_past = False

    def __init__(self, real: Any) -> None:
        self.real, self.has_previous_state = real, real.has_previous_state
        self.state: Tensor | None = real.recurrent_states[0]
        # The model hands its state on to the delta rule, and ours needs this layer. Other code would raise.
        self.recurrent_states = {0: None if self.state is None else self}

    @staticmethod
    def needs(real: Any) -> set[Callable[..., Any]] | None:
        """Which of our functions the model must call for this layer to take trees; None if it never can."""
        if type(real) is not compat.STATE_LAYER or len(real.conv_states) != 1 or real.conv_states[0] is None:
            return None
        state = real.recurrent_states[0]
        return {convolve} if state is None else {convolve, delta_rule} if state.dim() == 4 else None

    def open(self, extent: Extent, number: int, room: int, native: bool) -> None:
        window = self.real.conv_states[0]  # [rows, channels, tokens]
        self._extent, self._number, self._native = extent, number, native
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
        """Bring the state up to `length`, which must be final."""
        if self.state is not None and length > self._taken:
            slots = self._between(self._taken, length)[1]
            if not (self._native and recurrence.advance(self.state, slots)):
                recurrence.advance_reference(self.state, slots)
        self._taken = length

    def lineage(self) -> Tensor:
        assert self._extent.lineage is not None
        return self._extent.lineage.to(self.buffers[0].device)

    def update_recurrent_state(self, state: Any, *args: Any, **kwargs: Any) -> None:
        if state is not self:
            raise TypeError("a state that is not the delta rule's follows one sequence")


def convolve(
    kernels: Kernels,
    theirs: Any,
    conv1d: Any,
    x: Tensor,
    cache: Any,
    layer_idx: int,
    activation: Any = None,
    **kwargs: Any,
) -> Tensor:
    layer = None if cache is None else cache.layers[layer_idx]
    if not isinstance(layer, StateLayer):
        return theirs(conv1d, x, cache, layer_idx, activation, **kwargs)
    slots = layer.append(0, x.transpose(1, 2)[:, None].contiguous())
    operands = slots, layer.lineage(), conv1d.weight[:, 0].T.contiguous(), conv1d.bias
    out = recurrence.convolve(*operands) if kernels.check("recurrence") else None
    out = recurrence.convolve_reference(*operands) if out is None else out
    return (out if activation is None else ACT2FN[activation](out)).transpose(1, 2)


def delta_rule(
    kernels: Kernels, theirs: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """The operands are [rows, width, heads, size], and `g` and `beta` [rows, width, heads]."""
    layer = kwargs.get("initial_state")
    if not isinstance(layer, StateLayer):
        return theirs(query, key, value, *args, **kwargs)

    def prepared(x: Tensor) -> Tensor:
        x = x.float().contiguous()
        x = x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) if kwargs.get("use_qk_l2norm_in_kernel") else x
        return x[:, :, :, None].expand(-1, -1, -1, value.shape[2] // x.shape[2], -1).flatten(2, 3)

    gates = kwargs["g"].float().exp()[..., None], kwargs["beta"][..., None]
    slots = layer.append(
        1, torch.cat((prepared(key), value.float(), gates[0], gates[1].float()), dim=-1).transpose(1, 2)
    )
    operands: Any = layer.state, slots, layer.lineage(), (prepared(query) / query.shape[-1] ** 0.5).contiguous()
    out = recurrence.scan(*operands) if kernels.check("recurrence") else None
    return (recurrence.scan_reference(*operands) if out is None else out).to(query.dtype), layer


# By the names under which transformers' families call them. The probe shows whether they mean the same.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": convolve,
    "torch_chunk_gated_delta_rule": delta_rule,
    "torch_recurrent_gated_delta_rule": delta_rule,
}
