"""Open and save the memory file that a command names."""

from pathlib import Path
from typing import Any

from anpd.cli.files import check_writable
from anpd.cli.terminal import UserError
from anpd.ngram.memory import DEFAULT_BYTES, Memory


def load(path: Path, tokenizer: Any, max_bytes: int | None = None) -> Memory:
    try:
        return Memory.load(path, tokenizer=tokenizer, max_bytes=max_bytes)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. `anpd learn` makes a memory file.") from error
    except ValueError as error:
        raise UserError(str(error)) from error


def load_or_begin(path: Path, tokenizer: Any, max_bytes: int | None = None) -> Memory:
    """For a command that will save to `path`. A file there that is no memory is refused, not overwritten."""
    check_writable(path)
    if path.exists():
        return load(path, tokenizer, max_bytes)
    return Memory(tokenizer=tokenizer, max_bytes=max_bytes or DEFAULT_BYTES)


def save(memory: Memory, path: Path) -> None:
    try:
        memory.save(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. The file is as it was; free some space.") from error
