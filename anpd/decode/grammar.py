"""Ask a call's grammar what it allows after drafted tokens, without showing those tokens to its logits processor."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from anpd import errors
from anpd.decode.matchers import Mask, Matcher, Source, source_of
from anpd.locks import cached_property


class _Cursor:
    """A copy of one row's matcher, moved from path to path."""

    def __init__(self, matcher: Matcher) -> None:
        self.matcher = matcher
        self.masks: dict[tuple[int, ...], Mask | None] = {}
        self._path: list[int] = []

    def go(self, path: tuple[int, ...]) -> bool:
        shared = next((at for at, pair in enumerate(zip(path, self._path)) if pair[0] != pair[1]), len(path))
        if shared < len(self._path):
            self.matcher.pop(len(self._path) - shared)
            del self._path[shared:]
        for token in path[len(self._path) :]:
            if not self.matcher.push(token):
                return False
            self._path.append(token)
        return True


class Grammar:
    """Reads the first processor that holds a matcher. The answers only guide drafts, so a failure costs only speed.

    A processor consumes a token only when it is asked for the next one. So its matchers have not seen the last column.
    """

    def __init__(self, processors: Any, columns: list[list[int]], endings: set[int]) -> None:
        self._processors, self._columns, self.endings = processors, columns, endings
        self._cursors: dict[int, _Cursor] = {}
        self._copied_at = 0  # the number of columns when the cursors were copied
        self._failed = False
        self.troubles: list[str] = []

    @property
    def is_read(self) -> bool:
        return self._source is not None and not self._failed

    def allowed(self, row: int, ahead: Sequence[int]) -> Mask | None:
        """The tokens that may follow the last column and then `ahead`, or None if the grammar sets no limit there."""
        if not self.is_read:
            return None
        path = (self._columns[-1][row], *ahead)
        if self.endings.isdisjoint(path):
            with self._guarded():
                cursor = self._cursor(row)
                if path not in cursor.masks:
                    cursor.masks[path] = cursor.matcher.allowed() if cursor.go(path) else None
                    if not ahead and not cursor.go(path):
                        self._note("some forced text was not drafted, as the grammar refused an emitted token")
                return cursor.masks[path]
        return None

    def lengths(self, row: int, ahead: Sequence[int], tokens: list[int]) -> list[int]:
        """A number for each of `tokens`, which are allowed after `ahead`. A token with more text gets a larger one."""
        with self._guarded():
            cursor = self._cursor(row)
            if len(tokens) > 1 and cursor.go((self._columns[-1][row], *ahead)):
                return cursor.matcher.lengths(tokens)
        return [1] * len(tokens)

    @cached_property
    def _source(self) -> Source | None:
        with self._guarded():
            return next(filter(None, map(source_of, _flattened(self._processors))), None)
        return None

    def _cursor(self, row: int) -> _Cursor:
        if self._copied_at != len(self._columns):  # A fresh copy for each column cannot drift from the processor.
            self._cursors, self._copied_at = {}, len(self._columns)
        if row not in self._cursors:
            assert self._source is not None
            if len(copiers := self._source()) != len(self._columns[-1]):
                raise LookupError(f"the processor has {len(copiers)} matcher(s) for {len(self._columns[-1])} row(s)")
            self._cursors[row] = _Cursor(copiers[row]())
        return self._cursors[row]

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # Rust raises this.
                raise
            self._failed = True
            self._note(f"forced text is not drafted, as the grammar cannot be read ({errors.summary(error)})")

    def _note(self, trouble: str) -> None:
        if trouble not in self.troubles:
            self.troubles.append(trouble)


def _flattened(processors: Iterable[Any]) -> Iterator[Any]:
    for processor in processors:
        yield from _flattened(processor) if isinstance(processor, list) else [processor]
