"""The kernel of a matrix product, around the arithmetic that suits the processor: `amx`, `lanes` or `dots`.

Each of those modules is a "form" of the product, and has the same two functions:

`pack(packed, stride, x, kind, count, width)` lays out `count` tokens for `multiply`, in `stride` bytes for each.

`multiply(sums, work, kind, w, row_step, row_bytes, rows, packed, stride, count, ahead, ahead_row)` writes float32 sums
[token][BLOCK] for the packed tokens and `rows` rows of weights, which are a multiple of ROWS. It reads whole steps of
each row, and may use `work` as it likes. Meanwhile it prefetches as many rows of `ahead_row` bytes from `ahead`.
"""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anpd.jit import inlined, inner
from anpd.kernels import amx, dots, extensions, int8, lanes
from anpd.kernels import simd as v
from anpd.kernels.launch import KINDS, MEMO, Job, Kernel, step_of, steps_of
from anpd.kernels.pointwise import gelu_tanh, times_sigmoid
from anpd.kernels.shares import ROWS, TOGETHER, pieces_for_product, share_of
from anpd.kernels.simd import LANES, VECTOR
from anpd.kernels.tiles import MOST, PANEL

SILU, GELU_TANH = 1, 2

# The kernels are compiled once for each form, with that form's values in place of these.
pack: Any = None
multiply: Any = None
BLOCK = STEP = LEAD = 0


class TokenCosts(NamedTuple):
    """How the time of a product depends on its number of tokens."""

    free: int  # It is the same for any number up to a multiple of this.
    knee: int  # At about this number, the arithmetic takes as long as reading the weights.
    fewest: int = 4  # A smaller number is no cheaper, since the product waits on memory.


class Form:
    def __init__(
        self, module: ModuleType, *, packed_size: int, best: int, cache: int, lead: int, free: int, knee: int
    ) -> None:
        self.block, self.packed_size = module.BLOCK, packed_size  # A packed number takes this many times its bytes.
        # The tokens that share one reading of the weights are a multiple of `best`, and take about `cache` bytes.
        self.best, self.cache, self.costs = best, cache, TokenCosts(free, knee)
        names = {name: getattr(module, name) for name in ("pack", "multiply", "BLOCK", "STEP")}
        names["LEAD"] = lead  # Weights are prefetched this many rows ahead.
        variant = module.__name__.rpartition(".")[2]
        self.packer, self.kernel = Kernel(_pack_rounds, variant, names), Kernel(_product, variant, names)


def form_for(dtype: torch.dtype) -> Form:
    if dtype is torch.bfloat16 and extensions.usable(extensions.AMX):
        return AMX
    return LANE if dtype is torch.float32 or (dtype is torch.bfloat16 and has_bfloat16_dots()) else DOT


def has_bfloat16_dots() -> bool:
    return extensions.usable(extensions.BFDOT) if v.ARM else v.BFLOAT16_DOTS


