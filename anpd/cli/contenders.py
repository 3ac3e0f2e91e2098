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
from anpd.defaults import NO_CACHE, NO_DRAFT, PLAIN
from anpd.frontend.models import Loaded
from anpd.model.packed import is_packed
from anpd.model_assistants import DraftModelAssistant, LayerSkipAssistant, MedusaAssistant
from anpd.ngram.memory import Memory

IN_CONVERSATION = (NO_CACHE, "anpd")  # the default contenders there
STOCK = {"lookup": "prompt lookup", "stock-draft": "assisted decoding"}  # transformers' own methods may fail.


@dataclass(frozen=True)
class Answer:
    rows: list[list[int]]  # each row's new tokens, including its end-of-text token
    seconds: float
    passes: int
    first_token_seconds: float
    logits: Any = None  # only from the reference: one [rows, vocabulary] for each step
    reason: str | None = None  # why anpd did not draft as it was asked to
    slowed_by: tuple[str, ...] = ()
    cached_tokens: int = 0


Contender = Callable[[dict[str, Any], int], Answer]  # takes `generate`'s arguments and a seed


def reference_for(loaded: Loaded) -> str:
    """The contender whose answers the others should give. Plain `generate` rounds a quantised model in its own way."""
    return NO_DRAFT if is_packed(loaded.model) else PLAIN


def in_process(loaded: Loaded, names: list[str], sizes: list[Any], bits: Any) -> dict[str, Contender]:
    """Plain decoding, the contenders in `names`, one for each fixed draft size, and a low-bit copy if `bits` is set."""
    known = {
        "lookup": InProcess(loaded, prompt_lookup_num_tokens=10),
        "paper": InProcess(loaded, NGramAssistant.paper()),
        NO_DRAFT: InProcess(loaded, NGramAssistant(draft_tokens=0)),
        NO_CACHE: InProcess(loaded, NGramAssistant()),
        "anpd": InProcess(loaded, NGramAssistant()),
    }
    chosen: dict[str, Contender] = {PLAIN: InProcess(loaded)}
    chosen |= {name: known[name] for name in known if name in names}
    assistant = None if (reference := reference_for(loaded)) == PLAIN else NGramAssistant(draft_tokens=0)
    chosen[reference] = InProcess(loaded, assistant, return_dict_in_generate=True, output_logits=True)
    chosen |= {f"anpd-{n}": InProcess(loaded, NGramAssistant(draft_tokens=n)) for n in sizes if n != "auto"}
    return chosen | ({"low-bit": InProcess(loaded, QuantizedAssistant(bits))} if bits else {})


def model_drafters(
    loaded: Loaded, draft: Loaded | None, skip: list[int] | None, heads: str | None, size: Any
) -> dict[str, Contender]:
    """A draft model, layer skipping and Medusa heads, as far as asked for: each alone and with the n-gram table."""
    makers: dict[str, Callable[..., Assistant]] = {}
    lineup: dict[str, Contender] = {}
    if draft:
        sizes = {side.model.config.get_text_config().vocab_size for side in (loaded, draft)}
        other_tokenizer = {"assistant_tokenizer": draft.tokenizer} if len(sizes) > 1 else {}
        # With another tokenizer, transformers may prune the draft model in place, so it gets a copy.
        stock_draft = copy.deepcopy(draft.model) if other_tokenizer else draft.model
        lineup["stock-draft"] = InProcess(loaded, assistant_model=stock_draft, **other_tokenizer)
        makers["draft"] = functools.partial(DraftModelAssistant, draft.model, draft_tokenizer=draft.tokenizer)
    if skip is not None:
        makers["skip"] = functools.partial(LayerSkipAssistant, skip or None)
    if heads is not None:
        makers["medusa"] = functools.partial(MedusaAssistant, heads)
    for name, make in makers.items():
        for suffix, ngrams in (("", False), ("+ngrams", True)):
            lineup[name + suffix] = InProcess(loaded, make(draft_tokens=size, ngrams=ngrams))
    return lineup


def with_memory(loaded: Loaded, saved: Memory | None, size: Any) -> Contender:
    """Each prompt starts from a copy of `saved`. If `saved` is None, all prompts share one new memory."""
    carried = Memory()

    def run(call: dict[str, Any], seed: int) -> Answer:
        memory = carried if saved is None else copy.deepcopy(saved)
        return InProcess(loaded, NGramAssistant(memory=memory, draft_tokens=size))(call, seed)

    return run


class InProcess:
    """`generate` with an assistant, or with `options` for transformers' own drafting, or with neither."""

    def __init__(self, loaded: Loaded, assistant: Assistant | None = None, **options: Any) -> None:
        self._loaded, self.assistant, self._options = loaded, assistant, options

    def __call__(self, call: dict[str, Any], seed: int) -> Answer:
        model, assistant, ends = self._loaded.model, self.assistant, list[float]()
        torch.manual_seed(seed)
        # An assistant counts and times its own passes. Without one, a hook notes when each forward call ends.
        with nullcontext() if assistant else model.register_forward_hook(lambda *_: ends.append(time.perf_counter())):
            start = time.perf_counter()
            result = model.generate(**call, **self._options, assistant=assistant)
            skipped = 1 if model.config.is_encoder_decoder else call["input_ids"].shape[1]
            rows = getattr(result, "sequences", result)[:, skipped:].tolist()  # This also waits for a GPU.
            seconds = time.perf_counter() - start
        rows, logits = [self._loaded.until_end(row) for row in rows], getattr(result, "logits", None)
        if assistant is None:
            return Answer(rows, seconds, len(ends), ends[0] - start, logits)
        stats = assistant.stats
        drafts = assistant.draft_tokens != 0 and stats.passes > 2
        notes = (None if stats.mode == "chain" else stats.reason, stats.slowed_by) if drafts else (None, ())
        return Answer(rows, seconds, stats.passes, stats.prefill_seconds, logits, *notes, stats.cached_tokens)
