"""The code that is compiled for each format: a panel's product with rounded tokens, and its weights as numbers.

A panel is LANES rows. A vector holds four levels of each row, so one integer dot product serves LANES outputs with no
horizontal sum. A group's levels are decoded into registers once, and then meet every token.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types

from anpd.jit import inner
from anpd.kernels import extensions, launch
from anpd.kernels import simd as v
from anpd.kernels.lowbit.columns import EACH_BYTE, OCTETS, Block, Column, Group
from anpd.kernels.lowbit.formats import GROUP, Format
from anpd.kernels.simd import I64, LANES, VECTOR, WORDS, Builder, Value, offset, words

INSTRUCTIONS = "generic"
if v.HAS_BYTE_VECTORS:
    INSTRUCTIONS = "vnni" if ("+avx512vnni" if LANES == 16 else "+avxvnni") in v.FEATURES else "avx2"

# A record holds one group of one token: its activations in int8, and four float32 numbers at these offsets. Those are
# the activations' scale, their sum, and the sums of their two halves.
SCALE, SUM, HALVES, RECORD = GROUP, GROUP + 4, GROUP + 8, GROUP + 16
STEP = 4  # Each addition to a token's sum waits for the one before it, so up to this many tokens take turns.
TILE = 8 if v.REGISTERS == 32 else 4  # The sums of up to this many tokens stay in registers.
_COUNTS = 1, *range(2, TILE + 1, 2)  # These numbers of tokens have code of their own. Any other is a multiple of STEP.
_AHEAD = 8192  # Weights are prefetched this many bytes ahead.
_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)


@inner
def padded(tokens: int) -> int:
    """The least number of tokens that a multiplier takes, from `tokens` up."""
    return tokens if tokens == 1 else tokens + -tokens % (2 if tokens <= TILE else STEP)


def multiplier(format: Format) -> Any:
    """multiply(sums, panel, blocks, records, tokens) writes a vector of sums for each token.

    The records are laid out [group][token], and `tokens` is a result of `padded`.
    """
    return _multiplier(format, "sdot" if extensions.usable(extensions.SDOT) else INSTRUCTIONS)


@functools.cache
def _multiplier(format: Format, instructions: str) -> Any:
    return _compiled(f"multiply_{format.name}_{instructions}", functools.partial(_emit_product, format, instructions))


@functools.cache
def expander(format: Format) -> Any:
    """expand(target, panel, blocks, 0, 0) writes one float32 vector for each position of the panel's rows."""
    return _compiled(f"expand_{format.name}", functools.partial(_emit_weights, format))


_emitted: Any = None


def _function(a: int, b: int, c: int, d: int, e: int) -> None:
    _emitted(a, b, c, d, e)


def _compiled(name: str, emit: Callable[..., None]) -> Any:
    signature = types.void(*[v.integer] * 5)
    return launch.variant(_function, name, {"_emitted": v.instruction(signature)(lambda *args: emit(*args))}, signature)


@v.instruction(types.void(*[v.integer] * 6))
def call(b: Builder, function: Value, *args: Value) -> None:
    """Call a multiplier or an expander by its address."""
    b.call(v.pointer(b, function, ir.FunctionType(ir.VoidType(), [I64] * 5)), args)


