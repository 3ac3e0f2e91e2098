"""Replace a file in one step, so that a killed process or a full disk leaves the old file intact.

The new content is first written to a hidden partial file. Its writer holds a lock for as long as that file exists, and
the system releases the lock if the writer is killed. That is how a later save knows which partial files to remove.
"""

import contextlib
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

# Taking a lock raises one of these errors if another writer holds it, or if the file system has no locks.
_NOT_LOCKED = OSError, NotImplementedError


def write_atomically(path: Path, data: bytes) -> None:
    if path.exists() and not path.is_file() and not path.is_dir():  # A pipe or a device cannot be replaced.
        path.write_bytes(data)
        return
    target = Path(os.path.realpath(path))  # Replace a symbolic link's target, and not the link.
    prefix = f".{target.name[:50]}."
    partial = target.with_name(f"{prefix}{secrets.token_hex(4)}.partial")
    try:
        target.parent.stat()  # Fail if the folder is missing, since FileLock would create it.
        _remove_abandoned(target.parent, prefix)
        with _owning(partial):
            with partial.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, partial)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
    except OSError as error:
        # Name the user's file in the error, and not the temporary one.
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextlib.contextmanager
def _owning(partial: Path) -> Iterator[None]:
    """Hold a partial file's lock within the block, and then remove the file and its lock."""
    with contextlib.ExitStack() as stack:
        stack.callback(_remove, partial.with_suffix(".lock"))  # Windows can only remove it after the lock's release.
        # If the file system has no locks, saving still works, and no other writer can lock and remove this file.
        with contextlib.suppress(*_NOT_LOCKED):
            stack.enter_context(_lock_of(partial))
        stack.callback(_remove, partial)
        yield


def _remove_abandoned(folder: Path, prefix: str) -> None:
    for partial in folder.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.partial"):
        with contextlib.suppress(*_NOT_LOCKED):
            with _lock_of(partial):
                _remove(partial)
            _remove(partial.with_suffix(".lock"))


def _lock_of(partial: Path) -> FileLock:
    return FileLock(partial.with_suffix(".lock"), timeout=0)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
