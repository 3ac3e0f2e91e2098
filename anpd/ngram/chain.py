"""Draft one chain for each of many texts in one call, which is what an inference engine needs.

Each text has a slot, which holds its index between calls. Engines do not say which text is which, so a text finds its
slot by comparing tokens. An index depends only on its text, and not on the steps in which the text arrived, so keeping
an index saves time and changes no draft. The scorer does not learn here, since one request would then influence the
drafts of the next.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anpd.jit import as_int, entry, inner
from anpd.ngram.chain_evidence import TALLY, gather_for_chain
from anpd.ngram.corpus import NO_TABLE
from anpd.ngram.counts import Entries
from anpd.ngram.index import (
    ENOUGH,
    LEVELS,
    LONG,
    LONGEST,
    MATCHES,
    NEAR,
    Heads,
    Links,
    Tokens,
    begin,
    index,
    narrow,
    prefetch,
    search,
    search_near,
)
from anpd.ngram.memory import Memory, corpus_of
from anpd.ngram.scorer import CANDIDATES, EVIDENCE, PRIORS, Weights, likeliest, score

REACH = 1 << 15  # An index covers at most this many of a text's last tokens, so that its links fit in 16 bits.
# A text that stayed in its row is recognised by its last CHECKED tokens. Any other text is compared in full.
CHECKED = 256
_SLOT = np.dtype([("length", np.int64), ("step", np.int64), ("row", np.int64)])  # recorded at the slot's last use


class Chains:
    """Drafts up to `draft_tokens` tokens for each of up to `rows` texts. No text and draft exceed `max_length`.

    A chain ends before the chance that all of it is right falls below `least_chance`. `memory` is read and never
    changed.
    """

    def __init__(
        self,
        rows: int,
        max_length: int,
        draft_tokens: int,
        least_chance: float,
        vocabulary_size: int = 2**31,
        memory: Memory | None = None,
    ) -> None:
        if isinstance(least_chance, bool) or not isinstance(least_chance, int | float) or not 0 <= least_chance <= 1:
            raise ValueError(f"anpd's least_chance is {least_chance!r}. Give a number from 0 to 1, such as 0.1.")
        reach = min(1 << max(max_length - 1, 63).bit_length(), REACH)
        self._max_length, self._vocabulary_size, self._least_chance = max_length, vocabulary_size, float(least_chance)
        self._corpus = None if memory is None else corpus_of(memory)
        self._step = 1
        self._slots = np.zeros(rows, _SLOT)
        self._slot_of = np.zeros(rows, np.int64)
        # a ring buffer of each slot's text, used only to recognise the text
        self._copies = np.zeros((rows, reach), np.int32)
        self._heads = np.zeros((rows, LEVELS, reach // 2), np.int32)
        self._links = np.zeros((rows, reach, LEVELS), np.int16)
        self._tail = np.zeros(LONGEST + draft_tokens, np.int32)
        self._matches, self._tally = np.zeros(1, MATCHES), np.zeros(1, TALLY)
        self.candidates, self.evidence = np.zeros(1, CANDIDATES), np.zeros(1, EVIDENCE)
        # The rows' drafts lie one after another, which is the quickest layout to turn into lists.
        self._drafts = np.zeros(rows * draft_tokens, np.int32)
        self._ends = np.zeros(rows + 1, np.int64)
        self.draft(np.zeros((0, 0), np.int32), [])  # Compile now, so that the first request does not wait.

    def draft(self, tokens: Tokens, lengths: ArrayLike) -> list[list[int]]:
        """Return a chain to follow each tokens[row, :lengths[row]]. A row of length 0 gets an empty chain."""
        tokens, lengths = np.require(tokens, np.int32, ["C", "W"]), np.array(lengths, np.int64)
        rows = len(lengths)
        if tokens.ndim != 2 or rows > min(len(tokens), len(self._slots)) or lengths.max(initial=0) > tokens.shape[1]:
            raise ValueError(
                f"{rows} texts of up to {lengths.max(initial=0)} tokens do not fit a buffer shaped {tokens.shape} "
                f"and a drafter for {len(self._slots)}. Make the drafter from the settings of the engine that calls it."
            )
        self._step += 1
        buckets, remembered = NO_TABLE if self._corpus is None else self._corpus.table
        stride = len(self._tail) - LONGEST + 1
        _assign(tokens, lengths, self._slots, self._slot_of, self._copies, self._step, stride)
        _draft(
            tokens, lengths, self._slots, self._slot_of, self._copies, self._heads, self._links,
            buckets, remembered, PRIORS["chain"],
            self._tail, self._matches, self._tally, self.candidates, self.evidence,
            self._max_length, self._vocabulary_size, self._least_chance, self._drafts, self._ends,
        )  # fmt: skip
        ends = self._ends[: rows + 1].tolist()
        drafts = self._drafts[: ends[-1]].tolist()
        return [drafts[start:end] for start, end in pairwise(ends)]

    def recheck(self, row: int) -> None:
        """Make the next call compare this row's text in full, even if it ends like the row's previous text."""
        self._slots["row"][self._slot_of[row]] = -1


@inner
def _continues(text: Tokens, copy: Tokens, known: int, checked: int, stride: int) -> bool:
    """Whether `text` extends the `known` tokens in `copy` by at most `stride`. Only the last `checked` are compared."""
    if not (known and 0 <= len(text) - known <= stride):
        return False
    end, start = known, max(known - min(checked, len(copy)), 0)
    while end > start:  # Compare in blocks that never wrap around the ring's end, so that the inner loop is vectorised.
        block = max(end - 1 & -min(256, len(copy)), start)
        ours, theirs, differ = text[block:end], copy[block & len(copy) - 1 :], False
        for at in range(len(ours)):
            differ |= ours[at] != theirs[at]
        if differ:
            return False
        end = block
    return True


@entry
def _assign(
    tokens: Tokens, lengths: NDArray[np.int64], slots: Entries, slot_of: NDArray[np.int64], copies: Tokens,
    step: int, stride: int,
) -> None:  # fmt: skip
    """Give each text the slot that holds its index. A text with no slot gets the least recently used one, emptied."""
    for row in range(len(lengths)):
        text, slot = tokens[row, : max(lengths[row], 0)], slot_of[row]
        stayed = slots[slot].row == row and slots[slot].step == step - 1
        if stayed and _continues(text, copies[slot], slots[slot].length, as_int(CHECKED), stride):
            slots[slot].step = step
        else:
            slot_of[row] = -1
    for row in range(len(lengths)):
        for slot in range(len(slots) if slot_of[row] < 0 and lengths[row] > 0 else 0):
            text = tokens[row, : lengths[row]]
            if slots[slot].step < step and _continues(text, copies[slot], slots[slot].length, len(text), stride):
                slot_of[row], slots[slot].row, slots[slot].step = slot, row, step
                break
    for row in range(len(lengths)):
        if slot_of[row] < 0 and lengths[row] > 0:
            oldest = 0
            for slot in range(len(slots)):
                if slots[slot].step < slots[oldest].step:
                    oldest = slot
            slot_of[row], slots[oldest].row, slots[oldest].step, slots[oldest].length = oldest, row, step, 0


@entry
def _draft(
    tokens: Tokens, lengths: NDArray[np.int64], slots: Entries, slot_of: NDArray[np.int64],
    copies: Tokens, all_heads: Heads, all_links: Links, buckets: Entries, remembered: Entries, weights: Weights,
    tail: Tokens, matches: Entries, tally: Entries, candidates: Entries, evidence: Entries,
    max_length: int, vocabulary_size: int, least_chance: float, drafts: Tokens, ends: NDArray[np.int64],
) -> None:  # fmt: skip
    found, proposed = matches[0], candidates[0]
    for row in range(len(lengths)):
        ends[row + 1] = ends[row]
        if lengths[row] <= 0:
            continue
        text, slot = tokens[row, : lengths[row]], slot_of[row]
        heads, links, copy, known = all_heads[slot], all_links[slot], copies[slot], slots[slot].length
        for level in range(0 if known else len(heads)):
            for bucket in range(heads.shape[1]):
                heads[level, bucket] = 0
        # The result is stored only so that the compiler cannot remove the reads.
        tail[0] = prefetch(heads, links, text, known)
        index(heads, links, text, known)
        for at in range(max(known, len(text) - len(copy)), len(text)):
            copy[at & len(copy) - 1] = text[at]
        slots[slot].length = len(text)

        for back in range(1, LONGEST + 1):
            tail[LONGEST - back] = text[len(text) - back] if back <= len(text) else -1
        begin(links, text, found)
        chance = 1.0
        for end in range(LONGEST, min(len(tail), LONGEST + max_length - len(text))):
            if found.longest < ENOUGH:
                search(heads, links, text, tail, end, as_int(1), found)
                if found.longest < LONG:
                    gap = len(text) + end - LONGEST - found.departure
                    search_near(text, tail, end, found.anchor, as_int(NEAR), gap if gap <= 4 else 0, found)
            gather_for_chain(text, tail, end, buckets, remembered, found, tally[0], proposed, evidence[0])
            score(weights, proposed, evidence[0])
            best = likeliest(proposed)
            token, chance = as_int(proposed.ids[best]), chance * proposed.chances[best]
            if not proposed.count or chance < least_chance or not 0 <= token < vocabulary_size:
                break
            tail[end] = drafts[ends[row + 1]] = token
            ends[row + 1] += 1
            narrow(text, tail, token, found)
