"""Compile with numba once on a machine, wherever the package is installed, and tell the user."""

import contextlib
import functools
import hashlib
import inspect
import logging
import os
import pickle
import queue
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import caching, codegen, compiler, event, serialize

from anpd.atomic import write_atomically
from anpd.locks import new_lock
from anpd.signals import uninterrupted

Function = TypeVar("Function", bound=Callable[..., Any])


class _Library(codegen.JITCodeLibrary):
    """One function's LLVM module, which runs the same whether it was just compiled or loaded from the cache.

    numba generates a function's machine code first, and links its LLVM module into its callers afterwards. Code
    generation rewrites the module into a form that must not be optimised again. For example, it turns an integer
    address into an offset from the null pointer, and the caller's optimiser then deletes a store to that address.
    """

    def _finalize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # This keeps a copy for the callers, from before code generation.
        # A linked-in function is a weak symbol. The process that compiled it would call the stand-alone version, and
        # only later processes the linked-in one. With internal linkage, every process runs the same machine code.
        for function in self._final_module.functions:
            if function.linkage.name == "linkonce_odr":
                function.linkage = "internal"
        super()._finalize_final_module()


class _Compiler(compiler.Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _Library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


DISABLED = bool(numba.config.DISABLE_JIT)  # The variable NUMBA_DISABLE_JIT is set, as it may be to measure coverage.
_lock = new_lock()
# Callers own all memory, so numba's reference counting (its "NRT") is switched off.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "pipeline_class": _Compiler}

# numba compiles a function anew for each constant or narrower type that it is passed. This cast prevents that.
as_int = cast(Callable[[Any], int], np.int64)


def inner(function: Function) -> Function:
    """Compile a function that only other compiled functions call."""
    return _inner(function)


def inlined(function: Function) -> Function:
    """Like `inner`, but always inlined. Use it in hot loops, where a call would pass its vectors through memory."""
    return _inner(function, forceinline=True)


def _inner(function: Function, **options: bool) -> Function:
    _digest_for(function)
    return cast(Function, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **options, **_OPTIONS)(function))


def entry(function: Function) -> Function:
    """Compile, on its first call, a function that Python calls with arguments of one set of types."""
    if DISABLED:
        return _interpreted(function)
    _digest_for(function)
    compiled: Callable[..., Any] | None = None

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        nonlocal compiled
        if compiled is None:
            compiled = _compile(function, functools.partial(_njit_for, args))
        return compiled(*args)

    return cast(Function, call)


def _interpreted(function: Function) -> Function:
    """Run `function` in Python, where it expects what numba gives: fields as attributes, and integers that wrap."""

    def with_attributes(arg: Any) -> Any:
        return arg.view((np.record, arg.dtype)) if isinstance(arg, np.ndarray) and arg.dtype.names else arg

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        with np.errstate(all="ignore"):
            return function(*map(with_attributes, args))

    return cast(Function, call)


def callback(function: Callable[..., None], signature: Any) -> Any:
    """Compile a C callback now. The result's `address` is valid for as long as the result is alive."""
    return _compile(function, functools.partial(numba.cfunc, signature))


def _njit_for(args: tuple[Any, ...], **options: Any) -> Any:
    return numba.njit(tuple(map(numba.typeof, args)), no_cfunc_wrapper=True, **options)


def _compile(function: Callable[..., Any], decorator: Callable[..., Any]) -> Any:
    """Compile `function` or load it from the cache, out of the reach of Ctrl-C.

    numba cannot be interrupted safely: a lazy import that is cut short breaks it for good, and llvmlite's callbacks
    swallow exceptions. Signal handlers run only on the main thread, so that thread hands the work to another and waits.
    Ctrl-C ends the wait at once, and the other thread still finishes this one function and stores it in the cache.
    """
    if threading.current_thread() is not threading.main_thread():
        return _compile_here(function, decorator)
    outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def work() -> None:
        try:
            outcomes.put((_compile_here(function, decorator), None))
        except BaseException as error:
            outcomes.put((None, error))

    with uninterrupted():
        threading.Thread(target=work, name="anpd-compiler").start()
    while True:
        with contextlib.suppress(queue.Empty):
            compiled, error = outcomes.get(timeout=0.1)  # On Windows, Ctrl-C takes effect only between two waits.
            if error is not None:
                raise error
            return compiled


def _compile_here(function: Callable[..., Any], decorator: Callable[..., Any]) -> Any:
    with _lock, event.install_listener("numba:run_pass", _notice):
        # numba raises one of these errors if no folder is writable. A real failure to compile recurs in the last line.
        with contextlib.suppress(RuntimeError, OSError), _caching(_digest_for(function)):
            return decorator(cache=True, **_OPTIONS)(function)
        return decorator(**_OPTIONS)(function)


@contextlib.contextmanager
def _caching(digest: str) -> Iterator[None]:
    """Make numba use our cache for the sources that `digest` stands for.

    If our folder cannot be made, numba chooses another, such as the package's `__pycache__`. The digest is therefore
    in each file's checksum, and not only in the folder's name.
    """
    before = numba.config.CACHE_DIR, caching.IndexDataCacheFile
    try:
        numba.config.CACHE_DIR = str(_folder(digest))
        caching.IndexDataCacheFile = functools.partial(_CheckedFiles, digest)
        yield
    finally:
        numba.config.CACHE_DIR, caching.IndexDataCacheFile = before


def _folder(digest: str) -> Path:
    return Path(numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "anpd" / digest


def cache_folder(function: Callable[..., Any]) -> Path:
    """The folder for what is compiled from the function's subpackage. It may not exist."""
    with _lock:  # A thread that compiles changes numba's setting for that time.
        return _folder(_digest_for(function))


class _CheckedFiles:
    """Stores one function's machine code in place of numba's own class, which runs whatever it finds on disk.

    Each signature has one file, which begins with a checksum and is replaced atomically. There is no index file that
    could disagree with the others, so processes share the folder without a lock.
    """

    def __init__(self, digest: str, cache_path: str, filename_base: str, source_stamp: Any) -> None:
        self._folder, self._name, self._sources = Path(cache_path), filename_base, (digest, source_stamp)

    def load(self, key: Any) -> Any:
        """The stored code, if the file is exactly what `save` wrote. Otherwise None, which makes numba compile."""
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
        return hashlib.sha256(repr((self._path(key).name, self._sources)).encode() + code).hexdigest().encode()


def _digest_for(function: Callable[..., Any]) -> str:
    """A hash of every source file in the function's subpackage. numba watches only one file, and not what it calls.

    The decorators call this during the import, so that the hash describes the code that this process runs, even if an
    update replaces the files before anything is compiled.
    """
    folder, package = Path(inspect.getfile(function)).parent, Path(__file__).parent
    return _digest(next((outer for outer in folder.parents if outer.parent == package), folder))


@functools.cache
def _digest(folder: Path) -> str:
    sources = [Path(__file__), *sorted(filter(Path.is_file, folder.rglob("*.py")))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


@functools.cache
def announce() -> None:
    """Tell the user, once in a process, why the first call is slow."""
    logging.getLogger("anpd").warning(
        "anpd is compiling for this machine, which takes about 30 s. Later runs reuse the result."
    )


class _Notice(event.Listener):
    def on_start(self, _: Any) -> None:
        announce()

    def on_end(self, _: Any) -> None:
        pass


_notice = _Notice()
