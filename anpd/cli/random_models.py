"""Models with the published sizes and random weights, and a way to time their passes. Nothing is downloaded."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from anpd.assistants import Assistant
from anpd.cli.model_sizes import MODELS
from anpd.decode.stats import Stats
from anpd.draft import Context, DraftTree, Verified


def build(name: str, dtype: str, device: str) -> Any:
    config = AutoConfig.for_model(**MODELS[name])
    with torch.device(device), torch.no_grad():
        with no_init_weights():  # The usual initialisation would take minutes on a CPU.
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        model.tie_weights()
        # One block of noise fills every weight. Vectors get 1 added, as a norm's weights are near 1.
        noise = (torch.randn(1_000_003, generator=torch.Generator(device).manual_seed(0)) * 0.02).to(model.dtype)
        for weight in model.parameters():
            for part in weight.view(-1).split(len(noise)):
                part.copy_(noise[: len(part)] + (weight.dim() == 1))
            noise = noise.roll(7919)
    return model.eval()


class _Stopwatch:
    """A drafter that drafts wrong tokens at each width in turn. It times each pass, including its bookkeeping."""

    top_guesses = 8

    def __init__(self, widths: Sequence[int], seconds: dict[int, list[float]], between: Callable[[], object]) -> None:
        self._widths, self._seconds, self._between = widths, seconds, between

    def start(self, context: Context) -> None:
        self._width = self._passes = 0

    def observe(self, result: Verified) -> None:
        if len(result.tree) == self._width:
            self._seconds[self._width].append(time.perf_counter() - self._began)
        self._root = result.tokens[-1]

    def draft(self, budget: int) -> DraftTree:
        if self._passes % len(self._widths) == 0:
            self._between()
        width = self._width = self._widths[self._passes % len(self._widths)]
        self._passes, self._began = self._passes + 1, time.perf_counter()
        return DraftTree([self._root, *range(1, width)], [-1] + [0] * (width - 1), [1] * width)


def time_passes(
    model: Any, ids: torch.Tensor, widths: Sequence[int], rounds: int, between: Callable[[], object] = object
) -> tuple[dict[int, list[float]], Stats]:
    """Return the seconds of each pass by width, and the call's stats. `between` is called before each round.

    The first two passes of a width may be slow, since they capture the pass and validate its replay.
    """
    seconds = defaultdict[int, list[float]](list)
    assistant = Assistant(lambda: _Stopwatch(widths, seconds, between), draft_tokens=max(1, max(widths) - 1))
    model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=rounds * len(widths) + 2, assistant=assistant
    )
    return seconds, assistant.stats
