"""Gather the candidates for the next token, and give each a chance of being right.

Each source that proposes a token adds `weights[feature] @ (1, value)` to its score. A softmax over the
scores, with 0 for "none of these", gives the chances. The weights start from `priors.json` and go on
learning from every committed token.
"""

import json
import math
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from anpd.jit import as_bool, as_int, inner
from anpd.ngram.archive import ORDERS, recall
from anpd.ngram.entries import FOLLOWERS, Entries, Record, find
from anpd.ngram.places import BREAK, COUNTED, GUESSED, ORDER, SKIPPED, Text, is_near, is_predicted, key_of

GUESS_ORDER = 3
# How many features each source has. The first is added to every candidate.
SOURCES = {
    "bias": 1,
    "counts": (ORDER + 1) * 6,
    "guesses": (GUESS_ORDER + 2) * 8,
    "match": 2 * 27,
    "resume": 2 * 12,
    "remembered counts": len(ORDERS) * 6,
    "remembered guesses": GUESS_ORDER * 8,
}
_COUNTS, _GUESSES, _MATCH, _RESUME, _OLD_COUNTS, _OLD_GUESSES, _END = np.cumsum(list(SOURCES.values())).tolist()
MOST = (ORDER + 2 * GUESS_ORDER + len(ORDERS) + 4) * FOLLOWERS  # pieces of evidence, and so candidates
_RATE, _BIAS_RATE = 0.02, 0.08

CANDIDATES = np.dtype([("count", np.int64), ("ids", np.int32, (MOST,)), ("chances", np.float32, (MOST,))], align=True)
EVIDENCE = np.dtype(
    [
        ("count", np.int64),
        ("candidate", np.int32, (MOST,)),
        ("feature", np.int32, (MOST,)),
        ("value", np.float32, (MOST,)),
        ("index", np.int16, (256,)),  # a small hash table from token to 1 + its candidate
    ],
    align=True,
)

Weights: TypeAlias = NDArray[np.float32]  # [features, 2]

PRIORS_FILE = Path(__file__).with_name("priors.json")
# A memory repeats much of what the text says, so the same evidence weighs otherwise beside it.
PRIORS = {
    name: np.array([pair for source in SOURCES for pair in weights[source]], np.float32).reshape(_END, 2)
    for name, weights in json.loads(PRIORS_FILE.read_text(encoding="utf-8")).items()
}


@inner
def _propose(found: Record, evidence: Record, token: int, feature: int, value: float) -> None:
    if token < 0:
        return
    slot = token & 255
    while evidence.index[slot] and found.ids[evidence.index[slot] - 1] != token:
        slot = slot + 1 & 255
    if not evidence.index[slot]:
        found.ids[found.count] = token
        found.count += 1
        evidence.index[slot] = found.count
    at = evidence.count
    evidence.candidate[at], evidence.feature[at], evidence.value[at] = (
        evidence.index[slot] - 1,
        feature,
        value,
    )
    evidence.count += 1


@inner
def _propose_counts(found: Record, evidence: Record, seen: Record, features: int, longest: bool) -> bool:
    """Returns whether a shorter context would still be the longest that is known."""
    for rank in range(FOLLOWERS):
        times = seen.weights[rank]
        if times > 0:
            feature = features + longest * 3 + (times > 1) + (times > 3)
            _propose(found, evidence, as_int(seen.ids[rank]), feature, math.sqrt(times / seen.total))
    return longest and not seen.total


@inner
def _propose_guesses(found: Record, evidence: Record, seen: Record, features: int, longest: bool, but: int) -> bool:
    for rank in range(FOLLOWERS):
        if seen.weights[rank] > 0 and seen.ids[rank] != but:
            feature = features + longest * 4 + (seen.total > 1) * 2 + (rank == 0)
            _propose(found, evidence, as_int(seen.ids[rank]), feature, math.sqrt(np.float64(seen.weights[rank])))
    return longest and not seen.total


