"""`anpd generate` and `anpd demo`."""

import functools
import time
from argparse import Namespace
from typing import Any

import torch

from anpd.assistants import Assistant, assistant_for, with_low_bit_copy
from anpd.cli import memories, models
from anpd.cli.files import read_text
from anpd.cli.terminal import UserError, say
from anpd.draft import Verified
from anpd.drafters.calibration import Margins
from anpd.drafters.ngram import NGramDrafter
from anpd.ngram.text import Texts

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DEMO_PROMPT = """Add a docstring to this function, and show the whole function.

def count_words(path):
    counts = {}
    with open(path) as file:
        for line in file:
            for word in line.lower().split():
                counts[word] = counts.get(word, 0) + 1
    return sorted(counts.items(), key=lambda item: item[1], reverse=True)"""
_DRAFTED = "green"


class Printer:
    """Prints tokens as they come, holding back a character until all its bytes are there. Also a streamer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._ids: list[int] = []
        self._shown = ""
        self._saw_prompt = False

    def show(self, token: int, style: str | None = None) -> None:
        self._ids.append(token)
        self._flush(style, held="\ufffd\r")

    def put(self, ids: torch.Tensor) -> None:
        if self._saw_prompt:
            self.show(int(ids))
        self._saw_prompt = True

    def end(self) -> None:
        self._flush(None, held="")
        say("")

    def _flush(self, style: str | None, held: str) -> None:
        text = self._tokenizer.decode(self._ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        if new := text.rstrip(held)[len(self._shown) :]:
            say(new, style, end="")
            self._shown += new


class _ShowingDrafter(NGramDrafter):
    """A drafter is told what each pass accepted, which a streamer is not."""

    def __init__(self, printer: Printer, **settings: Any) -> None:
        super().__init__(**settings)
        self._printer = printer

    def observe(self, result: Verified) -> None:
        *drafted, own = result.tokens.tolist()
        for token in drafted:
            self._printer.show(token, _DRAFTED)
        self._printer.show(own)
        super().observe(result)


def showing(printer: Printer, draft_tokens: Any, bits: Any, **settings: Any) -> Assistant:
    """An `NGramAssistant`, or with `bits` a `QuantizedAssistant`, that prints what it accepts."""
    make: Any = functools.partial(_ShowingDrafter, printer, **settings)
    return Assistant(
        with_low_bit_copy(make, bits, Margins()) if bits and draft_tokens else make, draft_tokens=draft_tokens
    )


def _timed(loaded: models.Loaded, call: dict[str, Any], seed: int, **extra: Any) -> tuple[torch.Tensor, float]:
    torch.manual_seed(seed)
    start = time.perf_counter()
    return loaded.model.generate(**call, **extra), time.perf_counter() - start


def _assisted(
    loaded: models.Loaded,
    call: dict[str, Any],
    seed: int,
    bits: Any,
    draft_tokens: Any = "auto",
    **settings: Any,
) -> tuple[torch.Tensor, float]:
    printer = Printer(loaded.tokenizer)
    assistant = showing(printer, draft_tokens, bits, **settings)
    ids, seconds = _timed(loaded, call, seed, assistant=assistant)
    printer.end()
    say(f"{seconds:.1f} s; {assistant.stats}", "dim", stderr=True)
    return ids, seconds


def generate(args: Namespace) -> None:
    if not args.prompt.strip():
        raise UserError('The prompt is empty. Give one in quotes: anpd generate MODEL "Tell me a story."')
    expected = read_text(args.prediction) if args.prediction else None
    loaded = models.load(args.model, args.dtype, args.device)
    call = loaded.inputs([args.prompt], args.max_new_tokens) | loaded.options(args.max_new_tokens, args.temperature)
    file = memories.open_to_update(args.memory, loaded.tokenizer) if args.memory else None
    settings = {"prediction": Texts("prediction", expected), "tokenizer": loaded.tokenizer}
    with memories.saving(file):
        _assisted(loaded, call, args.seed, args.draft_bits, args.draft_tokens, memory=file and file.memory, **settings)


def demo(args: Namespace) -> None:
    loaded = models.load(args.model, args.dtype, args.device)
    call = loaded.inputs([_DEMO_PROMPT], args.max_new_tokens) | loaded.options(args.max_new_tokens, args.temperature)
    say("Warming up.", "dim", stderr=True)
    drafting = assistant_for(args.draft_bits)
    for assistant in (None, drafting):
        loaded.model.generate(**call | {"max_new_tokens": 12}, assistant=assistant)
    say("\nPrompt", "bold")
    say(_DEMO_PROMPT)
    say("\nPlain generate", "bold")
    plain, plain_seconds = _timed(loaded, call, args.seed, streamer=Printer(loaded.tokenizer))
    say(f"{plain_seconds:.1f} s", "dim", stderr=True)
    say(f"\nWith assistant={type(drafting).__name__}(); drafted tokens are green", "bold")
    assisted, seconds = _assisted(loaded, call, args.seed, args.draft_bits)
    verdict = "the same tokens" if torch.equal(plain, assisted) else "other tokens after a near-tie in rounding"
    say(f"\n{plain_seconds / seconds:.1f}x as fast, with {verdict}.", "bold")
