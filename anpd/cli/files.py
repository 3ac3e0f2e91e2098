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
_NOT_TEXT = re.compile("[\x01-\x07\x0e-\x19\x1c-\x1f\ufffd]")
_BETWEEN_RECORDS = re.compile(r"[\s\ufeff\x1a]*")  # Joined files bring their byte-order marks along.


class NotText(UserError):
    pass


def read_text(path: Path) -> str:
    """Whatever a byte-order mark says; else UTF-8, mostly Latin UTF-16, or Windows-1252."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    text = _decoded(data)
    if "\0" in text or len(_NOT_TEXT.findall(text[:8192])) > 2 + min(len(text), 8192) // 20:
        raise NotText(f"{path} is not a text file, or is in an encoding that cannot be told. Save it as UTF-8.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _decoded(data: bytes) -> str:
    if marked := [encoding for mark, encoding in _MARKS.items() if data.startswith(mark)]:
        return data.decode(marked[0], "replace")
    head = data[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 4 and min(even, odd) <= len(head) // 100:
        return data.decode("utf-16-le" if odd > even else "utf-16-be", "replace")
    text = data.decode("utf-8", "replace")
    # One bad byte, as in a file that was cut short, does not make the rest any less UTF-8.
    bad, beyond_ascii = text.count("\ufffd"), len(text) - len(text.encode("ascii", "ignore"))
    return text if bad <= beyond_ascii - bad else data.decode("cp1252", "replace")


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
