"""Ask Linux to back weights with huge pages. No value or address changes.

A pass reads every weight once, so with small pages it misses the address cache at each 4 KB. That is costly
in a virtual machine, where each miss walks two page tables.
"""

import ctypes
import functools
import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from anpd.kernels.launch import PLAIN

_COLLAPSE = 25  # MADV_COLLAPSE, from Linux 6.1. Older kernels refuse it, which does no harm.
_HUGE = 2 << 20
_GAP = 64 << 10  # Tensors this close are taken together, as many are smaller than a huge page.


def make_huge(tensors: Iterable[Tensor]) -> None:
    if (advise := _madvise()) is not None:
        for start, end in spans((t.data_ptr(), t.nbytes) for t in tensors if type(t) in PLAIN and t.is_cpu):
            start += -start % mmap.PAGESIZE
            advise(start, (end - start) // mmap.PAGESIZE * mmap.PAGESIZE, _COLLAPSE)


def spans(blocks: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """From (address, size) to the (start, end) of each run of neighbours that could hold a huge page."""
    runs: list[tuple[int, int]] = []
    for start, size in sorted(blocks):
        if runs and start - runs[-1][1] <= _GAP:
            runs[-1] = runs[-1][0], max(runs[-1][1], start + size)
        else:
            runs.append((start, start + size))
    return [(start, end) for start, end in runs if end - start >= _HUGE]


@functools.cache
def _madvise() -> Any:
    """None where there are no huge pages, or the machine's owner has turned them off."""
    try:
        if "[never]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
            return None
        function = ctypes.CDLL(None).madvise
    except (OSError, AttributeError):
        return None
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function
