"""The product for float32, and for bfloat16 where the processor has dot products for it.

Tokens sit in the lanes, as `tiles.py` describes. Each token has two lanes, which are added at the end. That halves
the loads for each multiplication. It also halves the multiple of tokens to which a pass is rounded up.
"""

from numba.core import types

from anpd.jit import inner
from anpd.kernels import simd as v
from anpd.kernels.simd import I64, LANES, VECTOR, Builder, Value
from anpd.kernels.tiles import PANEL, emit_multiply

TOKENS = LANES // 2  # One vector holds this many tokens, so fewer cost the same.
STEP = 16  # One step takes this many bytes of each row of weights.
BLOCK = 16  # `multiply` takes this many rows of weights. It is a multiple of both PANEL and LANES.
_PARTIAL = BLOCK * VECTOR  # the bytes of one vector of tokens' sums
_MULTIPLY_ADDS = {v.FLOAT32: v.fma} | ({v.BFLOAT16: v.dot_bfloat16} if v.BFLOAT16_DOTS else {})


@v.instruction(types.void(*[v.integer] * 10))
def _multiply_panel(
    b: Builder, kind: Value, w: Value, row_step: Value, steps: Value, x: Value, x_stride: Value, vectors: Value,
    sums: Value, ahead: Value, half: Value,
) -> None:  # fmt: skip
    args = [w, row_step, I64(STEP), steps, x, x_stride, vectors, sums, I64(_PARTIAL), I64(0), ahead, half, half]
    v.for_each(b, kind, _MULTIPLY_ADDS, lambda case: emit_multiply(b, _MULTIPLY_ADDS[case], (8, 8), args))


@inner
def pack(packed: int, stride: int, x: int, kind: int, count: int, width: int) -> None:
    row = width * v.size_of(kind)
    for first in range(0, count, TOKENS):
        for at in range(0, row, VECTOR):
            square = packed + first * stride + at * TOKENS
            for i in range(TOKENS):
                y = v.read_bytes(x + (first + i) * row + at, row - at) if first + i < count else v.splat(0)
                v.store(square + i * VECTOR, y)
            v.transpose_pairs(square)


@inner
def multiply(
    sums: int, work: int, kind: int, w: int, row_step: int, row_bytes: int, rows: int,
    packed: int, stride: int, count: int, ahead: int, ahead_row: int,
) -> None:  # fmt: skip
    steps, vectors, half = (row_bytes + STEP - 1) // STEP, (count + TOKENS - 1) // TOKENS, PANEL // 2 * ahead_row
    for n in range(0, BLOCK, PANEL):
        panel, to = w + n * row_step, work + n * VECTOR
        _multiply_panel(kind, panel, row_step, steps, packed, TOKENS * stride, vectors, to, ahead + n * ahead_row, half)
    for first in range(0, count, TOKENS):
        for n in range(0, BLOCK, LANES):
            square = work + first // TOKENS * _PARTIAL + n * VECTOR
            for i in range(TOKENS):
                at = square + 2 * i * VECTOR
                v.store(square + i * VECTOR, v.add_pairs(v.load(at), v.load(at + VECTOR)))
            v.transpose_pairs(square)
            for i in range(TOKENS):
                v.store(sums + ((first + i) * BLOCK + n) * 4, v.load(square + i * VECTOR))
