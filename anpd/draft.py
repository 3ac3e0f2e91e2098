"""What drafters and the verify step say to each other."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anpd.locks import cached_property


@dataclass(frozen=True, eq=False, init=False)
class DraftTree:
    """Guessed continuations. Node 0 is the last committed token, and parents precede their children.

    List the likeliest nodes first: a tree that is too large loses its last ones.
    """

    tokens: NDArray[np.int64]  # [nodes]
    parents: NDArray[np.int64]  # [nodes]; -1 for node 0
    chances: NDArray[np.float32]  # [nodes]: the chance that the path down to each node is accepted

    def __init__(self, tokens: ArrayLike, parents: ArrayLike, chances: ArrayLike) -> None:
        object.__setattr__(self, "tokens", np.ascontiguousarray(tokens, np.int64))
        object.__setattr__(self, "parents", np.ascontiguousarray(parents, np.int64))
        object.__setattr__(self, "chances", np.ascontiguousarray(chances, np.float32))
        shapes = self.tokens.shape, self.parents.shape, self.chances.shape
        if len(shapes[0]) != 1 or not shapes[0] == shapes[1] == shapes[2] or not len(self.tokens):
            raise ValueError(
                f"A draft's tokens, parents and chances have the shapes {shapes}. "
                "Give three flat lists of one length, each beginning with the root."
            )
        root, *rest = self.parents.tolist()
        if root != -1 or not all(0 <= parent <= before for before, parent in enumerate(rest)):
            raise ValueError(
                f"A draft's parents are {[root, *rest]}. Give -1 for the root, then an earlier node for each."
            )

    @classmethod
    def chain(cls, root: int, tokens: Sequence[int] = (), chance: float = 0.5) -> "DraftTree":
        """`tokens` one after another, each with `chance` of being right if those before it are."""
        steps = np.arange(len(tokens) + 1)
        return cls([root, *tokens], steps - 1, float(chance) ** steps)

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def depths(self) -> list[int]:
        """How far each node lies below the root."""
        depths = [0]
        for parent in self.parents.tolist()[1:]:
            depths.append(depths[parent] + 1)
        return depths

    @cached_property
    def _children(self) -> dict[tuple[int, int], int]:
        edges = list(zip(self.parents.tolist(), self.tokens.tolist()))
        return {edges[node]: node for node in range(len(edges) - 1, 0, -1)}

    def child(self, node: int, token: int) -> int | None:
        """The first child of `node` that holds `token`."""
        return self._children.get((node, token))

    def visibility(self) -> NDArray[np.bool_]:
        """[nodes, nodes]: row i is true at i and at its ancestors."""
        rows = [1]
        for node, parent in enumerate(self.parents.tolist()[1:], start=1):
            rows.append(rows[parent] | 1 << node)
        size = len(rows) // 8 + 1
        packed = np.frombuffer(b"".join([row.to_bytes(size, "little") for row in rows]), np.uint8)
        return np.unpackbits(packed.reshape(-1, size), axis=1, count=len(rows), bitorder="little").view(bool)

    def without(self, nodes: Collection[int]) -> "DraftTree":
        """The tree without `nodes` and everything below them. The root always stays."""
        if not nodes:
            return self
        place, parents = {0: 0}, [-1]
        for node, parent in enumerate(self.parents.tolist()[1:], start=1):
            if parent in place and node not in nodes:
                place[node] = len(parents)
                parents.append(place[parent])
        return DraftTree(self.tokens[list(place)], parents, self.chances[list(place)])

    def first(self, count: int) -> "DraftTree":
        if count >= len(self):
            return self
        return DraftTree(self.tokens[:count], self.parents[:count], self.chances[:count])

    def best_chain(self) -> "DraftTree":
        """The one path down from the root that is expected to yield the most tokens."""
        parents, worth = self.parents.tolist(), [0.0]
        for parent, chance in zip(parents[1:], self.chances.tolist()[1:]):
            worth.append(worth[parent] + chance)
        node = max(reversed(range(len(worth))), key=worth.__getitem__)
        others = set(range(1, len(self)))
        while node:
            others.remove(node)
            node = parents[node]
        return self.without(others)


@dataclass(frozen=True, eq=False, kw_only=True)
class Context:
    """What is known of one row of a `generate` call before the model runs."""

    prompt: NDArray[np.int64]  # This has no padding, and is empty if only embeddings were given.
    source: NDArray[np.int64]  # an encoder-decoder's source text, or empty
    model: Any = None
    tokenizer: Any = None  # the one given to `generate`, if any
    temperature: float = 0.0  # 0 when greedy
    row: int = 0
    rows: int = 1  # Both `row` and `rows` count prompts, before `num_return_sequences` multiplies them.
    features: Any = None  # an encoder's input if it is not text, as a batch of one
    generation_config: Any = None
    encoder_output: Any = None  # what the model's encoder made of its input, as a batch of one
    # All answers to one prompt in a call are given the same dictionary, in which their drafters may share things.
    siblings: dict[Any, Any] = field(default_factory=dict)
    may_draw: bool = True  # If this is False, drafts drawn at random would let other requests change a seed's tokens.


@dataclass(frozen=True, eq=False, kw_only=True)
class Verified:
    """The outcome of one pass. For the prefill, `tree` is a chain of the prompt's last tokens."""

    tokens: NDArray[np.int64]  # the newly committed tokens. The last is the root of the next draft.
    tree: DraftTree  # the tree that was checked. It may be smaller than the draft, or hold a grammar's forced text.
    path: list[int]  # the nodes that were right, from the root down; tokens[-1] follows path[-1]
    top_ids: NDArray[np.int64]  # [nodes, top_guesses]: what the model would say after each node, best first
    top_chances: NDArray[np.float32]  # [nodes, top_guesses]
    branching: bool = True  # If this is False, only the best chain of the next draft will be checked.
    hidden_state: Any = None  # what the output layer read at path[-1], as a tensor, if the drafter wants it


class Drafter(Protocol):
    """Guesses what comes next in one row of one call. A bad guess costs time and never changes the output.

    A drafter with an attribute `top_guesses` is shown that many of the model's guesses at every node, and one
    with `wants_hidden_state = True` the last hidden state. If it has a method `finish()`, that is called when
    the call has ended well.
    """

    def start(self, context: Context) -> None:
        """Take in the prompt. Called once, first."""

    def observe(self, result: Verified) -> None:
        """Take in what a pass committed: each token once, and in order. The prefill comes first."""

    def draft(self, budget: int) -> DraftTree:
        """Return the root and at most `budget` further nodes. The root alone means no guess."""
