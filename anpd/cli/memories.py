"""Open and save the memory file that a command names."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anpd.cli.files import check_writable
from anpd.errors import explained, shown_to_user
from anpd.ngram.memory import Memory
from anpd.ngram.shared_file import SharedFile
from anpd.signals import handling


def load(path: Path, tokenizer: Any) -> Memory:
    with _reading(path):
        return Memory.load(path, tokenizer=tokenizer)


def open_to_update(path: Path, tokenizer: Any, max_bytes: int | None = None) -> SharedFile:
    """Open or begin the memory in `path`, to save it later. If the file is not a memory, refuse it."""
    check_writable(path)
    with _reading(path):
        return SharedFile(path, tokenizer, max_bytes)


@contextlib.contextmanager
def saving(file: SharedFile | None) -> Iterator[None]:
    """Save the memory when the block ends, even if an error, Ctrl-C, SIGTERM or SIGHUP ends it.

    Those signals are ignored during the save.
    """
    if file is None:
        yield
        return
    ending = False

    def on_signal(number: int, _: object) -> None:
        nonlocal ending
        if ending:
            return
        if number == signal.SIGINT:  # `ending` stays false, because a chat continues after Ctrl-C.
            raise KeyboardInterrupt
        ending = True
        raise SystemExit(128 + number)

    with handling(on_signal):
        try:
            try:
                yield
            finally:
                ending = True  # If a signal raises just before this line, the outer `finally` still saves.
        finally:
            file.save()


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    with explained(f"Cannot read {path}", "`anpd learn` makes a memory file.", OSError), shown_to_user(ValueError):
        yield
