"""An index of one text, and the search for earlier passages that end with the same tokens as the text.

The index holds only positions, and tokens are always read from the caller's text. So even a stale index cannot reveal
the tokens of another text. A search matches the end of a `tail`, which holds the text's last LONGEST tokens followed by
any drafted tokens.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from anpd.jit import as_int, inner
from anpd.ngram.counts import Record

LEVELS = 4  # Level n indexes the contexts of 2**n tokens.
LONG = 1 << LEVELS - 1  # the longest context that is indexed: 8 tokens
ENOUGH = 4  # A search stops at a match this long, since looking for shorter ones is not worth the cache misses.
LONGEST = 32  # A search measures a match's length up to this many tokens.
NEAR = 32  # Copying is likely to resume within this many tokens past the anchor.
_VISITS = (5, 3, 3, 3)  # passages tried at each level; the limit keeps a search's cost constant
MOST_MATCHES = 48

MATCHES = np.dtype(
    [
        ("count", np.int64),
        ("longest", np.int64),
        ("anchor", np.int64),  # the position at which the last copied passage continues; 0 for none
        ("departure", np.int64),  # the position at which the text stopped copying that passage
        ("positions", np.int32, (MOST_MATCHES,)),  # for each match, the position of the token that follows it
        ("lengths", np.int32, (MOST_MATCHES,)),
        ("agreement", np.int32, (MOST_MATCHES,)),  # how many of the LONG tokens before the mismatch agree
    ],
    align=True,
)

Tokens: TypeAlias = NDArray[np.int32]
# [levels, buckets]: for each hash, the latest position that follows a context with that hash; 0 for none.
Heads: TypeAlias = NDArray[np.int32]
# [reach, levels], a ring buffer: for each position, the distance back to the previous position in the same bucket. The
# distance is negative if the two contexts differ and only share their hash.
Links: TypeAlias = NDArray[np.int16] | NDArray[np.int32]


@inner
def _bucket(tokens: Tokens, end: int, order: int, buckets: int) -> int:
    key = as_int(0)
    for back in range(order):
        key = (key + tokens[end - 1 - back] + 1) * 0x2545F4914F6CDD1D
    return key >> 40 & buckets - 1


@inner
def _floor(links: Links, length: int) -> int:
    """The first position that a search may use. Older positions may remain in the index, but must be ignored."""
    return length - len(links) + LONG if length > len(links) else 1


@inner
def index(heads: Heads, links: Links, text: Tokens, start: int) -> None:
    """Add the positions of text[start:] to the index."""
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
    """Read the memory that `index` and `search` will soon need, to bring it into the processor's cache.

    No branch depends on the values that are read, so the processor can wait for all the cache misses at once.
    """
    read = 0
    for at in range(max(start, len(text) - LONG, LONG), len(text) + 1):
        for level in range(LEVELS):
            position = min(heads[level, _bucket(text, at, 1 << level, heads.shape[1])], len(text) - 1)
            read += text[position] + links[position & len(links) - 1, level]
    return read


@inner
def begin(links: Links, text: Tokens, found: Record) -> None:
    """Clear `found`. If the text was recently copying a passage, set `found.anchor` and `found.departure`."""
    found.count = found.longest = found.anchor = found.departure = 0
    floor = _floor(links, len(text))
    for level in range(LEVELS - 1, 1, -1):
        for at in range(len(text) - 1, max(len(text) - (1 << 2 * level - 1), floor) - 1, -1):
            link = as_int(links[at & len(links) - 1, level])
            if link > 0 and at - link >= floor:
                found.anchor, found.departure = at - link, at
                return


@inner
def _add(text: Tokens, tail: Tokens, end: int, position: int, least: int, found: Record) -> None:
    """Add the passage that ends before `position` to `found`, if it is new and matches at least `least` tokens."""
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
    """Add to `found` the latest passages that end like tail[:end]. `effort` multiplies how many are tried."""
    floor = _floor(links, len(text))
    for level in range(LEVELS - 1, -1, -1):
        position = as_int(heads[level, _bucket(tail, end, 1 << level, heads.shape[1])])
        for _ in range(effort * _VISITS[level]):
            if position < floor:
                break
            # Read the link first, so that its cache miss overlaps with the cache miss in the text.
            link = abs(links[position & len(links) - 1, level])
            _add(text, tail, end, position, 1 << level, found)
            position = position - link if link else 0
        if found.longest >= ENOUGH or found.count >= effort * _VISITS[0]:
            break


@inner
def search_near(text: Tokens, tail: Tokens, end: int, anchor: int, width: int, gap: int, found: Record) -> None:
    """Add to `found` the passages that end in the tail's last token, within `width` tokens past `anchor`.

    If `gap` is not 0, also add the two positions at which copying would resume: one if the last `gap` tokens were
    inserted, and one if they replaced as many others.
    """
    for position in range(anchor, min(anchor + width, len(text)) if anchor else 0):
        if text[position - 1] == tail[end - 1] or (gap and (position == anchor or position == anchor + gap)):
            _add(text, tail, end, position, as_int(0), found)


@inner
def follower(text: Tokens, tail: Tokens, position: int) -> int:
    """The token at `position`. A position past the end of the text refers to the drafted tokens in `tail`."""
    return as_int(text[position] if position < len(text) else tail[LONGEST + position - len(text)])


@inner
def narrow(text: Tokens, tail: Tokens, token: int, found: Record) -> None:
    """Keep only the matches whose next token is `token`, and extend them by that token."""
    kept = found.longest = 0
    for match in range(found.count):
        if follower(text, tail, as_int(found.positions[match])) == token:
            found.positions[kept], found.lengths[kept] = found.positions[match] + 1, found.lengths[match] + 1
            found.agreement[kept] = found.agreement[match]
            found.longest = max(found.longest, found.lengths[kept])
            kept += 1
    found.count = kept
