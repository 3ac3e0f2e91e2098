"""Write and move tokens' keys and values within the KV cache's buffers, which are [batch, heads, slots, size]."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from anpd.kernels import simd as v
from anpd.kernels.launch import Described, Kernel, readable, unpack_descriptor

Move = tuple[int, int, int]  # row, source slot, target slot


def append(slots: Tensor, new: Tensor) -> bool:
    """Copy `new` into the last slots of `slots`. Returns False for operands that the kernel cannot read."""
    if not (readable(slots, new.dtype) and readable(new, new.dtype) and new.dim() == slots.dim() == 4):
        return False
    (batch, heads, tokens, size), length = new.shape, slots.shape[2]
    if slots.shape != (batch, heads, length, size) or tokens > length or not slots.stride(3) == new.stride(3) == 1:
        return False
    _append(1, 0, Described(slots), Described(new), batch, heads, size * new.element_size())
    return True


@Kernel
def _append(piece: int, pieces: int, _: int, slots_at: int, new_at: int, batch: int, heads: int, size: int) -> None:
    slots, slots_batch, slots_head, slot, length = unpack_descriptor(slots_at)
    new, new_batch, new_head, new_token, tokens = unpack_descriptor(new_at)
    for row in range(batch):
        for head in range(heads):
            target = slots + row * slots_batch + head * slots_head + (length - tokens) * slot
            for token in range(tokens):
                v.copy_bytes(target + token * slot, new + row * new_batch + head * new_head + token * new_token, size)


def move_reference(buffer: Tensor, offset: int, moves: Tensor) -> None:
    """Move slots within a buffer, or a stack of buffers, that begins at slot `offset`. `moves` is [3, moves]."""
    rows, sources, targets = moves if moves.device == buffer.device else moves.to(buffer.device)
    if offset:
        sources, targets = sources - offset, targets - offset
    buffer[..., rows, :, targets, :] = buffer[..., rows, :, sources, :]


class Buffers:
    """Describes or moves slots in many contiguous buffers at once. Each comes with the slot at which it begins."""

    def __init__(self, buffers: Sequence[tuple[Tensor, int]]) -> None:
        self._buffers = buffers  # This reference keeps the addresses below valid.
        # Each row is a buffer's descriptor as if the buffer began at slot 0, but its last number counts the heads.
        table = [[0, *(step * b.element_size() for step in b.stride()[:3]), b.shape[1]] for b, _ in buffers]
        self._table = np.array(table, np.int64)
        self._table[:, 0] = [b.data_ptr() - at * row[3] for (b, at), row in zip(buffers, table)]
        self._rows = min(len(b) for b, _ in buffers)
        self._firsts = np.array([at for _, at in buffers])
        self._slots = range(self._firsts.max(), min(at + b.shape[2] for b, at in buffers))

    def describe(self, starts: NDArray[np.int64], end: int) -> NDArray[np.int64]:
        """The descriptors of each buffer's slots from its start to `end`."""
        if end > self._slots.stop or (starts < self._firsts).any():
            raise IndexError(f"The slots from {starts.min()} to {end} leave the buffers' slots, {self._slots}.")
        table = self._table.copy()
        table[:, 0] += starts * table[:, 3]
        table[:, 4] = end - starts
        return table

    def move(self, moves: Sequence[Move]) -> None:
        """Do `move_reference` in every buffer. No move may read a slot that an earlier move wrote."""
        if not all(0 <= row < self._rows and a in self._slots and b in self._slots for row, a, b in moves):
            raise IndexError(f"The moves {moves} leave the buffers' slots, {self._slots}.")
        listed = np.array(moves, dtype=np.int64)
        _move(2, 0, self._table.ctypes.data, len(self._table), listed.ctypes.data, len(listed))


@Kernel
def _move(piece: int, pieces: int, _: int, table: int, buffers: int, moves: int, count: int) -> None:
    for index in range(buffers * piece // pieces, buffers * (piece + 1) // pieces):
        base, batch_step, head_step, size, heads = unpack_descriptor(table + 40 * index)
        for move in range(moves, moves + 24 * count, 24):
            row, source, target = v.peek_integer(move), v.peek_integer(move + 8), v.peek_integer(move + 16)
            for head in range(heads):
                start = base + row * batch_step + head * head_step
                v.copy_bytes(start + target * size, start + source * size, size)
