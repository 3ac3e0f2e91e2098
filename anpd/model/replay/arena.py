"""Buffers of a constant size and address for the KV cache, which CUDA graphs and compiled passes need."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anpd.model.replay.backend import Unavailable, Workload
from anpd.model.replay.pool import PlanKey, PlanPool

STATIC_WIDTHS = (1, 4, 16, 32, 64)


def why_no_static_shapes(work: Workload) -> str | None:
    if work.has_recurrent_layers:
        return "a recurrent layer's passes have no static shapes"
    return "the model's positions are nearly used up" if work.slots <= work.widest else None


def capacity_for(slots: int) -> int:
    """The next of 512, 768, 1024, 1536 and so on. With so few sizes, a graph also serves later calls."""
    power = 1 << (max(slots, 512) - 1).bit_length()
    return power * 3 // 4 if 512 < slots <= power * 3 // 4 else power


def fit(work: Workload, wanted: int) -> tuple[int, Workload]:
    """The capacity of an arena with room for `wanted` more tokens, and the part of `work` that fits in it."""
    taken, tokens = work.length + max(work.widest, STATIC_WIDTHS[-1]), min(work.tokens, work.slots - work.widest)
    capacity = capacity_for(taken + min(wanted, tokens))
    tokens = min(tokens, capacity - taken)
    return capacity, dataclasses.replace(work, tokens=tokens, slots=tokens + work.widest)


class _Stack(NamedTuple):
    """Buffers with an equal key share one tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    number: int


class Arena:
    """A buffer of `capacity` slots for each of the keys and values in `like`, and the graphs that read the buffers."""

    def __init__(self, like: Sequence[Tensor], capacity: int, stacked: bool) -> None:
        """If `stacked`, all buffers of one shape share a tensor, so that one gather moves a path in every layer."""
        keys = [
            _Stack((*x.shape[:2], capacity, x.shape[3]), x.dtype, x.device, 0 if stacked else number)
            for number, x in enumerate(like)
        ]
        try:
            stacks = {
                key: torch.zeros((count, *key.shape) if stacked else key.shape, dtype=key.dtype, device=key.device)
                for key, count in Counter(keys).items()
            }
        except torch.OutOfMemoryError as error:
            raise Unavailable("there is no memory for a second copy of the KV cache") from error
        parts = {key: iter(stack.unbind() if stacked else [stack]) for key, stack in stacks.items()}
        self.buffers, self.slots = list(stacks.values()), [next(parts[key]) for key in keys]
        self.graphs: dict[Hashable, Any] = {}
        self.recorder: Any = None  # It makes the graphs, which share its working memory.
        self.outlives_call = True  # This becomes False if a graph reads a tensor that belongs to one call.

    def clear(self) -> None:
        """Forget the last call's text."""
        for tensor in (*self.buffers, *(x for graph in self.graphs.values() for x in (*graph.inputs, graph.result))):
            tensor.zero_()


class _Size(NamedTuple):
    capacity: int
    rows_and_heads: tuple[torch.Size, ...]
    stacked: bool


def borrow(pool: PlanPool, key: PlanKey, work: Workload, capacity: int, stacked: bool) -> tuple[PlanKey, Arena]:
    """An idle arena or a new one, and the key to give it back under. Graphs read an arena by its addresses."""
    like = work.keys_and_values()
    key = dataclasses.replace(key, arena=_Size(capacity, tuple(part.shape[:2] for part in like), stacked))
    return key, pool.borrow(key) or Arena(like, capacity, stacked)
