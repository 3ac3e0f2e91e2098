"""Run a kernel that reads the KV cache once for each of the sequences that share a pass.

The sequences' tokens lie on one axis, and each sequence has a cache of its own. Such a kernel therefore takes every
operand that depends on the sequence as `Described`, with its tokens or slots on the third axis.
"""

from collections.abc import Container

import numpy as np
import torch
from numpy.typing import NDArray

from anpd.kernels import simd as v
from anpd.kernels.launch import FIELDS, HEADER, Described, Job, Kernel, call

_DESCRIPTOR = 40  # bytes
_OWN = -(-(FIELDS + FIELDS // 8 * _DESCRIPTOR + HEADER) // 128) * 128  # the scratch memory before the kernel's own
_SETS = 8  # The sequences are dealt out to this many sets of pieces.


def for_each_sequence(job: Job, table: NDArray[np.int64], moving: Container[int]) -> Job:
    """A job that does what `job` did for one sequence, for all those in `table`, which is [sequences, rows, 5].

    A sequence's first row holds its first token, its number of tokens and the number of sequences. Its other rows are
    the descriptors of its `moving` operands, which are given by their places among the job's operands.
    """
    described = [place for place, operand in enumerate(job.operands) if isinstance(operand, Described)]
    own, flat = (sum(1 << place for place in described if (place in moving) == side) for side in (True, False))
    fields = np.frombuffer(job.fields.ljust(FIELDS, b"\0"), np.uint8)
    parts, sets = min(job.pieces, torch.get_num_threads()), min(_SETS, len(table)) if job.pieces > 1 else 1
    operands = job.address, fields.ctypes.data, table.ctypes.data, table.strides[0], own, flat, parts
    routed = _for_each.job(sets * parts, _OWN + job.scratch, *operands)
    routed.operands = (*job.operands, fields)
    return routed


@Kernel
def _for_each(
    piece: int, pieces: int, scratch: int, kernel: int, fields: int, table: int, step: int, moving: int, flat: int,
    parts: int,
) -> None:  # fmt: skip
    """`moving` and `flat` have a bit for each field that is a sequence's own operand, or is cut along its tokens."""
    for sequence in range(piece // parts, v.peek_integer(table + 16), pieces // parts):
        first, count = v.peek_integer(table + sequence * step), v.peek_integer(table + sequence * step + 8)
        v.copy_bytes(scratch, fields, FIELDS)
        for place in range(FIELDS // 8):
            field = scratch + 8 * place
            if moving >> place & 1:
                v.poke_integer(field, v.peek_integer(field) + sequence * step)
            elif flat >> place & 1:
                cut = scratch + FIELDS + place * _DESCRIPTOR
                v.copy_bytes(cut, v.peek_integer(field), _DESCRIPTOR)
                v.poke_integer(cut, v.peek_integer(cut) + first * v.peek_integer(cut + 24))
                v.poke_integer(cut + 32, count)
                v.poke_integer(field, cut)
        call(kernel, piece % parts, parts, scratch + _OWN, scratch)
