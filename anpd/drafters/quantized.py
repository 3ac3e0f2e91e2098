"""The model drafts for itself in fewer bits (as in ML-SpecQD, arXiv 2503.13565), and n-grams draft for that copy.

A step is one pass of the copy over an n-gram tree. What the copy accepts lengthens a chain. The draft is that
chain, the copy's second choices beside it, and an n-gram tree after it.
"""

import math
from typing import NamedTuple, Self

from anpd.decode.accept import admit, walk
from anpd.decode.costly import CostlyDrafter
from anpd.decode.lookahead import Choice, Lookahead
from anpd.decode.scores import Scores
from anpd.draft import Context, DraftTree, Verified
from anpd.drafters.calibration import Margins
from anpd.drafters.ngram import NGramDrafter
from anpd.drafters.paths import Paths, paths_of, tree_of
from anpd.kernels.lowbit import TILE
from anpd.model.low_bit_copy import LowBitCopy, NoCopy

_OVERHEAD = 0.06  # of a pass, in a step: attention, and all else that fewer bits do not make cheaper
_WHOLE_TILE = 1.3  # what a step with TILE tokens costs, beside one with half as many
_SURE = 6.0  # Where n-grams are expected to give so many tokens, the copy has little to add.
_HOPELESS = 0.1  # a chain's chance
_RUNNER_UP = 0.7  # where the model disagrees, how often it takes the copy's second choice
_LOOKAHEAD = 8  # steps; enough to fill the lanes that a wider pass adds


class _Link(NamedTuple):
    choice: Choice
    chance: float  # that the model agrees, if it gets this far


class QuantizedDrafter(CostlyDrafter):
    top_guesses = NGramDrafter.top_guesses
    steps_together = calibrated = True

    def __init__(self, ngrams: NGramDrafter, bits: int | None, margins: Margins) -> None:
        super().__init__()
        self._ngrams, self._bits, self._margins = ngrams, bits, margins
        self.retract, self.finish = ngrams.retract, ngrams.finish
        self._links: list[_Link] = []
        self._budget = 0  # that the n-gram tree after the chain was grown with
        self._yield = 1.3  # tokens that a step has added, of late

    def start(self, context: Context) -> None:
        self._ngrams.start(context)
        try:
            self._copy = LowBitCopy.of(context.model, self._bits)
        except NoCopy as cause:
            self.reason = f"only the n-gram table drafts, as {cause}"
        else:
            self.step_cost, self._kind = self._copy.share + _OVERHEAD, (self._copy.bits, context.temperature > 0)

    def observe(self, result: Verified) -> None:
        self._ngrams.observe(result)
        for link, token in zip(self._links, result.tokens.tolist()):
            self._margins.learn(self._kind, link.choice.margin, token == link.choice.token)
            if token != link.choice.token:
                break
        self._root, self._branching = int(result.tokens[-1]), result.branching
        self._links, self.depth, self._ended = [], 0, False
        self._after: DraftTree | None = None

    def outlook(self, budget: int) -> list[list[float]]:
        reach = math.prod(link.chance for link in self._links)
        if self.reason or self._ended or reach < _HOPELESS:
            return []
        if self._tree_after(budget).chances[1:].sum() >= min(_SURE, 0.8 * (budget - self.depth)):
            return []
        usual, steps = self._margins.usual(self._kind), []
        for _ in range(min(_LOOKAHEAD, budget - self.depth)):
            steps.append([reach * usual, reach * usual**2 * min(1.0, self._yield - 1)])
            reach *= usual**self._yield
        return steps

    def step_all(self, drafters: dict[int, Self], lookahead: Lookahead) -> None:
        width = min(max(1, TILE // lookahead.rows), lookahead.slots)
        if width < 1:
            for drafter in drafters.values():
                drafter._ended = True
            return
        own = {row: drafter._tree_for_copy(row, width, lookahead) for row, drafter in drafters.items()}
        half = max(1, width // 2)
        whole, halved = (sum(float(tree.chances[:size].sum()) for tree in own.values()) for size in (width, half))
        width = width if whole > _WHOLE_TILE * halved else half
        trees = [own.get(row, DraftTree.chain(self._root)).first(width) for row in range(lookahead.rows)]
        copy = self._copy
        scores = lookahead.run(lookahead.call.stand_in(copy.name, copy.weights_of, copy.storages), trees, width)
        paths: list[list[int]] = [[] for _ in trees]
        for rows in [[row] for row in drafters] if lookahead.takes_trees else [list(drafters)]:
            self._accept({row: drafters[row] for row in rows}, trees, scores, paths, lookahead)
        lookahead.keep(paths if lookahead.takes_trees else [max(paths, key=len)] * len(paths))

    def draft(self, budget: int) -> DraftTree:
        if not self._links:
            return self._tree_after(budget)
        paths: Paths = {}
        stem, reach = tuple[int, ...](), 1.0
        for choice, chance in self._links:
            paths[*stem, choice.token] = reach * chance
            if self._branching and choice.runner_up != choice.token:
                paths[*stem, choice.runner_up] = reach * (1 - chance) * _RUNNER_UP
            stem, reach = (*stem, choice.token), reach * chance
        if not self._ended:
            paths |= {stem + path: reach * chance for path, chance in paths_of(self._tree_after(budget)).items()}
        return tree_of(self._root, paths, budget)

    @property
    def _chain(self) -> list[int]:
        return [link.choice.token for link in self._links]

    def _tree_after(self, budget: int) -> DraftTree:
        if self._after is None or budget > self._budget:
            self._after, self._budget = self._ngrams.draft_after(self._chain, budget), budget
        return self._after.first(budget + 1)

    def _tree_for_copy(self, row: int, width: int, lookahead: Lookahead) -> DraftTree:
        depth = lookahead.depths[row] - self.depth - 1
        return admit(self._tree_after(width - 1), width, depth, lookahead.call.may_draft, lookahead.takes_trees)

    @staticmethod
    def _accept(
        drafters: "dict[int, QuantizedDrafter]", trees: list[DraftTree], scores: Scores, paths: list[list[int]],
        lookahead: Lookahead,
    ) -> None:  # fmt: skip
        """Walk these rows' trees together, as the model would if the copy's logits were its own."""

        def pick(nodes: list[int]) -> list[int] | None:
            tokens = [own._extend(row, node, scores, lookahead) for (row, own), node in zip(drafters.items(), nodes)]
            return None if any(drafter._ended for drafter in drafters.values()) else tokens

        for row, drafter in drafters.items():
            ids, chances, _ = scores.rows[row]
            drafter._ngrams.recycle_after(
                drafter._chain, trees[row], ids[: len(trees[row])], chances[: len(trees[row])]
            )
        walk([trees[row] for row in drafters], pick, [paths[row] for row in drafters])
        for row, drafter in drafters.items():
            drafter._yield += 0.1 * (len(paths[row]) - drafter._yield)

    def _extend(self, row: int, node: int, scores: Scores, lookahead: Lookahead) -> int:
        choice = lookahead.choice(row, self._chain, scores, node)
        self._links.append(_Link(choice, self._margins.chance(self._kind, choice.margin)))
        self.depth, self._after = len(self._links), None
        self._ended = lookahead.sampler.is_ending(choice.token) or not lookahead.call.may_draft(choice.token)
        return choice.token
