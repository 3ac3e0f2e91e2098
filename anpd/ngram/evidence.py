"""Collect the candidates for a node's children, with the evidence for each as features for the network.

The evidence comes from counts, from the model's guesses, from a cursor, and from a memory if there is one.
"""

import math

import numpy as np

from anpd.jit import as_int, inner
from anpd.ngram.corpus import ORDERS, recall
from anpd.ngram.counts import BREAK, COUNTED, FOLLOWERS, GUESSED, Entries, Record, extend, find, key_of
from anpd.ngram.cursor import is_near, is_predicted
from anpd.ngram.guesses import KEYS, NOVEL, PATTERNS, REMEMBERED, RIVALS, USES, key_for
from anpd.ngram.index import LONGEST, Tokens
from anpd.ngram.network import BIAS, EVERY
from anpd.ngram.scorer import candidate_for, clear, support

ORDER = 4  # the longest context that a tree counts; longer contexts are found by searching the text
_OF_COUNTS, _OF_GUESSES = 4, 5  # the features of one entry
ALIKE = 4  # The guesses after the runners-up among this many guesses for the last token are proposed too.
_LEAST_GUESS = 0.004  # Weaker guesses are not proposed.

# The number of features that each source of evidence has, in the order in which the weights are stored.
TREE_SOURCES = {
    "output": 1,
    "node": 3,
    "counts": (ORDER + 1) * _OF_COUNTS,
    "guesses": KEYS * _OF_GUESSES,
    "runners-up": 2 * _OF_GUESSES,
    "match": 2 * 9,
    "resume": 2 * 12,
    "use": 4,
    "remembered counts": len(ORDERS) * _OF_COUNTS,
    "remembered guesses": REMEMBERED * _OF_GUESSES,
}
_, _COUNTS, _GUESSES, _RUNNERS_UP, _MATCH, _RESUME, _USE, _OLD_COUNTS, _OLD_GUESSES, _ = np.cumsum(
    list(TREE_SOURCES.values())
).tolist()


@inner
def _propose(candidates: Record, evidence: Record, token: int, feature: int, value: float) -> None:
    if token >= 0:
        support(evidence, candidate_for(candidates, evidence, token), feature, value)


@inner
def _propose_counts(candidates: Record, evidence: Record, seen: Record, features: int) -> None:
    """Propose the counted followers in the entry `seen`. `features` is the index of this source's first feature."""
    if seen.total:
        support(evidence, as_int(EVERY), features, 1 / math.sqrt(seen.total))
    for rank in range(FOLLOWERS):
        times = seen.weights[rank]
        if not times > 0:
            break
        feature = features + 1 + (times > 1) + (times > 3)
        _propose(candidates, evidence, as_int(seen.ids[rank]), feature, math.sqrt(times / seen.total))


@inner
def _propose_guesses(candidates: Record, evidence: Record, seen: Record, features: int, scale: float) -> None:
    """Like `_propose_counts`, for an entry of the model's guesses. Their weights are multiplied by `scale`."""
    if seen.total:
        support(evidence, as_int(EVERY), features, 1 / math.sqrt(1.0 + seen.total))
        support(evidence, as_int(EVERY), features + 1, scale * seen.weights[0])
    for rank in range(len(seen.ids)):
        weight = scale * seen.weights[rank]
        if not weight > _LEAST_GUESS:
            break
        # The fourth root spreads small weights out as a logarithm would, and is quicker.
        feature = features + (2 if rank == 0 else 3 if seen.total < 0.9 else 4)
        _propose(candidates, evidence, as_int(seen.ids[rank]), feature, math.sqrt(math.sqrt(weight)))


