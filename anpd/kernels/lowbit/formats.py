"""The formats of low-bit weights: eleven of GGUF's, and three to which we round a matrix ourselves.

A row is a run of blocks. A format names a block's fields as files store them, and says how they give levels, scales
and minimums. Every product is made from that alone.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from anpd.kernels.lowbit.columns import EACH_BYTE, Block, Column, Group

GROUP = 32
BITS = (4, 6, 8)  # We round to these sizes.
# The header of one of our own blocks has 10 bits for the scale: 5 for its exponent, from LEAST_EXPONENT up, and 5 for
# its fraction. Its lowest 6 bits say which level stands for zero, in 64ths of the number of levels.
LEAST_EXPONENT, ZEROS = -24, 64
SCALE_BIAS, SCALE_SHIFT = 127 + LEAST_EXPONENT << 5, 18  # (code + bias) << shift is the scale as a float32.

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # IQ4's values
_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # MXFP4's values, doubled


@dataclass(frozen=True)
class Format:
    name: str
    weights: int  # in a block
    fields: np.dtype  # Every field is an array of unsigned integers. A float16 is stored as its bits.
    top: int  # the largest level
    decode: Callable[[Block], Iterator[Group]]

    @property
    def bits(self) -> float:
        """The bits that a weight takes, with its share of the scales."""
        return 8 * self.fields.itemsize / self.weights

    def has_finite_scales(self, rows: NDArray[np.uint8]) -> bool:
        """Whether no float16 in these rows, which are stored as in a file, is infinite or NaN."""
        blocks, names = rows.view(self.fields), {"scale", "minimum"}.intersection(self.fields.names or ())
        return not any((blocks[name] & 0x7C00 == 0x7C00).any() for name in names)

    def __reduce__(self) -> tuple[Callable[[str], "Format"], tuple[str]]:
        return named, (self.name,)


def named(name: str) -> Format:
    return FORMATS[name]


def _centred(quads: list[Column], middle: int, *scales: Column) -> Group:
    return Group(quads, list(scales), [scale * -middle for scale in scales])


def _nibbles(block: Block, first: int = 0) -> list[Column]:
    """Sixteen bytes hold a group's first half in their low bits, and its second half in their high bits."""
    return [block.word("low", first + quad % 4).bits(quad // 4 * 4, 4) for quad in range(8)]


def _five_bits(block: Block) -> list[Column]:
    """Bit k of `high` belongs to weight k. The product spreads four bits over four bytes."""
    fifths = [(block.word("high") >> 4 * quad & 15) * 0x02040810 & 16 * EACH_BYTE for quad in range(8)]
    return [low | fifth for low, fifth in zip(_nibbles(block), fifths)]


def _from_table(indices: list[Column], table: Sequence[int], scale: Column) -> Group:
    return _centred([quad.looked_up([value - min(table) for value in table]) for quad in indices], -min(table), scale)


def _q4_0(block: Block) -> Iterator[Group]:
    yield _centred(_nibbles(block), 8, block.half("scale"))


def _q4_1(block: Block) -> Iterator[Group]:
    yield Group(_nibbles(block), [block.half("scale")], [block.half("minimum")])


def _q5_0(block: Block) -> Iterator[Group]:
    yield _centred(_five_bits(block), 16, block.half("scale"))


def _q5_1(block: Block) -> Iterator[Group]:
    yield Group(_five_bits(block), [block.half("scale")], [block.half("minimum")])


def _q8_0(block: Block) -> Iterator[Group]:
    yield _centred([block.word("low", quad) ^ 128 * EACH_BYTE for quad in range(8)], 128, block.half("scale"))


def _k_quant(block: Block, has_fifth: bool = False) -> Iterator[Group]:
    """Q4_K and Q5_K. Each group has a factor of 6 bits for the block's scale, and another for its minimum."""

    def factor(which: int, group: int) -> Column:
        own = block.word("factors", which)
        four = own.bits(0, 6) if group < 4 else block.word("factors", 2).bits(4 * which, 4) | own.bits(6, 2, to=4)
        return four.byte(group % 4).float()

    for group in range(8):
        quads = [block.word("low", group // 2 * 8 + quad).bits(group % 2 * 4, 4) for quad in range(8)]
        if has_fifth:
            quads = [low | block.word("high", quad).bits(group, 1, to=4) for quad, low in enumerate(quads)]
        yield Group(quads, [block.half("scale") * factor(0, group)], [block.half("minimum") * -1 * factor(1, group)])


def _q6_k(block: Block) -> Iterator[Group]:
    for group in range(8):
        half, place = divmod(group, 4)
        lows = (block.word("low", 16 * half + place % 2 * 8 + quad).bits(place // 2 * 4, 4) for quad in range(8))
        quads = [low | block.word("high", 8 * half + quad).bits(2 * place, 2, to=4) for quad, low in enumerate(lows)]
        factors = (block.word("factors", group // 2).signed_byte(group % 2 * 2 + i).float() for i in (0, 1))
        yield _centred(quads, 32, *(block.half("scale") * factor for factor in factors))


def _iq4_nl(block: Block) -> Iterator[Group]:
    yield _from_table(_nibbles(block), _NON_LINEAR, block.half("scale"))


def _iq4_xs(block: Block) -> Iterator[Group]:
    for group in range(8):
        factor = (block.word("factors") >> 4 * group & 15 | (block.word("high_factors") >> 2 * group & 3) << 4) - 32
        yield _from_table(_nibbles(block, 4 * group), _NON_LINEAR, block.half("scale") * factor.float())


def _mxfp4(block: Block) -> Iterator[Group]:
    """The scale is 2 ** (exponent - 128). The two smallest would be denormal, and count as zero."""
    yield _from_table(_nibbles(block), _E2M1, (block.word("exponent").at_least(1) - 1 << 23).as_float())


def _rounded(block: Block, bits: int) -> Iterator[Group]:
    quads = [block.word("low", quad) for quad in range(8)] if bits == 8 else _nibbles(block)
    if bits == 6:
        quads = [low | block.word("high", quad % 2).bits(quad // 2 * 2, 2, to=4) for quad, low in enumerate(quads)]
    scale = ((block.word("header") >> 6) + SCALE_BIAS << SCALE_SHIFT).as_float()
    yield Group(quads, [scale], [scale * (block.word("header") & ZEROS - 1).float() * (-(2**bits) / ZEROS)])


def _format(name: str, weights: int, top: int, decode: Callable[[Block], Iterator[Group]], **sizes: int) -> Format:
    """`sizes` gives each field's bytes, in their order. A field of more than two bytes is read as words."""
    fields = [(field, f"<u{min(size, 4)}", (-(-size // 4),)) for field, size in sizes.items() if size]
    return Format(name, weights, np.dtype(fields), top, decode)


IN_FILES = (
    _format("Q4_0", 32, 15, _q4_0, scale=2, low=16),
    _format("Q4_1", 32, 15, _q4_1, scale=2, minimum=2, low=16),
    _format("Q5_0", 32, 31, _q5_0, scale=2, high=4, low=16),
    _format("Q5_1", 32, 31, _q5_1, scale=2, minimum=2, high=4, low=16),
    _format("Q8_0", 32, 255, _q8_0, scale=2, low=32),
    _format("Q4_K", 256, 15, _k_quant, scale=2, minimum=2, factors=12, low=128),
    _format("Q5_K", 256, 31, lambda block: _k_quant(block, True), scale=2, minimum=2, factors=12, high=32, low=128),
    _format("Q6_K", 256, 63, _q6_k, low=128, high=64, factors=16, scale=2),
    _format("IQ4_NL", 32, 240, _iq4_nl, scale=2, low=16),
    _format("IQ4_XS", 256, 240, _iq4_xs, scale=2, high_factors=2, factors=4, low=128),
    _format("MXFP4", 32, 24, _mxfp4, exponent=1, low=16),
)
ROUNDED = {
    bits: _format(f"R{bits}", 32, 2**bits - 1, functools.partial(_rounded, bits=bits), header=2, low=low, high=high)
    for bits, low, high in ((4, 16, 0), (6, 16, 8), (8, 32, 0))
}
FORMATS = {format.name: format for format in (*IN_FILES, *ROUNDED.values())}


def reference(format: Format, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
    """The weights of rows that are stored as in a file, worked out with none of our kernels."""
    if format in IN_FILES:
        import gguf

        return gguf.dequantize(rows, gguf.GGMLQuantizationType[format.name])
    blocks = rows.reshape(-1, format.fields.itemsize)
    header, low, high = blocks[:, :2].copy().view("<u2").astype(np.int32), blocks[:, 2:18], blocks[:, 18:]
    levels = blocks[:, 2:] if format.top == 255 else np.hstack((low & 15, low >> 4))
    if format.top == 63:
        levels |= np.hstack([high >> shift & 3 for shift in (0, 2, 4, 6)]) << 4
    scales = np.ldexp(1 + (header >> 6 & 31) / 32, (header >> 11) + LEAST_EXPONENT)
    zeros = header % ZEROS * (format.top + 1) / ZEROS
    return ((levels - zeros) * scales).astype(np.float32).reshape(len(rows), -1)
