"""Decide which nodes of a draft are accepted: those whose tokens plain decoding would have picked."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from anpd.draft import DraftTree


class Proposal(NamedTuple):
    """A drafted token that was drawn at random from the distribution `q`."""

    token: int
    q: Tensor


def after_proposal(p: Tensor, proposal: Proposal) -> Tensor:
    """The distribution to draw from in place of `p`: the proposal with chance p / q, or else max(p - q, 0), scaled.

    Averaged over all proposals, that equals `p` (arXiv 2302.01318). This holds only if the decision to apply the rule
    does not depend on this proposal or on later ones.
    """
    size = max(len(p), len(proposal.q))  # Either vocabulary may be padded.
    target, q = (F.pad(chances.to(p), (0, size - len(chances))) for chances in (p, proposal.q))
    accept = (target[proposal.token] / q[proposal.token]).clamp(max=1)
    beyond = (target - q).clamp(min=0)
    beyond = beyond.where(beyond.sum() > 0, target)  # The sum can be 0 only through rounding.
    result = (1 - accept) * beyond / beyond.sum()
    result[proposal.token] += accept
    return result[: len(p)]


def admit(tree: DraftTree, nodes: int, depth: int, allowed: Callable[[int], bool], branching: bool) -> DraftTree:
    """The part of a draft that a pass may check: at most `nodes` allowed tokens, at most `depth` below the root."""
    tokens = tree.tokens.tolist()
    tree = tree.without({n for n in range(1, len(tokens)) if tree.depths[n] > depth or not allowed(tokens[n])})
    return (tree if branching else tree.best_chain()).first(nodes)


def walk(trees: Sequence[DraftTree], pick: Callable[[list[int]], Sequence[int] | None], paths: list[list[int]]) -> None:
    """Walk down all trees in step, for as long as every row's pick is a child of its node.

    `pick(nodes)` decides the token after each row's node, once for each token and in order, or returns None
    to stop there. Each node is added to `paths` when it is reached, so `paths` is right even if `pick` raises.
    """
    nodes = [0] * len(trees)
    while True:
        for path, node in zip(paths, nodes):
            path.append(node)
        tokens = pick(nodes)
        if tokens is None:
            return
        children = [tree.child(node, token) for tree, node, token in zip(trees, nodes, tokens)]
        nodes = [child for child in children if child is not None]
        if len(nodes) < len(trees):
            return
