"""Choose a chain's next token among the followers of its matches, and say how likely it is to be right.

A candidate's score is linear in its traits, with one set of weights for each length of its best match. A
softmax over the scores, with 0 for "none of these", gives the chances. The weights never change, since
what one request taught them would show in the drafts of the next.
"""

import json
import math
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from anpd.jit import as_int, inner
from anpd.ngram.archive import ORDERS, recall
from anpd.ngram.entries import Entries, Record, extend
from anpd.ngram.matches import LONG, LONGEST, MOST, NEAR, Tokens, follower
from anpd.ngram.places import COUNTED

TRAITS = 12
RECALLED = 2 * len(ORDERS)  # traits that come from a memory: two for each of its orders
_ASKED = 2  # followers taken from each of a memory's contexts
_LOGS = np.log(np.arange(513).clip(1)).astype(np.float32)
_CANDIDATES = MOST + _ASKED * len(ORDERS)

VOTES = np.dtype(
    [
        ("count", np.int64),
        ("ids", np.int32, (_CANDIDATES,)),
        ("votes", np.int32, (_CANDIDATES,)),
        ("best", np.int32, (_CANDIDATES,)),  # its longest match
        ("kind", np.int32, (_CANDIDATES,)),  # its row of the weights; 0 if only the memory proposes it
        ("traits", np.float32, (_CANDIDATES, TRAITS + RECALLED)),
    ],
    align=True,
)

Weights: TypeAlias = NDArray[np.float32]  # [kinds, TRAITS + RECALLED]

WEIGHTS_FILE = Path(__file__).with_name("votes.json")
WEIGHTS = np.array(json.loads(WEIGHTS_FILE.read_text(encoding="utf-8")), np.float32)


@inner
def _candidate(votes: Record, token: int) -> int:
    for candidate in range(votes.count):
        if votes.ids[candidate] == token:
            return candidate
    new = votes.count
    votes.ids[new], votes.votes[new], votes.kind[new] = token, 0, 0
    for trait in range(TRAITS + RECALLED):
        votes.traits[new, trait] = trait == 0
    votes.count += 1
    return new


@inner
def poll_text(text: Tokens, tail: Tokens, end: int, found: Record, votes: Record) -> None:
    votes.count = 0
    here, lead = len(text) + end - LONGEST, -1
    for match in range(found.count):
        position, length = as_int(found.positions[match]), found.lengths[match]
        candidate = _candidate(votes, follower(text, tail, position))
        if not votes.votes[candidate] or length > found.lengths[votes.best[candidate]]:
            votes.best[candidate] = match
        votes.votes[candidate] += 1
        if lead < 0 and length == found.longest:
            lead = candidate
        if found.anchor and 0 <= position - found.anchor <= NEAR:
            votes.traits[candidate, 1] = 1
            votes.traits[candidate, 2] += position - found.anchor == here - found.departure
            votes.traits[candidate, 3] += position == found.anchor
    crowd = _LOGS[found.count + 1]
    for candidate in range(votes.count):
        match = votes.best[candidate]
        n = found.lengths[match]
        votes.kind[candidate] = 1 + min(n, 4) + (n >= 6) + (n >= LONG) + (n >= 16) + (n >= LONGEST)
        votes.traits[candidate, 4] = candidate == lead
        votes.traits[candidate, 5] = min(found.longest - n, 4) / 4
        votes.traits[candidate, 6] = math.sqrt(votes.votes[candidate] - 1)
        votes.traits[candidate, 7] = votes.votes[candidate] / found.count
        votes.traits[candidate, 8] = crowd
        votes.traits[candidate, 9] = found.agreement[match] / 4
        # Capped, so that a long text does not take the weights far from where they were fitted.
        votes.traits[candidate, 10] = _LOGS[min(here - found.positions[match], len(_LOGS) - 1)] / 4
        votes.traits[candidate, 11] = found.anchor > 0


@inner
def poll_memory(buckets: Entries, archived: Entries, tail: Tokens, end: int, votes: Record) -> None:
    key, back = as_int(COUNTED), 0
    for level in range(len(ORDERS)):
        while back < ORDERS[level]:
            back += 1
            key = extend(key, as_int(tail[end - back]))
        seen = recall(buckets, archived, key)
        if not seen.total:
            return
        for rank in range(_ASKED):
            times = seen.weights[rank]
            if times > 0:
                candidate = _candidate(votes, as_int(seen.ids[rank]))
                votes.traits[candidate, TRAITS + 2 * level] = min(times / seen.total, 1)
                votes.traits[candidate, TRAITS + 2 * level + 1] = math.log(min(times, 16) + 1)


@inner
def elect(weights: Weights, votes: Record, traits: int) -> tuple[int, float]:
    """The likeliest token and its chance, by the first `traits` traits. With no candidate, -1."""
    token, best, total = as_int(-1), 0.0, 1.0
    for candidate in range(votes.count):
        score = np.float32(0)
        for trait in range(traits):
            score += weights[votes.kind[candidate], trait] * votes.traits[candidate, trait]
        odds = math.exp(score)
        total += odds
        if odds > best:
            token, best = as_int(votes.ids[candidate]), odds
    return token, best / total
