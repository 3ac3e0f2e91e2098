"""Read users' text files as they are really saved, and write results without losing what was there."""

import codecs
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anpd.cli.terminal import UserError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BETWEEN_RECORDS = re.compile(r"[\s\ufeff\x1a]*")  # Joined files bring their byte-order marks along.


class NotText(UserError):
    pass


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, or else Windows-1252."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    for encoding in _likely_encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    raise NotText(f"{path} is not a text file. Save it as UTF-8.")


def _likely_encodings(data: bytes) -> list[str]:
    if marked := [encoding for mark, encoding in _MARKS.items() if data.startswith(mark)]:
        return marked[:1]
    head = data[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 4 and min(even, odd) <= len(head) // 100:
        return ["utf-16-le" if odd > even else "utf-16-be"]
    return ["utf-8", "cp1252"]


def json_records(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each JSON value in `text` with its line: JSON Lines, even if pretty-printed."""
    decoder, at, line, counted = json.JSONDecoder(strict=False), 0, 1, 0
    while (gap := _BETWEEN_RECORDS.match(text, at)) and gap.end() < len(text):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, at = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too large or too deeply nested").removesuffix(" at")
            raise UserError(
                f"{path}, line {line}, is not valid JSON ({cause}). Put one JSON object on each line."
            ) from error
        yield line, value


def check_writable(path: Path) -> None:
    """Fail now, and not after the work whose result goes there."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give a file name.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"Cannot write to the folder {path.parent}. Create it, or choose another.")
