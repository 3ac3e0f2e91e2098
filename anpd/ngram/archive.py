"""The table behind a memory: like a call's, but bounded, and with no text in it.

A key has one bucket of a few slots. When that is full, the slot worth least goes: an entry's worth is the
time of its last use plus a bonus for how often it was used.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anpd.jit import as_int, entry, inner
from anpd.ngram.entries import ENTRY, FOLLOWERS, Entries, Record, copy_entry, extend, home_of, mix, promote, rank_of
from anpd.ngram.places import BREAK, COUNTED

ORDERS = (1, 2, 3, 5, 8, 16)  # With no text to match against, long contexts stand in for long matches.
WAYS = 8
BUCKET = np.dtype([("keys", np.int64, (WAYS,)), ("worth", np.int64, (WAYS,))], align=True)
BUCKET_BYTES = BUCKET.itemsize + WAYS * ENTRY.itemsize
MOST_SEEN = 1 << 20  # Counts are halved here, long before they could overflow.


class Archive(NamedTuple):
    buckets: Entries
    entries: Entries  # WAYS for each bucket, then one that stays empty

    @classmethod
    def empty(cls, buckets: int) -> "Archive":
        return cls(np.zeros(buckets, BUCKET), np.zeros(buckets * WAYS + 1, ENTRY))


@inner
def recall(buckets: Entries, entries: Entries, key: int) -> Record:
    """The entry for `key`, or an empty one."""
    index = home_of(key, len(buckets))
    for way in range(WAYS):
        if buckets[index].keys[way] == key:
            return entries[index * WAYS + way]
    return entries[len(entries) - 1]


@inner
def _admit(buckets: Entries, key: int) -> int:
    """The slot that holds `key`, or else the one to give up for it."""
    index = home_of(key, len(buckets))
    bucket, least = buckets[index], 0
    for way in range(WAYS):
        if bucket.keys[way] == key or bucket.keys[way] == 0:
            return index * WAYS + way
        if bucket.worth[way] < bucket.worth[least]:
            least = way
    return index * WAYS + least


@inner
def _touch(buckets: Entries, entries: Entries, key: int, clock: int) -> Record:
    """The entry for `key`, made if need be, and counted as used once more."""
    slot = _admit(buckets, key)
    bucket, found = buckets[slot // WAYS], entries[slot]
    if found.key != key:
        bucket.keys[slot % WAYS] = key
        copy_entry(entries[len(entries) - 1], found)
        found.key = key
    found.total += 1
    # Each doubling of its uses lets an entry outlive about two more turnovers of the table.
    bucket.worth[slot % WAYS] = clock + int(math.log2(found.total) * 3 * len(buckets))
    return found


@inner
def _fetch(buckets: Entries, text: NDArray[np.int64], at: int) -> int:
    """Read the buckets of text[at]'s contexts. With no branch on the values, the cache misses overlap."""
    key, back, read = as_int(COUNTED), 0, 0
    for order in ORDERS:
        while back < min(order, at):
            back += 1
            key = extend(key, text[at - back])
        bucket = buckets[home_of(key, len(buckets))]
        read += bucket.keys[0] + bucket.worth[0] + bucket.worth[WAYS - 1]
    return read


@entry
def count_tokens(buckets: Entries, entries: Entries, text: NDArray[np.int64], start: int, clock: int) -> int:
    """Count text[start:], each token after the contexts that precede it. The result only keeps `_fetch` alive."""
    read = 0
    for at in range(start, len(text)):
        read += _fetch(buckets, text, at)
        key, back, token = as_int(COUNTED), 0, text[at]
        for order in ORDERS:
            while back < order:
                back += 1
                key = extend(key, text[at - back] if back <= at else as_int(BREAK))
            if order > at:
                break
            found = _touch(buckets, entries, key, clock + at - start)
            rank = min(rank_of(found, token), FOLLOWERS - 1)
            if found.ids[rank] == token or found.weights[rank] <= 1:
                promote(found, rank, token, found.weights[rank] * (found.ids[rank] == token) + 1.0)
            else:
                found.weights[rank] -= 1  # Newcomers wear the weakest follower down.
            if found.total >= MOST_SEEN:
                found.total //= 2
                for rank in range(FOLLOWERS):
                    found.weights[rank] /= 2
    return read


@entry
def merge_guesses(buckets: Entries, entries: Entries, guesses: Entries, clock: int) -> None:
    for at in range(len(guesses)):
        new = guesses[at]
        found = _touch(buckets, entries, new.key, clock)
        found.total = min(found.total, MOST_SEEN)
        share = max(1 / found.total, 0.1)
        for rank in range(FOLLOWERS):
            found.weights[rank] *= 1 - share
        for rank in range(FOLLOWERS):
            mix(found, as_int(new.ids[rank]), share * new.weights[rank])


@entry
def insert(buckets: Entries, entries: Entries, new: Entries, worth: NDArray[np.int64]) -> None:
    """Put whole entries in, where they are worth more than what they would displace."""
    for at in range(len(new)):
        if new[at].key:
            slot = _admit(buckets, new[at].key)
            bucket, way = buckets[slot // WAYS], slot % WAYS
            if bucket.keys[way] == 0 or bucket.worth[way] <= worth[at]:
                bucket.keys[way], bucket.worth[way] = new[at].key, worth[at]
                copy_entry(new[at], entries[slot])
