"""Move a few tokens' keys and values within every layer's buffer."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from anpd.kernels import simd as v
from anpd.kernels.launch import Kernel, dense


def move_reference(buffer: Tensor, offset: int, moves: Tensor) -> None:
    """`buffer` is [batch, heads, slots, size], from slot `offset` on; `moves` is (rows, sources, targets)."""
    rows, sources, targets = moves.to(buffer.device)
    if offset:
        sources, targets = sources - offset, targets - offset
    buffer[rows, :, targets] = buffer[rows, :, sources]


class Mover:
    """`move_reference` on many buffers in one launch. No move may read a slot that an earlier one wrote."""

    def __init__(self, buffers: Sequence[tuple[Tensor, int]]) -> None:
        self._buffers = buffers  # keeps the pointers valid
        table = [(b.data_ptr(), *b.shape[1:3], b.shape[3] * b.element_size(), at) for b, at in buffers]
        self._table = np.array(table, dtype=np.int64)
        self._rows = min(len(b) for b, _ in buffers)
        self._slots = range(max(at for _, at in buffers), min(at + b.shape[2] for b, at in buffers))

    @staticmethod
    def can_read(buffers: Sequence[tuple[Tensor, int]]) -> bool:
        return all(dense(buffer, buffer.dtype) for buffer, _ in buffers)

    def __call__(self, moves: Sequence[tuple[int, int, int]]) -> None:
        if not all(0 <= row < self._rows and a in self._slots and b in self._slots for row, a, b in moves):
            raise IndexError(f"The moves {moves} leave the buffers' slots, {self._slots}.")
        listed: NDArray[np.int64] = np.array(moves, dtype=np.int64)
        _move(1, self._table.ctypes.data, len(self._table), listed.ctypes.data, len(listed))


@Kernel
def _move(_: int, table: int, buffers: int, moves: int, count: int) -> None:
    for at in range(table, table + 40 * buffers, 40):
        base, heads, slots = v.peek_integer(at), v.peek_integer(at + 8), v.peek_integer(at + 16)
        size, offset = v.peek_integer(at + 24), v.peek_integer(at + 32)
        for move in range(moves, moves + 24 * count, 24):
            row, source, target = v.peek_integer(move), v.peek_integer(move + 8), v.peek_integer(move + 16)
            for head in range(heads):
                start = base + ((row * heads + head) * slots - offset) * size
                v.copy_bytes(start + target * size, start + source * size, size)
