"""Compile with numba once on a machine, wherever the package is installed, and tell the user."""

import contextlib
import functools
import hashlib
import inspect
import logging
import os
import pickle
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])

_lock = threading.RLock()
_OPTIONS = {"error_model": "numpy", "_nrt": False}  # Callers own all memory, so nothing is reference-counted.

# numba compiles a function anew for each constant or narrower type that it is passed. These casts prevent that.
as_int = cast(Callable[[Any], int], np.int64)
as_bool = cast(Callable[[Any], bool], np.bool_)


def inner(function: Function) -> Function:
    """Compile a function that only other compiled functions call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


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
        for _ in range(2):
            cache = None
            try:
                cache = _cache_for(Path(inspect.getfile(function)).parent)
                with _caching_in(cache):
                    return decorator(cache=True, **_OPTIONS)(function)
            except (RuntimeError, OSError):  # No folder is writable, or the disk is full.
                break
            except (pickle.UnpicklingError, EOFError):
                shutil.rmtree(str(cache), ignore_errors=True)
        return decorator(**_OPTIONS)(function)


def _cache_for(folder: Path) -> Path:
    """numba notices a change to a function's own file only, so name the cache after all its neighbours."""
    root = Path(numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "anpd" / _digest(folder)


@contextlib.contextmanager
def _caching_in(cache: Path) -> Iterator[None]:
    chosen, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache)
    try:
        yield
    finally:
        numba.config.CACHE_DIR = chosen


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
                "anpd is compiling for this machine, which takes about 20 s. Later runs reuse the result."
            )

    def on_end(self, _: Any) -> None:
        pass


_notice = _Notice()
