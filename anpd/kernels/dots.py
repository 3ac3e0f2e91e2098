"""The product for bfloat16 weights, as dot products: a vector of weights against one of each token.

Broadcasting a bfloat16 weight takes a shuffle for every multiplication. Here a whole vector is widened by a
shift, for the even positions, or a mask, for the odd ones, and serves several tokens.

Tokens are packed as [group][block of 2 * LANES positions][even or odd][token][lane].
"""

from llvmlite import ir
from numba.core import cgutils, types

from anpd.jit import inner
from anpd.kernels import vectors as v
from anpd.kernels.tiles import PANEL, TOKENS, offset
from anpd.kernels.vectors import I64, LANES, VECTOR, Builder, Value

BLOCK = 2 * LANES  # positions. A row must be whole blocks.
_CHUNK = 512 // BLOCK  # blocks at a time, so that a group's share of them stays in the first cache
_ROWS = max(rows for rows in (3, 6) if rows * (TOKENS + 1) < v.REGISTERS)
_PACKED = 2 * TOKENS * VECTOR  # bytes of one block of a group
_PARTIAL = PANEL * TOKENS * VECTOR
SPARE = _PARTIAL + PANEL * _CHUNK * VECTOR  # bytes that `panel` needs


def _half(b: Builder, words: Value, odd: int) -> Value:
    constant = ir.Constant(v.WORDS, [-(1 << 16) if odd else 16] * LANES)
    return b.bitcast(b.and_(words, constant) if odd else b.shl(words, constant), v.FLOATS)


@v.instruction(types.void(v.integer, v.integer))
def _split(b: Builder, target: Value, source: Value) -> None:
    words = b.bitcast(v.emit_load(b, source), v.WORDS)
    for odd in (0, 1):
        v.emit_store(b, b.add(target, I64(odd * TOKENS * VECTOR)), _half(b, words, odd))


@v.instruction(types.void(*[v.integer] * 9))
def _tile(b: Builder, *args: Value) -> None:
    """_ROWS x TOKENS sums, held in registers, while two streams are prefetched at `pace` bytes a block."""
    w, step, blocks, x, sums, resume, ahead, apart, pace = args
    grid = [(row, token) for row in range(_ROWS) for token in range(TOKENS)]
    places = {key: b.add(sums, I64(index * VECTOR)) for index, key in enumerate(grid)}
    held = {key: cgutils.alloca_once_value(b, ir.Constant(v.FLOATS, None)) for key in grid}
    with b.if_then(b.icmp_signed("!=", resume, I64(0))):
        for key in grid:
            b.store(v.emit_load(b, places[key]), held[key])
    with cgutils.for_range(b, blocks) as loop:
        k = loop.index
        v.prefetch(b, offset(b, ahead, (k, pace)))
        v.prefetch(b, offset(b, b.add(ahead, apart), (k, pace)))
        for odd in (0, 1):
            weights = [
                _half(b, b.bitcast(v.emit_load(b, offset(b, w, (I64(row), step), (k, I64(VECTOR)))), v.WORDS), odd)
                for row in range(_ROWS)
            ]
            for token in range(TOKENS):
                lanes = v.emit_load(b, offset(b, x, (k, I64(_PACKED)), (I64(odd * TOKENS + token), I64(VECTOR))))
                for row, weight in enumerate(weights):
                    b.store(v.fma(b, weight, lanes, b.load(held[row, token])), held[row, token])
            v.fence(b)
    for key in grid:
        v.emit_store(b, places[key], b.load(held[key]))


@inner
def pack(packed: int, stride: int, x: int, count: int, width: int) -> None:
    for token in range((count + TOKENS - 1) // TOKENS * TOKENS):
        source = x + min(token, count - 1) * 2 * width
        target = packed + token // TOKENS * stride + token % TOKENS * VECTOR
        for block in range(width // BLOCK):
            _split(target + block * _PACKED, source + block * VECTOR)


@inner
def panel(
    sums: int, sums_stride: int, w: int, rows: int, width: int, packed: int, stride: int, groups: int, spare: int
) -> None:
    """For each group and row, a vector with two lanes a token, as the lane product leaves it."""
    step, blocks = 2 * width, width // BLOCK
    apart, ahead = PANEL // 2 * step, w + PANEL * step
    pace = (_ROWS * VECTOR // 2 + groups - 1) // groups
    for group in range(groups):
        for first in range(0, blocks, _CHUNK):
            count = min(_CHUNK, blocks - first)
            source, source_step = w + first * VECTOR, step
            if rows < PANEL:  # The rows that are lacking must not be read.
                for row in range(rows):
                    v.copy_bytes(spare + _PARTIAL + row * _CHUNK * VECTOR, source + row * step, count * VECTOR)
                source, source_step = spare + _PARTIAL, _CHUNK * VECTOR
            x = packed + group * stride + first * _PACKED
            for row in range(0, rows, _ROWS):
                partial = spare + row * TOKENS * VECTOR
                _tile(source + row * source_step, source_step, count, x, partial, first, ahead, apart, pace)
                ahead += count * pace
        for row in range(rows):
            partial = spare + row * TOKENS * VECTOR
            v.transpose_pairs(partial)
            total = v.load(partial)
            for pair in range(1, TOKENS):
                total = total + v.load(partial + pair * VECTOR)
            v.store(sums + group * sums_stride + row * VECTOR, total)
