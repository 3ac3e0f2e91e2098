"""A hash table from a context to its followers: the tokens that came next in a text, or that the model guessed.

Memory files hold these keys, so the hash function and its seeds must not change.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from anpd.jit import as_int, entry, inner

FOLLOWERS = 8  # followers kept for each context, strongest first
BREAK = -1  # a token that separates two texts, and is never drafted
# Each sort of entry has its own seed for the hash. COUNTED entries hold counts from the text, and GUESSED entries the
# model's guesses.
COUNTED, GUESSED = 11, 23

ENTRY = np.dtype(
    [
        ("key", np.int64),  # a hash of the context; 0 marks a free slot
        ("total", np.int64),  # how often the context was seen
        ("ids", np.int32, (FOLLOWERS,)),
        ("weights", np.float32, (FOLLOWERS,)),  # counts, or the model's mean probabilities; 0 if unused
    ],
    align=True,
)

Entries: TypeAlias = NDArray[Any]
Record: TypeAlias = Any


@inner
def extend(key: int, token: int) -> int:
    """From the key of a context, compute the key of that context with `token` added in front."""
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
    """Map `key` to an index below `size`, which need not be a power of two."""
    return (key >> 32 & 0x7FFFFFFF) * size >> 31


@inner
def slot_of(entries: Entries, key: int) -> int:
    slot = home_of(key, len(entries))
    while entries[slot].key != key and entries[slot].key != 0:
        slot = slot + 1 if slot + 1 < len(entries) else 0
    return slot


@inner
def find(entries: Entries, key: int) -> Record:
    """The entry for `key`. If there is none, the free entry where it would go, whose total is 0."""
    return entries[slot_of(entries, key)]


@inner
def claim(found: Record, key: int) -> int:
    """Assign the entry that `find` returned to `key`. Return 1 if that used a free slot, and 0 if not."""
    used = found.key == 0
    found.key = key
    return int(used)


@inner
def rank_of(found: Record, token: int) -> int:
    """The rank of `token` among the followers. If it is absent, the first unused rank, or FOLLOWERS if all are used."""
    rank = 0
    while rank < FOLLOWERS and found.weights[rank] > 0 and found.ids[rank] != token:
        rank += 1
    return rank


@inner
def promote(found: Record, rank: int, token: int, weight: float) -> None:
    """Write `token` at `rank`, and move it ahead of every follower whose weight is not higher."""
    while rank and found.weights[rank - 1] <= weight:
        found.ids[rank], found.weights[rank] = found.ids[rank - 1], found.weights[rank - 1]
        rank -= 1
    found.ids[rank], found.weights[rank] = token, weight


@inner
def count(entries: Entries, found: Record, token: int) -> int:
    """Add one to the exact count of `token` in the entry `found`. Return how many free slots that used."""
    found.total += 1
    rank = rank_of(found, token)
    if rank < FOLLOWERS:
        promote(found, rank, token, found.weights[rank] + 1.0)
        return 0
    # An entry lists only its strongest followers. Each other follower is counted in a separate entry, and moves into
    # the list when its count reaches that of the weakest listed follower.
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
def mix(found: Record, token: int, weight: float) -> None:
    """Add `weight` to a follower. In a full list, a new token replaces the weakest follower if it weighs more."""
    rank = rank_of(found, token)
    if rank < FOLLOWERS and weight > 0:
        promote(found, rank, token, found.weights[rank] + weight)
    elif weight > found.weights[FOLLOWERS - 1]:
        promote(found, as_int(FOLLOWERS - 1), token, weight)


@inner
def copy_entry(found: Record, to: Record) -> None:
    to.key, to.total = found.key, found.total
    for rank in range(FOLLOWERS):
        to.ids[rank], to.weights[rank] = found.ids[rank], found.weights[rank]


@entry
def rehash(old: Entries, new: Entries) -> None:
    for slot in range(len(old)):
        if old[slot].key:
            copy_entry(old[slot], find(new, old[slot].key))