def job(
    out: Tensor, x: Tensor, tokens: int, bias: Tensor | None, activation: int, matrices: tuple[Any, ...],
    groups: int = 0, scale_kind: int = 0,
) -> Job:  # fmt: skip
    """`matrices` holds the weights, their scales and their zeros, and then the same for a gated product's `up`."""
    form, width, outputs, kind = form_for(x.dtype), x.shape[-1], out.shape[-1], KINDS[x.dtype]
    row_bytes = (width * x.element_size() // 64 + 1) * 64
    stride = form.packed_size * row_bytes + 64
    rounds = -(-tokens // max(64, form.cache // stride))
    most = -(-tokens // rounds)
    most += -most % (form.best if rounds > 1 else form.costs.free)
    parts = 1 if tokens <= TOGETHER else -(-tokens // most)
    pieces, shared = pieces_for_product(outputs, width, tokens, parts), None
    if 1 < parts < pieces:  # Several pieces would pack the same tokens.
        shared = torch.empty(parts * most * stride, dtype=torch.uint8, device="cpu")
        form.packer(parts, 0, shared, x, tokens, kind, width, most, stride)
    room = most + -most % 16  # A form may write whole vectors or tiles of tokens.
    scratch = form.block * (row_bytes + 64) + room * (stride + 8 * form.block + ROWS * VECTOR) + 8 * groups + 2 * VECTOR
    steps = *steps_of(matrices[0]), *((0, 0) if matrices[3] is None else steps_of(matrices[3])), step_of(bias)
    return form.kernel.job(
        pieces, scratch, out, x, bias, tokens, *matrices, groups, scale_kind, kind, activation, width, outputs,
        parts, most, stride, shared, *steps,
    )  # fmt: skip


def _pack_rounds(
    piece: int, pieces: int, scratch: int, packed: int, x: int, tokens: int,
    kind: int, width: int, most: int, stride: int,
) -> None:  # fmt: skip
    done = piece * most
    pack(packed + done * stride, stride, x + done * width * v.size_of(kind), kind, min(tokens - done, most), width)


def _product(
    piece: int, pieces: int, scratch: int, out: int, x: int, bias: int, tokens: int,
    weight: int, scales: int, zeros: int, up: int, up_scales: int, up_zeros: int, groups: int, scale_kind: int,
    kind: int, activation: int, width: int, outputs: int, parts: int, most: int, stride: int, shared: int,
    weight_row: int, weight_column: int, up_row: int, up_column: int, bias_step: int,
) -> None:  # fmt: skip
    """The weights are read once for each round of `most` tokens. The rounds are dealt out to `parts` sets of pieces.

    The pieces of a set each compute a share of the outputs. If `shared` is not 0, all rounds are already packed there.
    """
    size, room, shares = v.size_of(kind), (most + 15) // 16 * 16, pieces // parts
    copy_step, ahead_row = (width * size // 64 + 2) * 64, width if groups else width * size
    sums = scratch + BLOCK * copy_step
    up_sums = sums + room * BLOCK * 4
    work = up_sums + room * BLOCK * 4
    own = work + room * ROWS * VECTOR
    floats, (first, last) = own + room * stride, share_of(outputs, piece % shares, shares)

    for done in range(piece // shares * most, tokens, parts * most):
        count, packed = min(tokens - done, most), shared + done * stride if shared else own
        if not shared and v.peek_integer(scratch + MEMO) != done + 1:
            pack(own, stride, x + done * width * size, kind, count, width)
            v.poke_integer(scratch + MEMO, done + 1)
        for n in range(first, last, BLOCK):
            rows = min(BLOCK, last - n)
            for second in range(1 + (up != 0)):
                row, column = (up_row, up_column) if second else (weight_row, weight_column)
                w, to = (up if second else weight) + n * row, up_sums if second else sums
                scale = (up_scales if second else scales) + n * groups * v.size_of(scale_kind)
                zero = up_zeros if second else zeros
                source, step, lead = scratch, copy_step, BLOCK
                if groups:
                    zero += n * groups if zero else 0
                    int8.dequantize(scratch, step, kind, w, scale, scale_kind, zero, rows, width, groups, floats)
                elif rows % ROWS or width * size % STEP or column != size:
                    _copy_rows(scratch, step, w, row, column, size, rows, width)
                else:
                    source, step, lead = w, row, LEAD
                whole, ahead = (rows + ROWS - 1) // ROWS * ROWS, w + lead * row
                multiply(to, work, kind, source, step, width * size, whole, packed, stride, count, ahead, ahead_row)
                for i in range(0, rows if groups and not zero else 0, LANES):
                    factors = v.read(scale + i * v.size_of(scale_kind), scale_kind, rows - i)
                    for at in range(to + 4 * i, to + count * BLOCK * 4, BLOCK * 4):
                        v.store(at, v.load(at) * factors)
            for i in range(0, rows, LANES):
                shift = v.read_apart(bias + (n + i) * bias_step, bias_step, kind, rows - i) if bias else v.splat(0)
                for token in range(count):
                    y = v.load(sums + (token * BLOCK + i) * 4)
                    if activation:
                        y = through_gate(y, v.load(up_sums + (token * BLOCK + i) * 4), activation, kind)
                    v.write(out + ((done + token) * outputs + n + i) * size, kind, rows - i, y + shift)


@inner
def _copy_rows(
    target: int, step: int, source: int, row_step: int, column_step: int, size: int, rows: int, width: int
) -> None:
    """Copy rows that a form cannot read in place. Each is followed by zeros, which fill its last step."""
    for row in range(rows):
        if column_step == size:
            v.copy_bytes(target + row * step, source + row * row_step, width * size)
        else:
            v.collect(target + row * step, source + row * row_step, column_step, size, width)
        for at in range(0, 64, VECTOR):
            v.store(target + row * step + width * size + at, v.splat(0))


@inlined
def through_gate(gate: v.Vector, up: v.Vector, activation: int, kind: int) -> v.Vector:
    """activation(gate) * up, rounded wherever torch's separate operations would round."""
    x = v.rounded(gate, kind)
    return v.rounded(gelu_tanh(x) if activation == GELU_TANH else times_sigmoid(x, x), kind) * v.rounded(up, kind)


# A whole tile of tokens is free in an AMX product, but not in the rest of the pass, so half a tile is offered too.
AMX = Form(amx, packed_size=1, best=2 * amx.TOKENS, cache=1 << 19, lead=amx.BLOCK, free=amx.TOKENS // 2, knee=48)
LANE = Form(
    lanes, packed_size=1, best=MOST * lanes.TOKENS, cache=3 << 17, lead=PANEL, free=lanes.TOKENS, knee=8 + lanes.TOKENS
)
DOT = Form(dots, packed_size=2, best=dots.TOKENS, cache=3 << 17, lead=dots.BLOCK, free=2, knee=2 + LANES // 2)
