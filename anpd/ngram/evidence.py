"""Collect the candidates for the next token, with the evidence for each as features for the scorer.

A tree's evidence comes from counts, from the model's guesses and from a cursor. A chain's evidence comes from every
passage that the index finds, because an engine does not show the model's guesses and has too many rows to keep counts
for. Both also use a memory, if there is one.
"""

import json
import math
from pathlib import Path

import numpy as np

from anpd.jit import as_bool, as_int, inner
from anpd.ngram.corpus import ORDERS, recall
from anpd.ngram.counts import BREAK, COUNTED, FOLLOWERS, GUESSED, SKIPPED, Entries, Record, extend, find, key_of
from anpd.ngram.cursor import is_near, is_predicted
from anpd.ngram.index import LONG, LONGEST, MOST_MATCHES, NEAR, Tokens, follower
from anpd.ngram.scorer import candidate_for, clear, support

ORDER = 4  # the longest context that a tree counts; longer contexts are found by searching the text
GUESS_ORDER = 3  # the longest context that guesses are kept for

# The number of features that each source of evidence has, in the order in which the weights are stored.
TREE_SOURCES = {
    "bias": 1,
    "counts": (ORDER + 1) * 6,
    "guesses": (GUESS_ORDER + 2) * 8,
    "match": 2 * 27,
    "resume": 2 * 12,
    "remembered counts": len(ORDERS) * 6,
    "remembered guesses": GUESS_ORDER * 8,
}
_COUNTS, _GUESSES, _MATCH, _RESUME, _OLD_COUNTS, _OLD_GUESSES, _ = np.cumsum(list(TREE_SOURCES.values())).tolist()

# A chain's features come in blocks. The length of a candidate's best match selects the block. Each block has 12
# features from the text, and then two from the memory for each length of context.
_BLOCK = 12 + 2 * len(ORDERS)
_LENGTHS = ("no match", *(f"match of {n}" for n in (0, 1, 2, 3, 4, 6, LONG, 16, LONGEST)))
CHAIN_SOURCES = {"bias": 1} | dict.fromkeys(_LENGTHS, _BLOCK)
_LOGS = np.log(np.arange(513).clip(1))

# For each candidate of a chain: how many matches propose it, which of those matches is longest, and the index of the
# first feature in its block.
TALLY = np.dtype([(name, np.int64, (MOST_MATCHES,)) for name in ("matches", "best", "block")])

PRIORS_FILE = Path(__file__).with_name("priors.json")
# A memory repeats much of the evidence in the text, so a tree with a memory has its own set of weights.
PRIORS = {
    name: np.array([pair for source in sources.values() for pair in source], np.float32)
    for name, sources in json.loads(PRIORS_FILE.read_text(encoding="utf-8")).items()
}


@inner
def _propose(candidates: Record, evidence: Record, token: int, feature: int, value: float) -> None:
    if token >= 0:
        support(evidence, candidate_for(candidates, evidence, token), feature, value)


@inner
def _propose_counts(candidates: Record, evidence: Record, seen: Record, features: int, longest: bool) -> bool:
    """Propose the counted followers in the entry `seen`. `features` is the index of this source's first feature.

    `longest` is true if no longer context has been seen. The result is `longest` for the next shorter context.
    """
    for rank in range(FOLLOWERS):
        times = seen.weights[rank]
        if times > 0:
            feature = features + longest * 3 + (times > 1) + (times > 3)
            _propose(candidates, evidence, as_int(seen.ids[rank]), feature, math.sqrt(times / seen.total))
    return longest and not seen.total


@inner
def _propose_guesses(
    candidates: Record, evidence: Record, seen: Record, features: int, longest: bool, excluded: int
) -> bool:
    """Like `_propose_counts`, for an entry of the model's guesses. The token `excluded` is not proposed."""
    for rank in range(FOLLOWERS):
        if seen.weights[rank] > 0 and seen.ids[rank] != excluded:
            feature = features + longest * 4 + (seen.total > 1) * 2 + (rank == 0)
            _propose(candidates, evidence, as_int(seen.ids[rank]), feature, math.sqrt(np.float64(seen.weights[rank])))
    return longest and not seen.total


