"""What a pass says about every node: its logits, and its top guesses in the host's memory."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anpd.kernels import rowwise
from anpd.model.replay.backend import Report
from anpd.model.replay.cpu import Replay
from anpd.model.verify.call import ModelCall
from anpd.model.verify.logits import are_nan
from anpd.model.verify.verifier import Output


class Guesses(NamedTuple):
    """What the model would say after each of one row's nodes, best first."""

    ids: NDArray[np.int64]  # [nodes, guesses]
    chances: NDArray[np.float32]
    hidden: Tensor | None = None  # [nodes, hidden]


class Scores(NamedTuple):
    logits: list[Tensor]  # for each row: [nodes, vocabulary]
    rows: list[Guesses]
    report: Report
    spoilt: list[int]  # the rows in which a NaN at one node may have reached the others

    def best(self, row: int, node: int) -> int:
        return self.rows[row].ids.item(node, 0)


Score = Callable[[Output], Scores]  # This is `score`, with the settings of one call.


def score(call: ModelCall, count: int, temperature: float, output: Output) -> Scores:
    """Find the `count` likeliest ids after each node, with the greedy pick first, in one transfer from the device."""
    logits = output.logits
    count, temperature = min(max(1, count), logits.shape[-1]), temperature or 1.0
    if found := rowwise.top(logits.contiguous(), count, temperature) if "top-k" in call.kernels else None:
        ids, chances = found
    else:
        best, shares = rowwise.top_reference(logits, count, temperature)
        packed = torch.stack((best.int(), shares.view(torch.int32))).cpu().numpy()
        ids, chances = packed[0].astype(np.int64), packed[1].view(np.float32)
    hidden, spans, spoilt = call.hidden_states(output), output.spans, []
    if np.isnan(chances).any():
        chances = np.nan_to_num(chances)
        # Our kernels skip what a mask hides. torch multiplies it by zero, which leaves a NaN as it is.
        if output.report.backend != Replay.name:
            spoilt = [row for row, span in enumerate(spans) if are_nan(logits[span]).any()]
    rows = [
        Guesses(ids[span], chances[span], None if hidden is None else hidden[row]) for row, span in enumerate(spans)
    ]
    return Scores([logits[span] for span in spans], rows, output.report, spoilt)
