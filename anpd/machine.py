"""How many cores and how much memory this process may use. torch and psutil see only the host's."""

import contextlib
import math
import os
import sys
from pathlib import Path
from typing import NamedTuple

import joblib
import psutil

# A container's memory limit, in cgroup v2 and in v1.
_MEMORY_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")
_BINDINGS = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"


class Room(NamedTuple):
    free: float  # bytes that can be had now without swapping
    most: float  # bytes that could be had with all swap, if every other program ended
    limit: float | None = None  # the container's limit, if that is what leaves so little free


def thread_limit() -> float:
    """How many threads the CPU quota and the affinity mask can run at once. Infinite if that cannot be known."""
    # When OpenMP binds each thread to a core, this thread's mask holds one core and says nothing of the others.
    is_bound = any(os.environ.get(name, "").lower() not in ("", "false", "none", "disabled") for name in _BINDINGS)
    return math.inf if is_bound else joblib.cpu_count()


def memory_room() -> Room:
    """The room in RAM, within a container's limit."""
    host, limit = psutil.virtual_memory(), math.inf
    for path in _MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # With no limit, the file is missing or says "max".
            limit = int(path.read_text())
    swap = psutil.swap_memory().total if sys.platform == "linux" else math.inf  # Other systems grow their swap.
    left = max(0, limit - psutil.Process().memory_info().rss)
    return Room(min(host.available, left), min(host.total, limit) + swap, limit if left < host.available else None)