@inner
def gather_for_tree(
    entries: Entries, text: Tokens, buckets: Entries, remembered: Entries,
    cursor: Record, candidates: Record, evidence: Record,
) -> None:  # fmt: skip
    """Fill `candidates` and `evidence` with the tokens that may follow the node that `cursor` belongs to."""
    clear(candidates, evidence)
    recent, end = cursor.recent, as_int(LONGEST)
    counted, guessed, nothing = as_int(COUNTED), as_int(GUESSED), as_int(BREAK)

    longest = as_bool(True)
    for order in range(ORDER, -1, -1):
        seen = find(entries, key_of(counted, recent, end, order))
        longest = _propose_counts(candidates, evidence, seen, _COUNTS + order * 6, longest)

    longest = as_bool(True)
    for source in range(GUESS_ORDER + 2):
        key, excluded = key_of(guessed, recent, end, GUESS_ORDER - source), nothing
        if source == GUESS_ORDER:  # Use the guesses made after another last token, such as a rejected sibling.
            key = key_of(as_int(SKIPPED), recent, end - 1, as_int(GUESS_ORDER - 1))
        elif source > GUESS_ORDER:  # Use the runners-up to the last token, which often come next instead.
            key, excluded = key_of(guessed, recent, end - 1, as_int(GUESS_ORDER)), as_int(recent[end - 1])
        longest = _propose_guesses(candidates, evidence, find(entries, key), _GUESSES + source * 8, longest, excluded)

    if len(buckets):
        longest = as_bool(True)
        for level in range(len(ORDERS) - 1, -1, -1):
            seen = recall(buckets, remembered, key_of(counted, recent, end, ORDERS[level]))
            longest = _propose_counts(candidates, evidence, seen, _OLD_COUNTS + level * 6, longest)
        longest = as_bool(True)
        for source in range(GUESS_ORDER):
            seen = recall(buckets, remembered, key_of(guessed, recent, end, GUESS_ORDER - source))
            longest = _propose_guesses(candidates, evidence, seen, _OLD_GUESSES + source * 8, longest, nothing)

    if cursor.position:
        n = cursor.length
        bucket = min(n, 4) - 1 + (n > 5) + (n > 8) + (n > 15) + (n > 31) + (n > 63)
        bucket += 9 * is_predicted(cursor, cursor.position)
        # The place is 0 for a passage elsewhere, 1 for copying that resumed after a gap, and 2 for unbroken copying.
        place = 0 if not is_near(cursor, cursor.position) else 1 if cursor.gap else 2
        _propose(candidates, evidence, as_int(text[cursor.position]), _MATCH + bucket * 3 + place, cursor.hit_rate)
    if cursor.anchor and 0 < cursor.gap <= 8:  # The copying may resume after an insertion or a replacement.
        for skipped in range(min(3, len(text) - cursor.anchor)):
            feature = _RESUME + skipped * 4 + min(cursor.gap, 4) - 1 + 12 * is_predicted(cursor, cursor.anchor)
            _propose(candidates, evidence, as_int(text[cursor.anchor + skipped]), feature, cursor.hit_rate)


@inner
def gather_for_chain(
    text: Tokens, tail: Tokens, end: int, buckets: Entries, remembered: Entries,
    matches: Record, tally: Record, candidates: Record, evidence: Record,
) -> None:  # fmt: skip
    """Fill `candidates` and `evidence` with the tokens that may follow tail[:end].

    These are the token after each match, and the memory's two commonest followers for each length of context.
    """
    clear(candidates, evidence)
    here, lead, in_text = len(text) + end - LONGEST, -1, 0
    for match in range(matches.count):
        candidate = candidate_for(candidates, evidence, follower(text, tail, as_int(matches.positions[match])))
        if candidate == in_text:  # This match is the first to propose the candidate.
            tally.matches[candidate], tally.best[candidate], in_text = 0, match, in_text + 1
        tally.matches[candidate] += 1
        if matches.lengths[match] > matches.lengths[tally.best[candidate]]:
            tally.best[candidate] = match
        if lead < 0 and matches.lengths[match] == matches.longest:
            lead = candidate

    for candidate in range(in_text):
        best, times = tally.best[candidate], tally.matches[candidate]
        n = matches.lengths[best]
        block = 1 + _BLOCK * (1 + min(n, 4) + (n >= 6) + (n >= LONG) + (n >= 16) + (n >= LONGEST))
        # Would this candidate resume the copying near the anchor? If so, was the edit a replacement or an insertion?
        near, replaced, inserted = False, 0.0, 0.0
        for match in range(matches.count if matches.anchor else 0):
            skipped = matches.positions[match] - matches.anchor
            if 0 <= skipped <= NEAR and follower(text, tail, matches.anchor + skipped) == candidates.ids[candidate]:
                near = True
                replaced += skipped == here - matches.departure
                inserted += skipped == 0
        # The distance is capped, so that a long text gives no values far outside those that the weights were fitted on.
        distance = min(here - matches.positions[best], len(_LOGS) - 1)
        tally.block[candidate] = block
        support(evidence, candidate, block, 1.0)
        if near:
            support(evidence, candidate, block + 1, 1.0)
            support(evidence, candidate, block + 2, replaced)
            support(evidence, candidate, block + 3, inserted)
        support(evidence, candidate, block + 4, 1.0 * (candidate == lead))
        support(evidence, candidate, block + 5, min(matches.longest - n, 4) / 4)
        support(evidence, candidate, block + 6, math.sqrt(times - 1))
        support(evidence, candidate, block + 7, times / matches.count)
        support(evidence, candidate, block + 8, _LOGS[matches.count + 1])
        support(evidence, candidate, block + 9, matches.agreement[best] / 4)
        support(evidence, candidate, block + 10, _LOGS[distance] / 4)
        support(evidence, candidate, block + 11, 1.0 * (matches.anchor > 0))

    key, back = as_int(COUNTED), 0
    for level in range(len(ORDERS) if len(buckets) else 0):
        while back < ORDERS[level]:
            back += 1
            key = extend(key, as_int(tail[end - back]))
        seen = recall(buckets, remembered, key)
        if not seen.total:
            return
        for rank in range(2):
            times, known = seen.weights[rank], candidates.count
            if times > 0:
                candidate = candidate_for(candidates, evidence, as_int(seen.ids[rank]))
                block = tally.block[candidate] if candidate < in_text else 1
                if candidate == known:
                    support(evidence, candidate, block, 1.0)
                support(evidence, candidate, block + 12 + 2 * level, min(times / seen.total, 1.0))
                support(evidence, candidate, block + 13 + 2 * level, math.log(min(times, 16) + 1))
