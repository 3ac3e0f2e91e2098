"""The ways to decode that `anpd bench` compares."""

import copy
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from anpd.assistants import Assistant, NGramAssistant
from anpd.cli.models import Loaded
from anpd.ngram.memory import Memory

PLAIN = "plain"
NAMES = ("lookup", "paper", "no-draft", "anpd")


@dataclass(frozen=True)
class Answer:
    rows: list[list[int]]  # new tokens, up to and with the end-of-text token
    seconds: float
    passes: int
    logits: Any = None  # plain decoding's, one [rows, vocabulary] for each step
    reason: str | None = None  # why anpd did not draft


Contender = Callable[[dict[str, Any], int], Answer]  # from `generate`'s arguments and a seed


def in_process(loaded: Loaded, names: list[str], draft_tokens: Any) -> dict[str, Contender]:
    known = {
        "lookup": _contender(loaded, prompt_lookup_num_tokens=10),
        "paper": _contender(loaded, NGramAssistant.paper()),
        "no-draft": _contender(loaded, NGramAssistant(draft_tokens=0)),
        "anpd": _contender(loaded, NGramAssistant()),
    }
    chosen = {PLAIN: _contender(loaded, return_dict_in_generate=True, output_logits=True)}
    chosen |= {name: known[name] for name in NAMES if name in names}
    if draft_tokens not in (None, "auto"):
        chosen[f"anpd-{draft_tokens}"] = _contender(loaded, NGramAssistant(draft_tokens=draft_tokens))
    return chosen


def remembering(loaded: Loaded, saved: Memory | None, draft_tokens: Any) -> Contender:
    """Each prompt starts from a copy of `saved`. With none, one memory is carried from prompt to prompt."""
    carried = Memory()
    size: Any = "auto" if draft_tokens is None else draft_tokens
    warm_up = NGramAssistant(memory=Memory())
    loaded.model.generate(**loaded.inputs(["Hello"], 4), **loaded.options(4, 0), assistant=warm_up)

    def run(call: dict[str, Any], seed: int) -> Answer:
        memory = carried if saved is None else copy.deepcopy(saved)
        return _contender(loaded, NGramAssistant(memory=memory, draft_tokens=size))(call, seed)

    return run


def _contender(loaded: Loaded, assistant: Assistant | None = None, **options: Any) -> Contender:
    model = loaded.model
    listed = model.generation_config.eos_token_id
    endings = set(listed) if isinstance(listed, list) else {listed}

    def run(call: dict[str, Any], seed: int) -> Answer:
        calls: list[None] = []
        torch.manual_seed(seed)
        counting = nullcontext() if assistant else model.register_forward_pre_hook(lambda *_: calls.append(None))
        with counting:
            start = time.perf_counter()
            result = model.generate(**call, **options, assistant=assistant)
            skipped = 1 if model.config.is_encoder_decoder else call["input_ids"].shape[1]
            rows = getattr(result, "sequences", result)[:, skipped:].tolist()  # This also waits for a GPU.
            seconds = time.perf_counter() - start
        rows = [row[: next((i + 1 for i, token in enumerate(row) if token in endings), None)] for row in rows]
        passes = assistant.stats.passes if assistant else len(calls)
        declined = assistant and assistant.draft_tokens != 0 and assistant.stats.mode == "plain" and passes > 2
        reason = assistant.stats.reason if assistant and declined else None
        return Answer(rows, seconds, passes, getattr(result, "logits", None), reason)

    return run
