"""Additive attention masks for a pass over trees, kept on the model's device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anpd.draft import DraftTree
from anpd.model.cache_layers import Extent


def tail(trees: Sequence[DraftTree], lengths: Sequence[int], width: int) -> NDArray[np.bool_]:
    """[rows, width, slots]: what each node sees from the shortest row's length on."""
    shortest, gap = min(lengths), max(lengths) - min(lengths)
    visible = np.zeros((len(trees), width, gap + width), bool)
    for row, (tree, length) in enumerate(zip(trees, lengths)):
        visible[row, :, : length - shortest] = True
        visible[row, : len(tree), gap : gap + len(tree)] = tree.visibility()
        visible[row, len(tree) :, gap] = True  # Filler sees the root, as no query may see nothing.
    return visible


class Masks:
    """One buffer lasts from pass to pass and only its tail is rewritten, whatever the context's length."""

    def __init__(self, real: Tensor, windows: dict[str, int], dtype: torch.dtype) -> None:
        """`real` is [rows, slots so far], false at padding. `windows` is by layer type, 0 for none."""
        self._real, self._windows = real, windows
        self._padding = (real.cumsum(-1) == 0).sum(-1).view(-1, 1, 1, 1)
        self._hidden = torch.finfo(dtype).min
        self._buffer = real.new_empty((len(real), 1, 0, 0), dtype=dtype)
        self._settled = self._written = 0

    def build(self, extent: Extent, capacity: int, visible: Tensor, positions: Tensor) -> dict[str, Tensor]:
        """A mask for each layer type.

        `visible` is the `tail`; `positions` is [rows, width], the slot that each node would have if accepted.
        """
        rows, width, _ = visible.shape
        end = extent.end + width
        if width > self._buffer.shape[2] or end > self._buffer.shape[3]:
            slots = capacity if extent.fixed_slots is not None else max(capacity, end + 256)
            size = rows, 1, max(width, self._buffer.shape[2]), slots
            self._buffer = self._buffer.new_full(size, self._hidden)
            self._settled, self._written = self._real.shape[1], 0
            self._buffer[..., : self._settled].masked_fill_(self._real[:, None, None], 0)
        if self._settled < extent.shortest:
            self._buffer[..., self._settled : extent.shortest] = 0
        self._written = max(self._written, end)
        self._buffer[..., extent.shortest : self._written] = self._hidden
        self._buffer[:, 0, :width, extent.shortest : end].masked_fill_(visible, 0)
        self._settled, self._written = extent.shortest, end

        full = self._buffer[:, :, :width, :end] if extent.fixed_slots is None else self._buffer[:, :, :width]
        masks = {kind: self._narrowed(full, kind, extent, positions) for kind in self._windows}
        if extent.fixed_slots is not None:  # Strides are compiled in too.
            masks = {kind: mask.clone(memory_format=torch.contiguous_format) for kind, mask in masks.items()}
        return masks

    def _narrowed(self, full: Tensor, kind: str, extent: Extent, positions: Tensor) -> Tensor:
        window = self._windows[kind]
        if not window:
            return full
        start, (rows, width) = extent.start(window), positions.shape
        keys = torch.arange(start, full.shape[3], device=full.device).repeat(rows, 1)
        keys[:, extent.end - start : extent.end - start + width] = positions
        keys, queries = keys[:, None, None], positions[:, None, :, None]
        if kind == "chunked_attention":
            far = (keys - self._padding) // window != (queries - self._padding) // window
        else:
            far = keys <= queries - window
        # Filler stands at the root's position, so it still sees the root.
        return full[..., start:].masked_fill(far, self._hidden)
