"""A matrix of low-bit weights, laid out in panels, and the kernels that multiply by it and look its rows up.

The layout has a file's own bytes in another order: [panel][block][field][element][row of the panel]. A product rounds
each group of a token's activations to 8 bits. That depends on the token alone, so its bits do too.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numpy.typing import NDArray
from torch import Tensor

from anpd.jit import inner
from anpd.kernels import simd as v
from anpd.kernels.launch import KINDS, MEMO, Job, Kernel, step_of
from anpd.kernels.linear import Weights
from anpd.kernels.lowbit import formats, panels
from anpd.kernels.lowbit.formats import GROUP, Format
from anpd.kernels.lowbit.panels import HALVES, RECORD, SCALE, STEP, SUM
from anpd.kernels.product import TokenCosts, through_gate
from anpd.kernels.shares import TOGETHER, pieces_for, pieces_for_product, share_of
from anpd.kernels.simd import I32, I64, LANES, VECTOR, Builder, Value

COSTS = TokenCosts(free=2, knee=4 if panels.INSTRUCTIONS == "avx2" and LANES == 8 else 6, fewest=2)
_CACHE = 1 << 18  # The tokens that share one reading of the weights take about this many bytes,
_FEWEST, _MOST = 32, 128  # and their number stays within these bounds.


def _layout(format: Format) -> np.dtype:
    """The fields of a panel's block."""
    fields: Any = format.fields
    return np.dtype([(name, fields[name].base, (*fields[name].shape, LANES)) for name in fields.names])


def bytes_of(format: Format, outputs: int, width: int) -> int:
    return -(-outputs // LANES) * LANES * -(-width // format.weights) * format.fields.itemsize


def allocate(format: Format, shape: tuple[int, ...]) -> Tensor:
    """Zeroed memory, [..., bytes], for matrices of `shape`. numpy asks for huge pages, which are faster to stream."""
    size = (*shape[:-2], bytes_of(format, *shape[-2:]))
    memory = np.zeros(math.prod(size) + 64, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % 64 :][: math.prod(size)].reshape(size))


