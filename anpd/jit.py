"""Compile with numba once on a machine, wherever the package is installed, and tell the user."""

import contextlib
import functools
import hashlib
import inspect
import logging
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import caching, event, serialize

from anpd.atomic import write_atomically

Function = TypeVar("Function", bound=Callable[..., Any])

_lock = threading.RLock()
_OPTIONS = {"error_model": "numpy", "_nrt": False}  # Callers own all memory, so nothing is reference-counted.

# numba compiles a function anew for each constant or narrower type that it is passed. These casts prevent that.
as_int = cast(Callable[[Any], int], np.int64)
as_bool = cast(Callable[[Any], bool], np.bool_)


def inner(function: Function) -> Function:
    """Compile a function that only other compiled functions call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """`inner`, for the body of a hot loop. LLVM leaves a longer function as a call, which passes vectors in memory."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(Function, numba.njit(**options, **_OPTIONS)(function))


def entry(function: Function) -> Function:
    """Compile, on its first call, a function that Python calls with arguments of one set of types."""
    compiled: Callable[..., Any] | None = None

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        nonlocal compiled
        if compiled is None:
            signature = tuple(numba.typeof(arg) for arg in args)
            compiled = _compile(function, functools.partial(numba.njit, signature, no_cfunc_wrapper=True))
        return compiled(*args)

    return cast(Function, call)


def callback(function: Callable[..., None], signature: Any) -> Any:
    """Compile a C callback now. Its `address` is valid while the result is kept."""
    return _compile(function, functools.partial(numba.cfunc, signature))


def _compile(function: Callable[..., Any], decorator: Callable[..., Any]) -> Any:
    with _lock, event.install_listener("numba:run_pass", _notice):
        # Without a folder to write in, numba raises one of these. A failure to compile is raised again below.
        with (
            contextlib.suppress(RuntimeError, OSError),
            _caching_in(_cache_for(Path(inspect.getfile(function)).parent)),
        ):
            return decorator(cache=True, **_OPTIONS)(function)
        return decorator(**_OPTIONS)(function)


def _cache_for(folder: Path) -> Path:
    """numba notices a change to a function's own file only, so name the cache after all its neighbours."""
    root = Path(numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "anpd" / _digest(folder)


@contextlib.contextmanager
def _caching_in(cache: Path) -> Iterator[None]:
    before = numba.config.CACHE_DIR, caching.IndexDataCacheFile
    numba.config.CACHE_DIR, caching.IndexDataCacheFile = str(cache), _CheckedFiles
    try:
        yield
    finally:
        numba.config.CACHE_DIR, caching.IndexDataCacheFile = before


class _CheckedFiles:
    """Stores one function's machine code in place of numba's own class, which runs whatever it finds on disk.

    Each signature has one file, replaced whole and led by a checksum. With no index to fall out of step,
    processes share the folder without a lock.
    """

    def __init__(self, cache_path: str, filename_base: str, source_stamp: Any) -> None:
        self._folder, self._name, self._source_stamp = Path(cache_path), filename_base, source_stamp

    def load(self, key: Any) -> Any:
        """None, which makes numba compile and save, unless the file is exactly what `save` wrote."""
        try:
            checksum, _, code = self._path(key).read_bytes().partition(b"\n")
        except OSError:
            return None
        return pickle.loads(code) if checksum == self._checksum(key, code) else None

    def save(self, key: Any, compiled: Any) -> None:
        code = serialize.dumps(compiled)
        with contextlib.suppress(OSError):  # A full disk only means that the next process compiles too.
            write_atomically(self._path(key), self._checksum(key, code) + b"\n" + code)

    def _path(self, key: Any) -> Path:
        variant = hashlib.sha256(repr((numba.__version__, key)).encode()).hexdigest()[:16]
        return self._folder / f"{self._name}.{variant}.nbc"

    def _checksum(self, key: Any, code: bytes) -> bytes:
        return hashlib.sha256(repr((self._path(key).name, self._source_stamp)).encode() + code).hexdigest().encode()


@functools.cache
def _digest(folder: Path) -> str:
    sources = [Path(__file__), *sorted(folder.glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


class _Notice(event.Listener):
    told = False

    def on_start(self, _: Any) -> None:
        if not self.told:
            self.told = True
            logging.getLogger("anpd").warning(
                "anpd is compiling for this machine, which takes up to 30 s. Later runs reuse the result."
            )

    def on_end(self, _: Any) -> None:
        pass


_notice = _Notice()
