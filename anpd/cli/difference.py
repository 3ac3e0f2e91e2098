"""Find where an answer first differs from plain decoding's, and how close plain decoding was to the other choice."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Difference(NamedTuple):
    token: int  # the index of the first new token that differs
    # How far apart the two tokens were in plain decoding's logits. It is None if one answer had ended there, or if the
    # token is not in plain decoding's vocabulary.
    gap: float | None


def first_difference(rows: list[list[int]], plain_rows: list[list[int]], logits: Sequence[Tensor]) -> Difference | None:
    """Compare new tokens, row by row. `logits` holds one [rows, vocabulary] for each step of plain decoding."""
    for row, (ours, theirs) in enumerate(zip(rows, plain_rows)):
        if ours != theirs:
            shorter = min(len(ours), len(theirs))
            at = next((i for i, (a, b) in enumerate(zip(ours, theirs)) if a != b), shorter)
            if at == shorter or ours[at] >= logits[at].shape[-1]:
                return Difference(at, None)
            return Difference(at, abs(float(logits[at][row, theirs[at]] - logits[at][row, ours[at]])))
    return None
