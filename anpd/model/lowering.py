"""Run single torch operations on our kernels while a pass is captured, so that its replay stays in compiled code.

This is what lets a family's own norm, gate, rotation or router be replayed with no entry in the table of operations.
Each function takes the operation's results, not yet written, and its arguments. It returns whether it wrote them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anpd.kernels import pointwise as p
from anpd.kernels import reductions
from anpd.kernels.linear import Dense
from anpd.kernels.selection import Kernels
from anpd.kernels.transposed import Transposed

_SHORT = 4096  # numbers in a row, for the kernels that take them one by one
_UNARY = {
    "clone": p.COPY, "_to_copy": p.COPY, "rsqrt": p.RSQRT, "exp": p.EXP, "sigmoid": p.SIGMOID, "silu": p.SILU,
    "tanh": p.TANH,
}  # fmt: skip
_BINARY = {"add": p.ADD, "sub": p.SUB, "mul": p.MUL, "div": p.DIV}
IN_PLACE = {"add_", "sub_", "mul_", "div_", "copy_"}


def lower(kernels: Kernels, name: str, results: list[Tensor], args: Any, kwargs: dict[str, Any]) -> bool:
    out, name = results[0], name.removesuffix("_")
    if name in ("mm", "addmm"):
        return not kwargs and _product(kernels, out, *args[-2:], *args[:-2])
    if name in _REDUCTIONS:
        # torch's choice among equal scores decides which expert runs. In half precision that is rounding anyway.
        exact = name == "topk" and kernels.dtype is torch.float32
        return "reduction" in kernels and not exact and _REDUCTIONS[name](*results, *args, **kwargs)
    if "pointwise" not in kernels:
        return False
    if name in _UNARY:
        return p.apply(_UNARY[name], out, args[0])
    if name in _BINARY:
        usual = (
            len(args) == 2 and not kwargs and isinstance(args[0], Tensor) and isinstance(args[1], Tensor | int | float)
        )
        return usual and p.apply(_BINARY[name], out, *args)
    return name in _POINTWISE and _POINTWISE[name](out, *args, **kwargs)


def _product(kernels: Kernels, out: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> bool:
    if not (x.is_contiguous() and out.is_contiguous()):
        return False
    if matrix.T.is_contiguous():
        return "linear" in kernels and Dense(matrix.T).linear(x, bias, out) is not None
    return kernels.check("transposed") and Transposed(matrix).linear(x, bias, out) is not None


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
    whole = isinstance(x, Tensor) and not isinstance(exponent, Tensor) and exponent in (2, 3)
    return whole and p.apply(p.SQUARE, out, x) and (exponent == 2 or p.apply(p.MUL, out, out, x))


_POINTWISE: dict[str, Callable[..., bool]] = {
    "bmm": lambda out, x, y: x.shape[2] == 1 and p.apply(p.MUL, out, x, y),  # an outer product, as of rotary angles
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
    """Its other two results are for gradients."""
    return len(shape) == 1 and reductions.layer_norm(out, x, *rest)


_REDUCTIONS: dict[str, Callable[..., bool]] = {
    "_softmax": lambda out, x, dim, _: _is_short_last(x, dim) and reductions.softmax(out, x),
    "mean": _total(mean=True),
    "native_layer_norm": _layer_norm,
    "sum": _total(mean=False),
    "topk": _topk,
}
