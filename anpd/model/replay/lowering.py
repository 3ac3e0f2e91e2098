"""Lowering: run single torch operations on our kernels. This is the general way onto a kernel.

It lets a family's own norm, gate, rotation or router be replayed with no code written for that family. A capture
lowers every operation that it can. The prefill runs `Lowered` too, so that a token gets the same bits in both.

Each function in the tables takes the operation's results, not yet written, and then the operation's arguments. It
returns whether it wrote the results.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anpd.kernels import pointwise as p
from anpd.kernels import reductions, transposed
from anpd.kernels.launch import PLAIN
from anpd.kernels.linear import Dense
from anpd.kernels.selection import Kernels
from anpd.model.modes import Mode

_SHORT = 1024  # The softmax and top-k kernels take numbers one by one, so longer rows than this stay with torch.
_UNARY = {
    "clone": p.COPY, "_to_copy": p.COPY, "rsqrt": p.RSQRT, "exp": p.EXP, "sigmoid": p.SIGMOID, "silu": p.SILU,
    "tanh": p.TANH,
}  # fmt: skip
_BINARY = {"add": p.ADD, "sub": p.SUB, "mul": p.MUL, "div": p.DIV}
_PRODUCTS = {"mm", "addmm"}
_COPIES = {"clone", "_to_copy", "cat", "copy_"}  # torch gives the same bits for these, so only a capture lowers them.
IN_PLACE = {"add_", "sub_", "mul_", "div_", "copy_"}


class _Local(threading.local):
    running: "Lowered | None" = None


_local = _Local()


class Lowered(Mode):
    """A forward that rounds as a replay does. Unless `at_once`, lowering waits until the forward calls `activate`."""

    def __init__(self, forward: Callable[..., Any], kernels: Kernels, at_once: bool = True) -> None:
        super().__init__()
        self._forward, self._kernels, self.active = forward, kernels, at_once
        self.mattered = False  # This becomes True once a pass has done anything that torch would round otherwise.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before, _local.running = _local.running, self
        try:
            with self:
                return self._forward(*args, **kwargs)
        finally:
            _local.running = before

    def handle(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (self.active and name in _ROUNDING) or func._overloadname == "out" or _is_exact(name, args):
            return func(*args, **kwargs)
        if name in IN_PLACE or (name in _PRODUCTS and all(type(operand) in PLAIN for operand in args)):
            out = args[0] if name in IN_PLACE else args[-2].new_empty((len(args[-2]), args[-1].shape[1]))
            return out if self._lower(name, [out], args, kwargs) else func(*args, **kwargs)
        result = func(*args, **kwargs)  # The other operations are cheap, so torch works out the result's layout first.
        self._lower(name, list(result) if isinstance(result, tuple) else [result], args, kwargs)
        return result

    def _lower(self, *operation: Any) -> bool:
        self.mattered |= (done := lower(self._kernels, *operation))
        return done


def _is_exact(name: str, args: Any) -> bool:
    """Whether IEEE 754 defines the result to the last bit, so that torch and our kernel agree on it."""
    dtypes = {operand.dtype if isinstance(operand, Tensor) else torch.float32 for operand in args}
    return name.removesuffix("_") in ("add", "sub", "mul", "neg", "bmm") and len(dtypes) == 1


def activate() -> None:
    if _local.running:
        _local.running.active = True


def wants_kernel() -> bool:
    """Whether a `Lowered` forward is running. A fusion that asks must then round as it does in a tree."""
    if (running := _local.running) and running.active:
        running.mattered = True
    return running is not None and running.active


def lower(kernels: Kernels, name: str, results: list[Tensor], args: Any, kwargs: dict[str, Any]) -> bool:
    out, name = results[0], name.removesuffix("_")
    if name in _PRODUCTS:
        return not kwargs and _product(kernels, out, *args[-2:], *args[:-2])
    if name in _REDUCTIONS:
        # A tie between scores decides which expert runs, so in float32 torch must break it. In half precision a
        # tie depends on rounding anyway.
        exact = name == "topk" and kernels.dtype is torch.float32
        return "reduction" in kernels and not exact and _REDUCTIONS[name](*results, *args, **kwargs)
    if "pointwise" not in kernels:
        return False
    if name in _UNARY:
        return p.apply(_UNARY[name], out, args[0])
    if name in _BINARY:
        usual = len(args) == 2 and not kwargs and isinstance(args[0], Tensor)
        return usual and isinstance(args[1], Tensor | int | float) and p.apply(_BINARY[name], out, *args)
    return name in _POINTWISE and _POINTWISE[name](out, *args, **kwargs)


def _product(kernels: Kernels, out: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> bool:
    if not (x.is_contiguous() and out.is_contiguous()):
        return False
    if not transposed.suits(matrix.T):
        return "linear" in kernels and Dense(matrix.T).linear(x, bias, out) is not None
    return kernels.check("transposed") and transposed.Transposed(matrix).linear(x, bias, out) is not None


def _clamp(out: Tensor, x: Tensor, min: Any = None, max: Any = None) -> bool:
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        return False
    done = min is None or p.apply(p.MAXIMUM, out, x, min)
    return done and (max is None or p.apply(p.MINIMUM, out, x if min is None else out, max))


def _cat(out: Tensor, parts: list[Tensor], dim: int = 0) -> bool:
    parts = [part for part in parts if part.numel()]
    places = out.split([part.shape[dim] for part in parts], dim)
    return all(p.apply(p.COPY, place, part) for place, part in zip(places, parts))


def _power(out: Tensor, x: Any, exponent: Any) -> bool:
    if not isinstance(x, Tensor) or isinstance(exponent, Tensor):
        return False
    if exponent == -0.5:
        return p.apply(p.RSQRT, out, x)
    return exponent in (2, 3) and p.apply(p.SQUARE, out, x) and (exponent == 2 or p.apply(p.MUL, out, out, x))


_POINTWISE: dict[str, Callable[..., bool]] = {
    "bmm": lambda out, x, y: x.shape[2] == 1 and p.apply(p.MUL, out, x, y),  # Rotary angles are such an outer product.
    "cat": _cat,
    "clamp": _clamp,
    "copy": lambda out, _, x, *rest: p.apply(p.COPY, out, x),
    "gelu": lambda out, x, approximate="none": p.apply(p.GELU if approximate == "none" else p.GELU_TANH, out, x),
    "neg": lambda out, x: p.apply(p.MUL, out, x, -1),
    "pow": _power,
    "relu": lambda out, x: _clamp(out, x, 0),
    "softplus": lambda out, x, beta=1, threshold=20: (beta, threshold) == (1, 20) and p.apply(p.SOFTPLUS, out, x),
}


def _total(mean: bool) -> Callable[..., bool]:
    def total(out: Tensor, x: Tensor, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> bool:
        return len(dims or ()) == 1 and reductions.total(out, x, dims[0], mean)

    return total


def _is_short_last(x: Tensor, dim: int) -> bool:
    return x.dim() > 0 and dim in (-1, x.dim() - 1) and x.shape[-1] <= _SHORT


def _topk(values: Tensor, indices: Tensor, x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any) -> bool:
    return largest and _is_short_last(x, dim) and reductions.largest(values, indices, x)


def _layer_norm(out: Tensor, _: Tensor, __: Tensor, x: Tensor, shape: list[int], *rest: Any) -> bool:
    """The operation's other two results are only for gradients, and are not written."""
    return len(shape) == 1 and reductions.layer_norm(out, x, *rest)


_REDUCTIONS: dict[str, Callable[..., bool]] = {
    "_softmax": lambda out, x, dim, _: _is_short_last(x, dim) and reductions.softmax(out, x),
    "mean": _total(mean=True),
    "native_layer_norm": _layer_norm,
    "sum": _total(mean=False),
    "topk": _topk,
}
_ROUNDING = {*_UNARY, *_BINARY, *IN_PLACE, *_PRODUCTS, *_POINTWISE, *_REDUCTIONS} - _COPIES
