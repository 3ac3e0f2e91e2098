"""The two files of `anpd batch`: the requests, and the results, from which a later run goes on."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from anpd import signals
from anpd.atomic import write_atomically
from anpd.cli.files import check_writable, read_text
from anpd.errors import UserError, explained

_ID = "batch_req_anpd_"
_START = f'{{"id": "{_ID}'.encode()  # Every line of results begins so.


class Line(NamedTuple):
    """A request as its line has it. If it has a `fault`, only its `custom_id` means anything."""

    custom_id: Any
    path: str | None  # None for a plain prompt
    content: Any  # the body, or the prompt
    fault: str | None = None

    def id(self, settings: Any) -> str:
        """A name for the result, which changes if the request does, or the `settings` that decide its answer."""
        return _ID + hashlib.sha256(json.dumps([self, settings], sort_keys=True).encode()).hexdigest()[:32]


def read_requests(path: Path, paths: tuple[str, ...]) -> list[Line]:
    """A file is in OpenAI's batch format if any line is. Otherwise each line is a prompt. Blank lines are skipped."""
    lines = {number: text for number, text in enumerate(read_text(path).split("\n"), 1) if text.strip()}
    if not lines:
        raise UserError(f"{path} has no requests. Put one on each line.")
    records = {number: _parsed(text) for number, text in lines.items()}
    if not any(
        isinstance(x, dict) and len({"custom_id", "method", "url", "body"} & x.keys()) > 2 for x in records.values()
    ):
        return [Line(f"line-{number}", None, text) for number, text in lines.items()]
    requests, seen = [], dict[str, int]()
    for number, record in records.items():
        name = record.get("custom_id") if isinstance(record, dict) else None
        first = seen.setdefault(name, number) if isinstance(name, str) else number
        if fault := _fault(record, paths) or (
            first != number and f"has the custom_id of line {first}; give it its own"
        ):
            requests.append(Line(name if isinstance(name, str) else None, None, None, f"Line {number} {fault}."))
        else:
            requests.append(Line(name, record["url"], record["body"]))
    return requests


def _parsed(text: str | bytes) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)


def _fault(record: Any, paths: tuple[str, ...]) -> str | None:
    if not isinstance(record, dict):
        return "is not a JSON object; put each request on one line"
    faults = {
        "has no custom_id; give it a string of its own": not isinstance(record.get("custom_id"), str),
        "has a method other than POST": record.get("method", "POST") != "POST",
        f"has no url that is known; give one of {', '.join(paths)}": record.get("url") not in paths,
        "has no body that is a JSON object": not isinstance(record.get("body"), dict),
    }
    return next((fault for fault, holds in faults.items() if holds), None)


class Results:
    """The file of results, which only grows by whole lines. `done` has the ids that an earlier run answered."""

    def __init__(self, path: Path, done: set[str]) -> None:
        self._path, self.done = path, done

    def add(self, line: str) -> None:
        cure = "Make room, and run the same command again to go on."
        with (
            explained(f"Cannot write {self._path}", cure, OSError),
            signals.uninterrupted(),
            self._path.open("ab") as file,
        ):
            file.write(line.encode() + b"\n")


@contextlib.contextmanager
def open_results(path: Path, ids: set[str]) -> Iterator[Results]:
    """Take the file for this run. Its errors are dropped, to be tried again, and so is a line that a kill cut short."""
    check_writable(path)
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not an ordinary file, so a run could not go on from it. Name a file.")
    target = Path(os.path.realpath(path))
    lock = FileLock(target.with_name(f".{target.name[:50]}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"Another run is writing {path}. Wait for it, or name another file.") from None
    try:
        stored = path.read_bytes() if path.exists() else b""
        kept = dict(_answered(path, stored, ids))
        if (wanted := b"".join(line + b"\n" for line in kept.values())) != stored:
            write_atomically(path, wanted)
        yield Results(path, set(kept))
    finally:
        with contextlib.suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def _answered(path: Path, stored: bytes, ids: set[str]) -> Iterator[tuple[str, bytes]]:
    *lines, last = stored.split(b"\n")
    is_cut = _START.startswith(last[: len(_START)]) and _parsed(last) is None
    for line in filter(bytes.strip, lines if is_cut else [*lines, last]):
        result = _parsed(line)
        if not (isinstance(result, dict) and str(result.get("id")).startswith(_ID)):
            raise UserError(f"{path} exists, and holds something other than results. Name another file with -o.")
        if not result.get("error"):
            if result["id"] not in ids:
                raise UserError(
                    f"{path} has a result for {result.get('custom_id')!r} from another request, model or setting. "
                    "Name another file with -o, or undo the change."
                )
            yield result["id"], line
