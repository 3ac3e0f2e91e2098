"""Run a compiled kernel on torch's own threads.

A second pool, such as numba's, would spin against torch's for the same cores. Borrowing torch's also
makes kernels follow `torch.set_num_threads`, and as safe under threads and `fork` as torch is.
"""

import contextlib
import ctypes
import functools
import inspect
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from anpd import jit
from anpd.kernels import simd as v

KINDS = {torch.float32: v.FLOAT32, torch.bfloat16: v.BFLOAT16}
if v.HAS_FLOAT16:
    KINDS[torch.float16] = v.FLOAT16

PLAIN = (torch.Tensor, torch.nn.Parameter)


class _Local(threading.local):
    recorder: Any = None  # is told what kernels read and launch, so that it can launch them again
    space: Any = None
    size = address = -1


local = _Local()


def _find_parallel_for() -> Any:
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    try:
        function = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name)).torch_parallel_for
    except (OSError, AttributeError):
        return None
    function.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p]
    return function


_parallel_for = _find_parallel_for()  # part of torch's stable C interface
AVAILABLE = _parallel_for is not None and not numba.config.DISABLE_JIT


@contextlib.contextmanager
def recorded_by(recorder: Any) -> Iterator[None]:
    before, local.recorder = local.recorder, recorder
    try:
        yield
    finally:
        local.recorder = before


def readable(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether a kernel may read `tensor` through its pointer. Quantised tensors are subclasses."""
    if local.recorder is not None:
        local.recorder.reads(tensor)
    return type(tensor) in PLAIN and tensor.dtype is dtype and tensor.is_cpu


def dense(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return readable(tensor, dtype) and tensor.layout is torch.strided and tensor.is_contiguous()


def scratch(size: int) -> int:
    """The address of `size` aligned bytes, which are the calling thread's until it asks again."""
    if local.size < size:
        space = np.empty(size + size // 4 + 64, np.uint8)
        local.space, local.address, local.size = space, (space.ctypes.data + 63) & -64, len(space) - 64
    return local.address


def _unpacker(layout: str) -> Any:
    """A compiled function from a job's address to the tuple of its fields."""
    fields = numba.types.Tuple([types.int64 if code == "q" else types.float64 for code in layout])

    @intrinsic
    def unpack(_: Any, job: Any) -> Any:
        def emit(context: Any, b: ir.IRBuilder, _: Any, args: list[ir.Value]) -> ir.Value:
            return b.load(v.pointer(b, args[0], context.get_value_type(fields)), align=1)

        return fields(job), emit

    return unpack


class Kernel:
    """Decorates `body(part, ...)`, which takes ints and floats. Calling it runs parts 0 to `parts` - 1."""

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        fields = list(inspect.signature(body).parameters.values())[1:]
        self._layout = "".join("d" if field.annotation is float else "q" for field in fields)
        self._pack = struct.Struct(self._layout).pack
        self._compiled: Any = None
        self._lock = threading.Lock()

    def __call__(self, parts: int, *fields: float) -> None:
        if self._compiled is None:
            self._compile()
        job = 0, parts, 1, self._compiled.address, self._pack(*fields)
        if local.recorder is not None:
            local.recorder.launches(functools.partial(_parallel_for, *job), local.space)
        if _parallel_for(*job):
            raise RuntimeError("torch could not start its threads. Set ANPD_KERNELS=torch to do without.")

    def _compile(self) -> None:
        # numba cannot cache a closure over compiled functions, so they go in as globals.
        names = {"body": jit.inner(self._body), "unpack": _unpacker(self._layout), "__name__": __name__}
        worker = FunctionType(_worker.__code__, names)
        worker.__qualname__ = self._body.__name__
        with self._lock:
            if self._compiled is None:
                self._compiled = jit.callback(worker, types.void(types.int64, types.int64, types.int64))


body: Any = None
unpack: Any = None


def _worker(begin: int, end: int, job: int) -> None:
    for part in range(begin, end):
        body(part, *unpack(job))
