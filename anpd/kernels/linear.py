"""Matrix products on weights that are read in place: dense ones, and int8 ones with float activations."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from llvmlite import ir
from numba.core import cgutils, types
from torch import Tensor

from anpd.jit import as_int, inlined, inner
from anpd.kernels import simd as v
from anpd.kernels.launch import KINDS, Job, Kernel, dense, readable, start, step_of, steps_of
from anpd.kernels.pointwise import gelu_tanh, times_sigmoid
from anpd.kernels.simd import I64, LANES, VECTOR, Builder, Value
from anpd.kernels.tiles import PANEL, STEP, TOKENS, product

SILU, GELU_TANH = 1, 2
ACTIVATIONS = {SILU: F.silu, GELU_TANH: lambda x: F.gelu(x, approximate="tanh")}
INT8_GROUP = 32  # Rows and groups of int8 weights must be multiples of this.

_BLOCK = 16  # This many outputs are finished together. It is a multiple of both PANEL and LANES.
_SUMS = _BLOCK * VECTOR
_PACKED_BYTES = 3 << 17  # Tokens that share one reading of the weights take at most this much, so they stay in L2.
_WORK_PER_THREAD = 1 << 15  # Fewer weights than this are not worth waking a thread for.


class Weights(ABC):
    """A matrix [outputs, inputs] in one format. A product returns None for operands that it cannot read."""

    shape: tuple[int, ...]

    @abstractmethod
    def dequantized(self) -> Tensor:
        """The matrix as ordinary numbers, for the torch reference."""

    @abstractmethod
    def job(self, out: Tensor, x: Tensor, tokens: int, bias: Tensor | None, up: Any, activation: int) -> Job | None:
        """The job that writes `out`, or None if the kernel cannot run. `up` is None, or weights like these.

        The experts' kernel relies on two things in every format: the job's fields begin with out, x, bias, tokens
        and the weights, and each piece computes its `share_of` the outputs.
        """

    def linear(self, x: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor | None:
        """What `F.linear` gives with these weights."""
        return self._run(x, bias, None, 0, out)

    def gated(self, x: Tensor, up: "Weights", activation: int) -> Tensor | None:
        """What `gated_reference` gives with these weights as the gate, in one launch."""
        return self._run(x, None, up, activation) if type(up) is type(self) and up.shape == self.shape else None

    def _run(
        self, x: Tensor, bias: Tensor | None, up: Any, activation: int, out: Tensor | None = None
    ) -> Tensor | None:
        dtype, shape, x = x.dtype, x.shape, x.contiguous()
        if not (dtype in KINDS and dense(x, dtype) and len(self.shape) == 2 and shape[-1:] == self.shape[1:]):
            return None
        outputs, width = self.shape
        if not (outputs and x.numel()) or not (bias is None or (readable(bias, dtype) and bias.shape == (outputs,))):
            return None
        out = x.new_empty((*shape[:-1], outputs)) if out is None else out
        if (job := self.job(out, x, x.numel() // width, bias, up, activation)) is None:
            return None
        start(job)
        return out

    def _pieces(self, tokens: int) -> int:
        work = self.shape[0] * self.shape[1] * (1 + tokens // 16)
        return min(torch.get_num_threads(), 1 + work // _WORK_PER_THREAD)


@inner
def share_of(outputs: int, piece: int, pieces: int) -> tuple[int, int]:
    blocks = (outputs + _BLOCK - 1) // _BLOCK
    return blocks * piece // pieces * _BLOCK, min(outputs, blocks * (piece + 1) // pieces * _BLOCK)


def gated_reference(x: Tensor, gate: Tensor, up: Tensor, activation: int) -> Tensor:
    return ACTIVATIONS[activation](F.linear(x, gate)) * F.linear(x, up)


class Dense(Weights):
    """A matrix of any strides. A row whose numbers are not adjacent is collected in every product, which is slow."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix, self.shape = matrix, matrix.shape

    def dequantized(self) -> Tensor:
        return self.matrix

    def job(self, out: Tensor, x: Tensor, tokens: int, bias: Tensor | None, up: Any, activation: int) -> Job | None:
        if not readable(self.matrix, x.dtype) or (up and not readable(up.matrix, x.dtype)):
            return None
        matrices = self.matrix, None, None, up and up.matrix, None, None
        return _multiply(self._pieces(tokens), out, x, tokens, bias, activation, matrices, 0, 0)


