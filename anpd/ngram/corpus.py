"""The counts in a memory. Unlike the counts of one call, they have a size limit, and the text is not kept.

Each key maps to one bucket of WAYS slots. When a bucket is full, the entry with the least worth is replaced. An entry's
worth is the time of its last use, plus a bonus for frequent use. Time is measured in tokens learnt.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anpd.jit import as_int, entry, inner
from anpd.locks import new_lock
from anpd.ngram.counts import (
    BREAK,
    COUNTED,
    ENTRY,
    FOLLOWERS,
    Entries,
    Record,
    copy_entry,
    extend,
    home_of,
    mix,
    promote,
    rank_of,
)
from anpd.ngram.text import fingerprint

# These are the lengths of the counted contexts. A memory has no text in which to find long matches, so it counts long
# contexts instead.
ORDERS = (1, 2, 3, 5, 8, 16)
WAYS = 8  # slots in a bucket
BUCKET = np.dtype([("keys", np.int64, (WAYS,)), ("worth", np.int64, (WAYS,))], align=True)
BUCKET_BYTES = BUCKET.itemsize + WAYS * ENTRY.itemsize
MOST_SEEN = 1 << 20  # An entry's counts are halved at this total, long before they could overflow.
_SEGMENT = 1 << 15  # tokens counted at a time, so that other threads and Ctrl-C need not wait long
_LOAD = 0.25  # A table grows when this share of its slots is used. At that load, few buckets are full.
_FULL = 0.6  # When this share of the slots is used, full buckets have forgotten about 2% of the entries.


class Table(NamedTuple):
    buckets: Entries
    entries: Entries  # WAYS for each bucket, and a last one that always stays empty

    @classmethod
    def empty(cls, buckets: int) -> "Table":
        return cls(np.zeros(buckets, BUCKET), np.zeros(buckets * WAYS + 1, ENTRY))


NO_TABLE = Table.empty(0)
_NO_GUESSES = np.zeros(0, ENTRY)


class Lesson(NamedTuple):
    """What a corpus learns in one step. A snapshot holds either all of a lesson or none of it."""

    ids: NDArray[np.int32]
    start: int  # The ids before this index are only context, and are not counted.
    guesses: Entries


@dataclass(frozen=True)
class Snapshot:
    """The part of a corpus that is saved in a file."""

    entries: Entries
    worth: NDArray[np.int64]  # [entries]
    tokens: int
    max_bytes: int
    vocabulary: str  # the tokenizer's fingerprint; empty if unknown


class Corpus:
    """The contents of a `Memory`, with the methods that drafters and commands need and users do not."""

    def __init__(self, max_bytes: int, tokenizer: Any) -> None:
        self.max_bytes, self.tokenizer, self.vocabulary = max_bytes, tokenizer, fingerprint(tokenizer)
        # Drafters read the table without the lock, so a resized table must replace it in one assignment.
        self.table = Table.empty(min(64, max_bytes // BUCKET_BYTES))
        self.tokens = 0  # learnt so far
        self.on_learn: Callable[[Lesson], None] | None = None  # called for each lesson, with the lock held
        self.lock = new_lock()
        self._used = 0  # an upper bound on the slots in use

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("lock", "on_learn")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, on_learn=None, lock=new_lock())

    @property
    def is_full(self) -> bool:
        """Whether the table cannot grow any more, and is so crowded that new entries often replace older ones."""
        keys = self.table.buckets["keys"]
        return len(keys) >= self.max_bytes // BUCKET_BYTES and int(np.count_nonzero(keys)) >= _FULL * keys.size

    def bind(self, tokenizer: Any, name: str = "This memory") -> None:
        """Record the tokenizer's vocabulary. Raise ValueError if the corpus was made for another vocabulary."""
        vocabulary = fingerprint(tokenizer)
        if vocabulary and self.vocabulary and vocabulary != self.vocabulary:
            raise ValueError(
                f"{name} was made for another vocabulary than that of "
                f"{getattr(tokenizer, 'name_or_path', '') or 'this tokenizer'}, so its token ids mean other words. "
                "Use it with the model that it was made for, or start a new memory."
            )
        self.vocabulary = vocabulary or self.vocabulary

    def learn(self, ids: NDArray[Any], guesses: Entries = _NO_GUESSES) -> None:
        """Count a text, and merge in the guesses that the model made while generating it."""
        for start in range(0, len(ids), _SEGMENT):
            context = min(start, ORDERS[-1])
            self.take(Lesson(np.array(ids[start - context : start + _SEGMENT], np.int32), context, _NO_GUESSES))
        if len(guesses):
            self.take(Lesson(np.zeros(0, np.int32), 0, guesses))

    def take(self, lesson: Lesson) -> None:
        ids, start, guesses = lesson
        with self.lock:
            if self.on_learn is not None:
                self.on_learn(lesson)
            self._reserve(len(ORDERS) * (len(ids) - start) + len(guesses))
            _count_tokens(*self.table, ids, start, self.tokens)
            self.tokens += len(ids) - start
            _merge_guesses(*self.table, guesses, self.tokens)

    def snapshot(self) -> Snapshot:
        with self.lock:
            buckets, entries = self.table
            used = np.flatnonzero(buckets["keys"])
            return Snapshot(entries[used], buckets["worth"].ravel()[used], self.tokens, self.max_bytes, self.vocabulary)

    def restore(self, snapshot: Snapshot) -> None:
        """Fill a new corpus from a snapshot, as far as `max_bytes` allows."""
        self.tokens, self.vocabulary = snapshot.tokens, snapshot.vocabulary
        self._reserve(len(snapshot.entries))
        # A bucket may overflow in this table though it did not in the saved one. Grow the table until every entry fits,
        # or until it reaches `max_bytes`.
        while True:
            _insert(*self.table, snapshot.entries, snapshot.worth)
            if np.count_nonzero(self.table.buckets["keys"]) >= len(snapshot.entries) or not self._grow(0):
                return

    def replace_with(self, other: "Corpus") -> None:
        with self.lock:
            self.table, self._used = other.table, other._used
            self.tokens, self.max_bytes = other.tokens, other.max_bytes

    def _reserve(self, slots: int) -> None:
        """Grow the table, if its limit allows, so that it has room for `slots` more entries."""
        buckets = self.table.buckets
        if self._used + slots > _LOAD * WAYS * len(buckets) and len(buckets) < self.max_bytes // BUCKET_BYTES:
            self._used = int(np.count_nonzero(buckets["keys"]))
            if self._used + slots > 0.8 * _LOAD * WAYS * len(buckets):
                self._grow(int((self._used + slots) / _LOAD / WAYS))
        self._used += slots

    def _grow(self, least: int) -> bool:
        """Enlarge the table towards `least` buckets or more. Return False if it is at its limit already."""
        old, most = self.table, self.max_bytes // BUCKET_BYTES
        if len(old.buckets) >= most:
            return False
        wanted = max(least, 2 * len(old.buckets))
        # Go straight to the limit from half of it. While the table grows, both the old and the new table are held, so a
        # last small step would need nearly twice the limit.
        new = Table.empty(most if wanted > most // 2 else wanted)
        _insert(*new, old.entries[:-1], old.buckets["worth"].flatten())
        self.table = new
        return True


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
    """The slot that holds `key`. If there is none, a free slot, or else the slot with the least worth."""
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
    """Return the entry for `key`, creating it if needed, and record one more use of it."""
    slot = _admit(buckets, key)
    bucket, found = buckets[slot // WAYS], entries[slot]
    if found.key != key:
        bucket.keys[slot % WAYS] = key
        copy_entry(entries[len(entries) - 1], found)
        found.key = key
    found.total += 1
    # Each doubling of an entry's uses keeps it for about as long as it takes to refill the table twice.
    bucket.worth[slot % WAYS] = clock + int(math.log2(found.total) * 3 * len(buckets))
    return found


@inner
def _fetch(buckets: Entries, text: NDArray[np.int32], at: int) -> int:
    """Read the buckets for the contexts of text[at], to bring them into the processor's cache.

    No branch depends on the values that are read, so the processor can wait for all the cache misses at once.
    """
    key, back, read = as_int(COUNTED), 0, 0
    for order in ORDERS:
        while back < min(order, at):
            back += 1
            key = extend(key, as_int(text[at - back]))
        bucket = buckets[home_of(key, len(buckets))]
        read += bucket.keys[0] + bucket.worth[0] + bucket.worth[WAYS - 1]
    return read


@entry
def _count_tokens(buckets: Entries, entries: Entries, text: NDArray[np.int32], start: int, clock: int) -> int:
    """Count each token of text[start:] as a follower of its contexts.

    The result has no meaning. It is returned so that the compiler cannot remove the reads of `_fetch`.
    """
    read = 0
    for at in range(start, len(text)):
        read += _fetch(buckets, text, at)
        key, back, token = as_int(COUNTED), 0, as_int(text[at])
        for order in ORDERS:
            while back < order:
                back += 1
                key = extend(key, as_int(text[at - back] if back <= at else BREAK))
            if order > at:
                break
            found = _touch(buckets, entries, key, clock + at - start)
            rank = min(rank_of(found, token), FOLLOWERS - 1)
            if found.ids[rank] == token or found.weights[rank] <= 1:
                promote(found, rank, token, found.weights[rank] * (found.ids[rank] == token) + 1.0)
            else:
                # The list is full. The weakest follower loses a count, until a new one can replace it.
                found.weights[rank] -= 1
            if found.total >= MOST_SEEN:
                found.total //= 2
                for rank in range(FOLLOWERS):
                    found.weights[rank] /= 2
    return read


@entry
def _merge_guesses(buckets: Entries, entries: Entries, guesses: Entries, clock: int) -> None:
    """Mix each entry of `guesses` into the running mean that the table holds for its context."""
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
def _insert(buckets: Entries, entries: Entries, new: Entries, worth: NDArray[np.int64]) -> None:
    """Insert whole entries. In a full bucket, an entry replaces another only if its worth is at least as high."""
    for at in range(len(new)):
        if new[at].key:
            slot = _admit(buckets, new[at].key)
            bucket, way = buckets[slot // WAYS], slot % WAYS
            if bucket.keys[way] == 0 or bucket.worth[way] <= worth[at]:
                bucket.keys[way], bucket.worth[way] = new[at].key, worth[at]
                copy_entry(new[at], entries[slot])
