"""The n-gram table of one text: take in tokens and the model's guesses, give out drafts."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anpd.draft import DraftTree
from anpd.jit import as_int, entry
from anpd.ngram.archive import Archive
from anpd.ngram.chances import CANDIDATES, EVIDENCE, GUESS_ORDER, PRIORS, Weights, correct, gather, likeliest
from anpd.ngram.entries import ENTRY, Entries, blend, claim, count, extend, find, rehash, slot_of
from anpd.ngram.memory import Memory
from anpd.ngram.places import (
    BREAK,
    COUNTED,
    GUESSED,
    ORDER,
    PLACE,
    RECENT,
    SKIPPED,
    Text,
    advance,
    key_of,
    push,
)

Ids = NDArray[np.int64]
_NO_MEMORY = Archive.empty(0)
_STRETCH = 512  # tokens taken in between two checks that the table has room


class NgramTable:
    """Counts for contexts of up to ORDER tokens, recycled guesses and the text itself. O(1) a token.

    Drafts can copy from `source` and `prediction`, and begin at the start of `prediction`.
    """

    def __init__(
        self,
        prompt: ArrayLike = (),
        source: ArrayLike = (),
        prediction: ArrayLike = (),
        memory: Memory | None = None,
    ) -> None:
        self._memory = memory
        self.weights = PRIORS["alone" if memory is None else "with memory"].copy()
        self._entries = np.zeros(4096, ENTRY)
        self._used = 0
        self._text = np.full((256, 1 + ORDER), BREAK, np.int32)
        self._length = RECENT
        # One of each for every node of a draft. The first is the end of the committed text.
        self._places, self._found = np.zeros(1, PLACE), np.zeros(1, CANDIDATES)
        self._places["recent"] = BREAK
        self._evidence = np.zeros(1, EVIDENCE)

        source, prediction, prompt = (np.asarray(ids, np.int64) for ids in (source, prediction, prompt))
        self._add(np.concatenate((source, [BREAK], prediction, [BREAK], prompt)), generated=False)
        self._prompt_start = self._length - len(prompt)
        if len(prediction):
            start = RECENT + len(source) + 1
            self._places[["cursor", "length", "anchor", "trust"]] = start, RECENT, start, 1
            self._places["predicted"] = start, start + len(prediction)
        elif len(source):
            self._places["anchor"] = RECENT

    def extend(self, tokens: ArrayLike) -> None:
        """Take in generated tokens, and learn from how well each was foreseen."""
        self._add(np.array(tokens, np.int64), generated=True)

    def recycle(self, tree: DraftTree, behind: int, ids: Ids, top: NDArray[np.float32]) -> None:
        """Keep the model's guesses at each node of a tree whose root stands `behind` the text's last token."""
        root = self._length - 1 - behind
        if not (ids.shape == top.shape and ids.shape[:-1] == (len(tree),) and RECENT <= root < self._length):
            raise ValueError(f"Guesses of shape {ids.shape} do not fit {len(tree)} nodes, {behind} tokens back.")
        self._reserve(len(tree) * (GUESS_ORDER + 1))
        ids, top = np.ascontiguousarray(ids, np.int64), np.ascontiguousarray(top, np.float32)
        self._used += _recycle(self._entries, self._text, root, tree.tokens, tree.parents, ids, top)

    def grow(self, budget: int, branching: bool = True) -> DraftTree:
        """The `budget` likeliest continuations, likeliest first."""
        if len(self._places) <= budget:
            self._places, self._found = np.resize(self._places, budget + 1), np.zeros(budget + 1, CANDIDATES)
        tokens, parents = np.empty((2, budget + 1), np.int64)
        path, best = np.empty((2, budget + 1), np.float32)
        size = _grow(*self._state(), tokens, parents, path, best, branching)
        return DraftTree(tokens[:size], parents[:size], path[:size])

    def followers(self, context: ArrayLike) -> tuple[dict[int, int], int]:
        """The commonest followers of up to ORDER tokens, commonest first, and the count of all followers."""
        found = self._entries[_locate(self._entries, np.array(context, np.int64))]
        kept = zip(found["ids"].tolist(), found["weights"].tolist())
        return {token: int(times) for token, times in kept if times}, int(found["total"])

    def remember(self) -> None:
        """Hand the prompt, the answer and the model's guesses to the memory. Until now they were ours alone."""
        if self._memory is not None:
            guesses = self._entries[self._entries["last"] < 0]
            self._memory._take(self._text[self._prompt_start : self._length, 0].astype(np.int64), guesses)

    def _state(self) -> tuple[Entries, Text, Entries, Entries, Weights, Entries, Entries, Entries]:
        remembered = _NO_MEMORY if self._memory is None else self._memory._archive
        return self._entries, self._text, *remembered, self.weights, self._places, self._found, self._evidence

    def _add(self, tokens: Ids, generated: bool) -> None:
        if self._length + len(tokens) >= len(self._text):
            more = np.full((self._length + len(tokens), 1 + ORDER), BREAK, np.int32)
            self._text = np.concatenate((self._text, more))
        for start in range(0, len(tokens), _STRETCH):
            stretch = tokens[start : start + _STRETCH]
            self._reserve(2 * (ORDER + 1) * len(stretch))
            self._used += _add(*self._state(), stretch, self._length, generated)
            self._length += len(stretch)

    def _reserve(self, slots: int) -> None:
        if self._used + slots > 0.7 * len(self._entries):
            larger = np.zeros(3 * (self._used + slots), ENTRY)
            rehash(self._entries, larger)
            self._entries = larger


