"""One pass of speculative decoding, for one row or many."""

import time
from collections import Counter
from dataclasses import dataclass, field

from anpd.decode.drafting import Drafting
from anpd.decode.pacing import InStep, RunAhead
from anpd.decode.scores import Score, Scores
from anpd.decode.sequence import Sequence
from anpd.draft import DraftTree
from anpd.model.verifiers import Verifier


@dataclass
class Tally:
    passes: int = 0
    drafted: int = 0
    accepted: int = 0
    backends: Counter[str] = field(default_factory=Counter)


@dataclass
class Decoder:
    """Runs the passes of one segment."""

    verifier: Verifier
    score: Score
    sequences: list[Sequence]
    drafting: Drafting
    pacing: InStep | RunAhead  # whether the rows of a batch advance together
    tally: Tally

    def step(self) -> None:
        # Draft: a tree of guesses for each row, cut to the width that is expected to pay best.
        wanted = self.pacing.wanted()  # which rows draft, and how deep; one that has ended does not
        trees, width = self.drafting.draft(wanted)

        # Verify: one pass of the model gives the logits after every node.
        scores = self.verify(trees, width)
        self.tally.drafted += sum(len(trees[row]) - 1 for row in wanted.drafted)

        # Accept: from each root, emit what plain decoding would pick, for as long as the tree holds it.
        paths: list[list[int]] = [[] for _ in trees]  # each row's accepted nodes, filled in as `accept` goes
        try:
            tokens = self.pacing.accept(trees, scores, paths)
        finally:
            # Keep: the cache holds the accepted paths and forgets the rest, even if a processor raised.
            self.verifier.keep(paths)
            self.tally.accepted += self.pacing.settle(self.verifier)  # What was emitted is now final.

        # Learn: each drafter sees its new tokens and the model's guesses, and the sizer what the pass cost.
        for row in wanted.drafted:
            self.sequences[row].observe(tokens[row], trees[row], paths[row], scores.rows[row], self.drafting.branching)
        self.drafting.record(width, scores.seconds, [len(paths[row]) - 1 for row in wanted.drafted])

    def verify(self, trees: list[DraftTree], width: int) -> Scores:
        self.tally.passes += 1
        began = time.perf_counter()
        scores = self.score(self.verifier.run(trees, width))
        # A pass that also captured or compiled says nothing of what its width costs.
        scores.seconds = time.perf_counter() - began if self.verifier.steady else None
        self.tally.backends[self.verifier.backend] += 1
        return scores
