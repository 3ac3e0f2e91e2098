"""Compiling happens once on a machine, the user is told, and no folder needs to be writable."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import llvmlite.binding
import numba
import pytest

import anpd
from anpd import jit

# The table alone, from a copy of the package.
SCRIPT = """
import sys, types
sys.modules["anpd"] = package = types.ModuleType("anpd")
package.__path__ = [sys.argv[1]]
from anpd.ngram.tree import NgramTable
print(NgramTable([1, 2, 3, 1, 2]).grow(1).tokens.tolist(), "torch" in sys.modules)
"""


def run(package, cache):
    env = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    env |= {"XDG_CACHE_HOME": str(cache), "HOME": str(cache), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([sys.executable, "-c", SCRIPT, str(package)], env=env, capture_output=True, text=True)
    assert done.stdout == "[2, 3] False\n", done.stderr
    return done.stderr.count("anpd is compiling")


def test_compiling(tmp_path):
    package = shutil.copytree(
        Path(anpd.__file__).parent, tmp_path / "anpd", ignore=shutil.ignore_patterns("__pycache__")
    )
    # A file where a folder should be stops even root from writing.
    for blocked in (package / "ngram" / "__pycache__", tmp_path / "blocked"):
        blocked.touch()
    assert [run(package, tmp_path / "cache") for _ in range(2)] == [1, 0]
    for stored in (tmp_path / "cache").rglob("*.nbc"):
        with stored.open("r+b") as file:  # still a pickle, but of other machine code
            file.seek(4096)
            file.write(bytes(4096))
    assert [run(package, tmp_path / "cache") for _ in range(2)] == [1, 0], "a damaged cache is made anew"
    assert run(package, tmp_path / "blocked") == 1


def double(number):
    return 2 * number


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def was_cached(kind=numba.int64):
    compiled = jit.callback(double, kind(kind))
    assert compiled.ctypes(21) == 42
    return bool(compiled.cache_hits)


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:40], lambda data: data + b"x"],
    ids=["emptied", "cut", "lengthened"],
)
def test_a_damaged_file_is_made_anew(cache, damage):
    assert [was_cached(), was_cached()] == [False, True]
    for stored in cache.rglob("*.nbc"):
        stored.write_bytes(damage(stored.read_bytes()))
    assert [was_cached(), was_cached()] == [False, True]


def test_sound_code_for_other_types_is_not_run(cache):
    assert [was_cached(numba.int64), was_cached(numba.float64)] == [False, False]
    one, other = cache.rglob("*.nbc")
    codes = one.read_bytes(), other.read_bytes()
    other.write_bytes(codes[0])
    one.write_bytes(codes[1])
    assert [was_cached(numba.int64), was_cached(numba.float64)] == [False, False]


def test_what_cannot_be_compiled_raises_and_leaves_numba_as_it_was(cache):
    def reads(number):
        return open(number)

    stock = numba.core.caching.IndexDataCacheFile
    with pytest.raises(numba.core.errors.NumbaError):
        jit.entry(reads)(1)
    assert numba.core.caching.IndexDataCacheFile is stock and str(cache) == numba.config.CACHE_DIR


# A function that calls into another file. With a second argument, an update replaces that file after the import.
CALLER = """
import pathlib, sys, types
sys.modules["anpd"] = package = types.ModuleType("anpd")
package.__path__ = [sys.argv[1]]
import callee
from anpd import jit

@jit.entry
def call():
    return callee.version()

for update in sys.argv[2:]:
    pathlib.Path(callee.__file__).write_text(update)
print(call())
"""
CALLEE = "from anpd import jit\n@jit.inner\ndef version(): return {}"


@pytest.mark.parametrize("has_cache_folder", [True, False])
def test_an_update_of_a_file_that_is_only_called_into_compiles_again(tmp_path, has_cache_folder):
    (tmp_path / "caller.py").write_text(CALLER)
    (tmp_path / "callee.py").write_text(CALLEE.format(1))
    if not has_cache_folder:
        (tmp_path / "cache").touch()

    def call(*update):
        command = [sys.executable, "-B", tmp_path / "caller.py", Path(anpd.__file__).parent, *update]
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
        return int(done.stdout), "anpd is compiling" in done.stderr

    assert [call(CALLEE.format(2)), call(), call()] == [(1, True), (2, True), (2, False)]


@pytest.fixture
def ctrl_c():
    """Sends a real SIGINT. A shell's background job ignores that signal, so Python's usual handler is put in first."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (numba.core.cpu.CPUContext, "load_additional_registries"),  # This makes numba's lazy imports.
        (llvmlite.binding.ExecutionEngine, "_find_module_ptr"),  # LLVM calls back into this while it loads code.
    ],
    ids=["importing", "loading"],
)
def test_ctrl_c_stops_the_call_at_once_and_never_cuts_numba_short(cache, monkeypatch, ctrl_c, owner, name, cached):
    if cached:
        jit.entry(double)(1)
    stock, stopped, went_on = getattr(owner, name), threading.Event(), []

    def interrupted(*args):
        monkeypatch.setattr(owner, name, stock)
        ctrl_c()
        went_on.append(stopped.wait(30))
        return stock(*args)

    monkeypatch.setattr(owner, name, interrupted)
    compiled = jit.entry(double)
    with pytest.raises(KeyboardInterrupt):
        compiled(1)
    stopped.set()
    assert compiled(21) == 42 and went_on == [True]
