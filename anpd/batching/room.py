"""The memory for the KV caches of the answers under way."""

from typing import Any

import torch
from torch import Tensor

from anpd import machine
from anpd.model.cache.checkpoint import tensors_in

_SHARE = 0.6  # of the free memory. The rest is for the prefill, the plans and other programs.
AHEAD = 1024  # An answer reserves this many tokens at a time, since most end long before their limit.


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    return machine.memory_room().free


class Room:
    """What each answer has reserved. `size` is in bytes, or None for a share of what is free beside `set_aside`."""

    def __init__(self, device: torch.device, size: float | None = None, set_aside: float = 0) -> None:
        self._size = _SHARE * max(0, free_bytes(device) - set_aside) if size is None else size
        self._reserved: dict[object, int] = {}  # tokens, with the oldest answer first
        self._token = self._fixed = 0.0  # the bytes for each token, and for a sequence's recurrent states
        self.is_measured = False

    def measure(self, cache: Any) -> None:
        """Learn the sizes from one sequence's cache. A sliding window counts in full, as it does in the prefill."""
        layers = [getattr(layer, "real", layer) for layer in getattr(cache, "layers", ())]
        parts = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        slotted = {id(part): part for part in parts if isinstance(part, Tensor) and part.dim() == 4}
        self._token = sum(part.nbytes / max(1, part.shape[2]) for part in slotted.values())
        self._fixed = sum(tensor.nbytes for tensor in tensors_in(layers) if id(tensor) not in slotted)
        self.is_measured = True

    def reserve(self, answer: object, tokens: int) -> bool:
        """Raise an answer's share to `tokens`, if there is room. The oldest always gets it, so that one ends."""
        others = [count for other, count in self._reserved.items() if other is not answer]
        fits = self.is_measured and (sum(others) + tokens) * self._token + (len(others) + 1) * self._fixed <= self._size
        if is_granted := fits or next(iter(self._reserved), answer) is answer:
            self._reserved[answer] = tokens
        return is_granted

    def holds(self, answer: object, tokens: int) -> bool:
        return self._reserved[answer] >= tokens

    def release(self, answer: object) -> None:
        self._reserved.pop(answer, None)
