"""Print a reply while it is generated: the answer to standard output, and the reasoning to standard error."""

import contextlib
from typing import Any

import torch

from anpd.chat.reply import Part, Reply
from anpd.cli.terminal import Progress, say

_LONG_PROMPT = 256  # Reading more tokens than this shows progress.


class Printer(contextlib.ExitStack):
    """A streamer that shows a long prefill's progress, and then prints the reply with drafted tokens in green.

    Use it as a context manager, so that an error leaves the terminal in order.
    """

    def __init__(self, reply: Reply) -> None:
        super().__init__()
        self._reply, self._saw_prompt, self._held, self._is_reasoning = reply, False, "", False
        self._progress: Progress | None = None
        self.tokens: list[int] = []
        self.reasoning = self.text = ""

    def __exit__(self, error: type[BaseException] | None, *details: Any) -> None:
        super().__exit__(error, *details)
        if error:  # `generate` ends the answer's line only when it succeeds.
            self._end_line()

    def put_progress(self, read: int, total: int) -> None:
        if total > _LONG_PROMPT:
            self._progress = self._progress or self.enter_context(Progress("prompt tokens read", total))
            self._progress.advance(read - self._progress.done)
        if read == total:
            self.close()

    def put(self, ids: torch.Tensor, style: str | None = None) -> None:
        if self._saw_prompt:  # `generate` passes the prompt first.
            self.tokens.append(int(ids))
            self._print(self._reply.read(int(ids)), style)
        self._saw_prompt = True

    def put_drafted(self, ids: torch.Tensor) -> None:
        self.put(ids, "green")

    def end(self) -> None:
        self._print(self._reply.end(cut_short=False), None)
        self._end_line()

    def _print(self, parts: list[Part], style: str | None) -> None:
        for part in (part for part in parts if part.text):
            if part.is_reasoning != self._is_reasoning:
                say("Reasoning:" if part.is_reasoning else self._held + "\n", "dim", stderr=True)
                self._held, self._is_reasoning = "", part.is_reasoning
            text = self._held + part.text
            ready = text.rstrip("\r")  # A carriage return waits, since it is escaped unless a line feed follows.
            self._held = text[len(ready) :]
            say(ready, "dim" if part.is_reasoning else style, stderr=part.is_reasoning, end="")
            if part.is_reasoning:
                self.reasoning += part.text
            else:
                self.text += part.text

    def _end_line(self) -> None:
        say(self._held, stderr=self._is_reasoning)
