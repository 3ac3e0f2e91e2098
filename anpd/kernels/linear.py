"""Matrix products on weights that are read in place: dense ones, and int8 ones with float activations."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from llvmlite import ir
from numba.core import cgutils, types
from torch import Tensor

from anpd.jit import as_int, inner
from anpd.kernels import simd as v
from anpd.kernels.launch import KINDS, Kernel, dense
from anpd.kernels.simd import I64, LANES, VECTOR, Builder, Value
from anpd.kernels.tiles import PANEL, STEP, TOKENS, product

SILU, GELU_TANH = 1, 2
ACTIVATIONS = {SILU: F.silu, GELU_TANH: lambda x: F.gelu(x, approximate="tanh")}
INT8_GROUP = 32  # Rows and groups of int8 weights must be multiples of this.

_BLOCK = 16  # outputs finished together: whole panels, and whole vectors
_SUMS = _BLOCK * VECTOR
_PACKED_BYTES = 3 << 17  # of tokens that share one reading of the weights, so that they stay in the second cache
_WORK_PER_THREAD = 1 << 15  # weights; less than this is not worth waking a thread


class Weights(ABC):
    """A matrix [outputs, inputs] in one format. A product returns None for operands that it cannot read."""

    shape: tuple[int, ...]

    @abstractmethod
    def dequantized(self) -> Tensor:
        """The numbers that it stands for, with which torch gives the reference."""

    @abstractmethod
    def _launch(self, out: Tensor, x: Tensor, tokens: int, bias: Tensor | None, up: Any, activation: int) -> bool:
        """Whether the kernel could run. `up` is None, or has this format and shape."""

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor | None:
        """`F.linear`."""
        return self._run(x, bias, None, 0)

    def gated(self, x: Tensor, up: "Weights", activation: int) -> Tensor | None:
        """`gated_reference` with these weights as the gate, in one launch."""
        return self._run(x, None, up, activation) if type(up) is type(self) and up.shape == self.shape else None

    def _run(self, x: Tensor, bias: Tensor | None, up: Any, activation: int) -> Tensor | None:
        dtype, shape, x = x.dtype, x.shape, x.contiguous()
        if not (dtype in KINDS and dense(x, dtype) and len(self.shape) == 2 and shape[-1:] == self.shape[1:]):
            return None
        outputs, width = self.shape
        if not (outputs and x.numel()) or not (bias is None or (dense(bias, dtype) and bias.shape == (outputs,))):
            return None
        out = x.new_empty((*shape[:-1], outputs))
        return out if self._launch(out, x, x.numel() // width, bias, up, activation) else None

    def _pieces(self, tokens: int) -> int:
        work = self.shape[0] * self.shape[1] * (1 + tokens // 16)
        return min(torch.get_num_threads(), 1 + work // _WORK_PER_THREAD)


def gated_reference(x: Tensor, gate: Tensor, up: Tensor, activation: int) -> Tensor:
    return ACTIVATIONS[activation](F.linear(x, gate)) * F.linear(x, up)


class Dense(Weights):
    def __init__(self, matrix: Tensor) -> None:
        self.matrix, self.shape = matrix, matrix.shape

    def dequantized(self) -> Tensor:
        return self.matrix

    def _launch(self, out: Tensor, x: Tensor, tokens: int, bias: Tensor | None, up: Any, activation: int) -> bool:
        if not dense(self.matrix, x.dtype) or (up and not dense(up.matrix, x.dtype)):
            return False
        matrices = self.matrix, None, None, up and up.matrix, None, None
        _multiply(self._pieces(tokens), out, x, tokens, bias, activation, matrices, 0, 0)
        return True


class Int8(Weights):
    """(levels - zeros) * scales, with one scale and zero for each group of a row: [outputs, groups].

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

    def _launch(self, out: Tensor, x: Tensor, tokens: int, bias: Tensor | None, up: Any, activation: int) -> bool:
        scales = self.scales
        if up and (up.scales.shape != scales.shape or up.scales.dtype != scales.dtype):
            return False
        matrices = self.levels, scales, self.zeros, *((up.levels, up.scales, up.zeros) if up else [None] * 3)
        _multiply(
            self._pieces(tokens), out, x, tokens, bias, activation, matrices, scales.shape[1], KINDS[scales.dtype]
        )
        return True


