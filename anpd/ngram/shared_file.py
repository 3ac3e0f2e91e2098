"""A memory file that several processes can add to, without one overwriting what another has saved."""

import os
from collections import deque
from pathlib import Path
from typing import Any

from filelock import FileLock

from anpd.errors import UserError
from anpd.locks import new_lock
from anpd.ngram import memory_file
from anpd.ngram.corpus import Lesson
from anpd.ngram.memory import DEFAULT_BYTES, Memory, corpus_of


class CannotSave(UserError):
    """Saving failed and left the file unchanged. Nothing is lost, since the next save will try again."""


class SharedFile:
    """Opens the memory in `path`, or begins a new one, and keeps each lesson that it learns until that is saved.

    If another process has changed the file meanwhile, `save` reads the file again and applies the unsaved lessons to
    it.
    """

    def __init__(self, path: Path, tokenizer: Any, max_bytes: int | None = None) -> None:
        self.path, self._tokenizer, self._max_bytes = path, tokenizer, max_bytes
        self._saving = new_lock()
        # Read the header before the memory. If another process saves in between, we then see the file as changed.
        self._header = self._read_header()
        self.memory = (
            self._load() if path.exists() else Memory(tokenizer=tokenizer, max_bytes=max_bytes or DEFAULT_BYTES)
        )
        self._corpus = corpus_of(self.memory)
        self._corpus.on_learn = self._note
        self._unsaved: deque[Lesson] = deque()
        self._unsaved_bytes = 0
        self.learnt = 0  # tokens learnt since the file was opened

    @property
    def is_saved(self) -> bool:
        return not self._unsaved

    def save(self) -> None:
        """Save if anything is unsaved, after waiting for any other process that is saving the same file."""
        target = Path(os.path.realpath(self.path))
        try:
            with self._saving:
                if self._unsaved:
                    target.parent.stat()  # Fail if the folder was removed, since FileLock would create it again.
                    with FileLock(target.with_name(f".{target.name[:50]}.lock")):
                        self._merge_and_write()
        except OSError as error:
            raise CannotSave(
                f"Cannot write {self.path}: {error.strerror}. The file is as it was. "
                "Check its folder, and that there is space."
            ) from error
        except ValueError as error:
            raise CannotSave(f"Cannot add to {self.path}, because another program has replaced it. {error}") from error

    def _merge_and_write(self) -> None:
        ours = self._corpus
        theirs = None if self._read_header() in (None, self._header) else corpus_of(self._load())
        with ours.lock:
            saved = list(self._unsaved)
            if theirs is not None:
                for lesson in saved:
                    theirs.take(lesson)
                ours.replace_with(theirs)
            snapshot = ours.snapshot()
        memory_file.write(self.path, snapshot)
        self._header = self._read_header()
        with ours.lock:  # Other threads may have added lessons during the write. Those stay unsaved.
            for lesson in saved:
                if self._unsaved and self._unsaved[0] is lesson:
                    self._drop_oldest()

    def _note(self, lesson: Lesson) -> None:
        # Limit the unsaved lessons to about the memory's size. With more than that, the memory would forget the oldest
        # ones anyway.
        while self._unsaved_bytes > max(self._corpus.max_bytes, DEFAULT_BYTES):
            self._drop_oldest()
        self._unsaved.append(lesson)
        self._unsaved_bytes += lesson.ids.nbytes + lesson.guesses.nbytes
        self.learnt += len(lesson.ids) - lesson.start

    def _drop_oldest(self) -> None:
        lesson = self._unsaved.popleft()
        self._unsaved_bytes -= lesson.ids.nbytes + lesson.guesses.nbytes

    def _load(self) -> Memory:
        return Memory.load(self.path, tokenizer=self._tokenizer, max_bytes=self._max_bytes)

    def _read_header(self) -> bytes | None:
        """The file's first bytes, or None if there is no file. They include its checksum, so each save changes them."""
        if not self.path.is_file():
            return None
        with self.path.open("rb") as file:
            return file.read(4096)
