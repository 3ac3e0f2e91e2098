"""`anpd check-gpu`: check and time every way in which a pass can run on a GPU, on random weights."""

import itertools
import os
import time
from argparse import Namespace
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from anpd import __version__
from anpd.assistants import NGramAssistant
from anpd.cli import random_models
from anpd.cli.terminal import say
from anpd.errors import UserError, explained, summary
from anpd.frontend import models

_WIDTH, _ROUNDS, _ANSWER = 16, 24, 64
# The largest allowed error, as a share of the logits' spread around their mean. Rounding in half precision stays below
# this, while a wrong mask or position exceeds it.
_TOLERANCE = 0.1
_GRAPHS = "ANPD_CUDA_GRAPHS"


class _Row(NamedTuple):
    seconds: float
    notes: str = ""
    passed: bool = True


def check_gpu(args: Namespace) -> None:
    device = torch.device(models.usable_device(args.device))
    with explained(f"{args.size} does not fit on {device}", "Try --size llama-1b.", torch.OutOfMemoryError):
        model = random_models.build(args.size, args.dtype, str(device))
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (1, args.context), generator=generator).to(device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    say(f"{hardware}; {args.size}, {args.dtype}, {args.context} tokens of context")
    say(f"anpd {__version__}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    say("| What | ms | Over plain | Notes |\n| --- | --- | --- | --- |")
    plain = _report("A step of plain `generate`", None, lambda: _plain(model, ids))
    _report("The same with a static cache", plain, lambda: _plain(model, ids, cache_implementation="static"))
    eager = _report(f"A pass of {_WIDTH} tokens", plain, lambda: _assisted(model, ids, "0"))
    graphed = _report(f"The same with {_GRAPHS}=1", plain, lambda: _assisted(model, ids, "1"))
    if not (eager.passed and graphed.passed):
        raise UserError("A check of anpd failed. Please report this table.")


def _report(what: str, plain: _Row | None, measure: Callable[[], _Row]) -> _Row:
    """Measure one row of the table and print it, with its time relative to the `plain` row."""
    try:
        row = measure()
    except Exception as error:  # The other rows are still worth reporting.
        row = _Row(float("nan"), f"FAILED: {summary(error)}", passed=False)
    say(f"| {what} | {row.seconds * 1e3:.2f} | {row.seconds / (plain or row).seconds:.2f}x | {row.notes} |")
    return row


def _plain(model: Any, ids: Tensor, **options: Any) -> _Row:
    """Time the steps of plain `generate`. The first few are left out, since they may include compiling."""
    stamps: list[float] = []

    def stamp(ids: Tensor, *_: object, **__: object) -> Tensor:
        ids[0, -1].item()  # Reading a value waits for the device to finish.
        stamps.append(time.perf_counter())
        return ids.new_zeros(1, dtype=torch.bool)

    model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=_ROUNDS, stopping_criteria=[stamp], **options
    )
    return _Row(median(after - before for before, after in itertools.pairwise(stamps[3:])))


def _assisted(model: Any, ids: Tensor, graphs: str) -> _Row:
    """Time anpd's passes, and compare an answer's logits with those of one plain forward call over all of it."""
    before = os.environ.get(_GRAPHS, "")  # An empty value means the same as no value.
    os.environ[_GRAPHS] = graphs
    try:
        seconds, timed = random_models.time_passes(model, ids, [_WIDTH], _ROUNDS)
        if timed.mode != "tree":
            return _Row(float("nan"), f"NO TREES: {timed.reason}", passed=False)
        # Predict the true answer with every seventh token wrong, so that some drafts are accepted and some are
        # rejected.
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": _ANSWER, "no_repeat_ngram_size": 2}
        expected = model.generate(ids, **options)[0, ids.shape[1] :].tolist()
        expected[::7] = [1] * len(expected[::7])
        assistant = NGramAssistant(draft_tokens=_WIDTH - 1, prediction=expected)
        ours = model.generate(ids, **options, return_dict_in_generate=True, output_logits=True, assistant=assistant)
    finally:
        os.environ[_GRAPHS] = before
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
    return _Row(steady, "; ".join(notes), error <= _TOLERANCE and captured)
