"""Additive attention masks for a pass over trees, kept on the model's device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anpd.draft import DraftTree
from anpd.model.cache.layers import Extent


def tail(trees: Sequence[DraftTree], lengths: Sequence[int], width: int) -> NDArray[np.bool_]:
    """Which slots each node sees, [rows, width, slots]. Slots before the shortest row's end are left out."""
    shortest, gap = min(lengths), max(lengths) - min(lengths)
    visible = np.zeros((len(trees), width, gap + width), bool)
    for row, (tree, length) in enumerate(zip(trees, lengths)):
        visible[row, :, : length - shortest] = True
        visible[row, : len(tree), gap : gap + len(tree)] = tree.visibility()
        visible[row, len(tree) :, gap] = True  # Filler nodes see the root, as a query must see something.
    return visible


class Masks:
    """Keeps one mask from pass to pass and rewrites only its tail, so the cost does not grow with the context."""

    def __init__(self, real: Tensor, windows: dict[str, int], dtype: torch.dtype) -> None:
        """`real` is [rows, slots so far], and false at padding. `windows` has each layer type's window, or 0."""
        self._real, self._windows = real, windows
        self._padding = (real.cumsum(-1) == 0).sum(-1).view(-1, 1, 1, 1)
        self._hidden = -torch.inf  # The dtype's least number would not hide a key whose score is as large.
        self._buffer = real.new_empty((len(real), 1, 0, 0), dtype=dtype)
        self._settled = self._written = 0

    def build(self, extent: Extent, capacity: int, visible: Tensor, positions: Tensor) -> dict[str, Tensor]:
        """A mask for each layer type.

        `visible` is the result of `tail`. `positions`, [rows, width], is the slot that each node would get if accepted.
        """
        rows, width, _ = visible.shape
        end = extent.end + width
        if width > self._buffer.shape[2] or end > self._buffer.shape[3]:
            slots = capacity if extent.static_slots is not None else max(capacity, end + 256)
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

        full = self._buffer[:, :, :width, :end] if extent.static_slots is None else self._buffer[:, :, :width]
        masks = {name: self._narrowed(full, name, extent, positions) for name in self._windows}
        if extent.static_slots is not None:  # A compiled pass needs constant strides too.
            masks = {name: mask.clone(memory_format=torch.contiguous_format) for name, mask in masks.items()}
        return masks

    def _narrowed(self, full: Tensor, layer_type: str, extent: Extent, positions: Tensor) -> Tensor:
        window = self._windows[layer_type]
        if not window:
            return full
        start, (rows, width) = extent.start(window), positions.shape
        keys = torch.arange(start, full.shape[3], device=full.device).repeat(rows, 1)
        keys[:, extent.end - start : extent.end - start + width] = positions
        keys, queries = keys[:, None, None], positions[:, None, :, None]
        if layer_type == "chunked_attention":
            far = (keys - self._padding) // window != (queries - self._padding) // window
        else:
            far = keys <= queries - window
        # Filler nodes have the root's position, so the window never hides the root from them.
        return full[..., start:].masked_fill(far, self._hidden)
