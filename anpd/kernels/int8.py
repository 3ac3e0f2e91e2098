"""Turn rows of int8 weights into numbers that a product can read."""

from llvmlite import ir
from numba.core import cgutils, types

from anpd.jit import inner
from anpd.kernels import simd as v
from anpd.kernels.simd import I64, LANES, VECTOR, Builder, Value

GROUP = 32  # Rows and groups of int8 weights must be multiples of this.


@v.instruction(types.void(*[v.integer] * 7))
def _expand(
    b: Builder, target: Value, kind: Value, levels: Value, groups: Value, count: Value, scales: Value, shifts: Value
) -> None:
    """Write levels * scale + shift as numbers of `kind`, in groups of `count` times GROUP.

    If `scales` is 0, the levels are written as they are.
    """
    chunk = ir.VectorType(ir.IntType(8), LANES)

    def convert(case: int, number: Value, group: Value | None) -> None:
        size = LANES * (4 if case == v.FLOAT32 else 2)
        at, to = v.offset(b, levels, (number, GROUP)), v.offset(b, target, (number, GROUP // LANES * size))
        loaded = [b.load(v.pointer(b, b.add(at, I64(k)), chunk), align=1) for k in range(0, GROUP, LANES)]
        parts = [b.sitofp(part, v.FLOATS) for part in loaded]
        if group is not None:
            scale, shift = (v.emit_broadcast(b, v.offset(b, base, (group, 4)), 4) for base in (scales, shifts))
            parts = [v.fma(b, part, scale, shift) for part in parts]
        if case == v.BFLOAT16 and v.HAS_BFLOAT16 and v.X86:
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
def dequantize(
    target: int, step: int, kind: int, levels: int, scales: int, scale_kind: int, zeros: int,
    rows: int, width: int, groups: int, floats: int,
) -> None:  # fmt: skip
    """Write `rows` rows at `target`. `floats` is spare memory. Without `zeros`, the levels are not scaled."""
    shifts = floats + 4 * groups + VECTOR
    for row in range(rows):
        for group in range(0, groups if zeros else 0, LANES):
            index = row * groups + group
            scale = v.read(scales + index * v.size_of(scale_kind), scale_kind, groups - group)
            v.store(floats + 4 * group, scale)
            v.store(shifts + 4 * group, v.splat(0) - scale * v.read_int8(zeros + index, groups - group))
        count = width // groups // GROUP
        _expand(target + row * step, kind, levels + row * width, groups, count, floats if zeros else 0, shifts)