def _groups(b: Builder, format: Format, panel: Value, blocks: Value) -> Iterator[tuple[Value, Group]]:
    """Emit a loop over a panel, and yield each group of a block with its number in the row."""
    size, count = format.fields.itemsize * LANES, format.weights // GROUP
    with cgutils.for_range(b, blocks) as block:
        at = offset(b, panel, (block.index, size))
        for number, group in enumerate(format.decode(Block(b, at, format.fields))):
            for line in range(size * number // count, size * (number + 1) // count, 64):
                v.emit_prefetch(b, b.add(at, I64(_AHEAD + line)), 1)
            yield offset(b, I64(number), (block.index, count)), group
            v.fence(b)


def _emit_weights(format: Format, b: Builder, target: Value, panel: Value, blocks: Value, *_: Value) -> None:
    for number, group in _groups(b, format, panel, blocks):
        with cgutils.for_range(b, I64(4)) as byte:
            shift = b.mul(b.fptosi(v.splat(b, b.sitofp(byte.index, ir.FloatType())), WORDS), words(8))
            for place, quad in enumerate(group.quads):
                level, part = Column(b, b.lshr(quad.value, shift)).byte(0).float(), place * len(group.scales) // 8
                at = offset(b, target, (number, GROUP * VECTOR), (place, 4 * VECTOR), (byte.index, VECTOR))
                v.emit_store(b, at, v.fma(b, level.value, group.scales[part].value, group.minimums[part].value))


def _emit_product(format: Format, instructions: str, b: Builder, *args: Value) -> None:
    sums, panel, blocks, records, tokens = args

    def add(group: Group, first: Value, places: list[Value]) -> None:
        """Add to the sums at `places`, whose tokens' records begin at `first`."""
        own = [offset(b, first, (i, RECORD)) for i in range(len(places))]
        for record, place, y in zip(own, places, _group_products(b, instructions, format.top, group, own)):
            scale = v.emit_broadcast(b, b.add(record, I64(SCALE)), 4)
            b.store(v.fma(b, y, scale, b.load(place)), place)

    def emit_unrolled(count: int) -> None:
        places = [cgutils.alloca_once_value(b, v.floats(0)) for _ in range(count)]
        for number, group in _groups(b, format, panel, blocks):
            for token in range(0, count, STEP):
                add(group, offset(b, records, (number, count * RECORD), (token, RECORD)), places[token:][:STEP])
        for token, place in enumerate(places):
            v.emit_store(b, offset(b, sums, (token, VECTOR)), b.load(place))

    v.for_each(b, tokens, _COUNTS, emit_unrolled)
    with b.if_then(b.icmp_signed(">", tokens, I64(TILE))):
        with cgutils.for_range(b, tokens) as token:
            v.emit_store(b, offset(b, sums, (token.index, VECTOR)), v.floats(0))
        for number, group in _groups(b, format, panel, blocks):
            with cgutils.for_range_slice(b, I64(0), tokens, I64(STEP)) as (token, _):
                places = [v.pointer(b, offset(b, sums, (token, VECTOR), (i, VECTOR)), v.FLOATS) for i in range(STEP)]
                add(group, offset(b, records, (b.mul(number, tokens), RECORD), (token, RECORD)), places)


def _group_products(b: Builder, instructions: str, top: int, group: Group, records: list[Value]) -> list[Value]:
    """For each record, its int8 activations times the group's weights."""
    results: list[Any] = [None] * len(records)
    count = 8 // len(group.scales)
    for part, (scale, minimum) in enumerate(zip(group.scales, group.minimums)):
        at = SUM if count == 8 else HALVES + 4 * part
        totals = [v.emit_broadcast(b, b.add(record, I64(at)), 4) for record in records]
        places = [b.add(record, I64(4 * count * part)) for record in records]
        dots = _dots(b, instructions, top, group.quads[part * count :][:count], places, totals)
        for i, (y, dot, total) in enumerate(zip(results, dots, totals)):
            y = b.fmul(minimum.value, total) if y is None else v.fma(b, minimum.value, total, y)
            results[i] = v.fma(b, b.sitofp(dot, v.FLOATS), scale.value, y)
    return results


def _dots(
    b: Builder, instructions: str, top: int, quads: list[Column], places: list[Value], totals: list[Value]
) -> list[Value]:
    """The exact dot products of the levels with the activations at each of `places`, whose sums are `totals`."""
    if instructions == "avx2":
        return _dots_in_shorts(b, top, quads, places)
    sums = [words(0)] * len(places)
    if instructions == "sdot" and top > 127:  # The instruction takes signed levels, so 128 is taken from each.
        quads = [quad ^ 128 * EACH_BYTE for quad in quads]
        sums = [b.shl(b.fptosi(total, WORDS), words(7)) for total in totals]
    for i, quad in enumerate(quads):
        sums = [_dot(b, instructions, total, quad, _numbers(b, place, i)) for total, place in zip(sums, places)]
    return sums


def _numbers(b: Builder, place: Value, quad: int) -> Value:
    return v.emit_broadcast(b, b.add(place, I64(4 * quad)), 4, WORDS)


def _dot(b: Builder, instructions: str, sums: Value, quad: Column, numbers: Value) -> Value:
    """Add to each lane the products of its four levels and its four signed numbers."""
    if instructions == "vnni":
        return v.llvm(b, f"x86.avx512.vpdpbusd.{32 * LANES}", WORDS, sums, quad.value, numbers)
    if instructions == "sdot" and v.HAS_SDOT:
        return v.arm_dot(b, "dotprod", "sdot $0.4s, $2.16b, $3.16b", sums, quad.value, numbers)
    level = quad.signed_byte if instructions == "sdot" else quad.byte
    return sum((level(i) * Column(b, numbers).signed_byte(i) for i in range(4)), Column(b, sums)).value


def _dots_in_shorts(b: Builder, top: int, quads: list[Column], places: list[Value]) -> list[Value]:
    """Add up in 16 bits for as long as no sum can overflow. Levels of 8 bits are taken as two halves."""
    names = ("avx2.pmadd.ub.sw", "avx2.pmadd.wd") if LANES == 8 else ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
    shifts, run = ((0, 4), 8) if top > 127 else ((0,), 32767 // (2 * 127 * top))
    sums = [words(0)] * len(places)
    for first in range(0, len(quads), run):
        totals = {(i, shift): _SHORTS(None) for i in range(len(places)) for shift in shifts}
        for index, quad in enumerate(quads[first : first + run], first):
            for i, shift in totals:
                operands = (quad.bits(shift, 4) if top > 127 else quad).value, _numbers(b, places[i], index)
                pairs = v.llvm(b, f"x86.{names[0]}", _SHORTS, *(b.bitcast(x, OCTETS) for x in operands))
                totals[i, shift] = pairs if index == first else _pinned(b, b.add(totals[i, shift], pairs))
        for (i, shift), total in totals.items():
            sums[i] = b.add(sums[i], v.llvm(b, f"x86.{names[1]}", WORDS, total, _SHORTS([1 << shift] * 2 * LANES)))
    return sums


def _pinned(b: Builder, x: Value) -> Value:
    """Emit no instruction, but stop LLVM from regrouping a sum, which would end the tokens' turns."""
    binding.initialize_native_asmparser()
    return b.asm(ir.FunctionType(x.type, [x.type]), "", "=v,0", [x], side_effect=False)
