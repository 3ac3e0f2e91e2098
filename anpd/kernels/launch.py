"""Run compiled kernels on torch's own threads, one at a time or a whole list without returning to Python.

A second thread pool, such as numba's, would compete with torch's for the same cores. On torch's pool, kernels also
follow `torch.set_num_threads`, and are as safe under threads and `fork` as torch is.

A job is one call of a kernel, cut into pieces. Threads claim pieces in order, and a piece waits until enough earlier
pieces are done. No piece waits for a particular thread, so one thread can finish the list if torch gives no more.

Each thread has rounding flags of its own, and `torch.set_flush_denormal` sets only its caller's. So every thread
takes the launching thread's flags while it runs pieces, and no result depends on which thread ran a piece.
"""

import contextlib
import ctypes
import functools
import inspect
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any, Protocol

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from anpd import jit
from anpd.kernels import simd as v
from anpd.locks import cached_property

# The dtypes that kernels take, each with its kind: the number by which compiled code knows the dtype.
KINDS = {torch.float32: v.FLOAT32, torch.bfloat16: v.BFLOAT16} | ({torch.float16: v.FLOAT16} if v.HAS_FLOAT16 else {})
PLAIN = (Tensor, torch.nn.Parameter)  # Any other subclass of Tensor may store its numbers in a way of its own.

# An encoded job holds the kernel's address, the number of pieces, the number of earlier pieces that must be done
# first, and the kernel's arguments, which are called its fields.
FIELDS = 232  # bytes
_JOB = struct.Struct(f"3q{FIELDS}s")
# The memory that a team of threads shares, and the offsets of its parts. Each counter has a cache line of its own.
_TEAM = struct.Struct("6q80xq120xq")
_JOBS, _COUNT, _SCRATCH, _SHARE, _YIELD, _SHARED, _FLAGS, _CLAIMED, _DONE = 0, 8, 16, 24, 32, 40, 48, 128, 256
_KEPT_SCRATCH = 16 << 20  # Between calls, a launching thread keeps its scratch memory only up to this many bytes.
# A piece's scratch memory follows a header, which has two integers at these offsets. MEMO is 0 when a thread comes to a
# job, and is left alone between the thread's pieces of that job, so a kernel can note what its scratch memory holds.
# SHARED is the address of the scratch memory that all threads share.
HEADER, MEMO, SHARED = 64, -8, -16
_JOB_SIZE, _SPINS = _JOB.size, 200  # A waiting thread yields its core after _SPINS checks.


class Recorder(Protocol):
    """Is told of every job that this thread launches, so that the jobs can be replayed later."""

    is_shared: bool  # whether the jobs will be replayed for several sequences at once, by `kernels.sequences`

    def descriptor(self, tensor: Tensor) -> NDArray[np.int64]: ...

    def launched(self, job: "Job") -> None: ...


class _Local(threading.local):
    recorder: Any = None
    scratch = np.empty(0, np.uint8), 0  # the memory, and the first address in it that is aligned to a cache line

    def __init__(self) -> None:
        self.team = ctypes.create_string_buffer(_TEAM.size)


local = _Local()


def _find(library: str | None, name: str) -> Any:
    try:
        return getattr(ctypes.CDLL(library), name)
    except (OSError, AttributeError):
        return None


_TORCH = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
parallel_for = _find(str(Path(torch.__file__).parent / "lib" / _TORCH), "torch_parallel_for")  # a stable C function
if parallel_for is not None:
    parallel_for.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p]
_yield = _find("kernel32", "SwitchToThread") if sys.platform == "win32" else _find(None, "sched_yield")
_YIELD_ADDRESS = ctypes.cast(_yield, ctypes.c_void_p).value


@contextlib.contextmanager
def recorded_by(recorder: Recorder | None) -> Iterator[None]:
    before, local.recorder = local.recorder, recorder
    try:
        yield
    finally:
        local.recorder = before


