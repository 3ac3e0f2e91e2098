"""Find the texts in users' files: prose, code, JSON Lines and chat logs."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anpd.cli.files import NotText, json_records, read_text
from anpd.cli.terminal import say
from anpd.errors import UserError

_SPEAKERS = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
# These fields of a record describe its text, and are not learnt.
_LABELS = {"id", "category", "role", "from", "type", "model"}


def read_all(files: list[Path], tokenizer: Any) -> Iterator[list[str]]:
    """Yield a list of texts for each file, which is empty if the file is skipped. At the end, print the counts."""
    binary = unreadable = 0
    for file in files:
        texts = []
        try:
            texts = _texts_of_file(file, tokenizer)
        except NotText:
            binary += 1
        except UserError as error:
            unreadable += 1
            say(f"Skipped: {error}", "yellow", stderr=True)
        yield texts
    skipped = f"skipped {binary} binary" + (f" and {unreadable} unreadable" if unreadable else "")
    say(f"Read {len(files) - binary - unreadable} of {len(files)} files; {skipped}.")


def _texts_of_file(path: Path, tokenizer: Any) -> list[str]:
    text = read_text(path)
    records: list[Any] = [text]
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        records = _flattened(_readable_records(path, text))
    elif path.suffix.lower() == ".json":  # Unless it is a chat log, a JSON file is learnt as plain text.
        with contextlib.suppress(UserError):
            parsed = _flattened([record for _, record in json_records(path, text)])
            records = parsed if parsed and all(map(_turns, parsed)) else records
    return [found for record in records for found in _texts_of_record(record, tokenizer)]


def _flattened(records: list[Any]) -> list[Any]:
    """Replace each array of records by its items. An array of one conversation's turns stays whole."""
    return [item for r in records for item in (r if isinstance(r, list) and not _turns(r) else [r])]


def _readable_records(path: Path, text: str) -> list[Any]:
    """Parse JSON Lines. If the log was cut short or has bad lines, return the records of its other lines."""
    try:
        return [record for _, record in json_records(path, text)]
    except UserError as error:
        records, lines = [], [line for line in text.split("\n") if line.strip()]
        for line in lines:
            with contextlib.suppress(ValueError, RecursionError):
                records.append(json.loads(line.lstrip("\ufeff"), strict=False))
        if not any(isinstance(record, dict) or _turns(record) for record in _flattened(records)):
            raise
        say(f"Skipped {len(lines) - len(records)} bad line(s). The first: {error}", "yellow", stderr=True)
        return records


def _turns(record: Any) -> list[dict[str, str]]:
    """Read a record in OpenAI's or ShareGPT's layout as a conversation. For any other record, return no turns."""
    if isinstance(record, dict):
        record = record.get("messages") or record.get("conversations")
    if not isinstance(record, list) or not all(isinstance(t, dict) and {"role", "from"} & t.keys() for t in record):
        return []
    roles = [str(turn.get("role", turn.get("from"))).strip().lower() for turn in record]
    contents = ["\n".join(_strings(turn.get("content", turn.get("value")))) for turn in record]
    return [{"role": _SPEAKERS.get(role, role), "content": text} for role, text in zip(roles, contents) if text]


def _texts_of_record(record: Any, tokenizer: Any) -> list[str]:
    turns = _turns(record)
    if turns and tokenizer.chat_template:
        with contextlib.suppress(Exception):  # A template may raise any error at a role that it does not know.
            return [tokenizer.apply_chat_template(turns, tokenize=False)]
    return [turn["content"] for turn in turns] or list(_strings(record))


def _strings(value: Any) -> Iterator[str]:
    """Yield every string within a JSON value, except those in the fields that _LABELS names."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for name, part in value.items():
            if name.strip().lower() not in _LABELS:
                yield from _strings(part)
    elif isinstance(value, list):
        for part in value:
            yield from _strings(part)
