"""One pass of speculative decoding, for one row or many."""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from anpd.decode.scores import Scores
from anpd.draft import DraftTree
from anpd.model.verify.verifier import Output, Passes


def step(drafting: "Drafting", verifier: Passes, score: Callable[[Output], Scores], pacing: "Pacing") -> Scores:
    # Draft: a tree of guesses for each row, cut to the width that is expected to pay best.
    wanted = pacing.wanted()
    trees, width = drafting.draft(wanted)

    # Verify: one pass of the model gives the logits after every node.
    began = time.perf_counter()
    scores = score(verifier.run(trees, width))
    seconds, discarded = time.perf_counter() - began, None
    if verifier.mode != "plain" and not wanted.depths.keys().isdisjoint(scores.spoilt):
        # A drafted token may have given NaN, so the pass is made again with no draft.
        verifier.discard()
        discarded, trees = trees, [tree.first(1) for tree in trees]
        scores = score(verifier.run(trees, width if verifier.backend.static_widths else 1))

    # Accept: from each root, emit what plain decoding would pick, for as long as the tree holds it.
    paths: list[list[int]] = [[] for _ in trees]  # `accept` fills in each row's accepted nodes as it goes.
    try:
        tokens = pacing.accept(trees, scores, paths)
    finally:
        # Keep: the cache holds the accepted paths and forgets the rest, even if a processor raised.
        verifier.keep(paths)
        pacing.settle(verifier)

    # Learn: each drafter sees its new tokens and the model's guesses, and the sizer sees what the pass cost.
    drafting.learn(Outcome(wanted, trees, width, scores, seconds, paths, tokens, discarded))
    return scores


class Wanted(NamedTuple):
    """What the next pass needs."""

    depths: dict[int, int]  # the rows that draft, each with the depth that its tree may reach
    known: dict[int, DraftTree]  # what the other rows feed, such as padding after their end
    ahead: list[list[int]]  # each row's tokens past the last column that was emitted
    used: int = 0  # how many of the segment's slots the longest row has taken
    context: int = 0  # the length of the text


class Outcome(NamedTuple):
    """What a step did. Its lists have an entry for each row."""

    wanted: Wanted
    trees: list[DraftTree]
    width: int
    scores: Scores
    seconds: float
    paths: list[list[int]]  # the accepted nodes
    tokens: list[list[int]]  # the new tokens
    discarded: list[DraftTree] | None  # the drafts of a first try, if that gave NaN


class Drafting(Protocol):
    """Where a step's trees come from."""

    def draft(self, wanted: Wanted) -> tuple[list[DraftTree], int]:
        """A tree for every row, and the width of the pass. A tree may have fewer nodes than that."""

    def learn(self, outcome: Outcome) -> None: ...


class Pacing(Protocol):
    """Decides which rows draft, and which of their nodes are accepted."""

    def wanted(self) -> Wanted: ...

    def accept(self, trees: list[DraftTree], scores: Scores, paths: list[list[int]]) -> list[list[int]]:
        """Fill in the accepted `paths`, and return each row's new tokens."""

    def settle(self, verifier: Passes) -> None:
        """Tell the verifier which tokens are final."""
