"""Fusions for linear layers, RMS norms and gated MLPs.

A norm or an MLP is recognised by tracing: it must make the same torch operations, with the same constants, as the
kernel's reference.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from anpd.kernels import linear, rowwise
from anpd.model.patch import formats
from anpd.model.patch.site import Fused, Site, has_hooks
from anpd.model.patch.trace import Trace, constants


def _is_linear(module: Any) -> bool:
    return type(module) is nn.Linear and module._parameters.keys() >= {"weight", "bias"}


def linear_layer(site: Site) -> Fused | None:
    context, parameters = site.context, site.module._parameters
    if not _is_linear(site.module):
        return None
    if context.weights(parameters["weight"]) is None:
        context.unread.add(type(parameters["weight"]).__name__)
        return None
    context.on_kernels += 1
    if formats.is_scattered(parameters["weight"]):
        context.unread.add(formats.SCATTERED)

    def forward(input: Tensor) -> Tensor | None:
        if input.dim() > 1 and context.leaves_to_torch(input.shape[-2]):
            return None
        weights = context.weights(parameters["weight"])
        return weights and weights.linear(input, parameters["bias"])

    return forward


def rms_norm(site: Site) -> Fused | None:
    module, weight = site.module, site.module._parameters.get("weight")
    if weight is None or weight.dim() != 1 or len(module._parameters) > 1 or module._modules:
        return None
    if (found := _traced(site, _trace_norm)) is None:
        return None

    def forward(*args: Tensor, **kwargs: Tensor) -> Tensor | None:
        return rowwise.rms_norm(args[0], module.weight, *found) if len(args) == 1 and not kwargs else None

    return forward


def _trace_norm(module: Any, dtype: torch.dtype) -> tuple[float, int] | None:
    """The norm's epsilon and style."""
    x, weight = torch.ones((1, 2, 6), dtype=dtype, device="cpu"), torch.ones(6, dtype=dtype, device="cpu")
    trace = Trace({"x": x, "weight": weight})
    found = trace.of(lambda: type(module).forward(_with_parts(module, weight=weight), x))
    for match in itertools.product(constants(found), rowwise.NORM_STYLES):
        if found == trace.of(functools.partial(rowwise.rms_norm_reference, x, weight, *match)):
            return match
    return None


def gated_mlp(site: Site) -> Fused | None:
    context, children = site.context, site.module._modules
    parts = children.values()
    if not (3 <= len(parts) <= 5 and sum(map(_is_linear, parts)) == 3) or any(p and p._modules for p in parts):
        return None
    if (found := _traced(site, _trace_gated_mlp)) is None:
        return None
    gate, up, down, activation = found
    bypassed = [part for name, part in children.items() if part and name != down]  # Their hooks would not fire.
    layers = children[gate]._parameters, children[up]._parameters

    def forward(*args: Tensor, **kwargs: Tensor) -> Tensor | None:
        if len(args) != 1 or kwargs or args[0].dim() < 2 or context.leaves_to_torch(args[0].shape[-2]):
            return None
        if any(map(has_hooks, bypassed)) or any(layer["bias"] is not None for layer in layers):
            return None
        first, second = (context.weights(layer["weight"]) for layer in layers)
        inner = first and second and first.gated(args[0], second, activation)
        return None if inner is None else getattr(site.copy, down)(inner)

    return forward


def _trace_gated_mlp(module: Any, dtype: torch.dtype) -> tuple[str, str, str, int] | None:
    """The names of the gate, up and down layers, and the activation."""
    layers = {name: part for name, part in module.named_children() if _is_linear(part)}
    x = torch.ones((1, 2, 6), dtype=dtype, device="cpu")
    trace = Trace({"x": x})
    parts = {name: functools.partial(type(part).forward, part) for name, part in module.named_children()}
    parts |= {name: functools.partial(trace.opaque, name, outputs=6) for name in layers}
    found = trace.of(lambda: type(module).forward(_with_parts(module, **parts), x))

    def reference(gate: str, up: str, down: str, activation: int) -> Tensor:
        return parts[down](linear.ACTIVATIONS[activation](parts[gate](x)) * parts[up](x))

    for (gate, up, down), activation in itertools.product(itertools.permutations(layers), linear.ACTIVATIONS):
        if found is not None and found == trace.of(functools.partial(reference, gate, up, down, activation)):
            return gate, up, down, activation
    return None


def _traced(site: Site, trace: Callable[[Any, torch.dtype], Any]) -> Any:
    """What `trace` finds in the module, which is traced once for all modules with the same code and settings."""
    context, parts = site.context, {"": site.module} | dict(site.module.named_children())
    if not all(context.runs_library_code(part) and "forward" not in vars(part) for part in parts.values()):
        return None
    code = trace, *(context.code_of(type(part)).identity for part in parts.values())
    settings = tuple((name, site._replace(module=part).attributes) for name, part in parts.items())
    return context.remembered(lambda: trace(site.module, context.kernels.dtype), subject=code, settings=settings)


def _with_parts(module: nn.Module, **parts: Any) -> Any:
    """A shallow copy of the module in which some attributes are replaced."""
    shell = object.__new__(type(module))
    vars(shell).update(vars(module), **parts)
    return shell
