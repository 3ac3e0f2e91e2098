"""The ways to decode that `anpd bench` compares."""

import copy
import functools
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from anpd.assistants import Assistant, NGramAssistant, QuantizedAssistant
from anpd.frontend.models import Loaded
from anpd.model_assistants import DraftModelAssistant, LayerSkipAssistant, MedusaAssistant
from anpd.ngram.memory import Memory

PLAIN = "plain"
NAMES = ("lookup", "paper", "no-draft", "anpd")
STOCK = {"lookup": "prompt lookup", "stock-draft": "assisted decoding"}  # transformers' own methods may fail.


@dataclass(frozen=True)
class Answer:
    rows: list[list[int]]  # each row's new tokens, including its end-of-text token
    seconds: float
    passes: int
    logits: Any = None  # only from plain decoding: one [rows, vocabulary] for each step
    reason: str | None = None  # why anpd did not draft as it was asked to
    slowed_by: tuple[str, ...] = ()


Contender = Callable[[dict[str, Any], int], Answer]  # takes `generate`'s arguments and a seed


def in_process(loaded: Loaded, names: list[str], sizes: list[Any], bits: Any) -> dict[str, Contender]:
    """Plain decoding, the contenders in `names`, one for each fixed draft size, and a low-bit copy if `bits` is set."""
    known = {
        "lookup": _contender(loaded, prompt_lookup_num_tokens=10),
        "paper": _contender(loaded, NGramAssistant.paper()),
        "no-draft": _contender(loaded, NGramAssistant(draft_tokens=0)),
        "anpd": _contender(loaded, NGramAssistant()),
    }
    chosen = {PLAIN: _contender(loaded, return_dict_in_generate=True, output_logits=True)}
    chosen |= {name: known[name] for name in NAMES if name in names}
    chosen |= {f"anpd-{n}": _contender(loaded, NGramAssistant(draft_tokens=n)) for n in sizes if n != "auto"}
    return chosen | ({"low-bit": _contender(loaded, QuantizedAssistant(bits))} if bits else {})


def model_drafters(
    loaded: Loaded, draft: Loaded | None, skip: list[int] | None, heads: str | None, size: Any
) -> dict[str, Contender]:
    """A draft model, layer skipping and Medusa heads, as far as asked for: each alone and with the n-gram table."""
    makers: dict[str, Callable[..., Assistant]] = {}
    lineup = {}
    if draft:
        sizes = {side.model.config.get_text_config().vocab_size for side in (loaded, draft)}
        other_tokenizer = {"assistant_tokenizer": draft.tokenizer} if len(sizes) > 1 else {}
        # With another tokenizer, transformers may prune the draft model in place, so it gets a copy.
        stock_draft = copy.deepcopy(draft.model) if other_tokenizer else draft.model
        lineup["stock-draft"] = _contender(loaded, assistant_model=stock_draft, **other_tokenizer)
        makers["draft"] = functools.partial(DraftModelAssistant, draft.model, draft_tokenizer=draft.tokenizer)
    if skip is not None:
        makers["skip"] = functools.partial(LayerSkipAssistant, skip or None)
    if heads is not None:
        makers["medusa"] = functools.partial(MedusaAssistant, heads)
    for name, make in makers.items():
        for suffix, ngrams in (("", False), ("+ngrams", True)):
            lineup[name + suffix] = _contender(loaded, make(draft_tokens=size, ngrams=ngrams))
    return lineup


def with_memory(loaded: Loaded, saved: Memory | None, size: Any) -> Contender:
    """Each prompt starts from a copy of `saved`. If `saved` is None, all prompts share one new memory."""
    carried = Memory()

    def run(call: dict[str, Any], seed: int) -> Answer:
        memory = carried if saved is None else copy.deepcopy(saved)
        return _contender(loaded, NGramAssistant(memory=memory, draft_tokens=size))(call, seed)

    return run


def _contender(loaded: Loaded, assistant: Assistant | None = None, **options: Any) -> Contender:
    model = loaded.model

    def run(call: dict[str, Any], seed: int) -> Answer:
        calls: list[None] = []
        torch.manual_seed(seed)
        # An assistant counts its own passes. Without one, a hook counts the model's forward calls.
        counting = nullcontext() if assistant else model.register_forward_pre_hook(lambda *_: calls.append(None))
        with counting:
            start = time.perf_counter()
            result = model.generate(**call, **options, assistant=assistant)
            skipped = 1 if model.config.is_encoder_decoder else call["input_ids"].shape[1]
            rows = getattr(result, "sequences", result)[:, skipped:].tolist()  # This also waits for a GPU.
            seconds = time.perf_counter() - start
        rows = [loaded.until_end(row) for row in rows]
        passes = assistant.stats.passes if assistant else len(calls)
        stats = assistant.stats if assistant and assistant.draft_tokens != 0 and passes > 2 else None
        reason = stats.reason if stats and stats.mode != "chain" else None
        return Answer(rows, seconds, passes, getattr(result, "logits", None), reason, stats.slowed_by if stats else ())

    return run