@inner
def gather(
    entries: Entries, text: Text, buckets: Entries, archived: Entries, weights: Weights,
    place: Record, found: Record, evidence: Record,
) -> None:  # fmt: skip
    """Fill `found` with the candidates at `place`, and `evidence` with the reasons."""
    found.count = evidence.count = found.chances[0] = 0
    for slot in range(256):
        evidence.index[slot] = 0
    counted, guessed, zero, nothing = as_int(COUNTED), as_int(GUESSED), as_int(0), as_int(BREAK)

    longest = as_bool(True)
    for order in range(ORDER, -1, -1):
        seen = find(entries, key_of(place, counted, zero, order))
        longest = _propose_counts(found, evidence, seen, _COUNTS + order * 6, longest)

    longest = as_bool(True)
    for source in range(GUESS_ORDER + 2):
        key, but = key_of(place, guessed, zero, GUESS_ORDER - source), nothing
        if source == GUESS_ORDER:  # what followed some other last token here, such as a rejected sibling
            key = key_of(place, as_int(SKIPPED), as_int(1), as_int(2))
        elif source > GUESS_ORDER:  # what nearly came instead of the last token, and often comes next
            key, but = key_of(place, guessed, as_int(1), as_int(GUESS_ORDER)), as_int(place.recent[0])
        longest = _propose_guesses(found, evidence, find(entries, key), _GUESSES + source * 8, longest, but)

    if len(buckets):
        longest = as_bool(True)
        for index in range(len(ORDERS) - 1, -1, -1):
            seen = recall(buckets, archived, key_of(place, counted, zero, ORDERS[index]))
            longest = _propose_counts(found, evidence, seen, _OLD_COUNTS + index * 6, longest)
        longest = as_bool(True)
        for source in range(GUESS_ORDER):
            seen = recall(buckets, archived, key_of(place, guessed, zero, GUESS_ORDER - source))
            longest = _propose_guesses(found, evidence, seen, _OLD_GUESSES + source * 8, longest, nothing)

    if place.cursor:
        n = place.length
        bucket = min(n, 4) - 1 + (n > 5) + (n > 8) + (n > 15) + (n > 31) + (n > 63)
        bucket += 9 * is_predicted(place, place.cursor)
        kind = 0 if not is_near(place, place.cursor) else 1 if place.gap else 2
        _propose(found, evidence, as_int(text[place.cursor, 0]), _MATCH + bucket * 3 + kind, place.trust)
    if place.anchor and 0 < place.gap <= 8:  # The copying may resume after an insertion or a replacement.
        for skipped in range(min(3, len(text) - place.anchor)):
            feature = _RESUME + skipped * 4 + min(place.gap, 4) - 1 + 12 * is_predicted(place, place.anchor)
            _propose(found, evidence, as_int(text[place.anchor + skipped, 0]), feature, place.trust)

    for candidate in range(found.count):
        found.chances[candidate] = weights[0, 0]
    for at in range(evidence.count):
        feature = evidence.feature[at]
        found.chances[evidence.candidate[at]] += weights[feature, 0] + weights[feature, 1] * evidence.value[at]
    total = np.float32(1)
    for candidate in range(found.count):
        found.chances[candidate] = math.exp(min(found.chances[candidate], np.float32(60)))
        total += found.chances[candidate]
    for candidate in range(found.count):
        found.chances[candidate] /= total


@inner
def likeliest(found: Record) -> int:
    best, chance = 0, found.chances[0]
    for candidate in range(1, found.count):
        if found.chances[candidate] > chance:
            best, chance = candidate, found.chances[candidate]
    return best


@inner
def correct(weights: Weights, found: Record, evidence: Record, token: int) -> None:
    """One step down the gradient of the log loss, now that `token` turned out to be next."""
    for at in range(evidence.count):
        candidate, feature = evidence.candidate[at], evidence.feature[at]
        error = _RATE * ((found.ids[candidate] == token) - found.chances[candidate])
        weights[feature, 0] += error
        weights[feature, 1] += error * evidence.value[at]
    for candidate in range(found.count):
        weights[0, 0] += _BIAS_RATE * ((found.ids[candidate] == token) - found.chances[candidate])
