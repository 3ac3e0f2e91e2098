"""A SIMD vector of float32 for numba, and raw memory access.

An instruction that only some processors have is guarded by a flag here, and has a generic version too.
Addresses are integers that count bytes. Nothing is bounds-checked. Throughout the kernels, a `kind` is FLOAT32,
BFLOAT16 or FLOAT16: the dtype of the numbers at an address.
"""

import ctypes
import math
import operator
import platform
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numba
from llvmlite import binding, ir
from numba.core import cgutils, codegen, types
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model

_wanted = numba.config.CPU_FEATURES
FEATURES = frozenset((codegen.get_host_cpu_features() if _wanted is None else _wanted).split(","))
ARM = platform.machine().lower() in ("arm64", "aarch64")
X86 = platform.machine().lower() in ("x86_64", "amd64")


def _arm_has(word: int, bit: int, name: str) -> bool:
    """Ask the system, since LLVM reports few of Arm's extensions. Linux has a bit for each, and macOS a name."""
    if ARM and sys.platform == "darwin":
        found, size = ctypes.c_int(0), ctypes.c_size_t(4)
        ctypes.CDLL(None).sysctlbyname(
            f"hw.optional.arm.{name}".encode(), *map(ctypes.byref, (found, size)), None, None
        )
        return bool(found.value)
    return ARM and sys.platform == "linux" and bool(ctypes.CDLL(None).getauxval(word) >> bit & 1)


LANES = 16 if "+avx512f" in FEATURES else 4 if ARM else 8
REGISTERS = 32 if ARM or "+avx512f" in FEATURES else 16
HAS_FLOAT16 = ARM or "+f16c" in FEATURES  # Without it, LLVM calls a helper function that numba does not link.
HAS_BYTE_VECTORS = LANES > 4 and ("+avx512bw" if LANES == 16 else "+avx2") in FEATURES  # x86 only
HAS_AMX = sys.platform == "linux" and {"+amx-tile", "+amx-bf16"} <= FEATURES
HAS_SDOT = _arm_has(16, 20, "FEAT_DotProd")
HAS_BFLOAT16 = (LANES == 16 and "+avx512bf16" in FEATURES) or _arm_has(26, 14, "FEAT_BF16")
BFLOAT16_DOTS = HAS_BFLOAT16  # Products use `dot_bfloat16`. A test turns this on without the instruction.
VECTOR = 4 * LANES  # bytes
FLOAT32, BFLOAT16, FLOAT16 = range(3)  # the kinds

I32, I64 = ir.IntType(32), ir.IntType(64)
FLOATS, WORDS, SHORTS = (ir.VectorType(t, LANES) for t in (ir.FloatType(), I32, ir.IntType(16)))
HALVES = ir.VectorType(ir.HalfType(), LANES)

Vector: TypeAlias = Any  # In compiled code, this is LANES numbers in float32.
Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="anpd_vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


vector, integer, real = _VectorType(), types.int64, types.float32


def instruction(signature: Any, name: Any = None) -> Callable[[Callable[..., Value]], Any]:
    """Decorate a function that emits LLVM code, so that numba code can call it, or use it as the operator `name`."""

    def define(emit: Callable[..., Value]) -> Any:
        def lower(context: Any, b: Builder, _: Any, args: list[Value]) -> Value:
            value = emit(b, *args)
            return context.get_dummy_value() if value is None else value

        key = name or emit
        template = type(emit.__name__, (templates.ConcreteTemplate,), {"key": key, "cases": [signature]})
        templates.infer_global(key, types.Function(template))
        lower_builtin(key, *signature.args)(lower)
        return emit

    return define


def offset(b: Builder, base: Value, *terms: tuple[Value | int, Value | int]) -> Value:
    """`base` plus the product of each pair in `terms`, as in base + row * row_step + k * 4."""
    for term in terms:
        base = b.add(base, b.mul(*(I64(factor) if isinstance(factor, int) else factor for factor in term)))
    return base


def pointer(b: Builder, address: Value, to: ir.Type) -> Value:
    return b.inttoptr(address, to.as_pointer())


def llvm(b: Builder, name: str, result: ir.Type, *args: Value) -> Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, signature, f"llvm.{name}"), args)


def floats(value: float) -> Value:
    return ir.Constant(FLOATS, [value] * LANES)


def words(value: int) -> Value:
    return ir.Constant(WORDS, [value] * LANES)


