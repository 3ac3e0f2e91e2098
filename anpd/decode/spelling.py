"""Guess which of a grammar's allowed tokens the model will take. A grammar forces text, but not its tokens."""

from collections.abc import Callable, Hashable
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anpd.decode.matchers import FEW, Mask
from anpd.draft import DraftTree

_TIGHT = 16  # Where under one token in this many is allowed, as between JSON's values, answers repeat themselves.
_RECENT = 256  # The answer's habits are read from this many last tokens.
# An allowed token's weight is the sum of those below that apply to it.
_LONGEST, _SHORTER = 1.0, 0.15  # The token is the longest one allowed, or it is not.
_USED, _USED_HERE = 0.5, 6.0  # The answer has used the token, or has used it after the same token as here.
_UNLISTED = 1.0  # This is shared by all unused tokens, where they are too many to list.
_TRUST = 0.8  # What the model said at a similar place gets this share, and the weights get the rest.
_SHARPNESS = 0.6  # This temperature reflects that the model takes its favourite more often than its probability says.
_KEPT = 3  # This many of the model's guesses are kept for each place.


class Spelling:
    """One row's evidence: the tokens' lengths, the answer's habits, and the model's own guesses.

    The guesses also come from rejected nodes. After a wrong spelling of one word, they still show how the model
    spells the next.
    """

    def __init__(self) -> None:
        self._used, self._pairs = set[int](), set[tuple[int, int]]()
        self._said: dict[Hashable, dict[int, float]] = {}  # A place is a token and the set allowed after it.
        self._asked: dict[tuple[int, ...], tuple[Hashable, NDArray[np.intp]]] = {}  # the place of each drafted path

    def shares(
        self, path: tuple[int, ...], allowed: Mask, lengths: Callable[[list[int]], list[int]]
    ) -> dict[int, float]:
        """The chance of each `allowed` token after `path`, which begins with the root.

        The result is empty if the grammar allows so much of the vocabulary that it says little about the next token.
        """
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
