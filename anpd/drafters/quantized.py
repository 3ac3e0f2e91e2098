"""The model drafts for itself in fewer bits (as in ML-SpecQD, arXiv 2503.13565), and n-grams draft for that copy.

A step is one pass of the copy over an n-gram tree. What the copy accepts lengthens a chain. The draft is that
chain, the copy's second choices beside it, and an n-gram tree after it.
"""

import functools
import math
from typing import NamedTuple, Self

from anpd.decode.accept import admit, walk
from anpd.decode.costly import CostlyDrafter
from anpd.decode.lookahead import Choice, Lookahead
from anpd.decode.scores import Scores
from anpd.decode.step import Outcome, Wanted
from anpd.draft import Context, DraftTree, Verified
from anpd.drafters.calibration import CopyKey, Margins
from anpd.drafters.low_bit_copy import LowBitCopy, NoCopy
from anpd.drafters.ngram import NGramDrafter
from anpd.kernels.lowbit.panels import TILE
from anpd.model.verify.verifier import Passes
from anpd.paths import Paths, paths_of, tree_of

_OVERHEAD = 0.06  # This share of a pass, such as attention, costs a step the same whatever the bits.
_WHOLE_TILE = 1.3  # A step with TILE tokens costs this many times a step with half as many.
_SURE = 6.0  # Where n-grams are expected to give this many tokens, the copy has little to add.
_HOPELESS = 0.1  # A chain whose chance is below this is not lengthened.
_RUNNER_UP = 0.7  # Where the model disagrees with the copy, it takes the copy's second choice this often.
_LOOKAHEAD = 8  # The outlook covers this many steps, enough to fill the lanes that a wider pass adds.


class _Link(NamedTuple):
    choice: Choice
    chance: float  # the chance that the model agrees, if it has agreed so far


class QuantizedDrafter(CostlyDrafter):
    top_guesses = NGramDrafter.top_guesses
    steps_together = calibrated = True

    def __init__(self, ngrams: NGramDrafter, bits: int | None, margins: Margins) -> None:
        super().__init__()
        self.ngrams, self._bits, self._margins = ngrams, bits, margins
        self.retract, self.finish = ngrams.retract, ngrams.finish
        self._links: list[_Link] = []
        self._budget = 0  # the budget with which the n-gram tree after the chain was grown
        self.tokens_a_step = 1.3  # a moving average of the tokens that a step adds

    def start(self, context: Context) -> None:
        self.ngrams.start(context)
        try:
            self._copy = LowBitCopy.of(context.model, self._bits, reads_values=context.row == 0)
        except NoCopy as cause:
            self.reason = f"only the n-gram table drafts, as {cause}"
        else:
            self.step_cost, self._key = self._copy.share + _OVERHEAD, CopyKey(self._copy.bits, context.temperature > 0)

    def observe(self, result: Verified) -> None:
        self.ngrams.observe(result)
        for link, token in zip(self._links, result.tokens.tolist()):
            self._margins.learn(self._key, link.choice.margin, token == link.choice.token)
            if token != link.choice.token:
                break
        self.root, self._branching = int(result.tokens[-1]), result.branching
        self._links, self.depth, self.ended = [], 0, False
        self._after: DraftTree | None = None

    def outlook(self, budget: int) -> list[list[float]]:
        reach = math.prod(link.chance for link in self._links)
        if self.reason or self.ended or reach < _HOPELESS:
            return []
        if self.tree_after(budget).chances[1:].sum() >= min(_SURE, 0.8 * (budget - self.depth)):
            return []
        usual, steps = self._margins.usual(self._key), []
        for _ in range(min(_LOOKAHEAD, budget - self.depth)):
            steps.append([reach * usual, reach * usual**2 * min(1.0, self.tokens_a_step - 1)])
            reach *= usual**self.tokens_a_step
        return steps

    def step_all(self, drafters: dict[int, Self], lookahead: Lookahead) -> None:
        if lookahead.slots < 1:
            for drafter in drafters.values():
                drafter.ended = True
            return
        copy, rows = self._copy, _CopyStep(dict(drafters), lookahead)
        lookahead.step(rows, lookahead.call.stand_in(copy.name, copy.weights_of, copy.storages), rows)

    def draft(self, budget: int) -> DraftTree:
        if not self._links:
            return self.tree_after(budget)
        paths: Paths = {}
        stem, reach = tuple[int, ...](), 1.0
        for choice, chance in self._links:
            paths[*stem, choice.token] = reach * chance
            if self._branching and choice.runner_up != choice.token:
                paths[*stem, choice.runner_up] = reach * (1 - chance) * _RUNNER_UP
            stem, reach = (*stem, choice.token), reach * chance
        if not self.ended:
            paths |= {stem + path: reach * chance for path, chance in paths_of(self.tree_after(budget)).items()}
        return tree_of(self.root, paths, budget)

    @property
    def chain(self) -> list[int]:
        return [link.choice.token for link in self._links]

    def tree_after(self, budget: int) -> DraftTree:
        """The n-gram table's draft after the chain."""
        if self._after is None or budget > self._budget:
            self._after, self._budget = self.ngrams.draft_after(self.chain, budget), budget
        return self._after.first(budget + 1)

    def extend(self, choice: Choice, last: bool) -> int:
        """Lengthen the chain by the copy's choice. If that is the `last`, nothing may be drafted after it."""
        self._links.append(_Link(choice, self._margins.chance(self._key, choice.margin)))
        self.depth, self._after, self.ended = len(self._links), None, last
        return choice.token


