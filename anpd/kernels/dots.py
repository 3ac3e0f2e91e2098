"""A matrix product as dot products: a vector of weights against one of each token.

It serves where broadcasting each weight is slow. A bfloat16 weight would need a shuffle for every
multiplication, and here a whole vector is widened by a shift or a mask. And the twelve rows of a panel evict
each other from the first cache if they lie a multiple of 4 KB apart, where three do not.

Tokens are packed as [group][block of 2 * LANES positions][half][token][lane]. A half of a bfloat16 block is
its even or its odd positions.
"""

from llvmlite import ir
from numba.core import cgutils, types

from anpd.jit import inner
from anpd.kernels import simd as v
from anpd.kernels.simd import I64, LANES, VECTOR, Builder, Value
from anpd.kernels.tiles import PANEL, TOKENS, offset

BLOCK = 2 * LANES  # positions. A row must be whole blocks.
_CHUNK = 1024  # bytes of a row at a time, so that a group's share of the tokens stays in the first cache
_ROWS = max(rows for rows in (3, 6) if rows * (TOKENS + 1) < v.REGISTERS)
_PACKED = 2 * TOKENS * VECTOR  # bytes of one block of a group
_PARTIAL = PANEL * TOKENS * VECTOR
SPARE = _PARTIAL + PANEL * _CHUNK  # bytes that `panel` needs
_VECTORS = {v.FLOAT32: 2, v.BFLOAT16: 1}  # that a block takes in memory


def _half(b: Builder, block: Value, half: int, kind: int) -> Value:
    if kind == v.FLOAT32:
        return v.emit_load(b, b.add(block, I64(half * VECTOR)))
    words = b.bitcast(v.emit_load(b, block), v.WORDS)
    constant = ir.Constant(v.WORDS, [-(1 << 16) if half else 16] * LANES)
    return b.bitcast(b.and_(words, constant) if half else b.shl(words, constant), v.FLOATS)


@v.instruction(types.void(*[v.integer] * 3))
def _split(b: Builder, target: Value, source: Value, kind: Value) -> None:
    for case in _VECTORS:
        with b.if_then(b.icmp_signed("==", kind, I64(case))):
            for half in (0, 1):
                v.emit_store(b, b.add(target, I64(half * TOKENS * VECTOR)), _half(b, source, half, case))


@v.instruction(types.void(*[v.integer] * 10))
def _tile(b: Builder, *args: Value) -> None:
    """_ROWS x TOKENS sums, held in registers, while two streams are prefetched at `pace` bytes a block."""
    w, kind, step, blocks, x, sums, resume, ahead, apart, pace = args
    grid = [(row, token) for row in range(_ROWS) for token in range(TOKENS)]
    places = {key: b.add(sums, I64(index * VECTOR)) for index, key in enumerate(grid)}
    for case, vectors in _VECTORS.items():
        with b.if_then(b.icmp_signed("==", kind, I64(case))):
            held = {key: cgutils.alloca_once_value(b, ir.Constant(v.FLOATS, None)) for key in grid}
            with b.if_then(b.icmp_signed("!=", resume, I64(0))):
                for key in grid:
                    b.store(v.emit_load(b, places[key]), held[key])
            with cgutils.for_range(b, blocks) as loop:
                for stream in (ahead, b.add(ahead, apart)):
                    for line in range(vectors):
                        v.prefetch(b, offset(b, b.add(stream, I64(48 * line)), (loop.index, pace)))
                rows = [offset(b, w, (I64(row), step), (loop.index, I64(vectors * VECTOR))) for row in range(_ROWS)]
                _accumulate(b, held, rows, case, offset(b, x, (loop.index, I64(_PACKED))))
            for key in grid:
                v.emit_store(b, places[key], b.load(held[key]))


def _accumulate(b: Builder, held: dict[tuple[int, int], Value], rows: list[Value], kind: int, x: Value) -> None:
    for half in (0, 1):
        weights = [_half(b, block, half, kind) for block in rows]
        for token in range(TOKENS):
            lanes = v.emit_load(b, b.add(x, I64((half * TOKENS + token) * VECTOR)))
            for row, weight in enumerate(weights):
                b.store(v.fma(b, weight, lanes, b.load(held[row, token])), held[row, token])
        v.fence(b)


@inner
def pack(packed: int, stride: int, x: int, kind: int, count: int, width: int) -> None:
    size = v.size_of(kind)
    for token in range((count + TOKENS - 1) // TOKENS * TOKENS):
        source = x + min(token, count - 1) * size * width
        target = packed + token // TOKENS * stride + token % TOKENS * VECTOR
        for block in range(width // BLOCK):
            _split(target + block * _PACKED, source + block * BLOCK * size, kind)


@inner
def panel(
    sums: int, sums_stride: int, w: int, kind: int, rows: int, width: int,
    packed: int, stride: int, groups: int, spare: int,
) -> None:  # fmt: skip
    """For each group and row, a vector with two lanes a token, as the lane product leaves it."""
    step, block = v.size_of(kind) * width, v.size_of(kind) * BLOCK
    apart, ahead = PANEL // 2 * step, w + PANEL * step
    pace = (_ROWS * block // 2 + groups - 1) // groups
    for group in range(groups):
        for first in range(0, step, _CHUNK):
            blocks = min(_CHUNK, step - first) // block
            source, source_step = w + first, step
            if rows < PANEL:  # The rows that are lacking must not be read.
                for row in range(rows):
                    v.copy_bytes(spare + _PARTIAL + row * _CHUNK, source + row * step, blocks * block)
                source, source_step = spare + _PARTIAL, _CHUNK
            x = packed + group * stride + first // block * _PACKED
            for row in range(0, rows, _ROWS):
                partial = spare + row * TOKENS * VECTOR
                _tile(source + row * source_step, kind, source_step, blocks, x, partial, first, ahead, apart, pace)
                ahead += blocks * pace
        for row in range(rows):
            partial = spare + row * TOKENS * VECTOR
            v.transpose_pairs(partial)
            total = v.load(partial)
            for pair in range(1, TOKENS):
                total = total + v.load(partial + pair * VECTOR)
            v.store(sums + group * sums_stride + row * VECTOR, total)
