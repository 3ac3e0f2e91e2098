"""An index of one text that holds positions only, and the search for passages that end as the text does.

Tokens are always read from the caller's text. So even the index of another text could only point at
passages of this one. A search looks for the end of a `tail`: the text's last LONGEST tokens, then any drafted ones.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from anpd.jit import as_int, inner
from anpd.ngram.counts import Record

LEVELS = 4  # Level n indexes the contexts of 2**n tokens.
LONG = 1 << LEVELS - 1
ENOUGH = 4  # With a match this long, shorter ones are not worth their cache misses.
LONGEST = 32  # the longest match that a search can tell from a longer one
NEAR = 32  # how far past a departure the copying is likely to resume
_VISITS = (5, 3, 3, 3)  # occurrences tried for each level, which keeps the cost flat as the text grows
MOST_MATCHES = 48

MATCHES = np.dtype(
    [
        ("count", np.int64),
        ("longest", np.int64),
        ("anchor", np.int64),  # where the last copied passage would have gone on; 0 for none
        ("departure", np.int64),  # where the text left that passage
        ("positions", np.int32, (MOST_MATCHES,)),  # of the token that follows each match
        ("lengths", np.int32, (MOST_MATCHES,)),
        ("agreement", np.int32, (MOST_MATCHES,)),  # how many of the LONG tokens before the mismatch agree
    ],
    align=True,
)

Tokens: TypeAlias = NDArray[np.int32]
# [levels, buckets]: the latest position that follows a context with this hash; 0 for none.
Heads: TypeAlias = NDArray[np.int32]
# [reach, levels], a ring: the distance back to the bucket's previous position, negative if its context differs.
Links: TypeAlias = NDArray[np.int16] | NDArray[np.int32]


@inner
def _bucket(tokens: Tokens, end: int, order: int, buckets: int) -> int:
    key = 0
    for back in range(order):
        key = (key + tokens[end - 1 - back] + 1) * 0x2545F4914F6CDD1D
    return key >> 40 & buckets - 1


@inner
def _floor(links: Links, length: int) -> int:
    """The first position that counts. What an index holds from before it must make no difference."""
    return length - len(links) + LONG if length > len(links) else 1


@inner
def index(heads: Heads, links: Links, text: Tokens, start: int) -> None:
    """Take in text[start:]."""
    for at in range(max(start, _floor(links, len(text))), len(text)):
        for level in range(LEVELS):
            order, link = 1 << level, 0
            if order <= at:
                bucket = _bucket(text, at, order, heads.shape[1])
                before, heads[level, bucket] = heads[level, bucket], at
                if before and at - before < len(links):
                    link = at - before
                    for back in range(1, order + 1):
                        if text[at - back] != text[before - back]:
                            link = before - at
                            break
            links[at & len(links) - 1, level] = link


@inner
def prefetch(heads: Heads, links: Links, text: Tokens, start: int) -> int:
    """Read what `index` and `search` soon will. With no branch on the values, the cache misses overlap."""
    read = 0
    for at in range(max(start, len(text) - LONG, LONG), len(text) + 1):
        for level in range(LEVELS):
            position = min(heads[level, _bucket(text, at, 1 << level, heads.shape[1])], len(text) - 1)
            read += text[position] + links[position & len(links) - 1, level]
    return read


@inner
def begin(links: Links, text: Tokens, found: Record) -> None:
    """Clear `found`, and note the passage that the text was copying until lately."""
    found.count = found.longest = found.anchor = found.departure = 0
    floor = _floor(links, len(text))
    for level in range(LEVELS - 1, 1, -1):
        for at in range(len(text) - 1, max(len(text) - (1 << 2 * level - 1), floor) - 1, -1):
            link = links[at & len(links) - 1, level]
            if link > 0 and at - link >= floor:
                found.anchor, found.departure = at - link, at
                return


@inner
def _add(text: Tokens, tail: Tokens, end: int, position: int, least: int, found: Record) -> None:
    for match in range(found.count):
        if found.positions[match] == position:
            return
    length, limit = 0, min(position, LONGEST)
    while length < limit and text[position - 1 - length] == tail[end - 1 - length]:
        length += 1
    if length >= least and found.count < MOST_MATCHES:
        agreement = 0
        for back in range(length + 1, min(length + 1 + LONG, limit)):
            agreement += text[position - 1 - back] == tail[end - 1 - back]
        found.positions[found.count], found.lengths[found.count] = position, length
        found.agreement[found.count] = agreement
        found.count += 1
        found.longest = max(found.longest, length)


@inner
def search(heads: Heads, links: Links, text: Tokens, tail: Tokens, end: int, effort: int, found: Record) -> None:
    """Add the latest passages that end as tail[:end] does. `effort` multiplies how many are tried."""
    floor = _floor(links, len(text))
    for level in range(LEVELS - 1, -1, -1):
        position = as_int(heads[level, _bucket(tail, end, 1 << level, heads.shape[1])])
        for _ in range(effort * _VISITS[level]):
            if position < floor:
                break
            link = abs(links[position & len(links) - 1, level])  # first, so that its cache miss overlaps the text's
            _add(text, tail, end, position, 1 << level, found)
            position = position - link if link else 0
        if found.longest >= ENOUGH or found.count >= effort * _VISITS[0]:
            break


@inner
def search_near(text: Tokens, tail: Tokens, end: int, anchor: int, width: int, gap: int, found: Record) -> None:
    """Add the passages within `width` past `anchor` that end in the tail's last token.

    With a `gap`, also add the two where copying resumes if that many tokens were inserted or replaced.
    """
    for position in range(anchor, min(anchor + width, len(text)) if anchor else 0):
        if text[position - 1] == tail[end - 1] or (gap and (position == anchor or position == anchor + gap)):
            _add(text, tail, end, position, as_int(0), found)


@inner
def follower(text: Tokens, tail: Tokens, position: int) -> int:
    """A match that runs off the end of the text goes on into the draft."""
    return as_int(text[position] if position < len(text) else tail[LONGEST + position - len(text)])


@inner
def narrow(text: Tokens, tail: Tokens, token: int, found: Record) -> None:
    """Keep the matches that go on with `token`."""
    kept = found.longest = 0
    for match in range(found.count):
        if follower(text, tail, as_int(found.positions[match])) == token:
            found.positions[kept], found.lengths[kept] = found.positions[match] + 1, found.lengths[match] + 1
            found.agreement[kept] = found.agreement[match]
            found.longest = max(found.longest, found.lengths[kept])
            kept += 1
    found.count = kept
