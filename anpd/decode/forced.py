"""Regrow a draft under a grammar: without the tokens that it forbids, and with the text that it forces."""

import functools
import heapq
from collections import defaultdict

import numpy as np

from anpd.decode.grammar import Grammar
from anpd.decode.matchers import FEW
from anpd.decode.spelling import Spelling
from anpd.draft import DraftTree

_UNLIKELY = 0.01  # The grammar adds no node with less chance.


def is_forcing(grammar: Grammar, row: int) -> bool:
    allowed = grammar.allowed(row, ())
    return allowed is not None and int(np.count_nonzero(allowed)) <= FEW


def steer(
    draft: DraftTree, grammar: Grammar, spelling: Spelling, row: int, ahead: list[int],
    drawn: int, budget: int, depth: int, branching: bool,
) -> DraftTree:  # fmt: skip
    """The likeliest `budget` nodes, with a branch for each likely spelling. The row is `ahead` of the last column.

    The draft's first `drawn` nodes are a chain that was drawn at random. They stay first, forbidden or not.
    """
    if grammar.allowed(row, ahead) is None:
        return draft
    guesses = _guesses(draft)
    tokens, parents, chances = list[int](), list[int](), list[float]()
    # The drawn chain, then best first: (not drawn, -chance, parent, path, the draft's own node or -1).
    waiting: list[tuple[bool, float, int, tuple[int, ...], int]] = [(False, -1.0, -1, (), 0)]
    while waiting and len(tokens) <= budget:
        _, cost, parent, path, own = heapq.heappop(waiting)
        tokens.append(path[-1] if path else int(draft.tokens[0]))
        parents.append(parent)
        chances.append(chance := -cost)
        children = guesses.get(own, {})
        if len(path) >= depth or len(tokens) > budget or (not children and chance < _UNLIKELY):
            continue
        steps = {token: step for token, (_, step) in children.items()}
        if (allowed := grammar.allowed(row, [*ahead, *path])) is not None:
            steps = {token: step for token, step in steps.items() if 0 <= token < len(allowed) and allowed[token]}
            left = max(0.0, 1 - sum(steps.values()))
            lengths = functools.partial(grammar.lengths, row, [*ahead, *path])
            for token, share in spelling.shares((tokens[0], *path), allowed, lengths).items():
                if token in steps or (chance * left * share >= _UNLIKELY and token not in grammar.endings):
                    steps[token] = steps.get(token, 0) + left * share
        if 0 <= own < drawn and own + 1 < len(draft):
            steps.setdefault(int(draft.tokens[own + 1]), 0.0)
        for token in steps if branching else sorted(steps, key=steps.__getitem__)[-1:]:
            node = children[token][0] if token in children else -1
            entry = not 0 < node <= drawn, -chance * steps[token], len(tokens) - 1, (*path, token), node
            heapq.heappush(waiting, entry)
    return DraftTree(tokens, parents, chances)


def _guesses(draft: DraftTree) -> dict[int, dict[int, tuple[int, float]]]:
    """For each node, its children by token: their node, and their chance if it is right."""
    found = defaultdict[int, dict[int, tuple[int, float]]](dict)
    chances = [1.0, *draft.chances.tolist()[1:]]
    for node, (token, parent) in enumerate(zip(draft.tokens.tolist()[1:], draft.parents.tolist()[1:]), start=1):
        step = min(1.0, chances[node] / chances[parent]) if chances[node] > 0 and chances[parent] > 0 else 0.0
        found[parent].setdefault(token, (node, step))
    return found
