"""The LLVM code that reads a panel's block, behind Python's operators, so that a format reads like its definition."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from anpd.kernels import simd as v
from anpd.kernels.simd import FLOATS, I32, I64, LANES, WORDS, Builder, Value

OCTETS = ir.VectorType(ir.IntType(8), 4 * LANES)
EACH_BYTE = 0x01010101


class Column:
    """One number for each of a panel's LANES rows: a float32, or a word of 32 bits that may hold four bytes."""

    def __init__(self, b: Builder, value: Value) -> None:
        self._b, self.value = b, value

    def _with(self, other: "Column | float", on_words: str, on_floats: str = "") -> "Column":
        is_float = self.value.type == FLOATS
        constant: Any = v.floats if is_float else v.words
        operand = other.value if isinstance(other, Column) else constant(other)
        return Column(self._b, getattr(self._b, on_floats if is_float else on_words)(self.value, operand))

    def __add__(self, other: "Column | float") -> "Column":
        return self._with(other, "add", "fadd")

    def __sub__(self, other: "Column | float") -> "Column":
        return self._with(other, "sub", "fsub")

    def __mul__(self, other: "Column | float") -> "Column":
        return self._with(other, "mul", "fmul")

    def __and__(self, other: "Column | int") -> "Column":
        return self._with(other, "and_")

    def __or__(self, other: "Column | int") -> "Column":
        return self._with(other, "or_")

    def __xor__(self, other: "Column | int") -> "Column":
        return self._with(other, "xor")

    def __lshift__(self, count: int) -> "Column":
        return self._with(count, "shl")

    def __rshift__(self, count: int) -> "Column":
        return self._with(count, "lshr")

    def bits(self, first: int, count: int, to: int = 0) -> "Column":
        """In each byte, `count` bits from bit `first`, moved to bit `to`. The other bits are zero."""
        moved = self >> first - to if first >= to else self << to - first
        return moved & EACH_BYTE * ((1 << count) - 1 << to)

    def byte(self, index: int) -> "Column":
        return self >> 8 * index & 255

    def signed_byte(self, index: int) -> "Column":
        return (self << 24 - 8 * index)._with(24, "ashr")

    def at_least(self, least: int) -> "Column":
        return Column(self._b, v.llvm(self._b, f"smax.v{LANES}i32", WORDS, self.value, v.words(least)))

    def float(self) -> "Column":
        return Column(self._b, self._b.sitofp(self.value, FLOATS))

    def as_float(self) -> "Column":
        """The float32 that has these bits."""
        return Column(self._b, self._b.bitcast(self.value, FLOATS))

    def looked_up(self, table: Sequence[int]) -> "Column":
        """Each byte, which is below 16, replaced by its entry in `table`."""
        b, indices = self._b, self._b.bitcast(self.value, OCTETS)
        entries = OCTETS(list(table) * (LANES // 4))
        if v.ARM or v.HAS_BYTE_VECTORS:
            name = (
                "aarch64.neon.tbl1.v16i8" if v.ARM else "x86.avx2.pshuf.b" if LANES == 8 else "x86.avx512.pshuf.b.512"
            )
            found = v.llvm(b, name, OCTETS, entries, indices)
        else:
            found = OCTETS(None)
            for index, entry in enumerate(table):
                is_it = b.icmp_unsigned("==", indices, OCTETS([index] * OCTETS.count))
                found = b.select(is_it, OCTETS([entry] * OCTETS.count), found)
        return Column(b, b.bitcast(found, WORDS))


class Group(NamedTuple):
    """32 neighbouring weights of each row. A weight is level * scale + minimum."""

    quads: list[Column]  # eight words, each with four unsigned levels
    scales: list[Column]  # one for the group, or one for each half of it
    minimums: list[Column]  # as many as there are scales


class Block:
    """One block of each of a panel's rows, at `address`. `fields` says how a single row's block is stored."""

    def __init__(self, b: Builder, address: Value, fields: np.dtype) -> None:
        self._b, self._address, self._fields = b, address, fields

    def _load(self, name: str, index: int, element: ir.Type) -> Value:
        field, start = self._fields.fields[name][:2]  # type: ignore[index]
        at = self._b.add(self._address, I64((start + index * field.base.itemsize) * LANES))
        return self._b.load(v.pointer(self._b, at, ir.VectorType(element, LANES)), align=1)

    def word(self, name: str, index: int = 0) -> Column:
        """An element of a field of unsigned integers."""
        element = ir.IntType(8 * self._fields[name].base.itemsize)
        loaded = self._load(name, index, element)
        return Column(self._b, loaded if element == I32 else self._b.zext(loaded, WORDS))

    def half(self, name: str) -> Column:
        """A field that is one float16."""
        if v.HAS_FLOAT16:
            return Column(self._b, self._b.fpext(self._load(name, 0, ir.HalfType()), FLOATS))
        bits = self.word(name)
        exponent = (bits >> 10 & 31).at_least(1)  # A subnormal number has the least exponent and no leading 1.
        digits = (bits & 0x7FFF) - (exponent - 1 << 10)
        return digits.float() * (bits >> 15 << 31 | exponent + 102 << 23).as_float()
