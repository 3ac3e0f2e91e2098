"""Have a model invent requests, so that there is text to learn from without any data."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from anpd.assistants import NGramAssistant
from anpd.frontend.models import Loaded

# The model completes each of these openings into a request.
_OPENINGS = (
    "What", "Write a", "How", "Explain", "Who", "Why", "Can you", "When", "Describe", "I", "Where",
    "Write a Python function", "Give me", "Which", "If", "Compose",
)  # fmt: skip


def requests(loaded: Loaded, rows: int, new_tokens: int) -> Iterator[dict[str, Any]]:
    """Yield `generate`'s arguments for one batch of invented requests after another, to be answered greedily."""
    openings = itertools.cycle(_OPENINGS)
    while True:
        invented = _invent(loaded, list(itertools.islice(openings, rows)))
        yield loaded.inputs(invented, new_tokens) | loaded.options(new_tokens, 0)


def _invent(loaded: Loaded, openings: list[str]) -> list[str]:
    tokenizer, texts = loaded.tokenizer, openings
    if loaded.model.config.is_encoder_decoder:
        # An encoder-decoder cannot continue its input, so three random tokens complete the opening.
        return [f"{opening} {tokenizer.decode(torch.randint(tokenizer.vocab_size // 4, (3,)))}" for opening in openings]
    if tokenizer.chat_template:
        turns = [[{"role": "user", "content": opening}] for opening in openings]
        texts = loaded.templated(turns, continue_final_message=True)
    inputs = loaded.encode(texts, templated=bool(tokenizer.chat_template))
    ids = loaded.model.generate(**inputs, **loaded.options(24, 1.0), assistant=NGramAssistant(draft_tokens=0))
    endings = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return [opening + ending.partition("\n")[0] for opening, ending in zip(openings, endings)]
