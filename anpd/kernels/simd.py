"""A SIMD vector of float32 for numba, and raw memory access.

Only generic LLVM operations appear here, so LLVM emits nothing that the processor lacks.
Addresses are integers that count bytes. Nothing is bounds-checked.
"""

import math
import operator
import platform
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
from llvmlite import ir
from numba.core import cgutils, codegen, types
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model

_wanted = numba.config.CPU_FEATURES
_features = (codegen.get_host_cpu_features() if _wanted is None else _wanted).split(",")
_arm = platform.machine().lower() in ("arm64", "aarch64")

LANES = 16 if "+avx512f" in _features else 4 if _arm else 8
REGISTERS = 32 if _arm or "+avx512f" in _features else 16
HAS_FLOAT16 = _arm or "+f16c" in _features  # Otherwise LLVM calls a helper that numba does not link.
VECTOR = 4 * LANES  # bytes
FLOAT32, BFLOAT16, FLOAT16 = range(3)  # the "kind" of the numbers at an address

I32, I64 = ir.IntType(32), ir.IntType(64)
FLOATS, WORDS, SHORTS = (ir.VectorType(t, LANES) for t in (ir.FloatType(), I32, ir.IntType(16)))
_HALVES = ir.VectorType(ir.HalfType(), LANES)

Vector: TypeAlias = Any  # what compiled code holds
Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="anpd_vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


vector, integer, real = _VectorType(), types.int64, types.float32


def instruction(signature: Any, name: Any = None) -> Callable[[Callable[..., Value]], Any]:
    """Let numba code call a function that emits LLVM code, by its own name or as the operator `name`."""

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


def pointer(b: Builder, address: Value, to: ir.Type) -> Value:
    return b.inttoptr(address, to.as_pointer())


def llvm(b: Builder, name: str, result: ir.Type, *args: Value) -> Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.{name}"), args)


def _floats(value: float) -> Value:
    return ir.Constant(FLOATS, [value] * LANES)


def _words(value: int) -> Value:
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
    first = b.insert_element(_floats(0), value, I32(0))
    return b.shuffle_vector(first, first, _words(0))


@instruction(vector(vector, vector, vector))
def fma(b: Builder, x: Value, y: Value, z: Value) -> Value:
    return llvm(b, f"fmuladd.v{LANES}f32", FLOATS, x, y, z)


@instruction(vector(vector, vector))
def larger(b: Builder, x: Value, y: Value) -> Value:
    """The larger in each lane; `y` where either is NaN."""
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _any(b: Builder, flags: Value) -> Value:
    return llvm(b, f"vector.reduce.or.v{LANES}i1", ir.IntType(1), flags)


@instruction(types.boolean(vector, vector))
def any_above(b: Builder, x: Value, y: Value) -> Value:
    """Whether some lane of `x` is above `y`'s, or is NaN."""
    return _any(b, b.fcmp_unordered(">", x, y))


@instruction(types.boolean(vector))
def any_nonzero(b: Builder, x: Value) -> Value:
    return _any(b, b.fcmp_unordered("!=", x, _floats(0)))


@instruction(real(vector, integer))
def lane(b: Builder, x: Value, index: Value) -> Value:
    return b.extract_element(x, index)


@instruction(real(vector))
def total(b: Builder, x: Value) -> Value:
    return llvm(b, f"vector.reduce.fadd.v{LANES}f32", ir.FloatType(), ir.FloatType()(0), x)


