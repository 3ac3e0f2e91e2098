"""The table of operations: which modules our kernels can run, and how to recognise them.

No entry names a family. A module is an operation if it is traced to make the same torch operations, with the
same constants, as the kernel's reference. Whatever a kernel declines goes to the model's own code.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anpd.kernels import linear, rowwise
from anpd.kernels.selection import Kernels
from anpd.model import expert_ops, formats, function_ops
from anpd.model.code import Code
from anpd.model.fingerprint import Fingerprinter
from anpd.model.patch import Forward, has_hooks
from anpd.model.runner import ModelRunner
from anpd.model.trace import Trace, constants

LONG_PREFILL = 96  # positions. Up to so many stay on our kernels, so asking for more logits changes no rounding.


class Ops:
    """Gives each module of a patched model its forward. `weights` can put other weights in a layer's place."""

    def __init__(self, model: Any, kernels: Kernels, weights: Callable[[Tensor], Any] | None = None) -> None:
        self.kernels, self.dtype = kernels, model.dtype
        self.weights = weights or functools.partial(formats.weights_of, kernels=kernels)
        self.code_of: Callable[[type], Code] = functools.cache(Code.of)
        self.prefilling = False
        self.unread: set[str] = set()  # formats of weights that no kernel reads
        self.on_trees: set[Any] = set()  # the functions of `state_layers` that the model calls
        self.has_experts = False
        self.on_kernels = self.in_torch = 0  # matrices
        self._matches, self._fingerprinter = ModelRunner.of(model).matches, Fingerprinter()
        self._forwards: dict[type, Any] = {}

    def forward_for(self, module: Any, copy: Any) -> Forward | None:
        kind = type(module)
        if self.kernels.native and self.runs_library_code(module):
            for op in TABLE:
                if op.kernel in self.kernels and op.may_be(module) and (found := self._match(op, module)) is not None:
                    return op.forward(self, module, copy, *found)
        self.in_torch += any(weight is not None and weight.dim() > 1 for weight in module._parameters.values())
        if kind not in self._forwards:
            self._forwards[kind] = function_ops.forward_for(kind, self)
        forward = self._forwards[kind]
        return forward and MethodType(forward, copy)

    def close(self) -> None:
        self._forwards.clear()  # They refer back to this object.

    def runs_library_code(self, module: nn.Module) -> bool:
        return self.code_of(type(module)).runs_library_code_for(module)

    def leaves_to_torch(self, positions: int) -> bool:
        return self.prefilling and self.kernels.torch_prefills and positions > LONG_PREFILL

    def remembered(self, key: Hashable, recognise: Callable[[], Any]) -> Any:
        if (key, self.dtype) not in self._matches:
            self._matches[key, self.dtype] = recognise()
        return self._matches[key, self.dtype]

    def _match(self, op: "Op", module: nn.Module) -> tuple[Any, ...] | None:
        if op.recognise is None:
            return ()
        parts = {"": module} | dict(module.named_children())
        if not all(self.runs_library_code(part) and "forward" not in vars(part) for part in parts.values()):
            return None
        summary = self._fingerprinter
        key = tuple(
            (name, summary.of_code(self.code_of(type(part))), summary.of_attributes(part, tensors=False))
            for name, part in parts.items()
        )
        return self.remembered((op.recognise, key), lambda: op.recognise(module, self.dtype))  # type: ignore[misc]


class Op(NamedTuple):
    kernel: str  # its name in `kernels.checks.CHECKS`, which compares it with its torch reference
    may_be: Callable[[Any], bool]  # a quick first look at a module
    recognise: Callable[[Any, torch.dtype], tuple[Any, ...] | None] | None  # its constants, by tracing; or None
    forward: Callable[..., Forward | None]  # from (ops, module, the module's copy, *constants)


def _is_linear(module: Any) -> bool:
    return type(module) is nn.Linear and module._parameters.keys() >= {"weight", "bias"}


