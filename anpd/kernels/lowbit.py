"""Weights rounded to 4, 6 or 8 bits, for drafts only: the products round the activations to 8 bits too.

Each GROUP weights of a row share a bfloat16 scale, and a weight is (level - 2 ** (bits - 1)) * scale. A vector holds
four levels of each of LANES outputs, so one integer dot product serves LANES outputs with no horizontal sum.

The layout is [panel of LANES outputs][block of two groups][2 * bits + 1 vectors]: each group's levels in `bits`
vectors, then both groups' scales. `_PLANES` says where in its group's vectors each bit of a level lies.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from llvmlite import ir
from numba.core import cgutils, types
from torch import Tensor

from anpd.jit import inner
from anpd.kernels import extensions
from anpd.kernels import simd as v
from anpd.kernels.launch import KINDS, MEMO, Job, Kernel, step_of
from anpd.kernels.linear import Weights
from anpd.kernels.product import through_gate
from anpd.kernels.shares import pieces_for_product, share_of
from anpd.kernels.simd import FLOATS, I32, I64, LANES, VECTOR, WORDS, Builder, Value, offset, words

BITS = (4, 6, 8)
GROUP = 32
TILE = 8 if v.REGISTERS == 32 else 4  # This many tokens share one unpacking of the weights.
INSTRUCTIONS = "generic"
if LANES > 4 and ("+avx512bw" if LANES == 16 else "+avx2") in v.FEATURES:
    INSTRUCTIONS = "vnni" if ("+avx512vnni" if LANES == 16 else "+avxvnni") in v.FEATURES else "avx2"

_BLOCK = 2 * GROUP
# A record holds one group of one token: the int8 activations, their scale, and the term that cancels the levels'
# offset in a dot product.
_RECORD = GROUP + 8
_AHEAD = 4096  # Weights are prefetched this many bytes ahead.
_RUNS = {4: 8, 6: 2, 8: 8}  # For each size of level, the products of this many vectors fit in sums of 16 bits.
_TRIES = 9  # This many scales are tried for each group.
# A level is stored in one or two parts. For each four positions of a group, this lists the (vector, shift, bits) of
# those parts, with the lowest bits first.
_PLANES = {
    4: [[(quad // 2, quad % 2 * 4, 4)] for quad in range(8)],
    6: [[(quad // 2, quad % 2 * 4, 4), (4 + quad // 4, quad % 4 * 2, 2)] for quad in range(8)],
    8: [[(quad, 0, 8)] for quad in range(8)],
}


def packed_bytes(shape: tuple[int, ...], bits: int) -> int:
    return -(-shape[0] // LANES) * -(-shape[1] // _BLOCK) * (2 * bits + 1) * VECTOR


class LowBit(Weights):
    """A copy of a dense, contiguous `matrix`.

    `importance` is the typical size of each input. Columns that meet large inputs are then rounded more finely.
    """

    def __init__(self, matrix: Tensor, bits: int, importance: Tensor | None = None) -> None:
        self.shape, self.bits = tuple(matrix.shape), bits
        outputs, width = matrix.shape
        self._blocks = -(-width // _BLOCK)
        # Columns are stretched before rounding, and the inputs shrunk to match (AWQ, arXiv 2306.00978).
        stretch = torch.ones(width, device="cpu") if importance is None else importance.float().sqrt()
        stretch = F.pad(stretch.float(), (0, -width % _BLOCK), value=1)
        self._shrink = 1 / stretch
        self._packed = torch.empty(packed_bytes(matrix.shape, bits), dtype=torch.uint8, device="cpu")
        pieces, kind = torch.get_num_threads(), KINDS[matrix.dtype]
        _pack(pieces, (_BLOCK + 2) * VECTOR, self._packed, matrix, stretch, kind, bits, outputs, width)

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        return self._packed, self._shrink

    def first_rows(self, count: int) -> "LowBit":
        part = copy.copy(self)
        part.shape = count, self.shape[1]
        return part

    def dequantized(self) -> Tensor:
        vectors = self._packed.view(-1, self._blocks, 2 * self.bits + 1, LANES, 4)
        planes = vectors[:, :, :-1].unflatten(2, (2, self.bits)).int()
        quads: list[Any] = [
            sum((planes[:, :, :, at] >> shift & (1 << bits) - 1) << 4 * i for i, (at, shift, bits) in enumerate(parts))
            for parts in _PLANES[self.bits]
        ]
        levels = torch.stack(quads, 3).permute(0, 4, 1, 2, 3, 5).flatten(4)  # [panels, LANES, blocks, 2, GROUP]
        scales = vectors[:, :, -1].contiguous().view(torch.bfloat16).transpose(1, 2).float()
        matrix = ((levels - (1 << self.bits - 1)) * scales[..., None]).flatten(2).flatten(0, 1) * self._shrink
        return matrix[: self.shape[0], : self.shape[1]]

    def job(self, out: Tensor, x: Tensor, tokens: int, bias: Tensor | None, up: Any, activation: int) -> Job | None:
        """A gate and its `up` share one rounded input, so both must have been packed with the same importance."""
        if up and up.bits != self.bits:
            return None
        outputs, width = self.shape
        scratch = 2 * TILE * VECTOR + 4 * GROUP + -(-tokens // TILE) * TILE * self._blocks * 2 * _RECORD
        return PRODUCTS["sdot" if extensions.usable(extensions.SDOT) else INSTRUCTIONS].job(
            pieces_for_product(outputs, width, tokens), scratch, out, x, bias, tokens, self._packed, up and up._packed,
            self._shrink, self.bits, KINDS[x.dtype], activation, outputs, width, step_of(bias),
        )  # fmt: skip


def _dot(b: Builder, instructions: str, sums: Value, pairs: list[tuple[Value, Value]], bits: int) -> Value:
    """For each of `pairs`, add to each lane the products of its four unsigned levels and its four signed numbers."""
    if instructions == "avx2":
        return _dot_in_shorts(b, sums, pairs, bits)
    for levels, numbers in pairs:
        if instructions == "vnni":
            sums = v.llvm(b, f"x86.avx512.vpdpbusd.{32 * LANES}", WORDS, sums, levels, numbers)
        elif instructions == "sdot":
            sums = _signed_dot(b, sums, b.xor(levels, words(0x80808080)) if bits == 8 else levels, numbers)
        else:
            for shift in (0, 8, 16, 24):
                sums = b.add(sums, b.mul(b.and_(b.lshr(levels, words(shift)), words(255)), _byte(b, numbers, shift)))
    return sums


def _signed_dot(b: Builder, sums: Value, x: Value, y: Value) -> Value:
    """`sdot`, which takes both its operands as signed. Levels of 8 bits must lose their offset first."""
    if v.HAS_SDOT:
        return v.arm_dot(b, "dotprod", "sdot $0.4s, $2.16b, $3.16b", sums, x, y)
    for shift in (0, 8, 16, 24):
        sums = b.add(sums, b.mul(_byte(b, x, shift), _byte(b, y, shift)))
    return sums


def _byte(b: Builder, x: Value, shift: int) -> Value:
    return b.ashr(b.shl(x, words(24 - shift)), words(24))


def _dot_in_shorts(b: Builder, sums: Value, pairs: list[tuple[Value, Value]], bits: int) -> Value:
    """Add up all `pairs` in 16 bits, and widen once. Levels of 8 bits would overflow, and are taken as two halves."""
    names = ("avx2.pmadd.ub.sw", "avx2.pmadd.wd") if LANES == 8 else ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
    octets, shorts = ir.VectorType(ir.IntType(8), 4 * LANES), ir.VectorType(ir.IntType(16), 2 * LANES)
    for shift in (0, 4) if bits == 8 else (0,):
        total = ir.Constant(shorts, None)
        for levels, numbers in pairs:
            operands = _field(b, levels, shift, 4) if bits == 8 else levels, numbers
            total = b.add(total, v.llvm(b, f"x86.{names[0]}", shorts, *(b.bitcast(x, octets) for x in operands)))
        sums = b.add(sums, v.llvm(b, f"x86.{names[1]}", WORDS, total, ir.Constant(shorts, [1 << shift] * 2 * LANES)))
    return sums


def _field(b: Builder, plane: Value, shift: int, bits: int) -> Value:
    return plane if bits == 8 else b.and_(b.lshr(plane, words(shift)), words(0x01010101 * ((1 << bits) - 1)))


def _levels(b: Builder, planes: list[Value], parts: list[tuple[int, int, int]]) -> Value:
    low, *high = (_field(b, planes[at], shift, size) for at, shift, size in parts)
    return b.or_(low, b.shl(high[0], words(4))) if high else low


def _emit_tile(b: Builder, instructions: str, bits: int, tokens: int, args: Sequence[Value]) -> None:
    sums, weights, records, blocks = args
    totals = [cgutils.alloca_once_value(b, ir.Constant(FLOATS, None)) for _ in range(tokens)]
    with cgutils.for_range(b, blocks) as block:
        w = offset(b, weights, (block.index, (2 * bits + 1) * VECTOR))
        for half in (0, 1):
            for line in range(half * bits * VECTOR, ((half + 1) * bits + half) * VECTOR, 64):
                v.prefetch(b, b.add(w, I64(_AHEAD + line)))
            x = [
                offset(b, records, (block.index, 2 * TILE * _RECORD), (half * TILE + t, _RECORD)) for t in range(tokens)
            ]
            planes = [b.bitcast(v.emit_load(b, offset(b, w, (half * bits + i, VECTOR))), WORDS) for i in range(bits)]
            centred = instructions == "sdot" and bits == 8
            dots = [words(0) if centred else v.emit_broadcast(b, b.add(at, I64(GROUP + 4)), 4, WORDS) for at in x]
            run = _RUNS[bits] if instructions == "avx2" else 1
            for first in range(0, 8, run):
                quads = {quad: _levels(b, planes, _PLANES[bits][quad]) for quad in range(first, first + run)}
                for token, record in enumerate(x):
                    pairs = [(quads[i], v.emit_broadcast(b, b.add(record, I64(4 * i)), 4, WORDS)) for i in quads]
                    dots[token] = _dot(b, instructions, dots[token], pairs, bits)
            scale = v.half_of(b, v.emit_load(b, offset(b, w, (2 * bits, VECTOR))), half)
            for dot, record, total in zip(dots, x, totals):
                both = b.fmul(scale, v.emit_broadcast(b, b.add(record, I64(GROUP)), 4))
                b.store(v.fma(b, b.sitofp(dot, FLOATS), both, b.load(total)), total)
            v.fence(b)
    for token, total in enumerate(totals):
        v.emit_store(b, offset(b, sums, (token, VECTOR)), b.load(total))


def _tile_with(instructions: str) -> Any:
    @v.instruction(types.void(*[v.integer] * 6))
    def tile(b: Builder, bits: Value, tokens: Value, *args: Value) -> None:
        """tile(bits, tokens, sums, weights, records, blocks): one panel's sums for up to TILE tokens."""
        with b.if_else(b.icmp_signed(">", tokens, I64(TILE // 2))) as (many, few):
            with many:
                v.for_each(b, bits, BITS, lambda case: _emit_tile(b, instructions, case, TILE, args))
            with few:
                v.for_each(b, bits, BITS, lambda case: _emit_tile(b, instructions, case, TILE // 2, args))

    return tile


@v.instruction(types.void(*[v.integer] * 3))
def _round_group(b: Builder, record: Value, numbers: Value, middle: Value) -> None:
    group, real = ir.VectorType(ir.FloatType(), GROUP), ir.FloatType()
    x = b.load(v.pointer(b, numbers, group), align=4)
    sizes = b.bitcast(v.llvm(b, "fabs.v32f32", group, x), ir.VectorType(I32, GROUP))  # Their bits sort as they do.
    largest = b.bitcast(v.llvm(b, "vector.reduce.smax.v32i32", I32, sizes), real)
    scale = b.fadd(b.fmul(largest, real(1 / 127)), real(1e-30))
    inverse = b.insert_element(group(None), b.fdiv(real(1), scale), I32(0))
    inverse = b.shuffle_vector(inverse, inverse, ir.VectorType(I32, GROUP)(None))
    rounded = b.fptosi(v.llvm(b, "rint.v32f32", group, b.fmul(x, inverse)), ir.VectorType(I32, GROUP))
    octets = b.trunc(rounded, ir.VectorType(ir.IntType(8), GROUP))
    b.store(octets, v.pointer(b, record, octets.type), align=1)
    v.poke(b, b.add(record, I64(GROUP)), scale)
    total = v.llvm(b, "vector.reduce.add.v32i32", I32, rounded)
    b.store(b.neg(b.mul(total, b.trunc(middle, I32))), v.pointer(b, b.add(record, I64(GROUP + 4)), I32))


_tile: Any = None  # The kernel is compiled with the result of `_tile_with` in its place.


def _low_bit_product(
    piece: int, pieces: int, scratch: int, out: int, x: int, bias: int, tokens: int, packed: int, up: int, shrink: int,
    bits: int, kind: int, activation: int, outputs: int, width: int, bias_step: int,
) -> None:  # fmt: skip
    size, blocks, (start, end) = v.size_of(kind), (width + _BLOCK - 1) // _BLOCK, share_of(outputs, piece, pieces)
    numbers = scratch + 2 * TILE * VECTOR
    records = numbers + 4 * GROUP
    # A thread rounds the tokens once. Unused places in the last tile hold garbage, and their sums are ignored.
    for token in range(v.peek_integer(scratch + MEMO), tokens):
        for group in range(2 * blocks):
            for k in range(group * GROUP, (group + 1) * GROUP, LANES):
                y = v.read(x + (token * width + k) * size, kind, max(width - k, 0)) * v.load(shrink + 4 * k)
                v.store(numbers + 4 * (k - group * GROUP), y)
            record = records + ((token // TILE * 2 * blocks + group) * TILE + token % TILE) * _RECORD
            _round_group(record, numbers, 1 << bits - 1)
    v.poke_integer(scratch + MEMO, tokens)

    for n in range(start, end, LANES):
        at = n // LANES * blocks * (2 * bits + 1) * VECTOR
        shift = v.read_apart(bias + n * bias_step, bias_step, kind, outputs - n) if bias else v.splat(0)
        for first in range(0, tokens, TILE):
            for second in range(1 + (up != 0)):
                sums, weights = scratch + second * TILE * VECTOR, (up if second else packed) + at
                _tile(bits, tokens - first, sums, weights, records + first * 2 * blocks * _RECORD, blocks)
            for i in range(min(TILE, tokens - first)):
                y = v.load(scratch + i * VECTOR) + shift
                if up:
                    y = through_gate(y, v.load(scratch + (TILE + i) * VECTOR), activation, kind)
                v.write(out + ((first + i) * outputs + n) * size, kind, outputs - n, y)


PRODUCTS = {name: Kernel(_low_bit_product, name, {"_tile": _tile_with(name)}) for name in (INSTRUCTIONS, "sdot")}


@v.instruction(v.vector(v.vector, v.vector))
def _nearest_level(b: Builder, x: Value, middle: Value) -> Value:
    """The nearest whole number from -middle to middle - 1. NaN gives -middle."""
    x = v.larger(b, v.llvm(b, f"rint.v{LANES}f32", FLOATS, x), b.fneg(middle))
    return b.select(b.fcmp_ordered("<", x, middle), x, b.fsub(middle, v.floats(1)))


@v.instruction(types.void(*[v.integer] * 3))
def _store_block(b: Builder, target: Value, source: Value, bits: Value) -> None:
    """Pack one block. `source` holds a float32 vector for each position's level, then for each group's scale."""

    def emit(size: int) -> None:
        with cgutils.for_range(b, I64(2)) as half:
            planes = [words(0)] * size
            for k in range(GROUP):
                level = b.fptosi(v.emit_load(b, offset(b, source, (half.index, GROUP * VECTOR), (k, VECTOR))), WORDS)
                for i, (at, shift, count) in enumerate(_PLANES[size][k // 4]):
                    part = b.and_(b.lshr(level, words(4 * i)), words((1 << count) - 1))
                    planes[at] = b.or_(planes[at], b.shl(part, words(shift + k % 4 * 8)))
            for at, plane in enumerate(planes):
                v.emit_store(b, offset(b, target, (half.index, size * VECTOR), (at, VECTOR)), plane)

    v.for_each(b, bits, BITS, emit)
    low, high = (b.bitcast(v.emit_load(b, offset(b, source, (_BLOCK + i, VECTOR))), WORDS) for i in (0, 1))
    v.emit_store(b, offset(b, target, (bits, 2 * VECTOR)), b.or_(b.lshr(low, words(16)), high))


@inner
def _round_weights(group: int, scale_at: int, middle: int) -> None:
    """Replace a group's weights by their levels, with the best of a few scales. Each lane holds one output."""
    zero, one, limit = v.splat(0), v.splat(1), v.splat(middle)
    extreme = v.splat(1e-15)
    for at in range(group, group + GROUP * VECTOR, VECTOR):
        w = v.load(at)
        extreme = v.if_above(w * w, extreme * extreme, w, extreme)
    best, best_fit = extreme / (zero - limit), zero
    for attempt in range(_TRIES):
        # The largest weight goes near -middle, which is the level furthest from zero.
        inverse, dot, norm = v.splat(0.6 - middle - 0.2 * attempt) / extreme, zero, v.splat(1e-9)
        for at in range(group, group + GROUP * VECTOR, VECTOR):
            level = _nearest_level(v.load(at) * inverse, limit)
            dot, norm = v.fma(level, v.load(at), dot), v.fma(level, level, norm)
        scale = dot / norm  # This is the least-squares scale. Its error falls as scale * dot rises.
        best, best_fit = v.if_above(scale * dot, best_fit, scale, best), v.larger(scale * dot, best_fit)
    best = v.rounded(best, v.BFLOAT16)
    v.store(scale_at, best)
    for at in range(group, group + GROUP * VECTOR, VECTOR):
        v.store(at, _nearest_level(v.load(at) * (one / best), limit) + limit)


@Kernel
def _pack(
    piece: int, pieces: int, scratch: int, packed: int, matrix: int, stretch: int,
    kind: int, bits: int, outputs: int, width: int,
) -> None:  # fmt: skip
    size, blocks, panels = v.size_of(kind), (width + _BLOCK - 1) // _BLOCK, (outputs + LANES - 1) // LANES
    for panel in range(panels * piece // pieces, panels * (piece + 1) // pieces):
        for block in range(blocks):
            for k in range(block * _BLOCK, (block + 1) * _BLOCK, LANES):
                square = scratch + (k - block * _BLOCK) * VECTOR
                for i in range(LANES):
                    row = panel * LANES + i
                    w = v.read(matrix + (row * width + k) * size, kind, max(width - k, 0) * (row < outputs))
                    v.store(square + i * VECTOR, w * v.load(stretch + 4 * k))
                v.transpose(square)
            for half in range(2):
                _round_weights(scratch + half * GROUP * VECTOR, scratch + (_BLOCK + half) * VECTOR, 1 << bits - 1)
            _store_block(packed + (panel * blocks + block) * (2 * bits + 1) * VECTOR, scratch, bits)
