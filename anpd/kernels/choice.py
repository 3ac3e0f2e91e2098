"""Choose between the lane kernels and torch's by timing them, once a process for each shape and dtype.

A choice never changes once made, so that the clock cannot change how a later call rounds.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from anpd.kernels import attention, linear
from anpd.kernels.launch import AVAILABLE, KINDS, recorded_by

NARROW = 64  # Passes of up to this many tokens share one choice, so a draft's size cannot change its rounding.
_SAMPLE = 1 << 20  # weights that are timed
_HANDICAP = 1.25  # Timing sees weights in the cache, where the lanes' prefetching earns nothing.

_choices: dict[Hashable, bool] = {}
_lock = threading.Lock()


def setting() -> str:
    """ANPD_KERNELS, checked."""
    value = os.environ.get("ANPD_KERNELS", "").strip().lower() or "auto"
    if value not in ("auto", "lanes", "torch"):
        raise ValueError(f"ANPD_KERNELS is {value!r}. Set it to auto, lanes or torch, or unset it.")
    return value


class Chooser:
    """Answers for one generate call, under the setting in force when it began."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.setting = setting()
        self._balance = 0
        applies = AVAILABLE and device.type == "cpu" and dtype in KINDS and not torch.is_autocast_enabled("cpu")
        self.native = applies and self.setting != "torch"  # whether our kernels may run at all

    @property
    def on_lanes(self) -> bool:
        """Whether narrow passes use the lanes, for most of the weights asked about so far."""
        return self._balance > 0

    def linear(self, weight: Tensor, wide: bool) -> bool:
        def contest() -> bool:
            part = weight[: max(96, _SAMPLE // weight.shape[1])]
            x = part.new_ones((2 * NARROW if wide else 16, part.shape[1]))
            return _wins(lambda: linear.linear(x, part), lambda: F.linear(x, part))

        chosen = self._choose((weight.shape, weight.dtype, wide), contest)
        if wide:  # After a long prompt's prefill, `on_lanes` must know as much as after a short one's.
            self.linear(weight, False)
        else:
            self._balance += weight.numel() if chosen else -weight.numel()
        return chosen

    def attention(self, q: Tensor, k: Tensor, wide: bool) -> bool:
        heads, kv_heads, size = q.shape[1], k.shape[1], q.shape[3]

        def contest() -> bool:
            tokens = 384 if wide else 16
            queries, keys = q.new_ones((1, heads, tokens, size)), q.new_ones((1, kv_heads, 384, size))
            operands = queries, keys, keys, None if wide else q.new_zeros((1, 1, tokens, 384)), 1 / size, wide
            return _wins(lambda: attention.attention(*operands), lambda: attention.reference(*operands))

        return self._choose((heads, kv_heads, size, q.dtype, wide), contest)

    def _choose(self, key: Hashable, contest: Callable[[], bool]) -> bool:
        if not self.native or self.setting == "lanes":
            return self.native
        if key not in _choices:
            with _lock, recorded_by(None):
                if key not in _choices:
                    _choices[key] = contest()
        return _choices[key]


def _wins(ours: Callable[[], Tensor | None], stock: Callable[[], Tensor]) -> bool:
    if ours() is None:  # This also compiles.
        return False
    best = [math.inf, math.inf]
    for _ in range(5):
        for side, run in enumerate((ours, stock)):
            start = time.perf_counter()
            run()
            best[side] = min(best[side], time.perf_counter() - start)
    return best[0] < _HANDICAP * best[1]
