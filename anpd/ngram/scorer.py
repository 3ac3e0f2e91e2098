"""Give each candidate for the next token its chance of being right, for trees and for chains.

A candidate is proposed with pieces of evidence, each a feature and a value. Every piece adds
`weights[feature] @ (1, value)` to the candidate's score, and feature 0 is a bias that all of them get.
A softmax over the scores, with 0 for "none of these", gives the chances.
"""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from anpd.jit import as_int, inner
from anpd.ngram.counts import Record

_MOST_CANDIDATES, _MOST_PIECES = 160, 640  # more than `evidence` can propose
_RATE, _BIAS_RATE = 0.02, 0.08

CANDIDATES = np.dtype(
    [("count", np.int64), ("ids", np.int32, (_MOST_CANDIDATES,)), ("chances", np.float32, (_MOST_CANDIDATES,))],
    align=True,
)
EVIDENCE = np.dtype(
    [
        ("count", np.int64),
        ("lookup", np.uint8, (256,)),  # a small hash table from a token to 1 + its candidate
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
    """The number of the candidate that holds `token`, which is added if it is new."""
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
    """The first of the likeliest candidates. If there are none, 0, whose chance is then 0."""
    best, chance = 0, candidates.chances[0]
    for candidate in range(1, candidates.count):
        if candidates.chances[candidate] > chance:
            best, chance = candidate, candidates.chances[candidate]
    return best


@inner
def learn(weights: Weights, candidates: Record, evidence: Record, token: int) -> None:
    """One step down the gradient of the log loss, now that `token` turned out to be next."""
    for at in range(evidence.count):
        candidate, feature = evidence.candidate[at], evidence.feature[at]
        error = _RATE * ((candidates.ids[candidate] == token) - candidates.chances[candidate])
        weights[feature, 0] += error
        weights[feature, 1] += error * evidence.value[at]
    for candidate in range(candidates.count):
        weights[0, 0] += _BIAS_RATE * ((candidates.ids[candidate] == token) - candidates.chances[candidate])
