"""A hash table from a context to the tokens that tend to follow it: counted in a text, or guessed by the model.

Memory files hold these keys, so the hash and its seeds must not change.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from anpd.jit import as_int, entry, inner

FOLLOWERS = 8  # kept for each context, strongest first
BREAK = -1  # stands between texts, and is never drafted
# The seeds of the keys keep three kinds of entry apart: counts, guesses, and guesses whatever the last token was.
COUNTED, GUESSED, SKIPPED = 11, 23, 37

ENTRY = np.dtype(
    [
        ("key", np.int64),  # a hash of the context; 0 marks a free slot
        ("total", np.int32),  # how often the context was seen
        ("guessed_for", np.int32),  # the furthest position that a guess here was made for; 0 unless GUESSED
        ("ids", np.int32, (FOLLOWERS,)),
        ("weights", np.float32, (FOLLOWERS,)),  # counts, or the model's mean probabilities; 0 if unused
    ],
    align=True,
)

Entries: TypeAlias = NDArray[Any]
Record: TypeAlias = Any


@inner
def extend(key: int, token: int) -> int:
    """The key of a context that reaches one token further back."""
    mixed = (key + token * 2) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ (mixed >> 31 & 0x1FFFFFFFF)) * 0x5851F42D4C957F2D
    return mixed | 1


@inner
def key_of(seed: int, tokens: NDArray[np.int32], end: int, order: int) -> int:
    """The key of tokens[end - order : end]."""
    for back in range(order):
        seed = extend(seed, as_int(tokens[end - 1 - back]))
    return seed


@inner
def home_of(key: int, size: int) -> int:
    """Where a key belongs in a table of any size."""
    return (key >> 32 & 0x7FFFFFFF) * size >> 31


@inner
def slot_of(entries: Entries, key: int) -> int:
    slot = home_of(key, len(entries))
    while entries[slot].key != key and entries[slot].key != 0:
        slot = slot + 1 if slot + 1 < len(entries) else 0
    return slot


@inner
def find(entries: Entries, key: int) -> Record:
    """The entry for `key`, or else the free one, with a total of 0, where it would go."""
    return entries[slot_of(entries, key)]


@inner
def claim(found: Record, key: int) -> int:
    """Make what `find` returned the entry for `key`. Returns how many free slots that used."""
    used = found.key == 0
    found.key = key
    return int(used)


@inner
def rank_of(found: Record, token: int) -> int:
    """Where `token` stands among the followers, or else the first unused rank, or else FOLLOWERS."""
    rank = 0
    while rank < FOLLOWERS and found.weights[rank] > 0 and found.ids[rank] != token:
        rank += 1
    return rank


@inner
def promote(found: Record, rank: int, token: int, weight: float) -> None:
    """Put `token` at `rank` and let it rise. Among equals the latest leads."""
    while rank and found.weights[rank - 1] <= weight:
        found.ids[rank], found.weights[rank] = found.ids[rank - 1], found.weights[rank - 1]
        rank -= 1
    found.ids[rank], found.weights[rank] = token, weight


@inner
def count(entries: Entries, found: Record, token: int) -> int:
    """Count one follower, exactly. Returns how many free slots that used."""
    found.total += 1
    rank = rank_of(found, token)
    if rank < FOLLOWERS:
        promote(found, rank, token, found.weights[rank] + 1.0)
        return 0
    # Followers outside the strongest few wait in entries of their own, until they overtake the weakest.
    key = extend(~found.key, token)
    waiting = find(entries, key)
    used = claim(waiting, key)
    waiting.total += 1
    if waiting.total >= found.weights[FOLLOWERS - 1]:
        key = extend(~found.key, as_int(found.ids[FOLLOWERS - 1]))
        displaced = find(entries, key)
        used += claim(displaced, key)
        displaced.total = found.weights[FOLLOWERS - 1]
        promote(found, as_int(FOLLOWERS - 1), token, np.float64(waiting.total))
    return used


@inner
def blend(found: Record, ids: NDArray[np.int64], chances: NDArray[np.float32], node: int) -> None:
    """Mix the model's guesses at `node` into a running mean that favours the latest."""
    found.total += 1
    share = max(1 / found.total, 0.25)
    for rank in range(FOLLOWERS):
        found.weights[rank] *= 1 - share
    for guess in range(ids.shape[1]):
        mix(found, ids[node, guess], share * chances[node, guess])


@inner
def mix(found: Record, token: int, weight: float) -> None:
    rank = rank_of(found, token)
    if rank < FOLLOWERS and weight > 0:
        promote(found, rank, token, found.weights[rank] + weight)
    elif weight > found.weights[FOLLOWERS - 1]:
        promote(found, as_int(FOLLOWERS - 1), token, weight)


@inner
def copy_entry(found: Record, to: Record) -> None:
    to.key, to.total, to.guessed_for = found.key, found.total, found.guessed_for
    for rank in range(FOLLOWERS):
        to.ids[rank], to.weights[rank] = found.ids[rank], found.weights[rank]


@entry
def rehash(old: Entries, new: Entries) -> None:
    for slot in range(len(old)):
        if old[slot].key:
            copy_entry(old[slot], find(new, old[slot].key))
