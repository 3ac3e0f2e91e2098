"""The lane product: tokens sit in the lanes of a vector, and each weight is broadcast against them.

Weights are read once, where they lie. Each sum runs in one fixed order, so a token's result does not
depend on which other tokens share the pass.

"Packed" numbers are laid out [vector][position][lane], with a stride in bytes between vectors.
"""

from llvmlite import ir
from numba.core import cgutils, types

from anpd.jit import inner
from anpd.kernels import simd as v
from anpd.kernels.simd import I64, LANES, VECTOR, Builder, Value

PANEL = 12  # weight rows in flight
TOKENS = LANES // 2  # in one vector of a matrix product: fewer cost the same
SQUARE = LANES * VECTOR  # bytes


def offset(b: Builder, base: Value, *terms: tuple[Value, Value]) -> Value:
    for count, step in terms:
        base = b.add(base, b.mul(count, step))
    return base


def _tile(b: Builder, unit: int, rows: int, vectors: int, args: list[Value], ahead: Value) -> None:
    """`rows` x `vectors` sums, held in registers over the whole depth."""
    w, row_step, depth_step, depth, x, x_stride, sums, sums_stride, resume, pace, apart = args

    grid = [(row, j) for row in range(rows) for j in range(vectors)]
    places = {(row, j): offset(b, sums, (I64(j), sums_stride), (I64(row), I64(VECTOR))) for row, j in grid}
    held = {key: cgutils.alloca_once_value(b, ir.Constant(v.FLOATS, None)) for key in grid}
    with b.if_then(b.icmp_signed("!=", resume, I64(0))):
        for key in grid:
            b.store(v.emit_load(b, places[key]), held[key])
    with cgutils.for_range(b, depth) as loop:
        k = loop.index
        v.prefetch(b, offset(b, ahead, (k, pace)))
        v.prefetch(b, offset(b, b.add(ahead, apart), (k, pace)))
        lanes = [v.emit_load(b, offset(b, x, (I64(j), x_stride), (k, I64(VECTOR)))) for j in range(vectors)]
        for row in range(rows):
            weight = v.emit_broadcast(b, offset(b, w, (I64(row), row_step), (k, depth_step)), unit)
            for j in range(vectors):
                b.store(v.fma(b, weight, lanes[j], b.load(held[row, j])), held[row, j])
    for key in grid:
        v.emit_store(b, places[key], b.load(held[key]))


def _rows_for(vectors: int) -> int:
    return max(n for n in (12, 6, 4) if (n + 1) * vectors < v.REGISTERS)


def _multiply(b: Builder, unit: int, args: tuple[Value, ...]) -> None:
    w, row_step, depth_step, depth, x, x_stride, vectors, sums, sums_stride, resume = args[:10]
    ahead, ahead_size, apart = args[10:]
    sweeps = b.lshr(b.add(b.mul(vectors, I64(PANEL // _rows_for(2))), I64(1)), I64(1))
    steps = b.mul(sweeps, depth)
    pace = b.udiv(b.add(ahead_size, b.sub(steps, I64(1))), steps)
    reached = cgutils.alloca_once_value(b, ahead)
    # Two vectors at a time, but a last odd one joins its neighbours: alone it would wait on loads.
    groups = b.select(b.icmp_signed("==", vectors, I64(1)), I64(1), b.lshr(vectors, I64(1)))
    with cgutils.for_range(b, groups) as group:
        done = b.mul(group.index, I64(2))
        left = b.sub(vectors, done)
        now = b.select(b.icmp_signed("<=", left, I64(3)), left, I64(2))
        for count in (1, 2, 3):
            rows = _rows_for(count)
            with (
                b.if_then(b.icmp_signed("==", now, I64(count))),
                cgutils.for_range(b, I64(PANEL // rows)) as loop,
            ):
                first = b.mul(loop.index, I64(rows))
                weights, lanes = offset(b, w, (first, row_step)), offset(b, x, (done, x_stride))
                to = offset(b, sums, (done, sums_stride), (first, I64(VECTOR)))
                part = [weights, row_step, depth_step, depth, lanes, x_stride, to, sums_stride, resume, pace, apart]
                _tile(b, unit, rows, count, part, b.load(reached))
                b.store(offset(b, b.load(reached), (depth, pace)), reached)


@v.instruction(types.void(*[v.integer] * 13))
def multiply(b: Builder, *args: Value) -> None:
    """multiply(w, row_step, depth_step, depth, x, x_stride, vectors, sums, sums_stride, resume,
    ahead, size, apart)

    Packed `sums` = (or +=, to `resume`) PANEL float32 rows at `w` times packed `x`.
    Meanwhile `size` bytes at `ahead`, and as many `apart` from those, are prefetched at an even pace.
    Memory then never idles, and two streams draw more from it than one.
    """
    _multiply(b, 1, args)


@v.instruction(types.void(*[v.integer] * 13))
def multiply_pairs(b: Builder, *args: Value) -> None:
    """The same with two lanes a token, for even and odd positions; `depth` counts pairs.

    That halves the loads for each multiplication, and the number of tokens that a pass is rounded up to.
    """
    _multiply(b, 2, args)


@inner
def widen(target: int, target_step: int, source: int, step: int, kind: int, rows: int, width: int) -> None:
    """Copy rows as float32. Each is padded with zeros to a whole vector."""
    whole = width // LANES
    for row in range(rows):
        to, at = target + row * target_step, source + row * step
        v.widen_vectors(to, at, kind, whole)
        if width % LANES:
            v.store(to + whole * VECTOR, v.read(at + whole * LANES * v.size_of(kind), kind, width % LANES))


def padded(count: int) -> int:
    """Bytes for `count` positions of one packed vector, with room for a last panel and square."""
    return -(-(count + PANEL) // LANES) * SQUARE + 64
