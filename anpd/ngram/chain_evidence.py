"""Collect the candidates for a chain's next token, with the evidence for each as features for the scorer.

The evidence comes from every passage that the index finds, because an engine does not show the model's guesses and has
too many rows to keep counts for. It also comes from a memory, if there is one.
"""

import math

import numpy as np

from anpd.jit import as_int, inner
from anpd.ngram.corpus import ORDERS, recall
from anpd.ngram.counts import COUNTED, Entries, Record, extend
from anpd.ngram.index import LONG, LONGEST, MOST_MATCHES, NEAR, Tokens, follower
from anpd.ngram.scorer import candidate_for, clear, support

# A chain's features come in blocks. The length of a candidate's best match selects the block. Each block has 12
# features from the text, and then two from the memory for each length of context.
_BLOCK = 12 + 2 * len(ORDERS)
_LENGTHS = ("no match", *(f"match of {n}" for n in (0, 1, 2, 3, 4, 6, LONG, 16, LONGEST)))
CHAIN_SOURCES = {"bias": 1} | dict.fromkeys(_LENGTHS, _BLOCK)
_LOGS = np.log(np.arange(513).clip(1))

# For each candidate of a chain: how many matches propose it, which of those matches is longest, and the index of the
# first feature in its block.
TALLY = np.dtype([(name, np.int64, (MOST_MATCHES,)) for name in ("matches", "best", "block")])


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
