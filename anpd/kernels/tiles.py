"""Multiply in tiles: tokens sit in the lanes of a vector, and each weight is broadcast against them.

Weights are read once, where they lie. Each sum runs in one fixed order, so a token's result does not
depend on which other tokens share the pass.

"Packed" numbers are laid out [vector][position][lane], with a stride in bytes between vectors.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from anpd.jit import inner
from anpd.kernels import simd as v
from anpd.kernels.simd import I64, LANES, VECTOR, Builder, Value, offset

PANEL = 8  # A panel is this many rows of weights, which are multiplied together.
SQUARE = LANES * VECTOR  # the bytes of LANES vectors, which are transposed together
PADDING = (PANEL + LANES) * VECTOR + 64  # the most bytes that `padded` adds
# A tile holds at most this many vectors of tokens. Three also fit in 32 registers, but run at half speed on Zen 5.
MOST = 2 if v.REGISTERS == 32 else 3

MultiplyAdd = Callable[[Builder, Value, Value, Value], Value]


def _tile(
    b: Builder, multiply_add: MultiplyAdd, loads: Sequence[int], rows: int, vectors: int, args: list[Value]
) -> None:
    """Emit the loop for one tile: `rows` x `vectors` sums, which stay in registers over the whole depth."""
    w, row_step, depth_step, depth, x, x_stride, sums, sums_stride, resume, ahead, pace, apart = args
    grid = [(row, j) for row in range(rows) for j in range(vectors)]
    places = {(row, j): offset(b, sums, (j, sums_stride), (row, VECTOR)) for row, j in grid}
    held = {key: cgutils.alloca_once_value(b, ir.Constant(v.FLOATS, None)) for key in grid}
    with b.if_then(b.icmp_signed("!=", resume, I64(0))):
        for key in grid:
            b.store(v.emit_load(b, places[key]), held[key])
    with cgutils.for_range(b, depth) as loop:
        k = loop.index
        v.prefetch(b, offset(b, ahead, (k, pace)))
        v.prefetch(b, offset(b, b.add(ahead, apart), (k, pace)))
        for index, size in enumerate(loads):
            at = offset(b, x, (k, len(loads) * VECTOR), (index, VECTOR))
            lanes = [v.emit_load(b, offset(b, at, (j, x_stride))) for j in range(vectors)]
            for row in range(rows):
                weight = v.emit_broadcast(b, offset(b, w, (row, row_step), (k, depth_step), (index, size)), size)
                for j in range(vectors):
                    b.store(multiply_add(b, weight, lanes[j], b.load(held[row, j])), held[row, j])
            v.fence(b)
    for key in grid:
        v.emit_store(b, places[key], b.load(held[key]))


def emit_multiply(b: Builder, multiply_add: MultiplyAdd, loads: Sequence[int], args: Sequence[Value]) -> None:
    """Emit `multiply`. `loads` has the bytes of each broadcast that one step takes from a row."""
    w, row_step, depth_step, depth, x, x_stride, vectors, sums, sums_stride, resume, ahead, ahead_size, apart = args
    groups = b.udiv(b.add(vectors, I64(MOST - 1)), I64(MOST))
    narrow = b.icmp_signed("==", vectors, I64(1))
    steps = b.mul(b.mul(groups, b.select(narrow, I64(1), I64(PANEL // _rows_for(MOST)))), depth)
    pace = b.udiv(b.add(ahead_size, b.sub(steps, I64(1))), steps)
    reached, done = cgutils.alloca_once_value(b, ahead), cgutils.alloca_once_value(b, I64(0))
    with cgutils.for_range(b, groups) as group:
        first_vector = b.load(done)
        now = b.udiv(b.sub(vectors, first_vector), b.sub(groups, group.index))  # Four vectors make 2 + 2, not 3 + 1.
        b.store(b.add(first_vector, now), done)
        for count in range(1, MOST + 1):
            rows = _rows_for(count)
            with b.if_then(b.icmp_signed("==", now, I64(count))), cgutils.for_range(b, I64(PANEL // rows)) as loop:
                first = b.mul(loop.index, I64(rows))
                weights, lanes = offset(b, w, (first, row_step)), offset(b, x, (first_vector, x_stride))
                to = offset(b, sums, (first_vector, sums_stride), (first, VECTOR))
                part = [weights, row_step, depth_step, depth, lanes, x_stride, to, sums_stride, resume]
                _tile(b, multiply_add, loads, rows, count, [*part, b.load(reached), pace, apart])
                b.store(offset(b, b.load(reached), (depth, pace)), reached)


def _rows_for(vectors: int) -> int:
    return PANEL if (PANEL + 1) * vectors < v.REGISTERS else PANEL // 2


def _instruction(multiply_add: MultiplyAdd) -> Any:
    return v.instruction(types.void(*[v.integer] * 13))(lambda b, *args: emit_multiply(b, multiply_add, (4,), args))


# multiply(w, row_step, depth_step, depth, x, x_stride, vectors, sums, sums_stride, resume, ahead, size, apart)
#
# Multiply PANEL float32 rows at `w` by packed `x`, which has one token in each lane. The result is written to packed
# `sums`, or added to them if `resume` is not 0. Meanwhile `size` bytes are prefetched at an even pace from each of
# `ahead` and `ahead + apart`. That keeps memory busy, and two streams get more bandwidth than one.
multiply = _instruction(v.fma)
multiply_bfloat16 = _instruction(v.dot_bfloat16)  # A position holds two numbers.


@inner
def widen(target: int, target_step: int, source: int, step: int, kind: int, rows: int, width: int) -> None:
    """Copy rows as float32. Each is padded with zeros to a whole vector."""
    whole = width // LANES
    for row in range(rows):
        to, at = target + row * target_step, source + row * step
        v.widen_vectors(to, at, kind, whole)
        if width % LANES:
            v.store(to + whole * VECTOR, v.read(at + whole * LANES * v.size_of(kind), kind, width % LANES))


@inner
def padded(count: int) -> int:
    """The bytes for `count` positions of one packed vector, padded so that the last panel and square fit whole."""
    return (count + PANEL + LANES - 1) // LANES * SQUARE + 64
