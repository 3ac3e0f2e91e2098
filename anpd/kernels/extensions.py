"""Instructions that are tried in a child process before this process runs them.

An illegal instruction kills its process, and a virtual machine may advertise more than it can run. So the first check
of the kernels that use an extension runs in a child (`trial.py`), and the verdict is kept beside the compiled code.
Where an extension cannot be used, the kernels do without it.
"""

import contextlib
import ctypes
import hashlib
import os
import platform
import signal
import subprocess
import sys
from pathlib import Path

import numba

from anpd import jit
from anpd.atomic import write_atomically
from anpd.kernels import simd as v

AMX, BFDOT, SDOT = "AMX", "bfdot", "sdot"
ADVERTISED = {AMX: v.HAS_AMX, BFDOT: v.ARM and v.HAS_BFLOAT16, SDOT: v.HAS_SDOT}
# A trial that reaches its end prints one of these. Its exit status would not do, since a parent that ignores SIGCHLD
# sees 0 however the child ended.
AGREES, DISAGREES = "agreed with torch", "disagreed with torch"

_SECONDS = 900  # A trial includes compiling, perhaps on a slow or busy machine.
_SIGNALS = signal.SIGILL, signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, getattr(signal, "SIGBUS", signal.SIGSEGV)
_CRASHES = {-number.value: f"died of {number.name}" for number in _SIGNALS}  # by exit status
_VERDICTS = {AGREES, DISAGREES, *_CRASHES.values()}

faults: dict[str, str | None] = {}  # For each extension that was asked for, this says why it cannot be used.


def usable(name: str) -> bool:
    if name not in faults and ADVERTISED[name]:
        faults[name] = why_refused(name) or _verdict(name)
    return name in faults and faults[name] is None


def why_unused(name: str) -> str | None:
    """A cause for `slowed_by`, if the processor advertises the extension and our kernels must do without it."""
    fault = faults.get(name)
    return fault and f"our kernels do without {name}, as {fault}"


def why_refused(name: str) -> str | None:
    """Ask the system for the permission that AMX needs. It holds for all threads of the process."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    if name != AMX or ctypes.CDLL(None, use_errno=True).syscall(arch_prctl, request_permission, tile_data) == 0:
        return None
    return f"the system refuses the permission ({os.strerror(ctypes.get_errno())}), as old Linux and some sandboxes do"


def _verdict(name: str) -> str | None:
    """What went wrong in the extension's trial, which runs only if this machine has no verdict yet."""
    machine = platform.release(), numba.__version__, numba.config.CPU_NAME, sorted(v.FEATURES), ADVERTISED
    path = jit.cache_folder(usable) / f"{name}.{hashlib.sha256(repr(machine).encode()).hexdigest()[:16]}.verdict"
    with contextlib.suppress(OSError, ValueError):
        if (verdict := path.read_text()) in _VERDICTS:
            return _meaning(verdict, path)
    jit.announce()
    try:
        trial = _run_trial(name)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"its trial could not run ({type(error).__name__})"
    verdict = _CRASHES.get(trial.returncode) or trial.stdout.strip().rpartition("\n")[2]
    if verdict not in _VERDICTS:  # The next process tries again.
        return f"its trial ended early; run `python -m anpd.kernels.trial {name}` to see why"
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, verdict.encode())
    return _meaning(verdict, path)


def _meaning(verdict: str, path: Path) -> str | None:
    return None if verdict == AGREES else f"its trial {verdict}; delete {path} to try it again"


def _run_trial(name: str) -> subprocess.CompletedProcess[str]:
    if getattr(sys, "frozen", False) or not sys.executable:  # The executable would start the user's program again.
        raise FileNotFoundError
    command = [sys.executable, "-P", "-m", "anpd.kernels.trial", name]
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return subprocess.run(command, env=settings, input="", capture_output=True, errors="replace", timeout=_SECONDS)