@entry
def _add(
    entries: Entries, text: Text, buckets: Entries, archived: Entries, weights: Weights,
    places: Entries, found: Entries, evidence: Entries,
    tokens: Ids, position: int, generated: bool,
) -> int:  # fmt: skip
    used, place = 0, places[0]
    for at in range(len(tokens)):
        token = tokens[at]
        if generated:
            gather(entries, text, buckets, archived, weights, place, found[0], evidence[0])
            correct(weights, found[0], evidence[0], token)
        text[position + at, 0] = token
        for order in range(ORDER + 1 if token != BREAK else 0):
            key = key_of(place, as_int(COUNTED), as_int(0), order)
            seen = find(entries, key)
            used += claim(seen, key)
            used += count(entries, seen, token)
            if order:
                text[position + at, order], seen.last = seen.last, position + at
        if generated or at == len(tokens) - 1:
            advance(entries, text, place, token, place)
        else:
            push(place, token, place)
    return used


@entry
def _recycle(
    entries: Entries, text: Text, root: int, tokens: Ids, parents: Ids, ids: Ids, top: NDArray[np.float32]
) -> int:
    used = 0
    for node in range(len(tokens)):
        guessed, skipped, above = as_int(GUESSED), as_int(SKIPPED), node
        for back in range(GUESS_ORDER + 1):
            if back < GUESS_ORDER:
                token = tokens[above] if above > 0 else as_int(text[root + above, 0])
                above = parents[above] if above > 0 else above - 1
                guessed = extend(guessed, token)
                skipped = extend(skipped, token) if back else skipped
            key = guessed if back < GUESS_ORDER else skipped
            seen = find(entries, key)
            used += claim(seen, key)
            seen.last = -(back < GUESS_ORDER)
            blend(seen, ids, top, node)
    return used


@entry
def _grow(
    entries: Entries, text: Text, buckets: Entries, archived: Entries, weights: Weights,
    places: Entries, found: Entries, evidence: Entries,
    tokens: Ids, parents: Ids, path: NDArray[np.float32], best: NDArray[np.float32], branching: bool,
) -> int:  # fmt: skip
    """Best first. best[n] is the chance of the path to the likeliest child that node n still lacks."""
    tokens[0], parents[0], path[0] = places[0].recent[0], -1, 1
    for node in range(1, len(tokens)):
        parent = node - 1
        if parent:
            advance(entries, text, places[parents[parent]], tokens[parent], places[parent])
        gather(entries, text, buckets, archived, weights, places[parent], found[parent], evidence[0])
        best[parent] = path[parent] * found[parent].chances[likeliest(found[parent])]
        for other in range(node - 1 if branching else 0):
            if best[other] > best[parent]:
                parent = other
        if not best[parent] > 0:
            return node
        left = found[parent]
        taken = likeliest(left)
        tokens[node], parents[node], path[node] = left.ids[taken], parent, best[parent]
        left.chances[taken] = 0
        best[parent] = path[parent] * left.chances[likeliest(left)]
    return len(tokens)


@entry
def _locate(entries: Entries, context: Ids) -> int:
    key = as_int(COUNTED)
    for back in range(len(context)):
        key = extend(key, context[len(context) - 1 - back])
    return slot_of(entries, key)
