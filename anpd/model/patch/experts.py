"""The fusion for a mixture's experts, in every family that follows transformers' shared interface for them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anpd.kernels.launch import readable
from anpd.kernels.selection import Kernels
from anpd.model.code import is_from_a_library
from anpd.model.packed import PackedTensor
from anpd.model.patch import formats
from anpd.model.patch.site import Fused, Site, has_hooks
from anpd.model.replay import capture

_SAME_RESULT = (None, "auto", "eager", "grouped_mm", "batched_mm")  # transformers' equivalent implementations
_TOKENS = 1024  # A longer prompt is mixed in parts, as each token's results are held once for each of its experts.


def experts(site: Site) -> Fused | None:
    context, module = site.context, site.module
    if not has_stacked_weights(module):
        return None
    context.has_experts, check = True, functools.partial(_agrees, module, context.kernels)
    if not context.remembered(check, subject=site.code.functions, settings=site.attributes):
        return None
    if any(formats.is_scattered(weight) for weight, _ in matrices(module)):
        context.unread.add(formats.SCATTERED)

    def forward(*args: Tensor, **kwargs: Tensor) -> Tensor | None:
        names = list(inspect.signature(type(module).forward).parameters)[1 + len(args) :] if kwargs else ()
        if len(args) + len(kwargs) != 3 or kwargs.keys() != set(names) or any(map(has_hooks, module.children())):
            return None
        return _mix(module, context.weights, *args, *(kwargs[name] for name in names))

    return forward


def has_stacked_weights(module: Any) -> bool:
    """Whether the module holds all its experts' weights in the 3-D tensors of the shared interface."""
    settings = vars(module)
    if "is_transposed" not in settings or settings.get("_is_expert_parallel") or "_apply_gate" in settings:
        return False
    names = {"down_proj", "gate_up_proj" if settings.get("has_gate", True) else "up_proj"}
    stock = module.config._experts_implementation in _SAME_RESULT and is_from_a_library(type(module)._apply_gate)
    return stock and names <= module._parameters.keys() and all(module._parameters[name].dim() == 3 for name in names)


def matrices(module: Any) -> list[tuple[Tensor, Tensor | None]]:
    """The first and the second product's weights, as [experts, outputs, inputs], with their biases."""
    found = []
    for name in ("gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"):
        with capture.unrecorded():
            weight = getattr(module, name).mT if module.is_transposed else getattr(module, name)
        found.append((weight, getattr(module, f"{name}_bias") if module.has_bias else None))
    return found


def _mix(module: Any, weights_of: Callable[[Tensor], Any], x: Tensor, ids: Tensor, shares: Tensor) -> Tensor | None:
    """Run each token through its experts, `ids` [tokens, chosen], and add the results, weighted by `shares`."""
    if x.dim() == 2 and len(x) == len(ids) == len(shares) > _TOKENS:
        out = torch.empty_like(x)
        for target, *part in zip(*(tensor.chunk(-(-len(x) // _TOKENS)) for tensor in (out, x, ids, shares))):
            if (mixed := _mix(module, weights_of, *part)) is None or mixed.shape != target.shape:
                return None
            target.copy_(mixed)
        return out
    (up, up_bias), (down, down_bias) = ((weights_of(weight), bias) for weight, bias in matrices(module))
    if not (up and down) or x.dim() != 2 or ids.shape != shares.shape or (inner := up.linear(x, ids, up_bias)) is None:
        return None
    inner = module._apply_gate(inner) if getattr(module, "has_gate", True) else module.act_fn(inner)
    if (rows := down.linear(inner, ids, down_bias)) is None:
        return None
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, ids.flatten())
    return (rows.view(*ids.shape, -1) * shares.contiguous()[..., None]).sum(1).to(x.dtype)


def _agrees(module: Any, kernels: Kernels) -> bool:
    """Whether `_mix` gives what the module's own code does, on two sample tokens."""
    up, generator = matrices(module)[0][0], torch.Generator().manual_seed(0)
    if not (readable(up, kernels.dtype) or type(up) is PackedTensor):
        return False
    x = torch.randn((2, up.shape[2]), generator=generator, device="cpu").to(up.dtype)
    routing = torch.tensor([[0, len(up) - 1], [len(up) - 1, 0]], device="cpu"), x.new_tensor([[0.75, 0.25]] * 2)
    try:
        ours = _mix(module, functools.partial(formats.weights_of, kernels=kernels), x, *routing)
        theirs = type(module).forward(module, x, *routing).float()
    except (RuntimeError, TypeError, IndexError, AttributeError):
        return False
    tolerance = max(0.01 if type(up) is PackedTensor else 1e-4, 8 * torch.finfo(x.dtype).eps)
    return ours is not None and ours.shape == theirs.shape and bool((ours - theirs).norm() <= tolerance * theirs.norm())
