"""Fusions for short convolutions and the gated delta rule.

In a tree pass the cache layer is a `StateLayer`, which only these functions can read. In a lowered pass, such as the
prefill, it is the user's own layer, and these functions take its tokens as a chain so that they round as in a tree.
They are found by the names that transformers' families use, and the probe shows whether they mean the same.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from anpd.kernels import recurrence
from anpd.model import compat
from anpd.model.cache.state_layer import CONVOLUTION, DELTA_RULE, StateLayer
from anpd.model.patch.site import Fused, Site
from anpd.model.replay import lowering


def convolution(site: Site) -> Fused:
    kernels = site.context.kernels
    kernels.check("recurrence")  # This compiles the kernel now, and not in the middle of a pass.
    site.context.fused.add(CONVOLUTION)

    def convolve(conv1d: Any, x: Tensor, cache: Any, layer_idx: int, activation: Any = None, **kwargs: Any) -> Any:
        layer, (rows, _, width) = None if cache is None else cache.layers[layer_idx], x.shape
        if isinstance(layer, StateLayer):
            slots, lineage = layer.append(0, x.transpose(1, 2)[:, None].contiguous()), layer.lineage()
        elif lowering.wants_kernel() and type(layer) is compat.STATE_LAYER and not kwargs.get("state_idx"):
            inputs = cache.update_conv_state(x, layer_idx, conv_kernel_size=conv1d.kernel_size[0])
            slots = F.pad(inputs.transpose(1, 2), (0, 0, conv1d.kernel_size[0], 0))[:, None].contiguous()
            lineage = (torch.arange(width, device=x.device) - 1).repeat(rows, 1)
        else:
            return None
        operands = slots, lineage, conv1d.weight[:, 0].T.contiguous(), conv1d.bias
        out = recurrence.convolve(*operands) if kernels.check("recurrence") else None
        out = recurrence.convolve_reference(*operands) if out is None else out
        return (out if activation is None else ACT2FN[activation](out)).transpose(1, 2)

    return convolve


def delta_rule(site: Site) -> Fused:
    kernels = site.context.kernels
    site.context.fused.add(DELTA_RULE)

    def scan(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Any] | None:
        """The operands are [rows, width, heads, size], and the keywords `g` and `beta` are [rows, width, heads]."""
        state, (rows, _, heads, size) = kwargs.get("initial_state"), value.shape
        if not (
            isinstance(state, StateLayer) or (lowering.wants_kernel() and kernels.check("recurrence") and not args)
        ):
            return None

        def prepared(x: Tensor) -> Tensor:
            x = x.float().contiguous()
            x = x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) if kwargs.get("use_qk_l2norm_in_kernel") else x
            return x[:, :, :, None].expand(-1, -1, -1, heads // x.shape[2], -1).flatten(2, 3)

        gates = kwargs["g"].float().exp()[..., None], kwargs["beta"][..., None].float()
        slots = torch.cat((prepared(key), value.float(), *gates), dim=-1).transpose(1, 2)
        queries = (prepared(query) / query.shape[-1] ** 0.5).contiguous()
        if isinstance(state, StateLayer):
            operands: Any = state.state, state.append(1, slots), state.lineage(), queries
            out = recurrence.scan(*operands) if kernels.check("recurrence") else None
            out = recurrence.scan_reference(*operands) if out is None else out
        else:
            state = slots.new_zeros((rows, heads, key.shape[-1], size)) if state is None else state.clone()
            out = recurrence.scan(state, slots, None, queries)
        return None if out is None else (out.to(query.dtype), state)

    return scan
