"""Read users' text files in any encoding, and check that a result can be written."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from anpd.cli.terminal import say
from anpd.errors import UserError, explained

STANDARD_INPUT = Path("-")
# chardet often takes a short Windows-1252 text for one of these code pages, which hardly any program still writes.
_UNLIKELY = [
    *(f"mac{script}" for script in ("cyrillic", "greek", "iceland", "latin2", "roman", "turkish")),
    *(f"cp{number}" for number in (437, 720, 737, 775, *range(850, 870), 1006, 1125)),
    *(f"iso8859-{part}" for part in (3, 4, 10, 14, 16)),
    "hp-roman8",
]
# Files that were concatenated keep their byte-order marks and DOS end-of-file marks between records.
_BETWEEN_RECORDS = re.compile(r"[\s\ufeff\x1a]*")


class NotText(UserError):
    """The file is binary, or its encoding is unknown."""


def read_text(path: Path) -> str:
    """Read a file in the encoding that it seems to have. If that is not Unicode, tell the user, as it may be wrong."""
    with explained(f"Cannot read {path}", "Check the path.", OSError):
        data = sys.stdin.buffer.read() if path == STANDARD_INPUT else path.read_bytes()
    logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # Its warning names no file, and comes for each binary.
    # This call tries a byte-order mark, then UTF-8, then the guess of any version of chardet, and last Windows-1252.
    found = UnicodeDammit(data, user_encodings=["utf-8"], exclude_encodings=_UNLIKELY)
    text, encoding = found.unicode_markup, found.original_encoding
    if text is None or encoding is None or "\0" in text:
        raise NotText(f"{path} is not a text file, or its encoding cannot be detected. Save it as UTF-8.")
    if not (encoding.lower().startswith("utf") or text.isascii()):
        say(f"Reading {path} as {encoding}. If that is wrong, save it as UTF-8.", "yellow", stderr=True)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def json_records(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value in `text` with the number of its first line. A value may span several lines."""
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
    """Refuse an output path that cannot be written, before the long work that would fill it."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give a file name.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"Cannot write to the folder {path.parent}. Create it, or choose another.")
