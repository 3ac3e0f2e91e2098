"""Keep the keys and values of earlier requests, so that the model need not read a known prefix again."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from anpd.ignored import warn_once
from anpd.model.cache.checkpoint import tensors_in
from anpd.model.compat import UNLIMITED
from anpd.model.verify.limits import Limits


def can_keep(cache: Any) -> bool:
    """Whether `cache` holds some tokens, and has only plain and sliding attention layers.

    Other layers, such as recurrent ones, cannot be cut back to a prefix. Some models also ignore such a layer's state
    when they are given several new tokens at once.
    """
    classes = {type(layer) for layer in cache.layers} if type(cache) is DynamicCache else {None}
    return classes <= {DynamicLayer, DynamicSlidingWindowLayer} and cache.get_seq_length() > 0


@dataclass(frozen=True, slots=True, eq=False)
class _Entry:
    key: str | None
    ids: NDArray[np.int64]  # the tokens whose keys and values are in `cache`
    cache: Any
    size: int  # bytes
    whole: bool  # This is False for a recurrent state, or once a sliding window has dropped the oldest tokens.

    def usable(self, key: str | None, ids: NDArray[np.int64]) -> int:
        """How many leading tokens of `ids` this entry can serve. An entry that is not whole cannot be cut back."""
        length = min(len(ids), len(self.ids)) if key == self.key else 0
        same = int(np.append(ids[:length] == self.ids[:length], False).argmin())
        return same if self.whole or same == len(self.ids) else 0


class PromptCache:
    """Keeps caches up to `most_bytes` in all, and drops the least recently used first.

    A request works on a copy, so a request that fails or is abandoned changes nothing. Entries with different keys
    never serve each other. Past a certain length, some models rotate all their keys differently (as with LongRoPE), so
    nothing longer is kept or served.
    """

    def __init__(self, most_bytes: int, config: Any) -> None:
        self._most_bytes, self._most_tokens = most_bytes, min(Limits.of(config).switches, default=UNLIMITED)
        self._entries: list[_Entry] = []  # the least recently used first

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self._entries)

    def find(self, key: str | None, prompt: list[int]) -> tuple[Any, int]:
        """Return a copy of the cache for the longest known prefix and that prefix's length, or (None, 0).

        The prompt's last token is never served, because the model must run on it to give logits.
        """
        ids = np.array(prompt[:-1], np.int64)
        best = max(self._entries, key=lambda entry: entry.usable(key, ids), default=None)
        if best is None or len(prompt) >= self._most_tokens or not (length := best.usable(key, ids)):
            return None, 0
        self._entries.remove(best)
        self._entries.append(best)
        return _copy(best.cache, len(best.ids) - length), length

    def keep(self, key: str | None, tokens: list[int], cache: Any, resumable: bool = False) -> None:
        """Store `cache`, which holds a prefix of `tokens`. The caller must not use `cache` afterwards.

        A cache with other layers than `can_keep` allows is stored only if the model is known to be `resumable`: to go
        on rightly from such a cache with several tokens. It must hold all of `tokens` but the last.
        """
        if not ((croppable := can_keep(cache)) or resumable) or len(tokens) > self._most_tokens:
            return
        ids = np.array(tokens[: cache.get_seq_length() if croppable else -1], np.int64)
        layers = [layer for layer in cache.layers if layer.is_initialized] if croppable else []
        size = sum(tensor.untyped_storage().nbytes() for tensor in tensors_in(cache)) + ids.nbytes + len(key or "")
        if size > self._most_bytes:
            return warn_once("a request is too long for the prompt cache; raise --prompt-cache-megabytes")
        new = _Entry(key, ids, cache, size, croppable and all(layer.keys.shape[-2] == len(ids) for layer in layers))
        # Drop the older entries that the new one can serve in full.
        self._entries = [old for old in self._entries if new.usable(old.key, old.ids) < len(old.ids)] + [new]
        while self.size > self._most_bytes:
            del self._entries[0]


def _copy(cache: Any, dropped: int) -> Any:
    """Copy `cache` without its last `dropped` tokens. Cropping comes first, so that those tokens are never copied."""
    if not can_keep(cache):
        return copy.deepcopy(cache)
    result = copy.copy(cache)
    result.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in result.layers:
        if layer.is_initialized:
            if dropped:
                layer.crop(-dropped)
            layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
    return result