@inner
def gather_for_tree(
    entries: Entries, guesses: Entries, uses: Entries, buckets: Entries, remembered: Entries,
    text: Tokens, cursor: Record, depth: int, candidates: Record, evidence: Record,
) -> None:  # fmt: skip
    """Fill `candidates` and `evidence` with the tokens that may follow the node that `cursor` belongs to.

    The node lies `depth` tokens past the end of `text`.
    """
    clear(candidates, evidence)
    recent, end, counted, every = cursor.recent, as_int(LONGEST), as_int(COUNTED), as_int(EVERY)
    support(evidence, every, as_int(BIAS), cursor.hit_rate)
    support(evidence, every, as_int(BIAS + 1), 1 / (1 + depth))
    support(evidence, every, as_int(BIAS + 2), 1 / math.sqrt(1.0 + 4 * uses[recent[end - 1] & USES - 1].wanted))

    for order in range(ORDER + 1):
        seen = find(entries, key_of(counted, recent, end, order))
        _propose_counts(candidates, evidence, seen, _COUNTS + order * _OF_COUNTS)

    # `lead` is the best guess of the longest context. `novel` says that no real token like the last has been scored.
    lead, novel = as_int(text[cursor.position] if cursor.position else BREAK), False
    for pattern in range(KEYS):
        key = extend(as_int(RIVALS), lead) if pattern == KEYS - 2 else as_int(NOVEL)
        seen = find(guesses, key_for(pattern, recent, end) if pattern < len(PATTERNS) else key)
        if pattern < KEYS - 1 or novel:
            _propose_guesses(candidates, evidence, seen, _GUESSES + pattern * _OF_GUESSES, 1.0)
        novel |= pattern == 0 and seen.total < 0.9
        if seen.total and pattern < REMEMBERED:
            lead = as_int(seen.ids[0])

    # The runners-up to the last token often come next instead. What follows them also tends to follow the last token.
    before = find(guesses, key_for(as_int(REMEMBERED - 1), recent, end - 1))
    _propose_guesses(candidates, evidence, before, as_int(_RUNNERS_UP), 1.0)
    for rank in range(ALIKE):
        if before.weights[rank] > 0 and before.ids[rank] != recent[end - 1]:
            seen = find(guesses, extend(as_int(GUESSED), as_int(before.ids[rank])))
            share = math.sqrt(np.float64(before.weights[rank]))
            _propose_guesses(candidates, evidence, seen, as_int(_RUNNERS_UP + _OF_GUESSES), share)

    for level in range(len(ORDERS) if len(buckets) else 0):
        old = recall(buckets, remembered, key_of(counted, recent, end, ORDERS[level]))
        _propose_counts(candidates, evidence, old, _OLD_COUNTS + level * _OF_COUNTS)
        if level < REMEMBERED:
            old = recall(buckets, remembered, key_for(level, recent, end))
            _propose_guesses(candidates, evidence, old, _OLD_GUESSES + level * _OF_GUESSES, 1.0)

    if cursor.position:
        features, token = _MATCH + 9 * is_predicted(cursor, cursor.position), as_int(text[cursor.position])
        length = math.log2(min(cursor.length, 128)) / 4
        # The place is 0 for a passage elsewhere, 1 for copying that resumed after a gap, and 2 for unbroken copying.
        place = 0 if not is_near(cursor, cursor.position) else 1 if cursor.gap else 2
        _propose(candidates, evidence, token, features + place, length)
        bucket = (cursor.length > 1) + (cursor.length > 3) + (cursor.length > 8) + (cursor.length > 15)
        _propose(candidates, evidence, token, features + 3 + bucket, cursor.hit_rate)
        support(evidence, every, features + 8, length)
    if cursor.anchor and 0 < cursor.gap <= 8:  # The copying may resume after an insertion or a replacement.
        for skipped in range(min(3, len(text) - cursor.anchor)):
            feature = _RESUME + skipped * 4 + min(cursor.gap, 4) - 1 + 12 * is_predicted(cursor, cursor.anchor)
            _propose(candidates, evidence, as_int(text[cursor.anchor + skipped]), feature, cursor.hit_rate)

    # Whatever the context, it matters how often and how lately a candidate was said, or guessed by the model.
    here = len(text) + depth
    for candidate in range(candidates.count):
        use = uses[candidates.ids[candidate] & USES - 1]
        if use.said:
            support(evidence, candidate, as_int(_USE), 2 / (1.0 + use.said))
            support(evidence, candidate, as_int(_USE + 1), 32 / (32 + here - use.said_at))
        if use.wanted_at:
            support(evidence, candidate, as_int(_USE + 2), 1 / (1.0 + use.wanted))
            support(evidence, candidate, as_int(_USE + 3), 1 / math.sqrt(1 + max(here - use.wanted_at, 0)))
