"""Compiling happens once on a machine, the user is told, and no folder needs to be writable."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import anpd

# The table alone, without the package's __init__, which would import torch.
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
    for stored in (tmp_path / "cache").rglob("*.nb[ic]"):
        stored.write_bytes(stored.read_bytes()[:40])
    assert [run(package, tmp_path / "cache") for _ in range(2)] == [1, 0], "a damaged cache is made anew"
    assert run(package, tmp_path / "blocked") == 1
