"""Where a continuation stands in the text seen so far: its last tokens, and the passage that it copies."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from anpd.jit import as_int, inner
from anpd.ngram.entries import Entries, Record, extend, find

ORDER = 4  # the longest context that is counted; longer ones are matched against the text
RECENT = 16  # the longest match that a search can tell from a longer one
BREAK = -1  # stands between texts, and is never drafted
COUNTED, GUESSED, SKIPPED = 11, 23, 37  # Keys grow from these, so that the kinds of entry stay apart.
NEAR = 48  # how far past a departure the copying is likely to resume
_OCCURRENCES = 16  # searched at most, which keeps the cost flat as the text grows

PLACE = np.dtype(
    [
        ("recent", np.int32, (RECENT,)),  # the last tokens, latest first
        ("cursor", np.int64),  # the position in the text that would come next if copying goes on; 0 for none
        ("length", np.int64),  # tokens that match before the cursor
        ("anchor", np.int64),  # where the cursor was when it last had a long match
        ("gap", np.int64),  # tokens since then
        ("predicted", np.int64, (2,)),  # where the prediction begins and ends in the text
        ("trust", np.float64),  # how often the cursor was right lately
    ],
    align=True,
)

# [position, 1 + ORDER]: the token, then for each order where the same context last had a follower.
# It begins with RECENT breaks and ends with one, so that comparisons need no bounds.
Text: TypeAlias = NDArray[np.int32]


@inner
def key_of(place: Record, kind: int, start: int, order: int) -> int:
    """The key for `order` tokens, leaving out the latest `start`."""
    for back in range(start, start + order):
        kind = extend(kind, as_int(place.recent[back]))
    return kind


@inner
def push(before: Record, token: int, after: Record) -> None:
    for back in range(RECENT - 1, 0, -1):
        after.recent[back] = before.recent[back - 1]
    after.recent[0] = token


@inner
def advance(entries: Entries, text: Text, before: Record, token: int, after: Record) -> None:
    """Set `after`, which may be `before`, to the place one token on."""
    hit = before.cursor > 0 and text[before.cursor, 0] == token
    push(before, token, after)
    after.trust = 0.8 * before.trust + 0.2 * hit
    after.cursor, after.length = (before.cursor + 1, before.length + 1) if hit else (0, 0)
    after.predicted[0], after.predicted[1] = before.predicted[0], before.predicted[1]
    after.anchor, after.gap = before.anchor, before.gap + 1
    if text[after.cursor, 0] == BREAK:
        after.cursor = after.length = 0
    if after.length < RECENT:
        search(entries, text, after)
    if after.length >= 3 and (after.length >= 8 or after.gap > 16 or is_near(after, after.cursor)):
        after.anchor, after.gap = after.cursor, 0


@inner
def is_near(place: Record, position: int) -> bool:
    return bool(place.anchor > 0 and 0 <= position - place.anchor <= NEAR)


@inner
def is_predicted(place: Record, position: int) -> bool:
    return bool(place.predicted[0] <= position < place.predicted[1])


@inner
def search(entries: Entries, text: Text, place: Record) -> None:
    """Move the cursor to the best match just past the anchor or among the latest occurrences."""
    order, position = ORDER, 0
    while order:
        position = find(entries, key_of(place, as_int(COUNTED), as_int(0), order)).last
        if position:
            break
        order -= 1
    if not order:
        return
    nearby = min(NEAR, len(text) - place.anchor) if place.anchor else 0
    best = _merit(place, place.cursor, place.length)
    for step in range(nearby + _OCCURRENCES):
        at = place.anchor + step
        if step >= nearby:
            if not position:
                break
            at, position = position, text[position, order]
        length = 0
        while length < RECENT and text[at - 1 - length, 0] == place.recent[length]:
            length += 1
        if length and text[at, 0] != BREAK and _merit(place, at, length) > best:
            place.cursor, place.length, best = at, length, _merit(place, at, length)


@inner
def _merit(place: Record, position: int, length: int) -> float:
    return length * 2.0 + 0.5 if is_near(place, position) and place.gap <= 16 else float(length)
