"""The n-gram table of one text. It learns from tokens and from the model's guesses, and drafts trees."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anpd.draft import DraftTree
from anpd.jit import as_int, entry
from anpd.ngram.corpus import NO_TABLE
from anpd.ngram.counts import BREAK, COUNTED, Entries, claim, count, extend, find, key_of, slot_of
from anpd.ngram.cursor import CURSOR, advance, push
from anpd.ngram.evidence import ORDER, gather_for_tree
from anpd.ngram.guesses import KEYS, SPAN, USE, USES, as_entries, store
from anpd.ngram.index import LEVELS, LONGEST, MATCHES, Heads, Links, Tokens, index
from anpd.ngram.knowledge import Knowledge
from anpd.ngram.memory import Memory, corpus_of
from anpd.ngram.network import EVERY, UNITS, Network, Units, learn, rate
from anpd.ngram.scorer import CANDIDATES, EVIDENCE, likeliest

Ids = NDArray[np.int64]
_State = tuple[
    Entries, Entries, Entries, Heads, Links, Entries, Entries, Network, Entries, Entries, Entries, Entries, Units
]
_SEGMENT = 512  # tokens added between two checks that the counts have room


class NgramTable:
    """Holds a text, its index, its counts for contexts of up to ORDER tokens, and the model's earlier guesses.

    Adding a token takes constant time on average. Drafts can also copy from `source` and `prediction`. If there is a
    prediction, the first draft copies from its start. Tables that are given one `known` must have the same prompt,
    source and prediction.
    """

    def __init__(
        self,
        prompt: ArrayLike = (),
        source: ArrayLike = (),
        prediction: ArrayLike = (),
        memory: Memory | None = None,
        known: Knowledge | None = None,
    ) -> None:
        self._corpus = None if memory is None else corpus_of(memory)
        self._known = known = known or Knowledge()
        # A pass reaches the first table first. A later one would learn from a sibling's view of the very same tokens.
        self._learns, self._uses = not known.tables, np.zeros(USES, USE)
        self.weights, known.tables = known.weights, known.tables + 1
        # The text begins with SPAN breaks, so that reading a context never needs a bounds check.
        self._text, self._length, self._indexed = np.full(SPAN, BREAK, np.int32), SPAN, 0
        # Each node of a draft has a cursor and candidates. The first cursor stays at the end of the committed text.
        self._cursors, self.candidates = np.zeros(2, CURSOR), np.zeros(2, CANDIDATES)
        self._cursors["recent"] = BREAK
        self._matches, self.evidence = np.zeros(1, MATCHES), np.zeros(1, EVIDENCE)
        self._units = np.zeros((EVERY + 1, UNITS), np.float32)

        source, prediction, prompt = (np.asarray(ids, np.int64) for ids in (source, prediction, prompt))
        self._add(
            np.concatenate((source, [BREAK], prediction, [BREAK], prompt)), generated=False, counts=not known.used
        )
        self._prompt_start = self._length - len(prompt)
        if len(prediction):
            start = SPAN + len(source) + 1
            self._cursors[["position", "length", "anchor", "hit_rate"]] = start, 16, start, 1
            self._cursors["predicted"] = start, start + len(prediction)
        elif len(source):
            self._cursors["anchor"] = SPAN

    def extend(self, tokens: ArrayLike, learns: bool = True) -> None:
        """Append generated tokens. If `learns` is true, the network also learns from its chance for each of them."""
        self._add(np.array(tokens, np.int64), generated=True, learns=learns and self._learns)

    def recycle(self, tree: DraftTree, behind: int, ids: Ids, top: NDArray[np.float32], after: ArrayLike = ()) -> None:
        """Store the model's guesses at each node of `tree`: the tokens `ids`, and their probabilities `top`.

        The tree's root is the last token of a text made as follows: take this table's text, remove its last `behind`
        tokens, and append the provisional tokens `after`.
        """
        end, after = self._length - behind, np.asarray(after, np.int64)
        if not (ids.shape == top.shape and ids.shape[:-1] == (len(tree),) and SPAN < end <= self._length):
            raise ValueError(f"Guesses of shape {ids.shape} do not fit {len(tree)} nodes, {behind} tokens back.")
        (known := self._known).reserve_guesses(KEYS * len(tree))
        contexts = np.empty((len(tree), SPAN), np.int32)
        contexts[0] = np.concatenate((self._text[end - SPAN : end], after))[-SPAN:]
        ids, top = np.require(ids, np.int64, ["C", "W"]), np.require(top, np.float32, ["C", "W"])
        nodes = tree.tokens, tree.parents, tree.chances.copy()
        known.guessed += store(known.guesses, self._uses, contexts, end + len(after), *nodes, ids, top)

    def grow(self, budget: int, branching: bool = True, after: ArrayLike = ()) -> DraftTree:
        """Draft a tree of up to `budget` tokens, with the likeliest nodes first.

        The tree continues the text followed by the provisional tokens `after`, which are not added to the table.
        """
        if len(self._cursors) < budget + 2:
            self._cursors, self.candidates = np.resize(self._cursors, budget + 2), np.zeros(budget + 2, CANDIDATES)
        tokens, parents = np.empty((2, budget + 1), np.int64)
        path, best = np.empty((2, budget + 1), np.float32)
        text, after = self._text[: self._length], np.array(after, np.int64)
        size = _grow(*self._state(), text, after, tokens, parents, path, best, branching)
        return DraftTree(tokens[:size], parents[:size], path[:size])

    def followers(self, context: ArrayLike) -> tuple[dict[int, int], int]:
        """The commonest followers of `context` (up to ORDER tokens) with their counts, and the total count."""
        found = self._known.entries[_locate(self._known.entries, np.array(context, np.int64))]
        kept = zip(found["ids"].tolist(), found["weights"].tolist())
        return {token: int(times) for token, times in kept if times}, int(found["total"])

    def remember(self, retracted: int = 0) -> None:
        """Add the prompt, the answer and the model's guesses to the memory. No other call sees them before this.

        The last `retracted` tokens are left out, and so is every guess for their positions or later ones.
        """
        known, end = self._known, max(self._length - retracted, self._prompt_start)
        known.tables, known.horizon = known.tables - 1, min(known.horizon, end) if retracted else known.horizon
        if self._corpus is not None:
            guesses = known.guesses[: 0 if known.tables else None]  # Of tables that share them, the last adds them.
            kept = (guesses["guessed_for"] > 0) & (guesses["guessed_for"] < np.int64(known.horizon))
            self._corpus.learn(self._text[self._prompt_start : end], as_entries(guesses[kept]))

    def _state(self) -> _State:
        """The leading arguments of the compiled functions `_add` and `_grow`."""
        remembered = NO_TABLE if self._corpus is None else self._corpus.table
        scratch = self._cursors, self._matches, self.candidates, self.evidence, self._units
        known = self._known
        return known.entries, known.guesses, self._uses, self._heads, self._links, *remembered, self.weights, *scratch

    def _add(self, tokens: Ids, generated: bool, learns: bool = False, counts: bool = True) -> None:
        if self._length + len(tokens) > len(self._text):
            # The index is a ring buffer whose size is a power of two, so it is rebuilt when the text outgrows it.
            size = max(1 << (self._length + len(tokens)).bit_length(), 256)
            self._text, self._indexed = np.resize(self._text, size), 0
            self._heads, self._links = np.zeros((LEVELS, size), np.int32), np.zeros((size, LEVELS), np.int32)
        for start in range(0, len(tokens), _SEGMENT):
            segment = tokens[start : start + _SEGMENT]
            self._known.reserve_entries(2 * (ORDER + 1) * len(segment))
            text = self._text[: self._length + len(segment)]
            text[self._length :] = segment
            self._known.used += _add(*self._state(), text, self._indexed, self._length, generated, learns, counts)
            self._length = self._indexed = len(text)


@entry
def _add(
    entries: Entries, guesses: Entries, uses: Entries, heads: Heads, links: Links,
    buckets: Entries, remembered: Entries, weights: Network,
    cursors: Entries, matches: Entries, candidates: Entries, evidence: Entries, units: Units,
    text: Tokens, indexed: int, start: int, generated: bool, learns: bool, counts: bool,
) -> int:  # fmt: skip
    """Index text[start:], and count it if `counts`. Return how many free slots of `entries` that used."""
    used, cursor = 0, cursors[0]
    for at in range(start, len(text)):
        token = as_int(text[at])
        if learns:
            known = entries, guesses, uses, buckets, remembered
            gather_for_tree(*known, text[:at], cursor, as_int(0), candidates[0], evidence[0])
            learn(weights, units, candidates[0], evidence[0], token)
        if token != BREAK:
            uses[token & USES - 1].said += 1
            uses[token & USES - 1].said_at = at
        for order in range(ORDER + 1 if counts and token != BREAK else 0):
            key = key_of(as_int(COUNTED), cursor.recent, as_int(LONGEST), order)
            seen = find(entries, key)
            used += claim(seen, key)
            used += count(entries, seen, token)
        if generated or at == len(text) - 1:  # Within a prompt, only the last token needs a cursor.
            index(heads, links, text[: at + 1], indexed)
            indexed = at + 1
            advance(heads, links, text[:indexed], matches[0], cursor, token, cursor)
        else:
            push(cursor, token, cursor)
    return used


@entry
def _grow(
    entries: Entries, guesses: Entries, uses: Entries, heads: Heads, links: Links,
    buckets: Entries, remembered: Entries, weights: Network,
    cursors: Entries, matches: Entries, candidates: Entries, evidence: Entries, units: Units,
    text: Tokens, after: Ids, tokens: Ids, parents: Ids, path: NDArray[np.float32], best: NDArray[np.float32],
    branching: bool,
) -> int:  # fmt: skip
    """Grow the tree by always adding the likeliest missing node, and return the number of nodes.

    path[n] is the chance of the path to node n. best[n] is the same for the likeliest child that node n still lacks.
    """
    root = cursors[0]
    # Follow the provisional tokens with the spare last cursor, so that the first cursor stays at the committed text.
    for at in range(len(after)):
        advance(heads, links, text, matches[0], root, after[at], cursors[len(cursors) - 1])
        root = cursors[len(cursors) - 1]
    tokens[0], parents[0], path[0] = root.recent[LONGEST - 1], -1, 1
    for node in range(1, len(tokens)):
        parent = node - 1
        cursor = cursors[parent] if parent else root
        if parent:
            above = cursors[parents[parent]] if parents[parent] else root
            advance(heads, links, text, matches[0], above, tokens[parent], cursor)
        depth, ancestor = len(after), parent
        while ancestor:
            depth, ancestor = depth + 1, parents[ancestor]
        known = entries, guesses, uses, buckets, remembered
        gather_for_tree(*known, text, cursor, depth, candidates[parent], evidence[0])
        rate(weights, units, candidates[parent], evidence[0])
        best[parent] = path[parent] * candidates[parent].chances[likeliest(candidates[parent])]
        for other in range(node - 1 if branching else 0):
            if best[other] > best[parent]:
                parent = other
        if not best[parent] > 0:
            return node
        left = candidates[parent]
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
