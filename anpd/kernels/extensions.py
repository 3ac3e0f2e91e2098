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
DISAGREES = 3  # A trial exits with this status if a kernel's results are wrong.

_SECONDS = 900  # A trial includes compiling, perhaps on a slow or busy machine.
_CRASHES = {signal.SIGILL, signal.SIGSEGV, signal.SIGFPE, signal.SIGABRT, getattr(signal, "SIGBUS", signal.SIGSEGV)}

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
    return f"the system refuses the permission ({os.strerror(ctypes.get_errno())}), which needs Linux 5.16 or later"


def _verdict(name: str) -> str | None:
    """What went wrong in the extension's trial, which runs only if this machine has no verdict yet."""
    machine = platform.release(), numba.__version__, numba.config.CPU_NAME, sorted(v.FEATURES), ADVERTISED
    path = jit.cache_folder(usable) / f"{name}.{hashlib.sha256(repr(machine).encode()).hexdigest()[:16]}.verdict"
    with contextlib.suppress(OSError, ValueError):
        return _meaning(int(path.read_text()), path)
    jit.announce()
    try:
        status = _run_trial(name)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"its trial could not run ({type(error).__name__})"
    if status not in (0, DISAGREES) and -status not in _CRASHES:  # The next process tries again.
        return f"its trial ended early, with status {status}"
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, str(status).encode())
    return _meaning(status, path)


def _meaning(status: int, path: Path) -> str | None:
    if status == 0:
        return None
    outcome = "disagreed with torch" if status == DISAGREES else f"died of {signal.Signals(-status).name}"
    return f"its trial {outcome}; delete {path} to try it again"


def _run_trial(name: str) -> int:
    if getattr(sys, "frozen", False) or not sys.executable:  # The executable would start the user's program again.
        raise FileNotFoundError
    command, silent = [sys.executable, "-P", "-m", "anpd.kernels.trial", name], subprocess.DEVNULL
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return subprocess.call(command, env=settings, stdin=silent, stdout=silent, stderr=silent, timeout=_SECONDS)