def interleave(format: Format, rows: NDArray[np.uint8], target: Tensor) -> None:
    """Lay out `rows`, which are [outputs, bytes] as a file stores them."""
    if len(rows) % LANES:
        rows = np.pad(rows, ((0, -len(rows) % LANES), (0, 0)))
    source = np.ascontiguousarray(rows).view(format.fields).reshape(len(rows) // LANES, LANES, -1)
    packed = target.numpy().view(_layout(format)).reshape(len(source), -1)
    for name in format.fields.names or ():
        packed[name] = source[name].transpose(0, 2, 3, 1)


@dataclass(eq=False)
class LowBit(Weights):
    format: Format
    data: Tensor  # the panels, in uint8. Products read the first matrix, and more may follow it.
    shape: tuple[int, ...]
    order: Tensor | None = None  # int64 [width]. The stored column k meets the input order[k].
    shrink: Tensor | None = None  # float32, for whole groups. Each stored column's input is multiplied by this.

    def dequantized(self) -> Tensor:
        outputs, width = self.shape
        packed = self.data.numpy().view(_layout(self.format)).reshape(-1, self._blocks)
        rows = np.empty((len(packed), LANES, self._blocks), self.format.fields)
        for name in self.format.fields.names or ():
            rows[name] = packed[name].transpose(0, 3, 1, 2)
        stored = rows.reshape(-1, self._blocks)[:outputs].view(np.uint8)
        matrix = torch.from_numpy(formats.reference(self.format, stored))
        matrix = (matrix if self.shrink is None else matrix * self.shrink)[:, :width]
        return matrix if self.order is None else matrix[:, self.order.argsort()]

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows with these int64 numbers, in a dtype that our kernels take. A number out of range gives NaN."""
        (outputs, width), ids = self.shape, ids.contiguous()
        out = ids.new_empty((*ids.shape, width), dtype=dtype)
        _low_bit_rows(
            pieces_for(out.numel()), self._blocks * self.format.weights * (VECTOR + 4) + VECTOR, out, ids, ids.numel(),
            self.data, panels.expander(self.format).address, self._blocks, self.format.weights, self._panel, self.order,
            KINDS[dtype], outputs, width,
        )  # fmt: skip
        return out

    def job(self, out: Tensor, x: Tensor, tokens: int, bias: Tensor | None, up: Any, activation: int) -> Job | None:
        """A gate and its `up` share one rounded input, so both must have been rounded with the same `shrink`."""
        if up and (up.format is not self.format or up.order is not self.order):
            return None
        (outputs, width), groups = self.shape, self._blocks * self.format.weights // GROUP
        rounds = -(-tokens // min(_MOST, max(_FEWEST, _CACHE // (groups * RECORD))))
        most, parts = -(-tokens // (rounds * STEP)) * STEP, 1 if tokens <= TOGETHER else rounds
        return _low_bit_product.job(
            pieces_for_product(outputs, width, tokens, parts), most * (2 * VECTOR + groups * RECORD) + 8 * GROUP,
            out, x, bias, tokens, self.data, up and up.data, panels.multiplier(self.format).address, self._blocks,
            groups, self._panel, self.order, self.shrink, KINDS[x.dtype], activation, outputs, width, parts, most,
            step_of(bias),
        )  # fmt: skip

    @property
    def _blocks(self) -> int:
        return -(-self.shape[1] // self.format.weights)

    @property
    def _panel(self) -> int:
        return bytes_of(self.format, LANES, self.shape[1])


@v.instruction(types.void(*[v.integer] * 3))
def _round_group(b: Builder, record: Value, numbers: Value, kind: Value) -> None:
    """Write the record of the GROUP numbers of `kind` at `numbers`."""
    real, parts = ir.FloatType(), [cgutils.alloca_once(b, v.FLOATS) for _ in range(GROUP // LANES)]

    def load(case: int) -> None:
        for i, part in enumerate(parts):
            b.store(v.emit_load(b, b.add(numbers, I64(i * VECTOR // (1 if case == v.FLOAT32 else 2))), case), part)

    v.for_each_kind(b, kind, load)
    vectors = [b.load(part) for part in parts]
    x = _joined(b, vectors)
    integers = ir.VectorType(I32, GROUP)
    sizes = b.and_(b.bitcast(x, integers), integers([0x7FFFFFFF] * GROUP))  # Their bits sort as they do, NaN last.
    largest = b.bitcast(v.llvm(b, f"vector.reduce.smax.v{GROUP}i32", I32, sizes), real)
    scale = b.fadd(b.fmul(largest, real(1 / 127)), real(1e-30))
    inverse = v.splat(b, b.fdiv(real(1), scale))
    # Adding this number leaves the nearest integer in the low bits of the sum.
    rounded = b.bitcast(_joined(b, [v.fma(b, part, inverse, v.floats(1.5 * 2**23)) for part in vectors]), integers)
    octets = b.trunc(rounded, ir.VectorType(ir.IntType(8), GROUP))
    b.store(octets, v.pointer(b, record, octets.type), align=1)
    half, sums = ir.VectorType(I32, GROUP // 2), []
    for first in (0, GROUP // 2):
        own = b.sext(b.shuffle_vector(octets, octets, half([*range(first, first + GROUP // 2)])), half)
        sums.append(b.sitofp(v.llvm(b, f"vector.reduce.add.v{GROUP // 2}i32", I32, own), real))
    for at, value in ((SCALE, scale), (SUM, b.fadd(*sums)), (HALVES, sums[0]), (HALVES + 4, sums[1])):
        v.poke(b, b.add(record, I64(at)), value)


def _joined(b: Builder, vectors: list[Value]) -> Value:
    while len(vectors) > 1:
        count = 2 * vectors[0].type.count
        both = ir.VectorType(I32, count)(list(range(count)))
        vectors = [b.shuffle_vector(x, y, both) for x, y in zip(vectors[::2], vectors[1::2])]
    return vectors[0]


@inner
def _round_tokens(
    records: int, spare: int, x: int, tokens: int, groups: int, order: int, shrink: int, kind: int, width: int
) -> None:
    """The last token's records also fill the places that padding adds."""
    size, places = v.size_of(kind), panels.padded(tokens)
    for place in range(places):
        token = min(place, tokens - 1)
        for group in range(groups):
            first, record = group * GROUP, records + (group * places + place) * RECORD
            source, count = x + (token * width + first) * size, min(GROUP, width - first)
            if order:
                source = spare + 4 * GROUP
                for k in range(count):
                    column = v.peek_integer(order + 8 * (first + k))
                    v.copy_bytes(source + k * size, x + (token * width + column) * size, size)
            is_staged = shrink != 0 or count < GROUP
            for k in range(0, GROUP * is_staged, LANES):
                y = v.read(source + k * size, kind, max(count - k, 0))
                v.store(spare + 4 * k, y * v.load(shrink + 4 * (first + k)) if shrink else y)
            _round_group(record, spare if is_staged else source, v.FLOAT32 if is_staged else kind)


@Kernel
def _low_bit_product(
    piece: int, pieces: int, scratch: int, out: int, x: int, bias: int, tokens: int, packed: int, up: int,
    multiply: int, blocks: int, groups: int, panel: int, order: int, shrink: int, kind: int, activation: int,
    outputs: int, width: int, parts: int, most: int, bias_step: int,
) -> None:  # fmt: skip
    """The weights are read once for each round of `most` tokens. The rounds are dealt out to `parts` sets of pieces."""
    size, shares = v.size_of(kind), pieces // parts
    spare, (start, end) = scratch + 2 * most * VECTOR, share_of(outputs, piece % shares, shares)
    records = spare + 8 * GROUP
    for done in range(piece // shares * most, tokens, parts * most):
        count = min(tokens - done, most)
        places = panels.padded(count)
        if v.peek_integer(scratch + MEMO) != done + 1:  # A thread rounds the tokens once for all its pieces.
            _round_tokens(records, spare, x + done * width * size, count, groups, order, shrink, kind, width)
            v.poke_integer(scratch + MEMO, done + 1)
        for n in range(start, end, LANES):
            panels.call(multiply, scratch, packed + n // LANES * panel, blocks, records, places)
            if up:
                panels.call(multiply, scratch + places * VECTOR, up + n // LANES * panel, blocks, records, places)
            shift = v.read_apart(bias + n * bias_step, bias_step, kind, outputs - n) if bias else v.splat(0)
            for token in range(count):
                y = v.load(scratch + token * VECTOR) + shift
                if up:
                    y = through_gate(y, v.load(scratch + (places + token) * VECTOR), activation, kind)
                v.write(out + ((done + token) * outputs + n) * size, kind, outputs - n, y)


@Kernel
def _low_bit_rows(
    piece: int, pieces: int, scratch: int, out: int, ids: int, count: int, packed: int, expand: int, blocks: int,
    weights: int, panel: int, order: int, kind: int, outputs: int, width: int,
) -> None:  # fmt: skip
    size, numbers, expanded = v.size_of(kind), scratch + blocks * weights * VECTOR, -1
    for i in range(count * piece // pieces, count * (piece + 1) // pieces):
        row = v.peek_integer(ids + 8 * i)
        exists = 0 <= row < outputs
        if exists and row // LANES != expanded:
            expanded = row // LANES
            panels.call(expand, scratch, packed + expanded * panel, blocks, 0, 0)
        for k in range(width):
            column = v.peek_integer(order + 8 * k) if order else k
            v.poke(numbers + 4 * column, v.peek(scratch + k * VECTOR + row % LANES * 4) if exists else math.nan)
        for k in range(0, width, LANES):
            v.write(out + (i * width + k) * size, kind, width - k, v.load(numbers + 4 * k))
