"""Regrow a draft under a grammar: without the tokens that it forbids, and with the text that it forces."""

import functools
import heapq
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from anpd.decode.grammar import Grammar
from anpd.decode.matchers import FEW
from anpd.decode.spelling import Spelling
from anpd.draft import DraftTree
from anpd.paths import Path, steps_of

_UNLIKELY = 0.01  # The grammar adds no node whose chance is below this.


class _Candidate(NamedTuple):
    """A node that may join the tree. In this order of fields, the sampled chain sorts first, and then the likeliest."""

    unsampled: bool
    minus_chance: float
    parent: int
    path: Path


def is_forcing(grammar: Grammar, row: int) -> bool:
    allowed = grammar.allowed(row, ())
    return allowed is not None and int(np.count_nonzero(allowed)) <= FEW


def steer(
    draft: DraftTree, grammar: Grammar, spelling: Spelling, row: int, ahead: list[int],
    drawn: int, budget: int, depth: int, branching: bool,
) -> DraftTree:  # fmt: skip
    """A tree of the likeliest `budget` nodes that the grammar allows, with a branch for each likely spelling.

    `ahead` holds the row's tokens past the last emitted column. The draft's first `drawn` nodes are a chain that was
    sampled. They stay first, even if the grammar forbids them.
    """
    if grammar.allowed(row, ahead) is None:
        return draft
    guesses = defaultdict[Path, dict[int, float]](dict)  # For each path, the draft's next tokens and their chances.
    for path, step in steps_of(draft).items():
        guesses[path[:-1]][path[-1]] = step
    sampled = tuple(draft.tokens[1 : 1 + drawn].tolist())
    tokens, parents, chances = list[int](), list[int](), list[float]()
    waiting = [_Candidate(False, -1.0, -1, ())]
    while waiting and len(tokens) <= budget:
        _, cost, parent, path = heapq.heappop(waiting)
        tokens.append(path[-1] if path else int(draft.tokens[0]))
        parents.append(parent)
        chances.append(chance := -cost)
        steps = dict(guesses.get(path, {}))
        if len(path) >= depth or len(tokens) > budget or (not steps and chance < _UNLIKELY):
            continue
        if (allowed := grammar.allowed(row, [*ahead, *path])) is not None:
            steps = {token: step for token, step in steps.items() if 0 <= token < len(allowed) and allowed[token]}
            left = max(0.0, 1 - sum(steps.values()))
            lengths = functools.partial(grammar.lengths, row, [*ahead, *path])
            for token, share in spelling.shares((tokens[0], *path), allowed, lengths).items():
                if token in steps or (chance * left * share >= _UNLIKELY and token not in grammar.endings):
                    steps[token] = steps.get(token, 0) + left * share
        if len(path) < len(sampled) and path == sampled[: len(path)]:
            steps.setdefault(sampled[len(path)], 0.0)
        for token in steps if branching else sorted(steps, key=steps.__getitem__)[-1:]:
            longer = (*path, token)
            unsampled = longer != sampled[: len(longer)]
            heapq.heappush(waiting, _Candidate(unsampled, -chance * steps[token], len(tokens) - 1, longer))
    return DraftTree(tokens, parents, chances)
