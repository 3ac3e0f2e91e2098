"""`anpd demo`: answer one prompt plainly and with anpd, and compare the two."""

import time
from argparse import Namespace
from typing import Any

import torch

from anpd.assistants import Assistant, assistant_for
from anpd.chat.reply import Reply
from anpd.cli.difference import first_difference
from anpd.cli.printer import Printer
from anpd.cli.terminal import say
from anpd.frontend import models
from anpd.frontend.text_stream import TextStream

_PROMPT = """Add a docstring to this function, and show the whole function.

def count_words(path):
    counts = {}
    with open(path) as file:
        for line in file:
            for word in line.lower().split():
                counts[word] = counts.get(word, 0) + 1
    return sorted(counts.items(), key=lambda item: item[1], reverse=True)"""


def demo(args: Namespace) -> None:
    # In half precision a near-tie could round another way in the two answers that are compared.
    source = models.source_of(args.model, args.bits, args.gguf_file)
    loaded = models.load(source, args.dtype, args.device, on_cpu="float32")
    call = loaded.inputs([_PROMPT], args.max_new_tokens) | loaded.options(args.max_new_tokens, args.temperature)
    say("Warming up.", "dim", stderr=True)
    drafting = assistant_for(args.draft_bits)
    for assistant in (None, drafting):
        loaded.model.generate(**call | {"max_new_tokens": 12}, assistant=assistant)
    say("\nPrompt", "bold")
    say(_PROMPT)
    say("\nPlain generate", "bold")
    with_logits = call | {"return_dict_in_generate": True, "output_logits": True}
    plain, plain_seconds = _answer(loaded, with_logits, args.seed, None)
    say(f"\nWith assistant={type(drafting).__name__}(); drafted tokens are green", "bold")
    assisted, seconds = _answer(loaded, call, args.seed, drafting)
    say(f"\n{plain_seconds / seconds:.1f}x as fast, with {_verdict(assisted, plain, args.temperature)}.", "bold")


def _answer(loaded: models.Loaded, call: dict[str, Any], seed: int, assistant: Assistant | None) -> tuple[Any, float]:
    """Print the answer and its stats. Return what `generate` returned, and the seconds that it took."""
    torch.manual_seed(seed)
    start = time.perf_counter()
    with Printer(Reply(TextStream(loaded.tokenizer))) as printer:
        result = loaded.model.generate(**call, assistant=assistant, streamer=printer)
    seconds = time.perf_counter() - start
    say(f"{seconds:.1f} s" + (f"; {assistant.stats}" if assistant else ""), "dim", stderr=True)
    return result, seconds


def _verdict(assisted: torch.Tensor, plain: Any, temperature: float) -> str:
    start = plain.sequences.shape[1] - len(plain.logits)
    found = first_difference(assisted[:, start:].tolist(), plain.sequences[:, start:].tolist(), plain.logits)
    if found is None:
        return "the same tokens"
    verdict = f"other tokens. The answers first differ at token {found.token}"
    # With sampling, the gap says nothing about how close the draw was.
    return verdict if found.gap is None or temperature else f"{verdict}, by {found.gap:.3f} in plain generate's logits"
