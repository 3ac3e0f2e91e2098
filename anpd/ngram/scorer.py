"""Give each candidate for the next token its chance of being right, for trees and for chains.

A candidate comes with pieces of evidence, each of which is a feature and a value. Each piece adds `weights[feature] @
(1, value)` to the candidate's score. Feature 0 is a bias that every candidate gets. A softmax over the scores gives the
chances; it includes a score of 0 for "none of the candidates".
"""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from anpd.jit import as_int, inner
from anpd.ngram.counts import Record

_MOST_CANDIDATES, _MOST_PIECES = 160, 640  # These exceed the most that the module `evidence` can propose.
_RATE, _BIAS_RATE = 0.02, 0.08

CANDIDATES = np.dtype(
    [("count", np.int64), ("ids", np.int32, (_MOST_CANDIDATES,)), ("chances", np.float32, (_MOST_CANDIDATES,))],
    align=True,
)
EVIDENCE = np.dtype(
    [
        ("count", np.int64),
        ("lookup", np.uint8, (256,)),  # a hash table from a token to its candidate's index plus 1
        ("candidate", np.int32, (_MOST_PIECES,)),
        ("feature", np.int32, (_MOST_PIECES,)),
        ("value", np.float32, (_MOST_PIECES,)),
    ],
    align=True,
)

Weights: TypeAlias = NDArray[np.float32]  # [features, 2]


@inner
def clear(candidates: Record, evidence: Record) -> None:
    candidates.count = evidence.count = candidates.chances[0] = 0
    for slot in range(256):
        evidence.lookup[slot] = 0


@inner
def candidate_for(candidates: Record, evidence: Record, token: int) -> int:
    """Return the index of the candidate for `token`, adding the candidate if it is new."""
    slot = token & 255
    while evidence.lookup[slot] and candidates.ids[evidence.lookup[slot] - 1] != token:
        slot = slot + 1 & 255
    if not evidence.lookup[slot]:
        candidates.ids[candidates.count] = token
        candidates.count += 1
        evidence.lookup[slot] = candidates.count
    return as_int(evidence.lookup[slot]) - 1


@inner
def support(evidence: Record, candidate: int, feature: int, value: float) -> None:
    """Record one piece of evidence for `candidate`."""
    at = evidence.count
    evidence.candidate[at], evidence.feature[at], evidence.value[at] = candidate, feature, value
    evidence.count += 1


@inner
def score(weights: Weights, candidates: Record, evidence: Record) -> None:
    """Fill in the candidates' chances."""
    for candidate in range(candidates.count):
        candidates.chances[candidate] = weights[0, 0]
    for at in range(evidence.count):
        feature = evidence.feature[at]
        candidates.chances[evidence.candidate[at]] += weights[feature, 0] + weights[feature, 1] * evidence.value[at]
    total = np.float32(1)
    for candidate in range(candidates.count):
        candidates.chances[candidate] = math.exp(min(candidates.chances[candidate], np.float32(60)))
        total += candidates.chances[candidate]
    for candidate in range(candidates.count):
        candidates.chances[candidate] /= total


@inner
def likeliest(candidates: Record) -> int:
    """The index of the likeliest candidate; the first wins a tie. With no candidates it is 0, whose chance is 0."""
    best, chance = 0, candidates.chances[0]
    for candidate in range(1, candidates.count):
        if candidates.chances[candidate] > chance:
            best, chance = candidate, candidates.chances[candidate]
    return best


@inner
def learn(weights: Weights, candidates: Record, evidence: Record, token: int) -> None:
    """Update `weights` by one step of gradient descent on the log loss, given that `token` came next."""
    for at in range(evidence.count):
        candidate, feature = evidence.candidate[at], evidence.feature[at]
        error = _RATE * ((candidates.ids[candidate] == token) - candidates.chances[candidate])
        weights[feature, 0] += error
        weights[feature, 1] += error * evidence.value[at]
    for candidate in range(candidates.count):
        weights[0, 0] += _BIAS_RATE * ((candidates.ids[candidate] == token) - candidates.chances[candidate])
