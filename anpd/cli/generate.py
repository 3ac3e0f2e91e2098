"""`anpd generate`."""

import contextlib
import time
from argparse import Namespace
from typing import Any

import torch

from anpd.assistants import Assistant, assistant_for
from anpd.cli import memories
from anpd.cli.files import read_text
from anpd.cli.terminal import Progress, say
from anpd.errors import UserError
from anpd.frontend import models
from anpd.frontend.text_stream import TextStream

_LONG_PROMPT = 256  # Reading more tokens than this shows progress.


class Printer(contextlib.ExitStack):
    """A streamer that shows a long prefill's progress, and then prints the answer with drafted tokens in green.

    Use it as a context manager, so that an error leaves the terminal in order.
    """

    def __init__(self, tokenizer: Any) -> None:
        super().__init__()
        self._stream, self._saw_prompt, self._held = TextStream(tokenizer), False, ""
        self._progress: Progress | None = None

    def __exit__(self, error: type[BaseException] | None, *details: Any) -> None:
        super().__exit__(error, *details)
        if error:  # `generate` ends the answer's line only when it succeeds.
            self.end()

    def put_progress(self, read: int, total: int) -> None:
        if total > _LONG_PROMPT:
            self._progress = self._progress or self.enter_context(Progress("prompt tokens read", total))
            self._progress.advance(read - self._progress.done)
        if read == total:
            self.close()

    def put(self, ids: torch.Tensor, style: str | None = None) -> None:
        if self._saw_prompt:  # `generate` passes the prompt first.
            text = self._held + self._stream.add(int(ids))
            ready = text.rstrip("\r")  # A carriage return waits, since it is escaped unless a line feed follows.
            self._held = text[len(ready) :]
            say(ready, style, end="")
        self._saw_prompt = True

    def put_drafted(self, ids: torch.Tensor) -> None:
        self.put(ids, "green")

    def end(self) -> None:
        say(self._held + self._stream.held_back())


def answer(loaded: models.Loaded, call: dict[str, Any], seed: int, assistant: Assistant | None) -> tuple[Any, float]:
    """Print the answer and its stats. Return what `generate` returned, and the seconds that it took."""
    torch.manual_seed(seed)
    start = time.perf_counter()
    with Printer(loaded.tokenizer) as printer:
        result = loaded.model.generate(**call, assistant=assistant, streamer=printer)
    seconds = time.perf_counter() - start
    say(f"{seconds:.1f} s" + (f"; {assistant.stats}" if assistant else ""), "dim", stderr=True)
    return result, seconds


def generate(args: Namespace) -> None:
    if not args.prompt.strip():
        raise UserError('The prompt is empty. Give one in quotes: anpd generate MODEL "Tell me a story."')
    expected = read_text(args.prediction) if args.prediction else None
    source = models.source_of(args.model, args.bits, args.gguf_file)
    loaded = models.load(source, args.dtype, args.device)
    call = loaded.inputs([args.prompt], args.max_new_tokens) | loaded.options(args.max_new_tokens, args.temperature)
    file = memories.open_to_update(args.memory, loaded.tokenizer) if args.memory else None
    settings = {"draft_tokens": args.draft_tokens, "prediction": expected, "memory": file and file.memory}
    with memories.saving(file):
        answer(loaded, call, args.seed, assistant_for(args.draft_bits, **settings))