for _operator, _emit in {
    operator.add: Builder.fadd,
    operator.sub: Builder.fsub,
    operator.mul: Builder.fmul,
    operator.truediv: Builder.fdiv,
}.items():
    instruction(vector(vector, vector), _operator)(_emit)


@instruction(vector(real))
def splat(b: Builder, value: Value) -> Value:
    first = b.insert_element(floats(0), value, I32(0))
    return b.shuffle_vector(first, first, words(0))


@instruction(vector(vector, vector, vector))
def fma(b: Builder, x: Value, y: Value, z: Value) -> Value:
    return llvm(b, f"fmuladd.v{LANES}f32", FLOATS, x, y, z)


def half_of(b: Builder, pairs: Value, half: int) -> Value:
    """The first or second of the two bfloat16 numbers in each lane, as float32."""
    bits = b.bitcast(pairs, WORDS)
    return b.bitcast(b.and_(bits, words(-(1 << 16))) if half else b.shl(bits, words(16)), FLOATS)


def arm_dot(b: Builder, extension: str, text: str, sums: Value, x: Value, y: Value) -> Value:
    """Emit an instruction that adds to `sums`. It is assembly, since LLVM may not know that the processor has it."""
    binding.initialize_native_asmparser()
    signature = ir.FunctionType(sums.type, [sums.type, x.type, y.type])
    return b.asm(signature, f".arch_extension {extension}\n{text}", "=w,0,w,w", [sums, x, y], side_effect=False)


def dot_bfloat16(b: Builder, x: Value, y: Value, sums: Value) -> Value:
    """`vdpbf16ps` or `bfdot`: add to each lane of `sums` the two products of that lane's bfloat16 pairs."""
    if HAS_BFLOAT16 and ARM:
        return arm_dot(b, "bf16", "bfdot $0.4s, $2.8h, $3.8h", sums, x, y)
    if HAS_BFLOAT16:
        return llvm(b, "x86.avx512bf16.dpbf16ps.512", FLOATS, sums, b.bitcast(x, WORDS), b.bitcast(y, WORDS))
    for half in (1, 0):
        sums = fma(b, half_of(b, x, half), half_of(b, y, half), sums)
    return sums


@instruction(vector(vector, vector))
def larger(b: Builder, x: Value, y: Value) -> Value:
    """The larger in each lane; `y` where either is NaN."""
    return b.select(b.fcmp_ordered(">", x, y), x, y)


@instruction(vector(vector, vector, vector, vector))
def if_above(b: Builder, x: Value, y: Value, then: Value, otherwise: Value) -> Value:
    """`then` in each lane where `x` is above `y`, and `otherwise` in the rest, which include those with NaN."""
    return b.select(b.fcmp_ordered(">", x, y), then, otherwise)


@instruction(vector(vector))
def sqrt(b: Builder, x: Value) -> Value:
    return llvm(b, f"sqrt.v{LANES}f32", FLOATS, x)


def _any(b: Builder, flags: Value) -> Value:
    return llvm(b, f"vector.reduce.or.v{LANES}i1", ir.IntType(1), flags)


@instruction(types.boolean(vector, vector))
def any_above(b: Builder, x: Value, y: Value) -> Value:
    """Whether some lane of `x` is above `y`'s, or is NaN."""
    return _any(b, b.fcmp_unordered(">", x, y))


@instruction(types.boolean(vector))
def any_nonzero(b: Builder, x: Value) -> Value:
    return _any(b, b.fcmp_unordered("!=", x, floats(0)))


@instruction(types.boolean(vector))
def any_bit(b: Builder, x: Value) -> Value:
    """Whether any bit is set. Use this on raw bytes, which as floats may be denormal and so compare equal to zero."""
    return _any(b, b.icmp_unsigned("!=", b.bitcast(x, WORDS), words(0)))


@instruction(real(vector, integer))
def lane(b: Builder, x: Value, index: Value) -> Value:
    return b.extract_element(x, index)


@instruction(real(vector))
def total(b: Builder, x: Value) -> Value:
    return llvm(b, f"vector.reduce.fadd.v{LANES}f32", ir.FloatType(), ir.FloatType()(0), x)


