"""The product for half-precision weights on a processor that has no arithmetic for them.

Positions sit in the lanes, so a whole vector of weights is widened by one instruction, and then serves several
tokens. Each lane adds its own positions in order, and the lanes are added at the end in a fixed order.

Tokens are cut into tiles of 2, 4 or 6. A packed tile is laid out [vector of positions][token], in float32.
"""

from llvmlite import ir
from numba.core import cgutils, types

from anpd.jit import inner
from anpd.kernels import simd as v
from anpd.kernels.simd import I64, LANES, VECTOR, Builder, Value, offset

TOKENS = 6  # A tile holds at most this many tokens.
STEP = VECTOR  # One step takes this many bytes of each row of weights, which widen to two vectors.
BLOCK = 16  # `multiply` takes this many rows of weights.
_DEPTH = 32  # The packed tokens of this many steps stay in L1 while all rows of a block meet them.
_KINDS = (v.BFLOAT16, v.FLOAT16)[: 1 + v.HAS_FLOAT16]


def _half(b: Builder, address: Value, kind: int, half: int) -> Value:
    """One of the two vectors of a step. bfloat16 is cheapest to widen as even and odd positions."""
    if kind == v.BFLOAT16:
        return v.half_of(b, v.emit_load(b, address), half)
    return v.emit_load(b, b.add(address, I64(half * STEP // 2)), kind)


def _rows_for(tokens: int) -> int:
    """The rows of a tile. It needs eight sums to hide the latency of an addition, and a few registers for operands."""
    return 4 if v.REGISTERS == 32 or tokens <= 2 else 2


def _emit_tile(b: Builder, kind: int, rows: int, tokens: int, streams: bool, args: list[Value]) -> None:
    """`streams` says that the product may wait on memory. If it does not, every further prefetch only costs time."""
    partial, resume, w, row_step, steps, x, ahead, pace, apart = args
    grid = [(row, token) for row in range(rows) for token in range(tokens)]
    places = {(row, token): offset(b, partial, (token * BLOCK + row, VECTOR)) for row, token in grid}
    held = {key: cgutils.alloca_once_value(b, ir.Constant(v.FLOATS, None)) for key in grid}
    with b.if_then(b.icmp_signed("!=", resume, I64(0))):
        for key in grid:
            b.store(v.emit_load(b, places[key]), held[key])
    with cgutils.for_range(b, steps) as loop:
        k = loop.index
        for line in range(0, rows * STEP // 2 if streams else 1, 64):
            for stream in (ahead, b.add(ahead, apart)):
                v.prefetch(b, offset(b, stream, (k, pace), (line, 1)))
        for row in range(rows, 2 * rows) if streams else ():  # The next tile's rows move from L2 to L1.
            v.emit_prefetch(b, offset(b, w, (row, row_step), (k, STEP)), 1)
        for half in (0, 1):
            weights = [_half(b, offset(b, w, (row, row_step), (k, STEP)), kind, half) for row in range(rows)]
            for token in range(tokens):
                lanes = v.emit_load(b, offset(b, x, (k, 2 * tokens * VECTOR), (half * tokens + token, VECTOR)))
                for row in range(rows):
                    b.store(v.fma(b, weights[row], lanes, b.load(held[row, token])), held[row, token])
            v.fence(b)
    for key in grid:
        v.emit_store(b, places[key], b.load(held[key]))


@v.instruction(types.void(*[v.integer] * 12))
def _multiply_part(
    b: Builder, kind: Value, tiles: Value, tokens: Value, partial: Value, resume: Value, w: Value, row_step: Value,
    steps: Value, x: Value, ahead: Value, size: Value, apart: Value,
) -> None:  # fmt: skip
    """Multiply `steps` steps of a block by one of its `tiles` of tokens, into `partial` sums [token][row][lane].

    Meanwhile `size` bytes are prefetched at an even pace from each of `ahead` and `ahead + apart`.
    """

    def emit(case: int, count: int, streams: bool) -> None:
        rows = _rows_for(count)
        pace = b.udiv(size, b.mul(steps, I64(BLOCK // rows)))
        with cgutils.for_range(b, I64(BLOCK // rows)) as loop:
            sums, weights = (
                offset(b, partial, (loop.index, rows * VECTOR)),
                offset(b, w, (b.mul(loop.index, I64(rows)), row_step)),
            )
            reached = offset(b, ahead, (b.mul(loop.index, steps), pace))
            _emit_tile(b, case, rows, count, streams, [sums, resume, weights, row_step, steps, x, reached, pace, apart])

    def emit_kind(case: int) -> None:
        with b.if_else(b.icmp_signed("==", tiles, I64(1))) as (one, several):
            with one:
                v.for_each(b, tokens, (2, 4, 6), lambda count: emit(case, count, True))
            with several:
                v.for_each(b, tokens, (4, 6), lambda count: emit(case, count, False))

    v.for_each(b, kind, _KINDS, emit_kind)


@v.instruction(types.void(*[v.integer] * 5))
def _widen_step(b: Builder, target: Value, apart: Value, source: Value, kind: Value, size: Value) -> None:
    """Widen up to STEP bytes to two vectors that lie `apart`. Memory past `size` is not read, and counts as zero."""
    source = v.zero_padded(b, source, size, I64(STEP))
    for half in (0, 1):
        to = offset(b, target, (half, apart))
        v.for_each(b, kind, _KINDS, lambda case, half=half, to=to: v.emit_store(b, to, _half(b, source, case, half)))


@inner
def _tile_of(count: int, tile: int, tiles: int) -> tuple[int, int]:
    """The range of a tile's tokens. Tiles are of nearly equal size, and an odd count is rounded up."""
    pairs = (count + 1) // 2
    return 2 * (pairs * tile // tiles), 2 * (pairs * (tile + 1) // tiles)


@inner
def pack(packed: int, stride: int, x: int, kind: int, count: int, width: int) -> None:
    tiles, row = (count + TOKENS - 1) // TOKENS, 2 * width
    for tile in range(tiles):
        first, last = _tile_of(count, tile, tiles)
        apart = (last - first) * VECTOR
        for token in range(first, last):
            to = packed + first * stride + (token - first) * VECTOR
            for at in range(0, row, STEP):
                _widen_step(to, apart, x + min(token, count - 1) * row + at, kind, row - at)
                to += 2 * apart


@inner
def multiply(
    sums: int, work: int, kind: int, w: int, row_step: int, row_bytes: int, rows: int,
    packed: int, stride: int, count: int, ahead: int, ahead_row: int,
) -> None:  # fmt: skip
    tiles, steps = (count + TOKENS - 1) // TOKENS, (row_bytes + STEP - 1) // STEP
    parts, half = (steps + _DEPTH - 1) // _DEPTH, BLOCK // 2 * ahead_row
    depth, size = (steps + parts - 1) // parts, half // (tiles * parts)
    for tile in range(tiles):
        first, last = _tile_of(count, tile, tiles)
        for k in range(0, steps, depth):
            lanes, now = packed + first * stride + 2 * k * (last - first) * VECTOR, min(depth, steps - k)
            _multiply_part(kind, tiles, last - first, work, k, w + k * STEP, row_step, now, lanes, ahead, size, half)
            ahead += size
        for at in range(0, (last - first) * BLOCK, LANES):
            v.store(sums + (first * BLOCK + at) * 4, v.totals(work + at * VECTOR))
