"""The candidates for the next token, and the linear score that gives a chain's candidates their chances.

A candidate comes with pieces of evidence, each of which is a feature and a value. Each piece adds `weights[feature] @
(1, value)` to the candidate's score. Feature 0 is a bias that every candidate gets. A softmax over the scores gives the
chances; it includes a score of 0 for "none of the candidates". A tree's candidates are scored by `network`.
"""

import json
import math
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from anpd.jit import as_int, inner
from anpd.ngram.counts import Record

MOST_CANDIDATES, _MOST_PIECES = 336, 1800  # These exceed the most that the module `evidence` can propose.
_SLOTS = 512

CANDIDATES = np.dtype(
    [("count", np.int64), ("ids", np.int32, (MOST_CANDIDATES,)), ("chances", np.float32, (MOST_CANDIDATES,))],
    align=True,
)
EVIDENCE = np.dtype(
    [
        ("count", np.int64),
        ("lookup", np.uint16, (_SLOTS,)),  # a hash table from a token to its candidate's index plus 1
        ("candidate", np.int32, (_MOST_PIECES,)),
        ("feature", np.int32, (_MOST_PIECES,)),
        ("value", np.float32, (_MOST_PIECES,)),
    ],
    align=True,
)

Weights: TypeAlias = NDArray[np.float32]  # [features, 2]

PRIORS_FILE = Path(__file__).with_name("priors.json")
PRIORS = {
    name: np.array([feature for source in sources.values() for feature in source], np.float32)
    for name, sources in json.loads(PRIORS_FILE.read_text(encoding="utf-8")).items()
}


@inner
def clear(candidates: Record, evidence: Record) -> None:
    candidates.count = evidence.count = candidates.chances[0] = 0
    for slot in range(_SLOTS):
        evidence.lookup[slot] = 0


@inner
def candidate_for(candidates: Record, evidence: Record, token: int) -> int:
    """Return the index of the candidate for `token`, adding the candidate if it is new."""
    slot = token & _SLOTS - 1
    while evidence.lookup[slot] and candidates.ids[evidence.lookup[slot] - 1] != token:
        slot = slot + 1 & _SLOTS - 1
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
    normalise(candidates)


@inner
def normalise(candidates: Record) -> None:
    """Turn the scores in `candidates.chances` into chances."""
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
