"""What assistants remember from call to call."""

import os
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anpd.ngram import archive, memory_file
from anpd.ngram.archive import BUCKET_BYTES, ORDERS, WAYS, Archive
from anpd.ngram.entries import Entries
from anpd.ngram.text import Texts, fingerprint

DEFAULT_BYTES = 256 << 20
LEAST_BYTES, MOST_BYTES = 1 << 12, 1 << 40
_STRETCH = 1 << 15  # tokens counted at a time, so that other threads and Ctrl-C get their turn
_LOAD = 0.25  # A table grows at this share of its slots, when a full bucket is still rare.


class Memory:
    """Counts and recycled guesses that outlive a call. Calls, assistants and threads may share one.

    It grows to `max_bytes`, and then forgets what was used least and longest ago.
    `tokenizer` lets `add` take text, and ties the memory to that vocabulary.
    """

    def __init__(self, *, max_bytes: int = DEFAULT_BYTES, tokenizer: Any = None) -> None:
        if isinstance(max_bytes, bool) or not isinstance(max_bytes, int | np.integer):
            raise TypeError(f"max_bytes is {max_bytes!r}. Give a whole number of bytes, such as 64 * 2**20.")
        if not LEAST_BYTES <= int(max_bytes) <= MOST_BYTES:
            raise ValueError(f"max_bytes is {max_bytes}. Give {LEAST_BYTES} to 2**40 bytes, such as 64 * 2**20.")
        Texts.check_tokenizer(tokenizer)
        self._max_bytes, self._tokenizer = int(max_bytes), tokenizer
        self._vocabulary = fingerprint(tokenizer)
        self._archive = Archive.empty(min(64, self._max_bytes // BUCKET_BYTES))
        self._clock = 0  # tokens taken in
        self._used = 0  # slots, or more
        self._lock = threading.RLock()

    def add(self, ids_or_text: Any) -> None:
        """Learn from token ids or text, or from a list of them."""
        texts = Texts("what Memory.add was given", ids_or_text)
        for ids in [texts.ids(row, self._tokenizer, "Memory") for row in range(len(texts))]:
            self._take(ids)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file. Whatever happens meanwhile, the old file or the new one is there, whole."""
        with self._lock:
            buckets, entries = self._archive
            used = np.flatnonzero(buckets["keys"])
            contents = memory_file.Contents(
                entries[used], buckets["worth"].ravel()[used], self._clock, self._max_bytes, self._vocabulary
            )
        memory_file.write(path, contents)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, max_bytes: int | None = None, tokenizer: Any = None) -> "Memory":
        """Read what `save` wrote. A file that cannot be used raises ValueError, and says why."""
        contents = memory_file.read(path)
        saved_bytes = min(max(contents.max_bytes, LEAST_BYTES), MOST_BYTES)
        memory = cls(max_bytes=saved_bytes if max_bytes is None else max_bytes, tokenizer=tokenizer)
        memory._vocabulary, memory._clock = contents.vocabulary, contents.clock
        memory._claim(tokenizer, f"The memory in {path}")
        memory._reserve(len(contents.entries))
        # A bucket may overflow at this size though it did not at the saved one, and nothing may be lost.
        while True:
            archive.insert(*memory._archive, contents.entries, contents.worth)
            if np.count_nonzero(memory._archive.buckets["keys"]) >= len(contents.entries) or not memory._grow(0):
                return memory

    def __repr__(self) -> str:
        size = len(self._archive.buckets) * BUCKET_BYTES
        return f"<Memory of {self._clock:,} tokens, in {size / 2**20:.1f} of {self._max_bytes / 2**20:.0f} MiB>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    # The drafter and the commands use what follows. It is not public.

    def _claim(self, tokenizer: Any, name: str = "This memory") -> None:
        """Tie the memory to a tokenizer's vocabulary, unless it is tied to another."""
        vocabulary = fingerprint(tokenizer)
        if vocabulary and self._vocabulary and vocabulary != self._vocabulary:
            raise ValueError(
                f"{name} was made for another vocabulary than that of "
                f"{getattr(tokenizer, 'name_or_path', '') or 'this tokenizer'}, so its token ids mean other words. "
                "Use it with the model that it was made for, or start a new memory."
            )
        self._vocabulary = vocabulary or self._vocabulary

    def _take(self, ids: NDArray[np.int64], guesses: Entries | None = None) -> None:
        for start in range(0, len(ids), _STRETCH):
            context = min(start, ORDERS[-1])
            stretch = np.array(ids[start - context : start + _STRETCH], np.int64)
            with self._lock:
                self._reserve(len(ORDERS) * (len(stretch) - context))
                archive.count_tokens(*self._archive, stretch, context, self._clock)
                self._clock += len(stretch) - context
        if guesses is not None:
            with self._lock:
                self._reserve(len(guesses))
                archive.merge_guesses(*self._archive, guesses, self._clock)

    def _reserve(self, slots: int) -> None:
        buckets = self._archive.buckets
        if self._used + slots > _LOAD * WAYS * len(buckets) and len(buckets) < self._max_bytes // BUCKET_BYTES:
            self._used = int(np.count_nonzero(buckets["keys"]))
            if self._used + slots > 0.8 * _LOAD * WAYS * len(buckets):
                self._grow(int((self._used + slots) / _LOAD / WAYS))
        self._used += slots

    def _grow(self, least: int) -> bool:
        old, most = self._archive, self._max_bytes // BUCKET_BYTES
        if len(old.buckets) >= most:
            return False
        wanted = max(least, 2 * len(old.buckets))
        # Skip a size close to the limit: for a moment the old table and the new one are both held.
        new = Archive.empty(most if wanted > most // 2 else wanted)
        archive.insert(*new, old.entries[:-1], old.buckets["worth"].flatten())
        self._archive = new  # Drafters read it without the lock, so it is swapped whole.
        return True