@instruction(vector(vector))
def exp(b: Builder, x: Value) -> Value:
    """e^x as 2^n e^r, with a Taylor series for the small r. The result is exactly 0 where it would be denormal."""
    tiny = b.fcmp_ordered("<", x, floats(-87))
    x = b.select(tiny, floats(0), b.select(b.fcmp_ordered(">", x, floats(88)), floats(88), x))
    rounder = 1.5 * 2**23  # Adding this number leaves the nearest integer in the low bits of the sum.
    shifted = fma(b, x, floats(1 / math.log(2)), floats(rounder))
    n = b.fsub(shifted, floats(rounder))
    coarse = 355 / 512  # ln 2 is split in two, and this part has so few bits that n * coarse is exact.
    r = fma(b, n, floats(coarse - math.log(2)), fma(b, n, floats(-coarse), x))
    series = floats(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = fma(b, series, r, floats(1 / math.factorial(power)))
    scale = b.shl(b.add(b.bitcast(shifted, WORDS), words(127)), words(23))
    return b.select(tiny, floats(0), b.fmul(series, b.bitcast(scale, FLOATS)))


@instruction(integer(integer))
def size_of(b: Builder, kind: Value) -> Value:
    return b.select(b.icmp_signed("==", kind, I64(FLOAT32)), I64(4), I64(2))


def _widen(b: Builder, shorts: Value, kind: int) -> Value:
    if kind == FLOAT16:
        return b.fpext(b.bitcast(shorts, HALVES), FLOATS)
    return b.bitcast(b.shl(b.zext(shorts, WORDS), words(16)), FLOATS)


def narrow(b: Builder, x: Value, kind: int) -> Value:
    if kind == FLOAT16:
        return b.bitcast(b.fptrunc(x, HALVES), SHORTS)
    bits = b.bitcast(x, WORDS)
    to_even = b.add(b.and_(b.lshr(bits, words(16)), words(1)), words(0x7FFF))
    nearest = b.lshr(b.add(bits, to_even), words(16))
    return b.trunc(b.select(b.fcmp_unordered("uno", x, x), words(0x7FC0), nearest), SHORTS)


def for_each(b: Builder, value: Value, cases: Iterable[int], emit: Callable[..., object]) -> None:
    """Emit one branch for each case that `value` may equal."""
    for case in cases:
        with b.if_then(b.icmp_signed("==", value, I64(case))):
            emit(case)


def for_each_kind(b: Builder, kind: Value, emit: Callable[[int], object]) -> None:
    """Emit one branch for each kind, so that a single compiled kernel serves every dtype."""
    for_each(b, kind, (FLOAT32, BFLOAT16, FLOAT16)[: 2 + HAS_FLOAT16], emit)


def emit_load(b: Builder, address: Value, kind: int = FLOAT32) -> Value:
    if kind == FLOAT32:
        return b.load(pointer(b, address, FLOATS), align=4)
    return _widen(b, b.load(pointer(b, address, SHORTS), align=2), kind)


def emit_store(b: Builder, address: Value, x: Value, kind: int = FLOAT32) -> None:
    stored = x if kind == FLOAT32 else narrow(b, x, kind)
    b.store(stored, pointer(b, address, stored.type), align=2)


@instruction(vector(integer))
def load(b: Builder, address: Value) -> Value:
    return emit_load(b, address)


@instruction(types.void(integer, vector))
def store(b: Builder, address: Value, x: Value) -> None:
    emit_store(b, address, x)


@instruction(types.void(integer, integer, integer))
def copy_bytes(b: Builder, target: Value, source: Value, count: Value) -> None:
    byte = ir.IntType(8)
    cgutils.raw_memmove(b, pointer(b, target, byte), pointer(b, source, byte), count, 1)


def zero_padded(b: Builder, address: Value, size: Value, whole: Value) -> Value:
    """An address from which `whole` bytes may be read: `address`, or a zero-padded copy if `size` is smaller."""
    spare, partial = cgutils.alloca_once(b, FLOATS), b.icmp_signed("<", size, whole)
    with b.if_then(partial, likely=False):
        b.store(floats(0), spare)
        copy_bytes(b, b.ptrtoint(spare, I64), address, size)
    return b.select(partial, b.ptrtoint(spare, I64), address)


@instruction(vector(integer, integer))
def read_bytes(b: Builder, address: Value, size: Value) -> Value:
    """Load up to VECTOR bytes without conversion. Memory past `size` is not read, and counts as zero."""
    return emit_load(b, zero_padded(b, address, size, I64(VECTOR)))


@instruction(vector(integer, integer, integer))
def read(b: Builder, address: Value, kind: Value, count: Value) -> Value:
    """Load up to LANES numbers of any kind as float32. Memory past `count` is not read, and counts as zero."""
    size, result = size_of(b, kind), cgutils.alloca_once(b, FLOATS)
    source = zero_padded(b, address, b.mul(count, size), b.mul(I64(LANES), size))
    for_each_kind(b, kind, lambda case: b.store(emit_load(b, source, case), result))
    return b.load(result)


@instruction(types.void(integer, integer, integer, integer, integer))
def collect(b: Builder, target: Value, source: Value, step: Value, size: Value, count: Value) -> None:
    """Copy `count` numbers of 2 or 4 bytes, which lie `step` bytes apart, next to each other at `target`."""
    for case in (2, 4):
        unit = ir.IntType(8 * case)
        with b.if_then(b.icmp_signed("==", size, I64(case))), cgutils.for_range(b, count) as loop:
            number = b.load(pointer(b, offset(b, source, (loop.index, step)), unit))
            b.store(number, pointer(b, offset(b, target, (loop.index, case)), unit))


@instruction(vector(integer, integer, integer, integer))
def read_apart(b: Builder, address: Value, step: Value, kind: Value, count: Value) -> Value:
    """What `read` gives, for numbers that lie `step` bytes apart."""
    size, spare = size_of(b, kind), b.ptrtoint(cgutils.alloca_once(b, FLOATS), I64)
    apart = b.icmp_signed("!=", step, size)
    with b.if_then(apart, likely=False):
        collect(b, spare, address, step, size, b.select(b.icmp_signed("<", count, I64(LANES)), count, I64(LANES)))
    return read(b, b.select(apart, spare, address), kind, count)


@instruction(types.void(integer, integer, integer, vector))
def write(b: Builder, address: Value, kind: Value, count: Value, x: Value) -> None:
    """Store up to LANES numbers, rounded to `kind` as torch rounds them."""
    spare = b.ptrtoint(cgutils.alloca_once(b, FLOATS), I64)
    partial = b.icmp_signed("<", count, I64(LANES))
    target = b.select(partial, spare, address)
    for_each_kind(b, kind, lambda case: emit_store(b, target, x, case))
    with b.if_then(partial, likely=False):
        copy_bytes(b, address, spare, b.mul(count, size_of(b, kind)))


@instruction(vector(vector, integer))
def rounded(b: Builder, x: Value, kind: Value) -> Value:
    """`x` rounded to `kind` and widened again, as happens to a value between two torch operations."""
    result = cgutils.alloca_once_value(b, x)
    for_each_kind(b, kind, lambda case: case == FLOAT32 or b.store(_widen(b, narrow(b, x, case), case), result))
    return b.load(result)


@instruction(types.void(integer, integer, integer, integer))
def widen_vectors(b: Builder, target: Value, source: Value, kind: Value, count: Value) -> None:
    """Convert `count` whole vectors to float32, with the choice of kind outside the loop."""

    def loop(case: int) -> None:
        with cgutils.for_range(b, count) as step:
            x = emit_load(b, b.add(source, b.mul(step.index, I64(VECTOR // (2 if case else 1)))), case)
            emit_store(b, b.add(target, b.mul(step.index, I64(VECTOR))), x)

    for_each_kind(b, kind, loop)


def _exchange(b: Builder, x: Value, y: Value, span: int) -> tuple[Value, Value]:
    """Swap every second run of `span` lanes in `x` with the run before it in `y`."""
    low = ir.Constant(WORDS, [LANES + i - span if i & span else i for i in range(LANES)])
    high = ir.Constant(WORDS, [LANES + i if i & span else i + span for i in range(LANES)])
    return b.shuffle_vector(x, y, low), b.shuffle_vector(x, y, high)


def _transpose(b: Builder, target: Value, target_step: Value, source: Value, step: Value, unit: int) -> None:
    count = LANES // unit
    rows = [emit_load(b, offset(b, source, (row, step))) for row in range(count)]
    for bit in (1 << power for power in range(count.bit_length() - 1)):
        for row in (row for row in range(count) if not row & bit):
            rows[row], rows[row | bit] = _exchange(b, rows[row], rows[row | bit], bit * unit)
    for index, transposed in enumerate(rows):
        emit_store(b, offset(b, target, (index, target_step)), transposed)


@instruction(types.void(integer))
def transpose(b: Builder, address: Value) -> None:
    """Transpose, in place, the LANES vectors at `address`."""
    _transpose(b, address, I64(VECTOR), address, I64(VECTOR), 1)


@instruction(types.void(integer, integer, integer, integer))
def transpose_into(b: Builder, target: Value, target_step: Value, source: Value, step: Value) -> None:
    """Transpose LANES vectors that lie `step` bytes apart. `target` may be `source`."""
    _transpose(b, target, target_step, source, step, 1)


@instruction(types.void(integer))
def transpose_pairs(b: Builder, address: Value) -> None:
    """Transpose, in place, the LANES / 2 vectors at `address`, treating each pair of lanes as one element."""
    _transpose(b, address, I64(VECTOR), address, I64(VECTOR), 2)


@instruction(vector(integer))
def totals(b: Builder, address: Value) -> Value:
    """Lane i is the sum of the lanes of vector i at `address`. Every vector's lanes are added in the same order."""
    rows = [emit_load(b, offset(b, address, (row, VECTOR))) for row in range(LANES)]
    while len(rows) > 1:
        rows = [b.fadd(*_exchange(b, x, y, LANES // len(rows))) for x, y in zip(rows[::2], rows[1::2])]
    return rows[0]


@instruction(vector(vector, vector))
def add_pairs(b: Builder, x: Value, y: Value) -> Value:
    """[x0 + x1, y0 + y1, x2 + x3, y2 + y3, ...]"""
    return b.fadd(*_exchange(b, x, y, 1))


def emit_broadcast(b: Builder, address: Value, size: int, to: ir.Type = FLOATS) -> Value:
    """The 4 or 8 bytes at `address`, repeated across a vector of FLOATS or WORDS."""
    units = ir.VectorType(ir.DoubleType() if size == 8 else ir.FloatType(), VECTOR // size)
    first = b.insert_element(units(None), b.load(pointer(b, address, units.element), align=2), I32(0))
    return b.bitcast(b.shuffle_vector(first, first, ir.VectorType(I32, units.count)(None)), to)


def emit_prefetch(b: Builder, address: Value, level: int) -> None:
    llvm(b, "prefetch.p0", ir.VoidType(), pointer(b, address, I32), I32(0), I32(4 - level), I32(1))


@instruction(types.void(integer))
def prefetch(b: Builder, address: Value) -> None:
    """Prefetch the cache line at `address`, which need not be valid, into L2. L2 allows more pending loads than L1."""
    emit_prefetch(b, address, 2)


@instruction(real(integer))
def peek(b: Builder, address: Value) -> Value:
    return b.load(pointer(b, address, ir.FloatType()))


@instruction(real(integer, integer))
def peek_as(b: Builder, address: Value, kind: Value) -> Value:
    """Load one number of any kind as float32."""
    result = cgutils.alloca_once(b, ir.FloatType())

    def load_one(case: int) -> None:
        if case == FLOAT32:
            b.store(peek(b, address), result)
        else:
            shorts = b.insert_element(SHORTS(None), b.load(pointer(b, address, SHORTS.element)), I32(0))
            b.store(b.extract_element(_widen(b, shorts, case), I32(0)), result)

    for_each_kind(b, kind, load_one)
    return b.load(result)


@instruction(vector(integer, integer))
def read_int8(b: Builder, address: Value, count: Value) -> Value:
    source = pointer(b, zero_padded(b, address, count, I64(LANES)), ir.VectorType(ir.IntType(8), LANES))
    return b.sitofp(b.load(source, align=1), FLOATS)


@instruction(types.void(integer, real))
def poke(b: Builder, address: Value, value: Value) -> None:
    b.store(value, pointer(b, address, ir.FloatType()))


@instruction(integer(integer))
def peek_integer(b: Builder, address: Value) -> Value:
    return b.load(pointer(b, address, I64))


@instruction(types.void(integer, integer))
def poke_integer(b: Builder, address: Value, value: Value) -> None:
    b.store(value, pointer(b, address, I64))


@instruction(integer())
def rounding_flags(b: Builder) -> Value:
    """This thread's floating-point control register, which says how to round and whether to flush denormals."""
    if not X86:
        return llvm(b, "aarch64.get.fpcr", I64) if ARM else I64(0)
    flags = cgutils.alloca_once(b, I32)
    llvm(b, "x86.sse.stmxcsr", ir.VoidType(), flags)
    return b.zext(b.and_(b.load(flags), I32(~0x3F)), I64)  # The low six bits only record past exceptions.


@instruction(types.void(integer))
def set_rounding_flags(b: Builder, flags: Value) -> None:
    if X86:
        llvm(b, "x86.sse.ldmxcsr", ir.VoidType(), cgutils.alloca_once_value(b, b.trunc(flags, I32)))
    elif ARM:
        llvm(b, "aarch64.set.fpcr", ir.VoidType(), flags)


def fence(b: Builder) -> None:
    """Emit no instruction, but stop LLVM from moving later loads before this point, which would spill registers."""
    b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