def readable(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether a kernel may read `tensor` through its data pointer. This rules out quantised tensors."""
    return type(tensor) in PLAIN and tensor.dtype is dtype and tensor.is_cpu and tensor.layout is torch.strided


def dense(tensor: Tensor, dtype: torch.dtype) -> bool:
    return readable(tensor, dtype) and tensor.is_contiguous()


def steps_of(tensor: Tensor) -> list[int]:
    """The tensor's strides in bytes."""
    return [stride * tensor.element_size() for stride in tensor.stride()]


def step_of(tensor: Tensor | None) -> int:
    """The bytes from one number to the next along the tensor's last dimension, or 0 if there is no tensor."""
    return 0 if tensor is None else tensor.stride(-1) * tensor.element_size()


def describe(tensor: Tensor) -> list[int]:
    """The descriptor of a 4-D tensor: its address, its first three strides in bytes, and its third size."""
    shape, size = tensor.shape, tensor.element_size()
    strides = [stride * size * (count > 1) for stride, count in zip(tensor.stride()[:3], shape)]
    return [tensor.data_ptr(), *strides, shape[2]]


class Described:
    """An operand that a kernel finds through its descriptor, so that a replay can move or lengthen it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, recorder = tensor, local.recorder
        self.descriptor = np.array(describe(tensor), np.int64) if recorder is None else recorder.descriptor(tensor)

    def data_ptr(self) -> int:
        return int(self.descriptor.ctypes.data)


@jit.inner
def unpack_descriptor(address: int) -> tuple[int, int, int, int, int]:
    peek = v.peek_integer
    return peek(address), peek(address + 8), peek(address + 16), peek(address + 24), peek(address + 32)


class Job:
    """One call of a kernel, which writes only to its first operand. A numpy operand is listed to keep it alive."""

    __slots__ = ("address", "fields", "operands", "pieces", "scratch", "shared")

    def __init__(self, address: int, pieces: int, scratch: int, fields: bytes, operands: Sequence[Any]) -> None:
        self.address, self.pieces, self.scratch, self.fields, self.operands = address, pieces, scratch, fields, operands
        self.shared = 0  # The job needs this many times `scratch` bytes that its threads share with the next job's.

    def encode(self, after: int) -> bytes:
        """The job as `run` reads it. The job starts when the first `after` pieces of its list are done."""
        return _JOB.pack(self.address, self.pieces, after, self.fields)


def run(jobs: bytes, threads: int, scratch: int, shared: int = 0) -> None:
    """Run encoded jobs on up to `threads` threads. Each has `scratch` bytes, and all share `shared` times as many."""
    share = scratch + -scratch % 128 + 2 * HEADER
    memory, aligned = local.scratch
    if len(memory) < (threads + shared) * share + 64:
        memory = np.empty((threads + shared) * share * 5 // 4 + 64, np.uint8)
        _, aligned = local.scratch = memory, memory.ctypes.data + 63 & -64
    address = ctypes.cast(jobs, ctypes.c_void_p).value  # type: ignore[arg-type]
    own = aligned + shared * share + HEADER
    _TEAM.pack_into(local.team, 0, address, len(jobs) // _JOB_SIZE, own, share, _YIELD_ADDRESS, aligned, 0, 0)
    _flags_noter()(local.team)
    if parallel_for(0, threads, 1, _worker().address, local.team):
        raise RuntimeError("torch could not start its threads. Set ANPD_KERNELS=torch to do without.")


def release_scratch() -> None:
    """Free this thread's scratch memory if it has grown large, as it does with a long text or many threads."""
    if len(local.scratch[0]) > _KEPT_SCRATCH:
        local.scratch = _Local.scratch


def start(*jobs: Job) -> None:
    """Run jobs that need the same scratch memory, each after the one before."""
    encoded, pieces = b"", 0
    for job in jobs:
        if local.recorder is not None:
            local.recorder.launched(job)
        encoded, pieces = encoded + job.encode(pieces), pieces + job.pieces
    run(encoded, min(pieces, torch.get_num_threads()), job.scratch, job.shared)


class Kernel:
    """Decorates `body(piece, pieces, scratch, ...)`, whose other parameters are ints and floats.

    Call it with the number of pieces, the bytes of scratch that a piece needs, and those parameters.
    A tensor or a `Described` stands for its address, and None for 0.

    One body can make several kernels. Each has a `variant` name, and `names` that replace some of the body's globals.
    """

    def __init__(self, body: Callable[..., None], variant: str = "", names: dict[str, Any] | None = None) -> None:
        self._body, self._variant, self._names = body, variant, names or {}
        fields = list(inspect.signature(body).parameters.values())[3:]
        self._layout = "".join("d" if field.annotation is float else "q" for field in fields)
        self._pack = struct.Struct(self._layout).pack

    def __call__(self, pieces: int, scratch: int, *operands: Any) -> None:
        start(self.job(pieces, scratch, *operands))

    def job(self, pieces: int, scratch: int, *operands: Any) -> Job:
        fields = [x if isinstance(x, (int, float)) else 0 if x is None else x.data_ptr() for x in operands]
        return Job(self._compiled.address, pieces, scratch, self._pack(*fields), operands)

    @cached_property
    def _compiled(self) -> Any:
        body = FunctionType(self._body.__code__, self._body.__globals__ | self._names)
        names = {"body": jit.inner(body), "unpack": _unpacker(self._layout)}
        return variant(_piece, self._body.__name__ + self._variant, names, types.void(*[types.int64] * 4))


def variant(function: Any, name: str, names: dict[str, Any], signature: Any) -> Any:
    """Compile a copy of `function` that has `names` as its globals, since numba cannot cache a closure over them."""
    copy = FunctionType(function.__code__, names | {"__name__": function.__module__})
    copy.__qualname__ = name
    return jit.callback(copy, signature)


body: Any = None
unpack: Any = None


def _piece(piece: int, pieces: int, scratch: int, fields: int) -> None:
    body(piece, pieces, scratch, *unpack(fields))


def _unpacker(layout: str) -> Any:
    """A compiled function that reads a job's fields from an address, as a tuple."""
    fields = numba.types.Tuple([types.int64 if code == "q" else types.float64 for code in layout])

    @intrinsic
    def unpack(_: Any, address: Any) -> Any:
        def emit(context: Any, b: v.Builder, _: Any, args: list[v.Value]) -> v.Value:
            return b.load(v.pointer(b, args[0], context.get_value_type(fields)), align=1)

        return fields(address), emit

    return unpack


@v.instruction(v.integer(v.integer))
def _increment(b: v.Builder, counter: v.Value) -> v.Value:
    """Add one to the counter atomically, and return its earlier value."""
    return b.atomic_rmw("add", v.pointer(b, counter, v.I64), v.I64(1), "acq_rel")


@v.instruction(v.integer(v.integer))
def _watch(b: v.Builder, counter: v.Value) -> v.Value:
    return b.load_atomic(v.pointer(b, counter, v.I64), "acquire", 8)


@v.instruction(types.void())
def _pause(b: v.Builder) -> None:
    if "+avx2" in v.FEATURES:
        v.llvm(b, "x86.sse2.pause", ir.VoidType())


@v.instruction(types.void(*[v.integer] * 5))
def call(b: v.Builder, function: v.Value, *args: v.Value) -> None:
    b.call(v.pointer(b, function, ir.FunctionType(ir.VoidType(), [v.I64] * 4)), args)


def _note_flags(team: int) -> None:
    v.poke_integer(team + _FLAGS, v.rounding_flags())


def _work(thread: int, _: int, team: int) -> None:
    own, wanted = v.rounding_flags(), v.peek_integer(team + _FLAGS)
    if own != wanted:
        v.set_rounding_flags(wanted)
    _run_pieces(thread, team)
    if own != wanted:
        v.set_rounding_flags(own)


@jit.inner
def _run_pieces(thread: int, team: int) -> None:
    job = v.peek_integer(team + _JOBS)
    end = job + v.peek_integer(team + _COUNT) * _JOB_SIZE
    scratch = v.peek_integer(team + _SCRATCH) + thread * v.peek_integer(team + _SHARE)
    first = 0  # This is the number of `job`'s first piece, counted over the whole list.
    v.poke_integer(scratch + MEMO, 0)
    v.poke_integer(scratch + SHARED, v.peek_integer(team + _SHARED))
    while True:
        claimed = _increment(team + _CLAIMED)
        while job < end and claimed >= first + v.peek_integer(job + 8):
            first += v.peek_integer(job + 8)
            job += _JOB_SIZE
            v.poke_integer(scratch + MEMO, 0)
        if job == end:
            return
        spins = 0
        while _watch(team + _DONE) < v.peek_integer(job + 16):
            spins += 1
            _pause()
            if spins > _SPINS:
                call(v.peek_integer(team + _YIELD), 0, 0, 0, 0)
        call(v.peek_integer(job), claimed - first, v.peek_integer(job + 8), scratch, job + 24)
        _increment(team + _DONE)


@functools.cache
def _worker() -> Any:
    return jit.callback(_work, types.void(*[types.int64] * 3))


@functools.cache
def _flags_noter() -> Any:
    compiled = jit.callback(_note_flags, types.void(types.int64))
    noter: Any = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(compiled.address)  # This kind of call keeps the GIL.
    noter.compiled = compiled  # The address is valid only while the compiled function is alive.
    return noter
