"""The counts behind a memory: like those of a call, but bounded, and with no text beside them.

A key has one bucket of a few slots. When that is full, the slot worth least goes: an entry's worth is the
time of its last use plus a bonus for how often it was used. Time is the number of tokens taken in.
"""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anpd.jit import as_int, entry, inner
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

ORDERS = (1, 2, 3, 5, 8, 16)  # With no text to match against, long contexts stand in for long matches.
WAYS = 8
BUCKET = np.dtype([("keys", np.int64, (WAYS,)), ("worth", np.int64, (WAYS,))], align=True)
BUCKET_BYTES = BUCKET.itemsize + WAYS * ENTRY.itemsize
MOST_SEEN = 1 << 20  # Counts are halved here, long before they could overflow.
_SEGMENT = 1 << 15  # tokens counted at a time, so that other threads and Ctrl-C get their turn
_LOAD = 0.25  # A table grows at this share of its slots, when a full bucket is still rare.


class Table(NamedTuple):
    buckets: Entries
    entries: Entries  # WAYS for each bucket, then one that stays empty

    @classmethod
    def empty(cls, buckets: int) -> "Table":
        return cls(np.zeros(buckets, BUCKET), np.zeros(buckets * WAYS + 1, ENTRY))


NO_TABLE = Table.empty(0)
_NO_GUESSES = np.zeros(0, ENTRY)


class Lesson(NamedTuple):
    """What a corpus learns in one step, which other threads see whole or not at all."""

    ids: NDArray[np.int32]
    start: int  # The ids before this one are only context.
    guesses: Entries


@dataclass(frozen=True)
class Snapshot:
    """What a file holds of a corpus."""

    entries: Entries
    worth: NDArray[np.int64]  # [entries]
    tokens: int
    max_bytes: int
    vocabulary: str  # a fingerprint, or empty


class Corpus:
    """What a `Memory` holds, as the drafters and the commands see it."""

    def __init__(self, max_bytes: int, tokenizer: Any) -> None:
        self.max_bytes, self.tokenizer, self.vocabulary = max_bytes, tokenizer, fingerprint(tokenizer)
        self.table = Table.empty(min(64, max_bytes // BUCKET_BYTES))  # Drafters read it unlocked: swap it whole.
        self.tokens = 0  # taken in so far
        self.on_learn: Callable[[Lesson], None] | None = None  # is called with the lock held
        self.lock = threading.RLock()
        self._used = 0  # slots, or more

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("lock", "on_learn")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, on_learn=None, lock=threading.RLock())

    def bind(self, tokenizer: Any, name: str = "This memory") -> None:
        """Tie the corpus to a tokenizer's vocabulary, unless it is tied to another."""
        vocabulary = fingerprint(tokenizer)
        if vocabulary and self.vocabulary and vocabulary != self.vocabulary:
            raise ValueError(
                f"{name} was made for another vocabulary than that of "
                f"{getattr(tokenizer, 'name_or_path', '') or 'this tokenizer'}, so its token ids mean other words. "
                "Use it with the model that it was made for, or start a new memory."
            )
        self.vocabulary = vocabulary or self.vocabulary

    def learn(self, ids: NDArray[Any], guesses: Entries = _NO_GUESSES) -> None:
        """Count a text, and mix in the guesses that the model made along it."""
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
        # A bucket may overflow at this size though it did not at the saved one, and nothing may be lost.
        while True:
            _insert(*self.table, snapshot.entries, snapshot.worth)
            if np.count_nonzero(self.table.buckets["keys"]) >= len(snapshot.entries) or not self._grow(0):
                return

    def replace_with(self, other: "Corpus") -> None:
        with self.lock:
            self.table, self._used = other.table, other._used
            self.tokens, self.max_bytes = other.tokens, other.max_bytes

    def _reserve(self, slots: int) -> None:
        buckets = self.table.buckets
        if self._used + slots > _LOAD * WAYS * len(buckets) and len(buckets) < self.max_bytes // BUCKET_BYTES:
            self._used = int(np.count_nonzero(buckets["keys"]))
            if self._used + slots > 0.8 * _LOAD * WAYS * len(buckets):
                self._grow(int((self._used + slots) / _LOAD / WAYS))
        self._used += slots

    def _grow(self, least: int) -> bool:
        old, most = self.table, self.max_bytes // BUCKET_BYTES
        if len(old.buckets) >= most:
            return False
        wanted = max(least, 2 * len(old.buckets))
        # Skip a size close to the limit: for a moment the old table and the new one are both held.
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
def _fetch(buckets: Entries, text: NDArray[np.int32], at: int) -> int:
    """Read the buckets of text[at]'s contexts. With no branch on the values, the cache misses overlap."""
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
    """Count text[start:], each token after the contexts that precede it. The result only keeps `_fetch` alive."""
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
                found.weights[rank] -= 1  # Newcomers wear the weakest follower down.
            if found.total >= MOST_SEEN:
                found.total //= 2
                for rank in range(FOLLOWERS):
                    found.weights[rank] /= 2
    return read


@entry
def _merge_guesses(buckets: Entries, entries: Entries, guesses: Entries, clock: int) -> None:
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
    """Put whole entries in, where they are worth more than what they would displace."""
    for at in range(len(new)):
        if new[at].key:
            slot = _admit(buckets, new[at].key)
            bucket, way = buckets[slot // WAYS], slot % WAYS
            if bucket.keys[way] == 0 or bucket.worth[way] <= worth[at]:
                bucket.keys[way], bucket.worth[way] = new[at].key, worth[at]
                copy_entry(new[at], entries[slot])
