"""A memory as a safetensors file. docs/memory.md describes the format."""

import json
import os
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from anpd.atomic import write_atomically
from anpd.ngram.corpus import MOST_SEEN, Snapshot
from anpd.ngram.counts import ENTRY, FOLLOWERS

_FORMAT, VERSION = "anpd-memory", 1
# For each tensor: its dtype, and its shape after the first axis, which counts the entries.
_TENSORS = {
    "key": ("I64", []),
    "total": ("I32", []),
    "worth": ("I64", []),
    "ids": ("I32", [FOLLOWERS]),
    "weights": ("F32", [FOLLOWERS]),
}
_RELEARN = "Restore it from a copy, or make a new one with `anpd learn`."


def _checksum(tensors: dict[str, NDArray[np.generic]], metadata: dict[str, str]) -> str:
    described = {name: value for name, value in metadata.items() if name != "checksum"}
    checksum = zlib.crc32(json.dumps(described, sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def write(path: str | os.PathLike[str], snapshot: Snapshot) -> None:
    tensors = {name: np.ascontiguousarray(snapshot.entries[name]) for name in _TENSORS if name != "worth"}
    tensors |= {"total": tensors["total"].astype(np.int32), "worth": snapshot.worth}
    metadata = {"format": _FORMAT, "version": str(VERSION), "vocabulary": snapshot.vocabulary}
    metadata |= {"tokens": str(snapshot.tokens), "max_bytes": str(snapshot.max_bytes)}
    metadata["checksum"] = _checksum(tensors, metadata)
    write_atomically(Path(path), safetensors.numpy.save(tensors, metadata))


def read(path: str | os.PathLike[str]) -> Snapshot:
    path = Path(path)
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a file. Give the file that Memory.save wrote.")
    with path.open("rb") as file:
        head = file.read(4096)
    if not head:
        raise ValueError(f"{path} is empty. {_RELEARN}")
    not_ours = ValueError(f"{path} is not an anpd memory file. Give a file that Memory.save or `anpd learn` wrote.")
    try:
        with safe_open(path, framework="np") as opened:
            metadata = opened.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise not_ours
            _check_version(path, metadata)
            found = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
            count = found["key"].get_shape()[:1] if "key" in found else []
            layout = {name: (part.get_dtype(), part.get_shape()) for name, part in found.items()}
            if not count or layout != {name: (dtype, count + shape) for name, (dtype, shape) in _TENSORS.items()}:
                raise _damaged(path, "its tables have the wrong names, types or shapes")
            tensors = {name: opened.get_tensor(name) for name in found}
    except SafetensorError as error:
        # Decide whether this is a damaged memory file. Either its header names our format, or the file is so short that
        # only the start of a header is left: a small length in 8 bytes, and then "{".
        if _FORMAT.encode() in head or (len(head) < 1024 and b"\0\0\0\0\0\0{".startswith(head[2:9])):
            raise ValueError(f"{path} is cut short or damaged ({error}). {_RELEARN}") from error
        raise not_ours from error
    if metadata.get("checksum") != _checksum(tensors, metadata):
        raise _damaged(path, "its checksum is wrong")
    return _checked(path, tensors, metadata)


def _damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} is damaged: {cause}. {_RELEARN}")


def _number(path: Path, metadata: dict[str, str], name: str) -> int:
    text = metadata.get(name, "")
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise _damaged(path, f"its {name} is not a whole number")
    return int(text)


def _check_version(path: Path, metadata: dict[str, str]) -> None:
    version = _number(path, metadata, "version")
    if version > VERSION:
        raise ValueError(f"{path} has the newer format version {version}, and this anpd reads {VERSION}. Upgrade anpd.")
    if version < 1:
        raise _damaged(path, "its version is 0")


def _checked(path: Path, tensors: dict[str, NDArray[np.int64]], metadata: dict[str, str]) -> Snapshot:
    """Check the values themselves. A correct checksum only shows that the file has not changed since it was written."""
    keys, totals, weights = np.sort(tensors["key"]), tensors["total"], tensors["weights"]
    valid = {
        "keys": (keys & 1).all() and (keys[1:] != keys[:-1]).all(),
        "totals": ((totals > 0) & (totals <= MOST_SEEN)).all(),
        "token ids": (tensors["ids"] >= 0).all(),
        "weights": ((weights >= 0) & (weights <= totals[:, None] + 1)).all(),
    }
    for name, is_valid in valid.items():
        if not is_valid:
            raise _damaged(path, f"it holds impossible {name}")
    entries = np.zeros(len(keys), ENTRY)
    for name in _TENSORS.keys() - {"worth"}:
        entries[name] = tensors[name]
    tokens, max_bytes = (_number(path, metadata, name) for name in ("tokens", "max_bytes"))
    return Snapshot(entries, np.array(tensors["worth"]), tokens, max_bytes, metadata.get("vocabulary", ""))
