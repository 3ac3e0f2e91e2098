"""Arithmetic, activations and copies on tensors of any layout. Each launch stands for one torch operation."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anpd.jit import inlined
from anpd.kernels import simd as v
from anpd.kernels.launch import KINDS, Kernel, readable, steps_of
from anpd.kernels.shares import pieces_for
from anpd.kernels.simd import LANES

_DIMENSIONS = 4  # The kernel takes this many dimensions, after those that are adjacent in memory are joined.

ADD, SUB, MUL, DIV, MAXIMUM, MINIMUM = BINARY = range(6)
COPY, SQUARE, RSQRT, EXP, SIGMOID, SILU, TANH, GELU_TANH, GELU, SOFTPLUS = range(6, 16)
REFERENCES: dict[int, Callable[..., Tensor]] = {
    ADD: torch.add, SUB: torch.sub, MUL: torch.mul, DIV: torch.div, MAXIMUM: torch.maximum, MINIMUM: torch.minimum,
    COPY: torch.clone, SQUARE: torch.square, RSQRT: torch.rsqrt, EXP: torch.exp, SIGMOID: torch.sigmoid, SILU: F.silu,
    TANH: torch.tanh, GELU_TANH: lambda x: F.gelu(x, approximate="tanh"), GELU: F.gelu, SOFTPLUS: F.softplus,
}  # fmt: skip


def apply(op: int, out: Tensor, x: Tensor, y: Tensor | float = 0.0) -> bool:
    """Write op(x) or op(x, y) to `out`, with broadcasting. Returns False for operands that the kernel cannot read."""
    tensors = [out, x, y] if isinstance(y, Tensor) else [out, x]
    if not all(tensor.dtype in KINDS and readable(tensor, tensor.dtype) for tensor in tensors):
        return False
    dimensions = _joined([tensor.expand(out.shape) for tensor in tensors])
    if len(dimensions) > _DIMENSIONS or dimensions[-1][1] != out.element_size():
        return False
    fields = [
        number for dimension in [(1, 0, 0, 0)] * (_DIMENSIONS - len(dimensions)) + dimensions for number in dimension
    ]
    other, kind, scalar = (y, KINDS[y.dtype], 0.0) if isinstance(y, Tensor) else (None, 0, float(y))
    if out.numel():
        _pointwise(
            pieces_for(out.numel()),
            v.VECTOR,
            out,
            x,
            other,
            KINDS[out.dtype],
            KINDS[x.dtype],
            kind,
            op,
            scalar,
            *fields,
        )
    return True


def _joined(tensors: list[Tensor]) -> list[Any]:
    """Join dimensions that are adjacent in memory. Returns each one's size and the tensors' strides in bytes."""
    strides = list(map(steps_of, tensors))
    every = zip(tensors[0].shape, *strides, *[[0] * tensors[0].dim()] * (3 - len(tensors)))
    joined: list[Any] = []
    for size, *steps in sorted((dimension for dimension in every if dimension[0] > 1), key=lambda d: -d[1]):
        if joined and all(outer == size * step for outer, step in zip(joined[-1][1:], steps)):
            size *= joined.pop()[0]
        joined.append((size, *steps))
    return joined or [(1, tensors[0].element_size(), 0, 0)]


@Kernel
def _pointwise(
    piece: int, pieces: int, scratch: int, out: int, x: int, y: int,
    out_kind: int, x_kind: int, y_kind: int, op: int, scalar: float,
    size0: int, out0: int, x0: int, y0: int, size1: int, out1: int, x1: int, y1: int,
    size2: int, out2: int, x2: int, y2: int, width: int, out3: int, x3: int, y3: int,
) -> None:  # fmt: skip
    vectors = (width + LANES - 1) // LANES
    total = size0 * size1 * size2 * vectors
    at, last = total * piece // pieces, total * (piece + 1) // pieces
    while at < last:
        row, first = at // vectors, at % vectors
        i, j, k, end = row // (size1 * size2), row // size2 % size1, row % size2, min(vectors, first + last - at)
        to, left, right = out + i * out0 + j * out1 + k * out2, x + i * x0 + j * x1 + k * x2, i * y0 + j * y1 + k * y2
        for n in range(first * LANES, end * LANES, LANES):
            other = _read(scratch, y + right + n * y3, y3, y_kind, width - n) if y else v.splat(scalar)
            result = _compute(op, _read(scratch, left + n * x3, x3, x_kind, width - n), other, scratch)
            v.write(to + n * out3, out_kind, width - n, result)
        at += end - first


@inlined
def _read(scratch: int, address: int, step: int, kind: int, count: int) -> v.Vector:
    if step == v.size_of(kind):
        return v.read(address, kind, count)
    if step == 0:
        return v.splat(v.peek_as(address, kind))
    for lane in range(min(count, LANES)):
        v.poke(scratch + 4 * lane, v.peek_as(address + lane * step, kind))
    return v.load(scratch)


@inlined
def _compute(op: int, x: v.Vector, y: v.Vector, scratch: int) -> v.Vector:
    if op <= DIV:
        return x + y if op == ADD else x - y if op == SUB else x * y if op == MUL else x / y
    if op <= MINIMUM:  # NaN in `x` stays, as in `clamp`.
        return v.larger(y, x) if op == MAXIMUM else v.splat(-1) * v.larger(v.splat(-1) * y, v.splat(-1) * x)
    if op <= RSQRT:
        return x if op == COPY else x * x if op == SQUARE else v.splat(1) / v.sqrt(x)
    if op <= SILU:
        return v.exp(x) if op == EXP else times_sigmoid(v.splat(1) if op == SIGMOID else x, x)
    if op <= GELU:
        return tanh(x) if op == TANH else gelu_tanh(x) if op == GELU_TANH else _gelu(x)
    for lane in range(LANES):
        value = v.lane(x, lane)
        v.poke(scratch + 4 * lane, value if value > 20 else math.log1p(math.exp(value)))
    return v.load(scratch)


@inlined
def times_sigmoid(x: v.Vector, inside: v.Vector) -> v.Vector:
    return x / (v.splat(1) + v.exp(v.splat(0) - inside))


@inlined
def tanh(x: v.Vector) -> v.Vector:
    return times_sigmoid(v.splat(2), x + x) - v.splat(1)


@inlined
def gelu_tanh(x: v.Vector) -> v.Vector:
    return times_sigmoid(x, x * v.fma(x * x, v.splat(0.0713548163), v.splat(1.5957691216)))


@inlined
def _gelu(x: v.Vector) -> v.Vector:
    """max(x, 0) minus |x| times the normal distribution's tail, by formula 7.1.26 of Abramowitz and Stegun."""
    zero = v.splat(0)
    size = v.larger(zero - x, x)
    t = v.splat(1) / v.fma(size, v.splat(0.3275911 / math.sqrt(2)), v.splat(1))
    series = v.fma(v.fma(t, v.splat(1.061405429), v.splat(-1.453152027)), t, v.splat(1.421413741))
    series = v.fma(v.fma(series, t, v.splat(-0.284496736)), t, v.splat(0.254829592)) * t
    return v.larger(zero, x) - size * series * v.exp(x * x * v.splat(-0.5)) * v.splat(0.5)
