"""Print untrusted text safely, and show progress."""

import re
import time
from typing import Self

from rich import progress
from rich.console import Console

# Control characters could move the cursor or retitle the window, and direction marks could reorder a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Replace the characters that could control the terminal by their escape codes, so that they are only shown."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(text: str, style: str | None = None, stderr: bool = False, end: str = "\n") -> None:
    console(stderr).print(harmless(text), style=style, end=end, soft_wrap=True)


class Progress:
    """Shows a bar on a terminal, or writes a line every ten seconds to a log.

    It starts no thread, since a thread could disturb a benchmark's timing.
    """

    def __init__(self, unit: str, total: int) -> None:
        self.done, self._unit, self._total = 0, unit, total
        screen = console(stderr=True)
        columns = progress.BarColumn(), progress.MofNCompleteColumn(), unit, progress.TimeElapsedColumn()
        self._bar = progress.Progress(*columns, console=screen, auto_refresh=False, transient=True)
        self._task = self._bar.add_task("", total=total)
        self._pause, self._shown = 0.1 if screen.is_terminal else 10.0, -float("inf")

    def __enter__(self) -> Self:
        if self._bar.console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.live.stop()

    def advance(self, count: int) -> None:
        self.done = min(self.done + count, self._total)
        if time.monotonic() - self._shown > self._pause or self.done == self._total:
            self._shown = time.monotonic()
            if self._bar.console.is_terminal:
                self._bar.update(self._task, completed=self.done, refresh=True)
            else:
                say(f"{self.done:,} of {self._total:,} {self._unit}", stderr=True)
