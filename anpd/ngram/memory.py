"""What assistants remember from call to call."""

import os
from typing import Any

import numpy as np

from anpd.ngram import memory_file
from anpd.ngram.corpus import BUCKET_BYTES, Corpus
from anpd.ngram.text import Texts

DEFAULT_BYTES = 256 << 20
LEAST_BYTES, MOST_BYTES = 1 << 12, 1 << 40


class Memory:
    """Keeps n-gram counts and the model's guesses from one call to the next. Assistants and threads may share it.

    It grows to `max_bytes`, and then forgets the contexts that were used least and longest ago. With a `tokenizer`,
    `add` also takes text, and the memory refuses to be used with another vocabulary.
    """

    def __init__(self, *, max_bytes: int = DEFAULT_BYTES, tokenizer: Any = None) -> None:
        if isinstance(max_bytes, bool) or not isinstance(max_bytes, int | np.integer):
            raise TypeError(f"max_bytes is {max_bytes!r}. Give a whole number of bytes, such as 64 * 2**20.")
        if not LEAST_BYTES <= int(max_bytes) <= MOST_BYTES:
            raise ValueError(f"max_bytes is {max_bytes}. Give {LEAST_BYTES} to 2**40 bytes, such as 64 * 2**20.")
        Texts.check_tokenizer(tokenizer)
        self._corpus = Corpus(int(max_bytes), tokenizer)

    def add(self, ids_or_text: Any) -> None:
        """Learn from token ids or text, or from a list of them."""
        texts = Texts("what Memory.add was given", ids_or_text)
        for ids in [texts.ids(row, self._corpus.tokenizer, "Memory") for row in range(len(texts))]:
            self._corpus.learn(ids)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the memory to one file. If the write is interrupted, any old file at `path` stays intact."""
        memory_file.write(path, self._corpus.snapshot())

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, max_bytes: int | None = None, tokenizer: Any = None) -> "Memory":
        """Read a file that `save` wrote. If the file cannot be used, raise a ValueError that says why."""
        snapshot = memory_file.read(path)
        saved_bytes = min(max(snapshot.max_bytes, LEAST_BYTES), MOST_BYTES)
        memory = cls(max_bytes=saved_bytes if max_bytes is None else max_bytes, tokenizer=tokenizer)
        memory._corpus.restore(snapshot)
        memory._corpus.bind(tokenizer, f"The memory in {path}")
        return memory

    def __repr__(self) -> str:
        corpus = self._corpus
        size = len(corpus.table.buckets) * BUCKET_BYTES
        return f"<Memory of {corpus.tokens:,} tokens, in {size / 2**20:.1f} of {corpus.max_bytes / 2**20:.0f} MiB>"


def corpus_of(memory: Memory) -> Corpus:
    """Give the rest of anpd access to a memory's contents, without making them part of the public class."""
    return memory._corpus
