"""What a pass says about every node: its logits, and on the host its top guesses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anpd.kernels import rowwise
from anpd.model.call import ModelCall


class Guesses(NamedTuple):
    """What the model would say after each of one row's nodes, best first."""

    ids: NDArray[np.int64]  # [nodes, guesses]
    chances: NDArray[np.float32]
    hidden: Tensor | None = None  # [nodes, hidden]


@dataclass(slots=True)
class Scores:
    logits: Tensor  # [rows, width, vocabulary]
    rows: list[Guesses]
    seconds: float | None = None  # None if the pass did work that later ones will not

    def best(self, row: int, node: int) -> int:
        return self.rows[row].ids.item(node, 0)


Score = Callable[[Tensor], Scores]  # `score`, with the settings of one call


def score(call: ModelCall, count: int, temperature: float, logits: Tensor) -> Scores:
    """The `count` likeliest ids after each node, led by the greedy pick, and their chances, in one transfer."""
    count, temperature = min(max(1, count), logits.shape[-1]), temperature or 1.0
    if found := rowwise.top(logits.contiguous(), count, temperature) if "top-k" in call.kernels else None:
        ids, chances = found
    else:
        best, shares = rowwise.top_reference(logits, count, temperature)
        packed = torch.stack((best.int(), shares.nan_to_num().view(torch.int32))).cpu().numpy()
        ids, chances = packed[0].astype(np.int64), packed[1].view(np.float32)
    hidden = call.hidden_states(logits.shape[1])
    rows = [Guesses(ids[row], chances[row], None if hidden is None else hidden[row]) for row in range(len(ids))]
    return Scores(logits, rows)