@instruction(vector(vector))
def exp(b: Builder, x: Value) -> Value:
    """e^x as 2^n e^r, with a Taylor series for the small r. Exactly 0 where it would be denormal."""
    tiny = b.fcmp_ordered("<", x, _floats(-87))
    x = b.select(tiny, _floats(0), b.select(b.fcmp_ordered(">", x, _floats(88)), _floats(88), x))
    rounder = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits.
    shifted = fma(b, x, _floats(1 / math.log(2)), _floats(rounder))
    n = b.fsub(shifted, _floats(rounder))
    coarse = 355 / 512  # ln 2 in two parts, the first short enough to multiply exactly
    r = fma(b, n, _floats(coarse - math.log(2)), fma(b, n, _floats(-coarse), x))
    series = _floats(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = fma(b, series, r, _floats(1 / math.factorial(power)))
    scale = b.shl(b.add(b.bitcast(shifted, WORDS), _words(127)), _words(23))
    return b.select(tiny, _floats(0), b.fmul(series, b.bitcast(scale, FLOATS)))


@instruction(integer(integer))
def size_of(b: Builder, kind: Value) -> Value:
    return b.select(b.icmp_signed("==", kind, I64(FLOAT32)), I64(4), I64(2))


def _widen(b: Builder, shorts: Value, kind: int) -> Value:
    if kind == FLOAT16:
        return b.fpext(b.bitcast(shorts, _HALVES), FLOATS)
    return b.bitcast(b.shl(b.zext(shorts, WORDS), _words(16)), FLOATS)


def _narrow(b: Builder, x: Value, kind: int) -> Value:
    if kind == FLOAT16:
        return b.bitcast(b.fptrunc(x, _HALVES), SHORTS)
    bits = b.bitcast(x, WORDS)
    to_even = b.add(b.and_(b.lshr(bits, _words(16)), _words(1)), _words(0x7FFF))
    nearest = b.lshr(b.add(bits, to_even), _words(16))
    return b.trunc(b.select(b.fcmp_unordered("uno", x, x), _words(0x7FC0), nearest), SHORTS)


def for_each_kind(b: Builder, kind: Value, emit: Callable[[int], object]) -> None:
    """Emit one branch a kind, so that a single compiled kernel serves every dtype."""
    for case in (FLOAT32, BFLOAT16, FLOAT16)[: 2 + HAS_FLOAT16]:
        with b.if_then(b.icmp_signed("==", kind, I64(case))):
            emit(case)


def emit_load(b: Builder, address: Value, kind: int = FLOAT32) -> Value:
    if kind == FLOAT32:
        return b.load(pointer(b, address, FLOATS), align=4)
    return _widen(b, b.load(pointer(b, address, SHORTS), align=2), kind)


def emit_store(b: Builder, address: Value, x: Value, kind: int = FLOAT32) -> None:
    stored = x if kind == FLOAT32 else _narrow(b, x, kind)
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


@instruction(vector(integer, integer, integer))
def read(b: Builder, address: Value, kind: Value, count: Value) -> Value:
    """Up to LANES numbers of any kind. With fewer, the other lanes are zero and their memory is not read."""
    spare, result = cgutils.alloca_once(b, FLOATS), cgutils.alloca_once(b, FLOATS)
    partial = b.icmp_signed("<", count, I64(LANES))
    with b.if_then(partial, likely=False):
        b.store(_floats(0), spare)
        copy_bytes(b, b.ptrtoint(spare, I64), address, b.mul(count, size_of(b, kind)))
    source = b.select(partial, b.ptrtoint(spare, I64), address)
    for_each_kind(b, kind, lambda case: b.store(emit_load(b, source, case), result))
    return b.load(result)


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
    """What `x` would be after a trip through a tensor of `kind`, as between two torch operations."""
    result = cgutils.alloca_once_value(b, x)
    for_each_kind(b, kind, lambda case: case == FLOAT32 or b.store(_widen(b, _narrow(b, x, case), case), result))
    return b.load(result)


@instruction(types.void(integer, integer, integer, integer))
def widen_vectors(b: Builder, target: Value, source: Value, kind: Value, count: Value) -> None:
    """Convert `count` whole vectors to float32, with the choice of kind outside the loop."""

    def loop(case: int) -> None:
        with cgutils.for_range(b, count) as step:
            x = emit_load(b, b.add(source, b.mul(step.index, I64(VECTOR // (2 if case else 1)))), case)
            emit_store(b, b.add(target, b.mul(step.index, I64(VECTOR))), x)

    for_each_kind(b, kind, loop)


def _transpose(b: Builder, address: Value, unit: int) -> None:
    count = LANES // unit
    places = [b.add(address, I64(row * VECTOR)) for row in range(count)]
    rows = [emit_load(b, place) for place in places]
    for bit in (1 << power for power in range(count.bit_length() - 1)):
        span = bit * unit
        low = ir.Constant(WORDS, [LANES + i - span if i & span else i for i in range(LANES)])
        high = ir.Constant(WORDS, [LANES + i if i & span else i + span for i in range(LANES)])
        rows = [b.shuffle_vector(rows[row & ~bit], rows[row | bit], high if row & bit else low) for row in range(count)]
    for place, row in zip(places, rows):
        emit_store(b, place, row)


@instruction(types.void(integer))
def transpose(b: Builder, address: Value) -> None:
    """Transpose, in place, the LANES vectors at `address`."""
    _transpose(b, address, 1)


@instruction(types.void(integer))
def transpose_pairs(b: Builder, address: Value) -> None:
    """The same for LANES / 2 vectors, with neighbouring lanes staying together."""
    _transpose(b, address, 2)


@instruction(vector(vector, vector))
def add_pairs(b: Builder, x: Value, y: Value) -> Value:
    """[x0 + x1, y0 + y1, x2 + x3, y2 + y3, ...]"""
    evens = [LANES + i - 1 if i % 2 else i for i in range(LANES)]
    return b.fadd(*(b.shuffle_vector(x, y, ir.Constant(WORDS, [i + odd for i in evens])) for odd in (0, 1)))


def emit_broadcast(b: Builder, address: Value, unit: int) -> Value:
    """The `unit` floats at `address`, repeated across a vector."""
    kind = ir.VectorType(ir.DoubleType() if unit == 2 else ir.FloatType(), LANES // unit)
    first = b.insert_element(kind(None), b.load(pointer(b, address, kind.element), align=4), I32(0))
    return b.bitcast(b.shuffle_vector(first, first, ir.VectorType(I32, kind.count)(None)), FLOATS)


@instruction(types.void(integer))
def prefetch(b: Builder, address: Value) -> None:
    """Ask for the line at `address`, which need not be valid."""
    llvm(b, "prefetch.p0", ir.VoidType(), pointer(b, address, I32), I32(0), I32(3), I32(1))


def fence(b: Builder) -> None:
    """Emits nothing, but keeps LLVM from holding a load in a register across it, when none is to spare."""
    b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


@instruction(real(integer))
def peek(b: Builder, address: Value) -> Value:
    return b.load(pointer(b, address, ir.FloatType()))


@instruction(types.void(integer, real))
def poke(b: Builder, address: Value, value: Value) -> None:
    b.store(value, pointer(b, address, ir.FloatType()))


@instruction(integer(integer))
def peek_integer(b: Builder, address: Value) -> Value:
    return b.load(pointer(b, address, I64))


@instruction(types.void(integer, integer))
def poke_integer(b: Builder, address: Value, value: Value) -> None:
    b.store(value, pointer(b, address, I64))
