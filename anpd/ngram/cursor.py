"""A cursor points into the earlier passage that the text seems to be copying. Each node of a tree has one.

The cursor moves along with each token. After a small edit, it looks for the place where the copying resumes.
"""

import numpy as np

from anpd.jit import as_int, inner
from anpd.ngram.counts import BREAK, Record
from anpd.ngram.index import LONGEST, Heads, Links, Tokens, search, search_near

_SURE = 16  # After matching this many tokens, a cursor stops searching for a better passage.
_NEAR = 48  # Copying is likely to resume within this many tokens past the anchor.
# A tree tries this many times more passages than a chain, since an engine drafts chains for hundreds of rows at once.
_EFFORT = 3

CURSOR = np.dtype(
    [
        ("recent", np.int32, (LONGEST,)),  # the last tokens of the text, up to and including the node's token
        ("position", np.int64),  # where the next token would be copied from; 0 for no passage
        ("length", np.int64),  # how many tokens before `position` match
        ("anchor", np.int64),  # the last value of `position` during a trusted match; 0 for none
        ("gap", np.int64),  # tokens since the anchor was set
        ("predicted", np.int64, (2,)),  # where the prediction begins and ends in the text
        ("hit_rate", np.float64),  # a running mean of how often `position` held the right token
    ],
    align=True,
)


@inner
def push(before: Record, token: int, after: Record) -> None:
    for at in range(LONGEST - 1):
        after.recent[at] = before.recent[at + 1]
    after.recent[LONGEST - 1] = token


@inner
def advance(
    heads: Heads, links: Links, text: Tokens, matches: Record, before: Record, token: int, after: Record
) -> None:
    """Set `after` to the cursor `before` moved on by `token`. They may be one record. `matches` is scratch space."""
    hit = before.position > 0 and text[before.position] == token
    push(before, token, after)
    after.hit_rate = 0.8 * before.hit_rate + 0.2 * hit
    after.position, after.length = (before.position + 1, before.length + 1) if hit else (0, 0)
    after.predicted[0], after.predicted[1] = before.predicted[0], before.predicted[1]
    after.anchor, after.gap = before.anchor, before.gap + 1
    if after.position == len(text) or text[after.position] == BREAK:
        after.position = after.length = 0
    if after.length < _SURE:
        matches.count = matches.longest = 0
        search(heads, links, text, after.recent, as_int(LONGEST), as_int(_EFFORT), matches)
        search_near(text, after.recent, as_int(LONGEST), after.anchor, as_int(_NEAR), as_int(0), matches)
        _move_to_best(text, matches, after)
    if after.length >= 3 and (after.length >= 8 or after.gap > 16 or is_near(after, after.position)):
        after.anchor, after.gap = after.position, 0


@inner
def is_near(cursor: Record, position: int) -> bool:
    return bool(cursor.anchor > 0 and 0 <= position - cursor.anchor <= _NEAR)


@inner
def is_predicted(cursor: Record, position: int) -> bool:
    return bool(cursor.predicted[0] <= position < cursor.predicted[1])


@inner
def _move_to_best(text: Tokens, matches: Record, cursor: Record) -> None:
    """Move the cursor to the longest match.

    A match that lies just past a recent anchor counts double. Among such matches, the nearest wins a tie.
    """
    resuming = cursor.gap <= 16
    best = cursor.length * 2.0 + 0.5 if resuming and is_near(cursor, cursor.position) else float(cursor.length)
    for match in range(matches.count):
        position, length = as_int(matches.positions[match]), min(matches.lengths[match], _SURE)
        merit = float(length)
        if resuming and is_near(cursor, position):
            merit = length * 2.0 + 0.5 - (position - cursor.anchor) / (4 * _NEAR)
        if merit > best and text[position] != BREAK:
            cursor.position, cursor.length, best = position, length, merit