def _multiply(
    pieces: int, out: Tensor, x: Tensor, tokens: int, bias: Tensor | None, activation: int,
    matrices: tuple[Tensor | None, ...], groups: int, scale_kind: int,
) -> None:  # fmt: skip
    width, outputs, kind = x.shape[-1], out.shape[-1], KINDS[x.dtype]
    row = (2 if kind == v.BFLOAT16 and v.BFLOAT16_DOTS else 4) * width  # bytes of one packed token
    stride = (row // VECTOR + 2) * TOKENS * VECTOR + 64
    vectors = -(-tokens // TOKENS)
    rounds = -(-vectors // max(64 // TOKENS, _PACKED_BYTES // stride))
    vectors = -(-vectors // rounds)
    vectors += -vectors % 3 * (rounds > 1)  # Three at a time is the fastest.
    spare = PANEL * (width * x.element_size() // VECTOR + 2) * VECTOR
    _product(
        pieces, spare + vectors * (2 * _SUMS + stride), out, x, bias, *matrices,
        groups, scale_kind, kind, activation, tokens, width, outputs, vectors, stride, spare,
    )  # fmt: skip


@Kernel
def _product(
    piece: int, pieces: int, scratch: int, out: int, x: int, bias: int,
    weight: int, scales: int, zeros: int, up: int, up_scales: int, up_zeros: int, groups: int, scale_kind: int,
    kind: int, activation: int, tokens: int, width: int, outputs: int, most: int, stride: int, spare: int,
) -> None:  # fmt: skip
    """A piece is a share of the outputs. It takes up to `most` vectors of tokens for each reading of its weights."""
    size = v.size_of(kind)
    sums = scratch + spare
    up_sums = sums + most * _SUMS
    packed = up_sums + most * _SUMS
    blocks = (outputs + _BLOCK - 1) // _BLOCK
    first, last = blocks * piece // pieces * _BLOCK, min(outputs, blocks * (piece + 1) // pieces * _BLOCK)
    row_bytes, steps = width if groups else width * size, (width * size + STEP - 1) // STEP

    for start in range(0, tokens, most * TOKENS):
        count = min(tokens - start, most * TOKENS)
        vectors = (count + TOKENS - 1) // TOKENS
        _pack(packed, stride, x + start * width * size, kind, count, width)  # A copy each is cheaper than a barrier.
        for block in range(first, last, _BLOCK):
            end = min(block + _BLOCK, last)
            for n in range(block, end, PANEL):
                for second in range(1 + (up != 0)):
                    w = (up if second else weight) + n * row_bytes
                    scale = (up_scales if second else scales) + n * groups * v.size_of(scale_kind)
                    zero = up_zeros if second else zeros
                    to, rows = (up_sums if second else sums) + (n - block) * VECTOR, min(PANEL, end - n)
                    source, step = scratch, spare // PANEL
                    if groups:
                        zero += n * groups if zero else 0
                        _dequantize(scratch, step, kind, w, scale, scale_kind, zero, rows, width, groups)
                    elif rows < PANEL or row_bytes % STEP:  # What is lacking must not be read.
                        _copy_rows(scratch, step, w, row_bytes, rows)
                    else:
                        source, step = w, row_bytes
                    ahead = PANEL * row_bytes
                    product(kind, source, step, steps, packed, stride, vectors, to, _SUMS, w + ahead, ahead)
                    if groups and not zero:
                        _scale_sums(to, vectors, scale, scale_kind, rows)
            target, shift = out + (start * outputs + block) * size, bias + block * size if bias else 0
            _finish(target, outputs * size, kind, count, end - block, sums, up_sums, activation, shift)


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
def _copy_rows(target: int, step: int, source: int, size: int, rows: int) -> None:
    for row in range(rows):
        v.copy_bytes(target + row * step, source + row * size, size)
        v.store(target + row * step + size, v.splat(0))


@v.instruction(types.void(*[v.integer] * 4, v.vector, v.vector))
def _expand(b: Builder, target: Value, kind: Value, levels: Value, count: Value, zero: Value, scale: Value) -> None:
    """Write (levels - zero) * scale as numbers of `kind`, for `count` times INT8_GROUP levels."""
    chunk = ir.VectorType(ir.IntType(8), LANES)

    def loop(case: int) -> None:
        size = LANES * (4 if case == v.FLOAT32 else 2)
        with cgutils.for_range(b, count) as step:
            at = v.offset(b, levels, (step.index, INT8_GROUP))
            to = v.offset(b, target, (step.index, INT8_GROUP // LANES * size))
            loaded = [b.load(v.pointer(b, b.add(at, I64(k)), chunk), align=1) for k in range(0, INT8_GROUP, LANES)]
            parts = [b.fmul(b.fsub(b.sitofp(part, v.FLOATS), zero), scale) for part in loaded]
            if case == v.BFLOAT16 and v.HAS_BFLOAT16:
                both = v.llvm(b, "x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(ir.IntType(16), 32), *parts[::-1])
                v.emit_store(b, to, b.bitcast(both, v.FLOATS))
            else:
                for index, part in enumerate(parts):
                    v.emit_store(b, b.add(to, I64(index * size)), part, case)

    v.for_each_kind(b, kind, loop)


@inner
def _dequantize(
    target: int, step: int, kind: int, levels: int, scales: int, scale_kind: int, zeros: int,
    rows: int, width: int, groups: int,
) -> None:  # fmt: skip
    group = width // groups
    count, size = group // INT8_GROUP, v.size_of(kind)
    for row in range(rows):
        to, at = target + row * step, levels + row * width
        if not zeros:
            _expand(to, kind, at, count, v.splat(0), v.splat(1))
            continue
        for index in range(row * groups, (row + 1) * groups):
            scale = v.peek_as(scales + index * v.size_of(scale_kind), scale_kind)
            _expand(to, kind, at, count, v.splat(v.peek_byte(zeros + index)), v.splat(scale))
            to, at = to + group * size, at + group


@inner
def _scale_sums(sums: int, vectors: int, scales: int, kind: int, rows: int) -> None:
    for row in range(rows):
        scale = v.splat(v.peek_as(scales + row * v.size_of(kind), kind))
        for at in range(sums + row * VECTOR, sums + vectors * _SUMS, as_int(_SUMS)):
            v.store(at, v.load(at) * scale)


@inner
def through_gate(gate: v.Vector, up: v.Vector, activation: int, kind: int) -> v.Vector:
    """activation(gate) * up, rounded where torch's separate steps round. Both activations are x * sigmoid(...)."""
    x = inside = v.rounded(gate, kind)
    if activation == GELU_TANH:
        inside = x * v.fma(x * x, v.splat(0.0713548163), v.splat(1.5957691216))
    return v.rounded(x / (v.splat(1) + v.exp(v.splat(0) - inside)), kind) * v.rounded(up, kind)


@inner
def _finish(
    out: int, step: int, kind: int, count: int, outputs: int, sums: int, up: int, activation: int, bias: int
) -> None:
    """Unpack a block of sums into rows of the result, through the gate or with the bias."""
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
            shift = v.read(bias + n * size, kind, outputs - n) if bias else v.splat(0)
            for i in range(min(TOKENS, count - first)):
                y = v.load(sums + square + i * VECTOR) + shift
                v.write(out + (first + i) * step + n * size, kind, outputs - n, y)
