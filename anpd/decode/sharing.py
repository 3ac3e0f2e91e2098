"""One step for several calls: their trees share a pass, and the likeliest nodes of all of them fill its lanes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from anpd import errors
from anpd.decode import sizer
from anpd.decode.scores import Scores
from anpd.decode.sizer import SHARED_WIDTHS, Sizer
from anpd.decode.step import Outcome, Wanted, step
from anpd.decode.turn import Turn
from anpd.draft import DraftTree
from anpd.model.replay.shared import SharedReplay, SharingKey
from anpd.model.verify.call import ModelCall
from anpd.model.verify.shared import SharedVerifier
from anpd.model.verify.tree import TreeVerifier
from anpd.model.verify.verifier import Output, Passes

_SHARES = 4  # A call is asked for this many times its equal share of the spare lanes.
_REST = 3  # After a pass that had no room for any draft, this many more go without asking for one.


class Sharing:
    """Runs the passes of the calls that have one key, each with one row. `call` is any of them."""

    def __init__(self, key: SharingKey, call: ModelCall) -> None:
        self._replay, costs = SharedReplay(key), call.kernels.costs
        self.widths, knee = list(SHARED_WIDTHS), None
        if call.reads_all_weights:
            self.widths, knee = sizer.widths_for(1, costs.free, costs.fewest, SHARED_WIDTHS), costs.knee
        self.rests = 0
        self.sizer = Sizer(self.widths, call.runner.costs.setdefault(key.plans, {}), knee=knee)

    def step(self, turns: Sequence[Turn]) -> dict[int, BaseException]:
        """Make one pass. Return the errors of the turns that failed, by their places; they harm no other."""
        shared = _SharedStep(self, turns)
        verifier = SharedVerifier([cast(TreeVerifier, turn.verifier) for turn in turns], self._replay)
        step(shared, verifier, shared.score, shared)
        return shared.failures

    def width_for(self, nodes: int) -> int:
        return next((width for width in self.widths if width >= nodes), self.widths[-1])

    def close(self) -> None:
        self._replay.close()


class _SharedStep:
    """The `Drafting` and `Pacing` of one step, in which each row is a call. It hands each call's part to that call."""

    def __init__(self, sharing: Sharing, turns: Sequence[Turn]) -> None:
        self._sharing, self._turns, self.failures = sharing, turns, dict[int, BaseException]()
        self._is_sized = all(turn.drafting.is_sized for turn in turns)

    def wanted(self) -> Wanted:
        self._wanted = [turn.pacing.wanted() for turn in self._turns]
        depths = {row: wanted.depths[0] for row, wanted in enumerate(self._wanted)}
        return Wanted(depths, {}, [], context=sum(wanted.context for wanted in self._wanted) // len(depths))

    def draft(self, wanted: Wanted) -> tuple[list[DraftTree], int]:
        sharing, rows = self._sharing, len(self._turns)
        ceiling = sharing.sizer.ceiling(wanted.context) if self._is_sized else sharing.widths[-1]
        widest = sharing.width_for(max(ceiling, rows + 8))
        is_resting = sharing.rests > 0 and sharing.width_for(rows) == rows
        each = 1 if is_resting else 1 + min(widest - rows, -(-_SHARES * (widest - rows) // rows))
        trees = [DraftTree.chain(0)] * rows
        for row, turn in enumerate(self._turns):
            with self._guarding(row):
                trees[row] = turn.drafting.offer(self._wanted[row], each)
        width = (
            sharing.sizer.choose_shared(trees, widest) if self._is_sized else sharing.width_for(sum(map(len, trees)))
        )
        sharing.rests = sharing.rests - 1 if is_resting else _REST * (width == rows)
        return _likeliest(trees, width), width

    def score(self, output: Output) -> Scores:
        self._scores = [
            turn.score(Output(own := output.of_row(row), [slice(0, len(own))], output.report))
            for row, turn in enumerate(self._turns)
        ]
        return Scores([x.logits[0] for x in self._scores], [x.rows[0] for x in self._scores], output.report, [])

    def accept(self, trees: list[DraftTree], scores: Scores, paths: list[list[int]]) -> list[list[int]]:
        tokens: list[list[int]] = [[] for _ in trees]
        for row, turn in self._unharmed():
            with self._guarding(row):
                (tokens[row],) = turn.pacing.accept([trees[row]], self._scores[row], [paths[row]])
        return tokens

    def settle(self, verifier: Passes) -> None:
        for turn in self._turns:
            turn.pacing.settle(turn.verifier)

    def learn(self, outcome: Outcome) -> None:
        _, trees, width, scores, seconds, paths, tokens, _ = outcome
        for row, turn in self._unharmed():
            with self._guarding(row):
                turn.drafting.drafted += len(trees[row]) - 1
                turn.drafting.observe(0, trees[row], self._scores[row], paths[row], tokens[row])
        if self._is_sized and not self.failures:
            accepted = sum(map(len, paths)) / len(paths) - 1
            self._sharing.sizer.record(width, seconds if scores.report.steady else None, accepted)

    def _unharmed(self) -> list[tuple[int, Turn]]:
        return [(row, turn) for row, turn in enumerate(self._turns) if row not in self.failures]

    @contextlib.contextmanager
    def _guarding(self, row: int) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            errors.raise_unless_fault(error)
            self.failures[row] = error


def _likeliest(trees: list[DraftTree], width: int) -> list[DraftTree]:
    """The trees cut to `width` nodes in all. Each keeps its root, and its nodes go in their order."""
    chances = np.concatenate([np.minimum.accumulate(np.nan_to_num(tree.chances[1:])) for tree in trees])
    rows = np.repeat(np.arange(len(trees)), [len(tree) - 1 for tree in trees])
    kept = np.bincount(rows[np.argsort(-chances, kind="stable")[: width - len(trees)]], minlength=len(trees))
    return [tree.first(1 + count) for tree, count in zip(trees, kept.tolist())]
