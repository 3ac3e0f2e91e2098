"""Two questions about a pass's logits: how many fit in memory, and whether they are NaN."""

from typing import Any

from torch import Tensor

from anpd.model import compat

_LEAST = 32 << 20  # Logits may always take this many bytes,
_SHARE = 1 / 16  # and otherwise this share of the weights' bytes.


def widest(model: Any, rows: int, wanted: int) -> int:
    """The most nodes for each row, from 2 to `wanted`, whose logits are within the budget.

    With many rows and a large vocabulary, the logits outweigh everything else that a pass allocates.
    """
    column = rows * (compat.vocabulary_of(model) or 1) * model.dtype.itemsize
    if column * wanted <= _LEAST:
        return wanted
    weights = sum(weight.numel() * weight.element_size() for weight in model.parameters())
    return max(2, min(wanted, int(max(_LEAST, _SHARE * weights) // column)))


def are_nan(logits: Tensor) -> Tensor:
    """For each token, whether its hidden state was NaN. A bad row in the output layer spoils only a few logits."""
    return 2 * logits.isnan().sum(-1) > logits.shape[-1]