class _CopyStep:
    """The `Drafting` and `Pacing` of a step in which the copy is the model. What it accepts joins the chains."""

    def __init__(self, drafters: dict[int, QuantizedDrafter], lookahead: Lookahead) -> None:
        self._drafters, self._lookahead = drafters, lookahead
        self._chains = {row: drafter.chain for row, drafter in drafters.items()}  # as they were before the step

    def wanted(self) -> Wanted:
        depths = {row: self._lookahead.depths[row] - drafter.depth - 1 for row, drafter in self._drafters.items()}
        filler = DraftTree.chain(next(iter(self._drafters.values())).root)
        return Wanted(depths, dict.fromkeys(range(self._lookahead.rows), filler), self._lookahead.ahead)

    def draft(self, wanted: Wanted) -> tuple[list[DraftTree], int]:
        lookahead = self._lookahead
        width = min(max(1, TILE // lookahead.rows), lookahead.slots)
        trees = {
            row: admit(
                self._drafters[row].tree_after(width - 1), width, depth, lookahead.call.may_draft, lookahead.takes_trees
            )
            for row, depth in wanted.depths.items()
        }
        half = max(1, width // 2)
        whole, halved = (sum(float(tree.chances[:size].sum()) for tree in trees.values()) for size in (width, half))
        width = width if whole > _WHOLE_TILE * halved else half
        return [tree.first(width) for tree in (wanted.known | trees).values()], width

    def accept(self, trees: list[DraftTree], scores: Scores, paths: list[list[int]]) -> list[list[int]]:
        lookahead, drafters = self._lookahead, self._drafters

        def pick(rows: list[int], nodes: list[int]) -> list[int] | None:
            tokens = []
            for row, node in zip(rows, nodes):
                choice = lookahead.choice(row, drafters[row].chain, scores, node)
                last = lookahead.sampler.is_ending(choice.token) or not lookahead.call.may_draft(choice.token)
                tokens.append(drafters[row].extend(choice, last))
            return None if any(drafters[row].ended for row in rows) else tokens

        for rows in [[row] for row in drafters] if lookahead.takes_trees else [list(drafters)]:
            walk([trees[row] for row in rows], functools.partial(pick, rows), [paths[row] for row in rows])
        if not lookahead.takes_trees:  # With chains, every row must keep the same number of tokens.
            paths[:] = [max(paths, key=len)] * len(paths)
        return [drafters[row].chain[len(self._chains[row]) :] if row in drafters else [] for row in range(len(trees))]

    def settle(self, verifier: Passes) -> None:
        """Nothing that the copy accepts is final."""

    def learn(self, outcome: Outcome) -> None:
        self._lookahead.slots -= max(map(len, outcome.paths))
        for row, drafter in self._drafters.items():
            ids, chances, _ = outcome.scores.rows[row]
            drafter.ngrams.recycle_after(self._chains[row], outcome.trees[row], ids, chances)
            drafter.tokens_a_step += 0.1 * (len(outcome.tokens[row]) - drafter.tokens_a_step)