def _linear(ops: Ops, module: Any, copy: Any) -> Forward | None:
    parameters = module._parameters
    if ops.weights(parameters["weight"]) is None:
        ops.unread.add(type(parameters["weight"]).__name__)
        ops.in_torch += 1
        return None
    ops.on_kernels += 1

    def forward(input: Tensor) -> Tensor:
        weights = (
            None if input.dim() > 1 and ops.leaves_to_torch(input.shape[-2]) else ops.weights(parameters["weight"])
        )
        out = weights and weights.linear(input, parameters["bias"])
        return F.linear(input, parameters["weight"], parameters["bias"]) if out is None else out

    return forward


def _may_be_norm(module: Any) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.dim() == 1 and len(module._parameters) == 1 and not module._modules


def _recognise_norm(module: Any, dtype: torch.dtype) -> tuple[float, int] | None:
    x, weight = torch.ones((1, 2, 6), dtype=dtype, device="cpu"), torch.ones(6, dtype=dtype, device="cpu")
    trace = Trace({"x": x, "weight": weight})
    found = trace.of(lambda: type(module).forward(_with_parts(module, weight=weight), x))
    for match in itertools.product(constants(found), rowwise.NORM_STYLES):
        if found == trace.of(functools.partial(rowwise.rms_norm_reference, x, weight, *match)):
            return match
    return None


def _norm(ops: Ops, module: Any, copy: Any, epsilon: float, style: int) -> Forward:
    def forward(*args: Tensor, **kwargs: Tensor) -> Tensor:
        out = rowwise.rms_norm(args[0], module.weight, epsilon, style) if len(args) == 1 and not kwargs else None
        return type(module).forward(module, *args, **kwargs) if out is None else out

    return forward


def _may_be_gated_mlp(module: Any) -> bool:
    parts = module._modules.values()
    return 3 <= len(parts) <= 5 and sum(map(_is_linear, parts)) == 3 and not any(p and p._modules for p in parts)


def _recognise_gated_mlp(module: Any, dtype: torch.dtype) -> tuple[str, str, str, int] | None:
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


def _gated_mlp(ops: Ops, module: Any, copy: Any, gate: str, up: str, down: str, activation: int) -> Forward:
    fused = [part for name, part in module.named_children() if name != down]
    layers = module._modules[gate], module._modules[up]

    def forward(*args: Tensor, **kwargs: Tensor) -> Tensor:
        out, usual = None, len(args) == 1 and not kwargs and args[0].dim() > 1
        if usual and not ops.leaves_to_torch(args[0].shape[-2]) and not any(map(has_hooks, fused)):
            first, second = (
                ops.weights(layer._parameters["weight"]) if layer._parameters["bias"] is None else None
                for layer in layers
            )
            out = first and second and first.gated(args[0], second, activation)
        return type(module).forward(copy, *args, **kwargs) if out is None else getattr(copy, down)(out)

    return forward


def _experts(ops: Ops, module: Any, copy: Any) -> Forward | None:
    ops.has_experts, ours = True, functools.partial(expert_ops.mix, module, ops.weights)
    key = ops.code_of(type(module)).functions, Fingerprinter().of_attributes(module, tensors=False)
    if not ops.remembered(key, lambda: expert_ops.agrees(module, ops.kernels)):
        return None

    def forward(*args: Tensor, **kwargs: Tensor) -> Tensor:
        usual = len(args) + len(kwargs) == 3 and not any(map(has_hooks, module.children()))
        names = list(inspect.signature(type(module).forward).parameters)[1 + len(args) :] if kwargs else ()
        out = ours(*args, *(kwargs[name] for name in names)) if usual and kwargs.keys() == set(names) else None
        return type(module).forward(copy, *args, **kwargs) if out is None else out

    return forward


def _with_parts(module: nn.Module, **parts: Any) -> Any:
    shell = object.__new__(type(module))
    vars(shell).update(vars(module), **parts)
    return shell


TABLE = (
    Op("linear", _is_linear, None, _linear),
    Op("norm", _may_be_norm, _recognise_norm, _norm),
    Op("linear", _may_be_gated_mlp, _recognise_gated_mlp, _gated_mlp),
    Op("linear", expert_ops.may_be, None, _experts),
)
