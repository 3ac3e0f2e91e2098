"""Read users' text files as they are really saved, and write results without losing what was there."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet

from anpd.cli.terminal import say
from anpd.errors import UserError, explained

_BETWEEN_RECORDS = re.compile(r"[\s\ufeff\x1a]*")  # Joined files bring their byte-order marks along.


class NotText(UserError):
    pass


def read_text(path: Path) -> str:
    """The text in the encoding that chardet finds. One that is not Unicode can only be inferred, so it is named."""
    with explained(f"Cannot read {path}", "Check the path.", OSError):
        data = path.read_bytes()
    # With the DOS, Mac and mainframe code pages among the candidates, short Windows-1252 texts are misread.
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(data, encoding_era=era, max_bytes=len(data) + 1, prefer_superset=True)
    if not (encoding := found["encoding"]) or "\0" in (text := data.decode(encoding, "replace")):
        raise NotText(f"{path} is not a text file, or is in an encoding that cannot be told. Save it as UTF-8.")
    if not (encoding.lower().startswith("utf") or text.isascii()):
        say(f"Reading {path} as {encoding}. If that is wrong, save it as UTF-8.", "yellow", stderr=True)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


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
