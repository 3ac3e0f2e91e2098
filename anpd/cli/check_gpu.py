"""`anpd check-gpu`: check and time every way in which a pass can run on a GPU, on random weights."""

import itertools
import os
import time
from argparse import Namespace
from collections.abc import Callable
from statistics import median
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

from anpd import __version__
from anpd.assistants import NGramAssistant
from anpd.cli import random_models
from anpd.cli.terminal import say
from anpd.errors import UserError, summary
from anpd.frontend import models

_WIDTH, _ROUNDS, _ANSWER = 16, 24, 64
_TOLERANCE = 0.1  # of the logits' spread. Half precision stays below it, and a wrong mask or position does not.


def check_gpu(args: Namespace) -> None:
    device = torch.device(models.usable_device(args.device or "cuda"))
    try:
        model = random_models.build(args.size, args.dtype, str(device))
    except torch.OutOfMemoryError as error:
        raise UserError(f"{args.size} does not fit on {device}. Try --size llama-1b.") from error
    ids = torch.randint(model.config.vocab_size, (1, args.context), generator=torch.Generator().manual_seed(0)).to(
        device
    )
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    say(f"{hardware}; {args.size}, {args.dtype}, {args.context} tokens of context")
    say(f"anpd {__version__}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    say("| What | ms | Over plain | Notes |\n| --- | --- | --- | --- |")
    times: list[float] = []
    right = [
        _row("A step of plain `generate`", times, lambda: _plain(model, ids)),
        _row("The same with a static cache", times, lambda: _plain(model, ids, cache_implementation="static")),
        _row(f"A pass of {_WIDTH} tokens", times, lambda: _assisted(model, ids, "0")),
        _row("The same with ANPD_CUDA_GRAPHS=1", times, lambda: _assisted(model, ids, "1")),
    ]
    if not all(right[2:]):
        raise UserError("A check of anpd failed. Please report this table.")


def _row(what: str, times: list[float], measure: Callable[[], tuple[float, str, bool]]) -> bool:
    try:
        seconds, notes, right = measure()
    except Exception as error:  # The other rows are still worth reporting.
        seconds, notes, right = float("nan"), f"FAILED: {summary(error)}", False
    times.append(seconds)
    say(f"| {what} | {seconds * 1e3:.2f} | {seconds / times[0]:.2f}x | {notes} |")
    return right


def _plain(model: Any, ids: Tensor, **options: Any) -> tuple[float, str, bool]:
    stamps: list[float] = []

    def stamp(ids: Tensor, *_: object, **__: object) -> Tensor:
        ids[0, -1].item()  # waits for the device
        stamps.append(time.perf_counter())
        return ids.new_zeros(1, dtype=torch.bool)

    model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=_ROUNDS, stopping_criteria=[stamp], **options
    )
    return median(after - before for before, after in itertools.pairwise(stamps[3:])), "", True


def _assisted(model: Any, ids: Tensor, graphs: str) -> tuple[float, str, bool]:
    with mock.patch.dict(os.environ, ANPD_CUDA_GRAPHS=graphs):
        seconds, _ = random_models.time_passes(model, ids, [_WIDTH], _ROUNDS)
        # An answer with some wrong tokens makes for drafts that are accepted and drafts that are not.
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": _ANSWER, "no_repeat_ngram_size": 2}
        expected = model.generate(ids, **options)[0, ids.shape[1] :].tolist()
        expected[::7] = [1] * len(expected[::7])
        assistant = NGramAssistant(draft_tokens=_WIDTH - 1, prediction=expected)
        ours = model.generate(ids, **options, return_dict_in_generate=True, output_logits=True, assistant=assistant)
    with torch.no_grad():
        exact = model(ours.sequences[:, :-1], logits_to_keep=_ANSWER).logits[0].float()
    error = float(((torch.cat(ours.logits) - exact).norm(dim=-1) / (exact - exact.mean()).norm(dim=-1)).max())
    stats, steady = assistant.stats, median(seconds[_WIDTH][2:])
    notes = [
        f"{'right' if error <= _TOLERANCE else 'WRONG'} logits (error {error:.1e})",
        f"{stats.accepted} of {stats.drafted} accepted",
        f"{stats.backend}, set up in {max(0, sum(seconds[_WIDTH][:2]) - 2 * steady):.1f} s",
        *filter(None, (stats.reason, *stats.slowed_by)),
    ]
    captured = graphs == "0" or not ids.is_cuda or stats.backend == "cuda-graph"
    return steady, "; ".join(notes), error <= _TOLERANCE and captured