class Int8(Weights):
    """Weights that equal (levels - zeros) * scales. `scales` and `zeros` are [outputs, groups in a row].

    With no `zeros`, a row has one scale, which is applied to its sum.
    """

    def __init__(self, levels: Tensor, scales: Tensor, zeros: Tensor | None) -> None:
        self.levels, self.scales, self.zeros, self.shape = levels, scales, zeros, levels.shape

    def is_readable(self) -> bool:
        scales, zeros = self.scales, self.zeros
        if not (dense(self.levels, torch.int8) and scales.dtype in KINDS and dense(scales, scales.dtype)):
            return False
        if not len(self.shape) == scales.dim() == 2 or len(scales) != self.shape[0] or not scales.numel():
            return False
        grouped = scales.shape[1] == 1 if zeros is None else dense(zeros, torch.int8) and zeros.shape == scales.shape
        return grouped and self.shape[1] % (scales.shape[1] * INT8_GROUP) == 0

    def dequantized(self) -> Tensor:
        groups = self.levels.unflatten(1, (self.scales.shape[1], -1)).to(self.scales.dtype)
        return ((groups if self.zeros is None else groups - self.zeros[..., None]) * self.scales[..., None]).flatten(1)

    def job(self, out: Tensor, x: Tensor, tokens: int, bias: Tensor | None, up: Any, activation: int) -> Job | None:
        scales = self.scales
        if up and (up.scales.shape != scales.shape or up.scales.dtype != scales.dtype):
            return None
        matrices = self.levels, scales, self.zeros, *((up.levels, up.scales, up.zeros) if up else [None] * 3)
        return _multiply(
            self._pieces(tokens), out, x, tokens, bias, activation, matrices, scales.shape[1], KINDS[scales.dtype]
        )


