"""Round a matrix to 4, 6 or 8 bits. Each group of a row gets the best of some scales and zero points."""

import torch
import torch.nn.functional as F
from numba.core import types
from torch import Tensor

from anpd.jit import inner
from anpd.kernels import simd as v
from anpd.kernels.launch import KINDS, Kernel
from anpd.kernels.lowbit import matrix
from anpd.kernels.lowbit.formats import BITS, GROUP, LEAST_EXPONENT, ROUNDED, SCALE_BIAS, SCALE_SHIFT, ZEROS
from anpd.kernels.simd import FLOATS, I64, LANES, VECTOR, WORDS, Builder, Value, offset, words

LARGEST = 1800.0  # The scales do not reach weights beyond this size.
_CODES = 1 << 10  # of scales
_LEAST_SCALE = 2.0**LEAST_EXPONENT


def packed(weights: Tensor, bits: int, stretch: Tensor | None = None) -> Tensor:
    """The panels, [..., bytes], of `weights` [..., outputs, inputs], whose columns are multiplied by `stretch`."""
    data, (outputs, width) = matrix.allocate(ROUNDED[bits], tuple(weights.shape)), weights.shape[-2:]
    for target, source in zip(data.view(-1, data.shape[-1]), weights.detach().reshape(-1, outputs, width)):
        source = source.contiguous() if source.dtype in KINDS else source.float().contiguous()
        pieces, scratch, kind = 4 * torch.get_num_threads(), (GROUP + 1) * VECTOR, KINDS[source.dtype]
        _round_matrix(pieces, scratch, target, source, stretch, kind, bits, outputs, width)
    return data


def rounded(weights: Tensor, bits: int, importance: Tensor | None = None) -> matrix.LowBit:
    """A copy of a matrix, or of a stack of them. A column is more exact if its input has a large `importance`.

    Columns are stretched before rounding, and the inputs shrunk to match (AWQ, arXiv 2306.00978).
    """
    stretch = None if importance is None else F.pad(importance.float().sqrt(), (0, -len(importance) % GROUP), value=1)
    shrink = None if stretch is None else 1 / stretch
    return matrix.LowBit(ROUNDED[bits], packed(weights, bits, stretch), tuple(weights.shape[-2:]), shrink=shrink)


@v.instruction(v.vector(v.vector, v.vector))
def _nearest(b: Builder, x: Value, top: Value) -> Value:
    """The nearest whole number from 0 to `top`. NaN gives 0."""
    x = v.larger(b, v.llvm(b, f"rint.v{LANES}f32", FLOATS, x), v.floats(0))
    return b.select(b.fcmp_ordered("<", x, top), x, top)


@v.instruction(v.vector(v.vector))
def _code_of(b: Builder, scale: Value) -> Value:
    """The code of the largest scale that is not above `scale`."""
    return b.sitofp(b.sub(b.lshr(b.bitcast(scale, WORDS), words(SCALE_SHIFT)), words(SCALE_BIAS)), FLOATS)


@v.instruction(v.vector(v.vector))
def _scale_of(b: Builder, code: Value) -> Value:
    return b.bitcast(b.shl(b.add(b.fptosi(code, WORDS), words(SCALE_BIAS)), words(SCALE_SHIFT)), FLOATS)


@v.instruction(types.void(*[v.integer] * 3))
def _store_block(b: Builder, target: Value, source: Value, bits: Value) -> None:
    """Write one block of a panel. `source` holds a float32 vector for each position's level, then for the header."""
    *levels, header = (b.fptosi(v.emit_load(b, offset(b, source, (k, VECTOR))), WORDS) for k in range(GROUP + 1))
    b.store(b.trunc(header, v.SHORTS), v.pointer(b, target, v.SHORTS), align=1)

    def emit(size: int) -> None:
        planes = [words(0)] * size
        for k, level in enumerate(levels):
            quad = k // 4
            # Each part of a level is (its first bit, its size, the word that it goes to, its first bit in a byte).
            parts = [(0, 8, quad, 0)] if size == 8 else [(0, 4, quad % 4, quad // 4 * 4)]
            for first, count, word, to in parts + [(4, 2, 4 + quad % 2, quad // 2 * 2)] * (size == 6):
                part = b.and_(b.lshr(level, words(first)), words((1 << count) - 1))
                planes[word] = b.or_(planes[word], b.shl(part, words(k % 4 * 8 + to)))
        for word, plane in enumerate(planes):
            v.emit_store(b, b.add(target, I64(2 * LANES + word * VECTOR)), plane)

    v.for_each(b, bits, BITS, emit)


@inner
def _round_weights(group: int, bits: int) -> None:
    """Replace a group's weights by their levels, and write the header after them. Each lane holds one row."""
    end, nothing, top = group + GROUP * VECTOR, v.splat(0), v.splat((1 << bits) - 1)
    step, below, above = v.splat((1 << bits) / ZEROS), nothing, nothing
    for at in range(group, end, VECTOR):
        below, above = v.larger(nothing - v.load(at), below), v.larger(v.load(at), above)
    spanning = _code_of(v.larger((below + above) / top, v.splat(_LEAST_SCALE)))
    least_error, best_code, best_zero = v.splat(3e38), nothing, nothing
    # With few levels it pays to clip the largest weights. With many, the zero point is coarse and needs some slack.
    for change in range(-3 if bits == 4 else 0, 3):
        code = _nearest(spanning + v.splat(change), v.splat(_CODES - 1))
        scale = _scale_of(code)
        inverse = v.splat(1) / scale
        centred = v.if_above(below + above, nothing, (top + (below - above) * inverse) * v.splat(0.5), nothing) / step
        for shift in range(-1, 2):
            zero, error = _nearest(centred + v.splat(shift), v.splat(ZEROS - 1)), nothing
            for at in range(group, end, VECTOR):
                exact = v.fma(v.load(at), inverse, zero * step)
                miss = _nearest(exact, top) - exact
                error = v.fma(miss, miss, error)
            error = error * scale * scale
            best_code, best_zero = (
                v.if_above(least_error, error, code, best_code),
                v.if_above(least_error, error, zero, best_zero),
            )
            least_error = v.if_above(least_error, error, error, least_error)
    inverse = v.splat(1) / _scale_of(best_code)
    for at in range(group, end, VECTOR):
        v.store(at, _nearest(v.fma(v.load(at), inverse, best_zero * step), top))
    v.store(end, v.fma(best_code, v.splat(ZEROS), best_zero))


@Kernel
def _round_matrix(
    piece: int, pieces: int, scratch: int, target: int, source: int, stretch: int,
    kind: int, bits: int, outputs: int, width: int,
) -> None:  # fmt: skip
    size, blocks, panels = v.size_of(kind), (width + GROUP - 1) // GROUP, (outputs + LANES - 1) // LANES
    for panel in range(panels * piece // pieces, panels * (piece + 1) // pieces):
        for block in range(blocks):
            for k in range(block * GROUP, (block + 1) * GROUP, LANES):
                square = scratch + k % GROUP * VECTOR
                for i in range(LANES):
                    row = panel * LANES + i
                    w = v.read(source + (row * width + k) * size, kind, max(width - k, 0) * (row < outputs))
                    v.store(square + i * VECTOR, w * v.load(stretch + 4 * k) if stretch else w)
                v.transpose(square)
            _round_weights(scratch, bits)
            _store_block(target + (panel * blocks + block) * (2 + 4 * bits) * LANES, scratch, bits)
