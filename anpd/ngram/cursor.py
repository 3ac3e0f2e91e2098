"""The passage that a node of a tree seems to be copying, followed from token to token and across small edits."""

import numpy as np

from anpd.jit import as_int, inner
from anpd.ngram.counts import BREAK, Record
from anpd.ngram.index import LONGEST, Heads, Links, Tokens, search, search_near

_SURE = 16  # A cursor that has matched this many tokens is not compared with other passages.
_NEAR = 48  # how far past the anchor the copying is likely to resume
_EFFORT = 3  # times as many passages are tried as for a chain, whose engine has hundreds of rows to serve

CURSOR = np.dtype(
    [
        ("recent", np.int32, (LONGEST,)),  # the tokens that lead up to the node, ending with its own
        ("position", np.int64),  # of the token in the text that comes next if copying goes on; 0 for none
        ("length", np.int64),  # tokens that match before that position
        ("anchor", np.int64),  # the position when the match was last a long one; 0 for none
        ("gap", np.int64),  # tokens since then
        ("predicted", np.int64, (2,)),  # where the prediction begins and ends in the text
        ("hit_rate", np.float64),  # how often the position held the right token lately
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
    """Set `after`, which may be `before`, to the cursor one token on. `matches` is scratch space."""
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
    """Take the longest match. Just past a recent anchor a match counts double, and the nearest wins a tie."""
    resuming = cursor.gap <= 16
    best = cursor.length * 2.0 + 0.5 if resuming and is_near(cursor, cursor.position) else float(cursor.length)
    for match in range(matches.count):
        position, length = as_int(matches.positions[match]), min(matches.lengths[match], _SURE)
        merit = float(length)
        if resuming and is_near(cursor, position):
            merit = length * 2.0 + 0.5 - (position - cursor.anchor) / (4 * _NEAR)
        if merit > best and text[position] != BREAK:
            cursor.position, cursor.length, best = position, length, merit