def _multiply(
    pieces: int, out: Tensor, x: Tensor, tokens: int, bias: Tensor | None, activation: int,
    matrices: tuple[Any, ...], groups: int, scale_kind: int,
) -> Job:  # fmt: skip
    width, outputs, kind = x.shape[-1], out.shape[-1], KINDS[x.dtype]
    row = (2 if kind == v.BFLOAT16 and v.BFLOAT16_DOTS else 4) * width  # bytes of one packed token
    stride = (row // VECTOR + 2) * TOKENS * VECTOR + 64
    vectors = -(-tokens // TOKENS)
    rounds = -(-vectors // max(64 // TOKENS, _PACKED_BYTES // stride))
    vectors = -(-vectors // rounds)
    vectors += -vectors % 3 * (rounds > 1)  # Tiles of three vectors are the fastest.
    spare = PANEL * (width * x.element_size() // VECTOR + 2) * VECTOR
    steps = *steps_of(matrices[0]), *((0, 0) if matrices[3] is None else steps_of(matrices[3])), step_of(bias)
    return _product.job(
        pieces, spare + vectors * (2 * _SUMS + stride) + 8 * groups + 2 * VECTOR, out, x, bias, tokens, *matrices,
        groups, scale_kind, kind, activation, width, outputs, vectors, stride, spare, *steps,
    )  # fmt: skip


@Kernel
def _product(
    piece: int, pieces: int, scratch: int, out: int, x: int, bias: int, tokens: int,
    weight: int, scales: int, zeros: int, up: int, up_scales: int, up_zeros: int, groups: int, scale_kind: int,
    kind: int, activation: int, width: int, outputs: int, most: int, stride: int, spare: int,
    weight_row: int, weight_column: int, up_row: int, up_column: int, bias_step: int,
) -> None:  # fmt: skip
    """Each piece computes a share of the outputs. It reads its weights once for every `most` vectors of tokens."""
    size = v.size_of(kind)
    sums = scratch + spare
    up_sums = sums + most * _SUMS
    packed = up_sums + most * _SUMS
    floats, (first, last) = packed + most * stride, share_of(outputs, piece, pieces)
    row_bytes, steps = width if groups else width * size, (width * size + STEP - 1) // STEP

    for done in range(0, tokens, most * TOKENS):
        count = min(tokens - done, most * TOKENS)
        vectors = (count + TOKENS - 1) // TOKENS
        # Every piece packs the tokens for itself, which is cheaper than waiting for a shared copy.
        _pack(packed, stride, x + done * width * size, kind, count, width)
        for block in range(first, last, _BLOCK):
            end = min(block + _BLOCK, last)
            for n in range(block, end, PANEL):
                for second in range(1 + (up != 0)):
                    row, column = (up_row, up_column) if second else (weight_row, weight_column)
                    w = (up if second else weight) + n * row
                    scale = (up_scales if second else scales) + n * groups * v.size_of(scale_kind)
                    zero = up_zeros if second else zeros
                    to, rows = (up_sums if second else sums) + (n - block) * VECTOR, min(PANEL, end - n)
                    source, step = scratch, spare // PANEL
                    if groups:
                        zero += n * groups if zero else 0
                        _dequantize(scratch, step, kind, w, scale, scale_kind, zero, rows, width, groups, floats)
                    elif rows < PANEL or row_bytes % STEP or column != size:  # `product` reads only whole steps.
                        _copy_rows(scratch, step, w, row, column, size, rows, width)
                    else:
                        source, step = w, row
                    ahead = w + PANEL * row
                    product(kind, source, step, steps, packed, stride, vectors, to, _SUMS, ahead, PANEL * row_bytes)
                    if groups and not zero:
                        _scale_sums(to, vectors, scale, scale_kind, rows)
            target, shift = out + (done * outputs + block) * size, bias + block * bias_step if bias else 0
            _finish(target, outputs * size, kind, count, end - block, sums, up_sums, activation, shift, bias_step)


@inner
def _pack(packed: int, stride: int, x: int, kind: int, count: int, width: int) -> None:
    """Put the tokens in the lanes, in the order in which `product` meets the weights."""
    size, as_it_is = v.size_of(kind), kind == v.BFLOAT16 and v.BFLOAT16_DOTS
    each = 2 * LANES if as_it_is else LANES  # numbers in a vector
    for first in range(0, count, TOKENS):
        square = packed + first // TOKENS * stride
        for k in range(0, (width * size + STEP - 1) // STEP * STEP // size, each):
            for i in range(TOKENS):
                at, y = x + ((first + i) * width + k) * size, v.splat(0)
                if first + i < count and k < width:
                    y = v.read_bytes(at, (width - k) * size) if as_it_is else v.read(at, kind, width - k)
                v.store(square + i * VECTOR, v.evens_first(y) if kind == v.BFLOAT16 and not as_it_is else y)
            v.transpose_pairs(square)
            square += TOKENS * VECTOR


@inner
def _copy_rows(
    target: int, step: int, source: int, row_step: int, column_step: int, size: int, rows: int, width: int
) -> None:
    for row in range(rows):
        if column_step == size:
            v.copy_bytes(target + row * step, source + row * row_step, width * size)
        else:
            v.collect(target + row * step, source + row * row_step, column_step, size, width)
        v.store(target + row * step + width * size, v.splat(0))


@v.instruction(types.void(*[v.integer] * 7))
def _expand(
    b: Builder, target: Value, kind: Value, levels: Value, groups: Value, count: Value, scales: Value, shifts: Value
) -> None:
    """Write levels * scale + shift as numbers of `kind`, in groups of `count` times INT8_GROUP.

    If `scales` is 0, the levels are written as they are.
    """
    chunk = ir.VectorType(ir.IntType(8), LANES)

    def convert(case: int, number: Value, group: Value | None) -> None:
        size = LANES * (4 if case == v.FLOAT32 else 2)
        at, to = v.offset(b, levels, (number, INT8_GROUP)), v.offset(b, target, (number, INT8_GROUP // LANES * size))
        loaded = [b.load(v.pointer(b, b.add(at, I64(k)), chunk), align=1) for k in range(0, INT8_GROUP, LANES)]
        parts = [b.sitofp(part, v.FLOATS) for part in loaded]
        if group is not None:
            scale, shift = (v.emit_broadcast(b, v.offset(b, base, (group, 4)), 4) for base in (scales, shifts))
            parts = [v.fma(b, part, scale, shift) for part in parts]
        if case == v.BFLOAT16 and v.HAS_BFLOAT16:
            both = v.llvm(b, "x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(ir.IntType(16), 32), *parts[::-1])
            v.emit_store(b, to, b.bitcast(both, v.FLOATS))
        else:
            for index, part in enumerate(parts):
                v.emit_store(b, b.add(to, I64(index * size)), part, case)

    def loop(case: int) -> None:
        with b.if_else(b.icmp_signed("==", scales, I64(0))) as (whole, grouped):
            with whole, cgutils.for_range(b, count) as step:
                convert(case, step.index, None)
            with grouped, cgutils.for_range(b, count) as step, cgutils.for_range(b, groups) as group:
                convert(case, v.offset(b, step.index, (group.index, count)), group.index)

    v.for_each_kind(b, kind, loop)


@inner
def _dequantize(
    target: int, step: int, kind: int, levels: int, scales: int, scale_kind: int, zeros: int,
    rows: int, width: int, groups: int, floats: int,
) -> None:  # fmt: skip
    shifts = floats + 4 * groups + VECTOR
    for row in range(rows):
        for group in range(0, groups if zeros else 0, LANES):
            index = row * groups + group
            scale = v.read(scales + index * v.size_of(scale_kind), scale_kind, groups - group)
            v.store(floats + 4 * group, scale)
            v.store(shifts + 4 * group, v.splat(0) - scale * v.read_int8(zeros + index, groups - group))
        count = width // groups // INT8_GROUP
        _expand(target + row * step, kind, levels + row * width, groups, count, floats if zeros else 0, shifts)


@inner
def _scale_sums(sums: int, vectors: int, scales: int, kind: int, rows: int) -> None:
    for row in range(rows):
        scale = v.splat(v.peek_as(scales + row * v.size_of(kind), kind))
        for at in range(sums + row * VECTOR, sums + vectors * _SUMS, as_int(_SUMS)):
            v.store(at, v.load(at) * scale)


@inlined
def through_gate(gate: v.Vector, up: v.Vector, activation: int, kind: int) -> v.Vector:
    """activation(gate) * up, rounded wherever torch's separate operations would round."""
    x = v.rounded(gate, kind)
    return v.rounded(gelu_tanh(x) if activation == GELU_TANH else times_sigmoid(x, x), kind) * v.rounded(up, kind)


@inner
def _finish(
    out: int, step: int, kind: int, count: int, outputs: int, sums: int, up: int, activation: int,
    bias: int, bias_step: int,
) -> None:  # fmt: skip
    """Unpack a block of sums into rows of the result, and apply the gate or add the bias."""
    size = v.size_of(kind)
    for first in range(0, count, TOKENS):
        for n in range(0, outputs, LANES):
            square = first // TOKENS * _SUMS + n * VECTOR
            for i in range(TOKENS):
                at = square + 2 * i * VECTOR
                y = v.add_pairs(v.load(sums + at), v.load(sums + at + VECTOR))
                if activation:
                    y = through_gate(y, v.add_pairs(v.load(up + at), v.load(up + at + VECTOR)), activation, kind)
                v.store(sums + square + i * VECTOR, y)
            v.transpose_pairs(sums + square)
            shift = v.read_apart(bias + n * bias_step, bias_step, kind, outputs - n) if bias else v.splat(0)
            for i in range(min(TOKENS, count - first)):
                y = v.load(sums + square + i * VECTOR) + shift
                v.write(out + (first + i) * step + n * size, kind, outputs - n, y)
