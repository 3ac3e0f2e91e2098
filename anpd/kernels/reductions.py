"""Operations along one dimension of a contiguous tensor.

Each function writes `out` and returns True, or returns False for operands that its kernel cannot read.
"""

import math

import torch
from torch import Tensor

from anpd.jit import inlined
from anpd.kernels import simd as v
from anpd.kernels.launch import KINDS, Kernel, dense, readable, step_of
from anpd.kernels.shares import pieces_for
from anpd.kernels.simd import LANES


def _usable(*tensors: Tensor) -> bool:
    return all(t.dtype in KINDS and dense(t, t.dtype) and t.numel() and t.dim() for t in tensors)


def total(out: Tensor, x: Tensor, dim: int, mean: bool = False) -> bool:
    if not _usable(out, x):
        return False
    count, inner = x.shape[dim], math.prod(x.shape[dim % x.dim() + 1 :])
    kinds = KINDS[out.dtype], KINDS[x.dtype]
    _total(pieces_for(x.numel()), 0, out, x, *kinds, out.numel() // inner, count, inner, float(count if mean else 1))
    return True


@Kernel
def _total(
    piece: int, pieces: int, _: int, out: int, x: int, out_kind: int, kind: int,
    rows: int, count: int, inner: int, divisor: float,
) -> None:  # fmt: skip
    size, out_size = v.size_of(kind), v.size_of(out_kind)
    for row in range(rows * piece // pieces, rows * (piece + 1) // pieces):
        for n in range(0, inner, LANES):
            sums = v.splat(0)
            for k in range(0, count, LANES if inner == 1 else 1):
                sums = sums + v.read(
                    x + ((row * count + k) * inner + n) * size, kind, count - k if inner == 1 else inner - n
                )
            sums = v.splat(v.total(sums)) if inner == 1 else sums
            v.write(out + (row * inner + n) * out_size, out_kind, inner - n, sums / v.splat(divisor))


def softmax(out: Tensor, x: Tensor) -> bool:
    """Softmax along the last dimension. The kernel is meant for short rows, such as a router's scores."""
    if not _usable(out, x):
        return False
    width, kinds = x.shape[-1], (KINDS[out.dtype], KINDS[x.dtype])
    _softmax(pieces_for(x.numel()), 4 * width + v.VECTOR, out, x, *kinds, x.numel() // width, width)
    return True


@Kernel
def _softmax(
    piece: int, pieces: int, scratch: int, out: int, x: int, out_kind: int, kind: int, rows: int, width: int
) -> None:
    for row in range(rows * piece // pieces, rows * (piece + 1) // pieces):
        top, sums = -math.inf, v.splat(0)
        v.store(scratch + 4 * width, v.splat(-math.inf))
        for k in range(width):
            v.poke(scratch + 4 * k, v.peek_as(x + (row * width + k) * v.size_of(kind), kind))
            top = max(top, v.peek(scratch + 4 * k))
        for k in range(0, width, LANES):
            v.store(scratch + 4 * k, v.exp(v.load(scratch + 4 * k) - v.splat(top)))
            sums = sums + v.load(scratch + 4 * k)
        for k in range(0, width, LANES):
            share = v.load(scratch + 4 * k) / v.splat(v.total(sums))
            v.write(out + (row * width + k) * v.size_of(out_kind), out_kind, width - k, share)


def largest(values: Tensor, indices: Tensor, x: Tensor) -> bool:
    """`topk` along a short last dimension. Among equal numbers the first wins, which torch does not promise."""
    if not (_usable(values, x) and dense(indices, torch.int64)):
        return False
    count, width = values.shape[-1], x.shape[-1]
    for out in (values, indices):  # A job may write to one tensor only, so each result takes a job.
        _largest(1, 12 * count, out, x, KINDS[x.dtype], x.numel() // width, width, count, out is indices)
    return True


@inlined
def insert_ranked(values: int, ids: int, filled: int, count: int, value: float, index: int) -> None:
    """Insert `value` and its `index` into a descending list of `filled` values, after any equal ones. Keep `count`."""
    place = filled
    while place and value > v.peek(values + 4 * (place - 1)):
        if place < count:
            v.poke(values + 4 * place, v.peek(values + 4 * (place - 1)))
            v.poke_integer(ids + 8 * place, v.peek_integer(ids + 8 * (place - 1)))
        place -= 1
    if place < count:
        v.poke(values + 4 * place, value)
        v.poke_integer(ids + 8 * place, index)


@Kernel
def _largest(
    _: int, __: int, scratch: int, out: int, x: int, kind: int, rows: int, width: int, count: int, indices: int
) -> None:
    size, kept = v.size_of(kind), scratch + 8 * count
    for row in range(rows):
        for k in range(width):
            insert_ranked(kept, scratch, min(k, count), count, v.peek_as(x + (row * width + k) * size, kind), k)
        for i in range(count):
            if indices:
                v.poke_integer(out + 8 * (row * count + i), v.peek_integer(scratch + 8 * i))
            else:
                v.write(out + size * (row * count + i), kind, 1, v.splat(v.peek(kept + 4 * i)))


def layer_norm(out: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> bool:
    width = x.shape[-1]
    fits = all(t is None or (readable(t, x.dtype) and t.shape == (width,)) for t in (weight, bias))
    if not (fits and _usable(out, x)):
        return False
    _layer_norm(
        pieces_for(x.numel()), 0, out, x, weight, step_of(weight), bias, step_of(bias),
        KINDS[x.dtype], x.numel() // width, width, epsilon,
    )  # fmt: skip
    return True


@Kernel
def _layer_norm(
    piece: int, pieces: int, _: int, out: int, x: int, weight: int, weight_step: int, bias: int, bias_step: int,
    kind: int, rows: int, width: int, epsilon: float,
) -> None:  # fmt: skip
    size, whole = v.size_of(kind), width // LANES * LANES
    for row in range(rows * piece // pieces, rows * (piece + 1) // pieces):
        source, sums, squares = x + row * width * size, v.splat(0), v.splat(0)
        for k in range(0, width, LANES):
            sums = sums + v.read(source + k * size, kind, width - k)
        mean, rest = v.total(sums) / width, 0.0
        for k in range(0, whole, LANES):
            value = v.read(source + k * size, kind, width - k) - v.splat(mean)
            squares = v.fma(value, value, squares)
        for k in range(whole, width):
            rest += (v.peek_as(source + k * size, kind) - mean) ** 2
        factor = v.splat(1 / math.sqrt((v.total(squares) + rest) / width + epsilon))
        for k in range(0, width, LANES):
            value = (v.read(source + k * size, kind, width - k) - v.splat(mean)) * factor
            value = value * v.read_apart(weight + k * weight_step, weight_step, kind, width - k) if weight else value
            value = value + v.read_apart(bias + k * bias_step, bias_step, kind, width - k) if bias else value
            v.write(out + (row * width + k) * size, kind, width - k, value)
