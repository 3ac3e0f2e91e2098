"""What the model guessed at the nodes that it has scored in one call, kept under several contexts of each node.

A wide tree needs candidates even where the text repeats nothing, so most of these contexts are looser than n-grams.
"""

import math

import numpy as np
from numpy.typing import NDArray

from anpd.jit import as_int, entry, inner
from anpd.ngram.counts import ENTRY, FOLLOWERS, GUESSED, Entries, Record, claim, extend, find, slot_of

GUESSES = 16  # guesses that are read at each node, and kept for each context
# Each pattern says which of the last SPAN tokens form a context. Its lowest bit stands for the last token, so 0b110 is
# the two tokens before the last. A node shares that context with its siblings.
PATTERNS, SPAN = (0b001, 0b011, 0b111, 0b110, 0b010, 0b101), 3
REMEMBERED = 3  # A memory keeps the guesses for this many of the first patterns.
# Two more contexts are not made of the last tokens. NOVEL is the key for nodes whose token had no guesses yet. RIVALS
# is the seed of a key made from the model's first guess, so its entry tells which tokens compete with that guess.
NOVEL, RIVALS = 1 << 40 | 1, 2 << 40 | 1
KEYS = len(PATTERNS) + 2  # the most entries that one node changes

GUESS = np.dtype(
    [
        ("key", np.int64),  # a hash of the context; 0 marks a free slot
        ("total", np.float32),  # the sum of the weights of the nodes that had this context
        ("guessed_for", np.int32),  # the last position guessed here; 0 unless a memory may keep the entry
        ("ids", np.int32, (GUESSES,)),
        ("weights", np.float32, (GUESSES,)),  # the model's mean probabilities, highest first; 0 if unused
    ],
    align=True,
)

USES = 1 << 13  # Tokens whose ids differ by a multiple of this share a record of their use.
USE = np.dtype(
    [
        ("said_at", np.int32),  # the token's last position in the text; 0 for none
        ("wanted_at", np.int32),  # the last position for which the model guessed the token; 0 for none
        ("said", np.float32),  # how often the text holds the token
        ("wanted", np.float32),  # the sum of the model's probabilities for the token, each times its node's weight
    ],
    align=True,
)

_LEAST_WEIGHT = 0.1  # the weight of a node whose token the model did not guess, below a parent of weight 1
_HORIZON, _NOVEL_HORIZON = 6.0, 64.0  # In a running mean, the past weighs at most as much as this many real tokens.
_WANTED = 0.02  # A guess sets `wanted_at` if its probability, times its node's weight, is above this.


@inner
def key_for(pattern: int, tokens: NDArray[np.int32], end: int) -> int:
    """The key of the context that PATTERNS[pattern] picks from tokens[:end]."""
    key = as_int(GUESSED) if pattern < REMEMBERED else pattern << 44 | 1
    for back in range(SPAN):
        if PATTERNS[pattern] >> back & 1:
            key = extend(key, as_int(tokens[end - 1 - back]))
    return key


@inner
def _blend(found: Record, ids: NDArray[np.int64], top: NDArray[np.float32], node: int, share: float) -> None:
    """Mix the guesses at `node` into the entry's running mean, of which they become the given `share`."""
    for rank in range(GUESSES):
        found.weights[rank] *= 1 - share
    for guess in range(min(ids.shape[1], GUESSES)):
        # A token that the entry does not hold competes for the last rank.
        token, weight, rank = ids[node, guess], share * top[node, guess], guess
        if share < 1:
            rank = 0
            while rank < GUESSES - 1 and found.ids[rank] != token:
                rank += 1
            weight += found.weights[rank] * (found.ids[rank] == token)
        if weight > found.weights[rank]:
            while rank and found.weights[rank - 1] < weight:
                found.ids[rank], found.weights[rank] = found.ids[rank - 1], found.weights[rank - 1]
                rank -= 1
            found.ids[rank], found.weights[rank] = token, weight


@entry
def store(
    guesses: Entries, uses: Entries, contexts: NDArray[np.int32], end: int,
    tokens: NDArray[np.int64], parents: NDArray[np.int64], weights: NDArray[np.float32],
    ids: NDArray[np.int64], top: NDArray[np.float32],
) -> int:  # fmt: skip
    """Store the guesses at each node of a tree, and return how many free slots of `guesses` that used.

    `contexts` has a row for each node's last SPAN tokens, and the caller fills in the root's. `end` is the position
    after the root. `weights` holds the nodes' chances, and is overwritten.
    """
    used = 0
    for node in range(len(tokens) if ids.shape[1] else 0):
        position, above = end, node
        while above:
            position, above = position + 1, parents[above]
        if node:
            # Guesses after a token that the model would never say tell little about real text, so they weigh less.
            parent, liked = parents[node], _LEAST_WEIGHT**2
            for guess in range(ids.shape[1]):
                if ids[parent, guess] == tokens[node] and top[parent, guess] > liked * top[parent, 0]:
                    liked = top[parent, guess] / top[parent, 0]
            weights[node] = max(math.sqrt(liked * weights[parent]), weights[node])
            for at in range(SPAN):
                contexts[node, at] = contexts[parent, at + 1] if at + 1 < SPAN else tokens[node]
        weight, novel = weights[node] if node else 1.0, False
        for pattern in range(KEYS):
            key, horizon = extend(as_int(RIVALS), ids[node, 0]), _HORIZON
            if pattern < len(PATTERNS):
                key = key_for(pattern, contexts[node], as_int(SPAN))
            elif pattern == KEYS - 1:
                if not novel:
                    break
                key, horizon = as_int(NOVEL), _NOVEL_HORIZON
            found = find(guesses, key)
            novel |= pattern == 0 and found.key == 0
            used += claim(found, key)
            if pattern < REMEMBERED:
                found.guessed_for = max(found.guessed_for, position)
            _blend(found, ids, top, node, weight / (weight + min(found.total, horizon)))
            found.total += weight
        for guess in range(ids.shape[1]):
            use = uses[ids[node, guess] & USES - 1]
            use.wanted += weight * top[node, guess]
            if weight * top[node, guess] > _WANTED:
                use.wanted_at = position
    return used


@entry
def rehash_guesses(old: Entries, new: Entries) -> None:
    for slot in range(len(old)):
        if old[slot].key:
            new[slot_of(new, old[slot].key)] = old[slot]


def as_entries(guesses: Entries) -> Entries:
    """Cut guesses down to the form in which a memory holds them."""
    entries = np.zeros(len(guesses), ENTRY)
    entries["key"] = guesses["key"]
    entries["ids"], entries["weights"] = guesses["ids"][:, :FOLLOWERS], guesses["weights"][:, :FOLLOWERS]
    return entries
