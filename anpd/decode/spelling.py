"""Guess which of a grammar's allowed tokens the model will take. A grammar forces text, but not its tokens."""

from collections.abc import Callable, Hashable
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anpd.decode.matchers import FEW, Mask
from anpd.draft import DraftTree

_TIGHT = 16  # Where one token in so many is allowed, as between JSON's values, the answer tends to repeat itself.
_RECENT = 256  # tokens of the answer that show its habits
# Weights of an allowed token. They add up.
_LONGEST, _SHORTER = 1.0, 0.15
_USED, _USED_HERE = 0.5, 6.0  # if the answer has it, and if it has it after the same token
_UNLISTED = 1.0  # all the others, where they are too many to list
_TRUST = 0.8  # in what the model said at a like place, beside those weights
_SHARPNESS = 0.6  # It takes its favourite more often than that token's probability says.
_KEPT = 3  # of its guesses at each place


class Spelling:
    """One row's evidence: the tokens' lengths, the answer's habits, and the model's own guesses.

    Those guesses come also from rejected nodes. After a wrong spelling of one word, they tell how it spells the next.
    """

    def __init__(self) -> None:
        self._used, self._pairs = set[int](), set[tuple[int, int]]()
        self._said: dict[Hashable, dict[int, float]] = {}  # by place: the last token, and those allowed after it
        self._asked: dict[tuple[int, ...], tuple[Hashable, NDArray[np.intp]]] = {}  # by path in the next pass

    def shares(
        self, path: tuple[int, ...], allowed: Mask, lengths: Callable[[list[int]], list[int]]
    ) -> dict[int, float]:
        """The chances of `allowed` tokens after `path`, which begins with the root. Empty where most are allowed."""
        count = np.count_nonzero(allowed)
        if count > FEW and count * _TIGHT > len(allowed):
            return {}
        ids = np.flatnonzero(allowed)
        place = path[-1], hash(ids.tobytes())
        self._asked[path] = place, ids
        if count <= FEW:
            sizes = dict(zip(ids.tolist(), lengths(ids.tolist())))
            longest = max(sizes.values(), default=0)
            weights = {token: _LONGEST if size == longest else _SHORTER for token, size in sizes.items()}
        else:
            weights = {token: 0.0 for token in self._used if token < len(allowed) and allowed[token]}
        for token in weights:
            weights[token] += _USED * (token in self._used) + _USED_HERE * ((path[-1], token) in self._pairs)
        total, said = sum(weights.values()) + _UNLISTED * (count > FEW), self._said.get(place, {})
        shares = {token: weight / total * (1 - _TRUST * bool(said)) for token, weight in weights.items()}
        return shares | {token: shares.get(token, 0) + _TRUST * chance for token, chance in said.items()}

    def observe(self, answer: list[int], tree: DraftTree, logits: Tensor | None) -> None:
        """`logits` is [nodes, vocabulary], from the pass that checked `tree`."""
        self._used, self._pairs = set(answer[-_RECENT:]), set(pairwise(answer[-_RECENT:]))
        asked, self._asked = self._asked, {}
        paths: list[tuple[int, ...]] = []
        for node, (token, parent) in enumerate(zip(tree.tokens.tolist(), tree.parents.tolist())):
            paths.append((*(paths[parent] if node else ()), token))
            if logits is not None and paths[node] in asked:
                place, ids = asked[paths[node]]
                if len(ids := ids[ids < logits.shape[1]]) > 1:
                    scores = logits[node, torch.from_numpy(ids)].float() / _SHARPNESS
                    chances, best = scores.softmax(-1).nan_to_num().topk(min(_KEPT, len(ids)))
                    self._said[place] = dict(zip(ids[best.tolist()].tolist(), chances.tolist()))
