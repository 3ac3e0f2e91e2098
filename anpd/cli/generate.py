"""`anpd generate` and `anpd demo`."""

import contextlib
import time
from argparse import Namespace
from typing import Any

import torch

from anpd.assistants import Assistant, assistant_for
from anpd.cli import memories
from anpd.cli.difference import first_difference
from anpd.cli.files import read_text
from anpd.cli.terminal import Progress, say
from anpd.errors import UserError
from anpd.frontend import models
from anpd.frontend.text_stream import TextStream

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LONG_PROMPT = 256  # Reading more tokens than this shows progress.
_DEMO_PROMPT = """Add a docstring to this function, and show the whole function.

def count_words(path):
    counts = {}
    with open(path) as file:
        for line in file:
            for word in line.lower().split():
                counts[word] = counts.get(word, 0) + 1
    return sorted(counts.items(), key=lambda item: item[1], reverse=True)"""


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


def _answer(loaded: models.Loaded, call: dict[str, Any], seed: int, assistant: Assistant | None) -> tuple[Any, float]:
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
        _answer(loaded, call, args.seed, assistant_for(args.draft_bits, **settings))


def demo(args: Namespace) -> None:
    # In half precision a near-tie could round another way in the two answers that are compared.
    source = models.source_of(args.model, args.bits, args.gguf_file)
    loaded = models.load(source, args.dtype, args.device, on_cpu="float32")
    call = loaded.inputs([_DEMO_PROMPT], args.max_new_tokens) | loaded.options(args.max_new_tokens, args.temperature)
    say("Warming up.", "dim", stderr=True)
    drafting = assistant_for(args.draft_bits)
    for assistant in (None, drafting):
        loaded.model.generate(**call | {"max_new_tokens": 12}, assistant=assistant)
    say("\nPrompt", "bold")
    say(_DEMO_PROMPT)
    say("\nPlain generate", "bold")
    with_logits = call | {"return_dict_in_generate": True, "output_logits": True}
    plain, plain_seconds = _answer(loaded, with_logits, args.seed, None)
    say(f"\nWith assistant={type(drafting).__name__}(); drafted tokens are green", "bold")
    assisted, seconds = _answer(loaded, call, args.seed, drafting)
    say(f"\n{plain_seconds / seconds:.1f}x as fast, with {_verdict(assisted, plain, args.temperature)}.", "bold")


def _verdict(assisted: torch.Tensor, plain: Any, temperature: float) -> str:
    start = plain.sequences.shape[1] - len(plain.logits)
    found = first_difference(assisted[:, start:].tolist(), plain.sequences[:, start:].tolist(), plain.logits)
    if found is None:
        return "the same tokens"
    verdict = f"other tokens. The answers first differ at token {found.token}"
    # With sampling, the gap says nothing about how close the draw was.
    return verdict if found.gap is None or temperature else f"{verdict}, by {found.gap:.3f} in plain generate's logits"
