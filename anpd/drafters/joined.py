"""A costly drafter and the n-gram table in one tree."""

from collections import defaultdict
from typing import TYPE_CHECKING

from anpd.decode.costly import CostlyDrafter
from anpd.draft import Context, DraftTree, Verified
from anpd.drafters.ngram import NGramDrafter
from anpd.paths import Paths, steps_of, tree_of

if TYPE_CHECKING:
    from anpd.decode.lookahead import Lookahead

_LONG_MATCH = 0.75  # If the table gives a path of three tokens this chance, the costly drafter takes no step.


class JoinedDrafter(CostlyDrafter):
    top_guesses = NGramDrafter.top_guesses

    def __init__(self, costly: CostlyDrafter) -> None:
        super().__init__()
        self._costly, self._ngrams = costly, NGramDrafter()
        self.wants_hidden_state = costly.wants_hidden_state

    def start(self, context: Context) -> None:
        self._ngrams.start(context)
        self._costly.start(context)
        self.samples, self.step_cost = self._costly.samples, self._costly.step_cost
        # In a batch, sampled chains are checked without the table's nodes, so the table cannot replace a step.
        self._table_unused = self.samples and context.rows * (context.generation_config.num_return_sequences or 1) > 1

    def observe(self, result: Verified) -> None:
        self._ngrams.observe(result)
        self._costly.observe(result)
        self._free: DraftTree | None = None
        self._branching, self.depth = result.branching, 0
        self._copy_state()

    def outlook(self, budget: int) -> list[list[float]]:
        """The costly drafter's outlook, less what the table is expected to get anyway."""
        if self._table_unused:
            return self._costly.outlook(budget)
        free = self._from_table(budget)
        covered, likeliest = [0.0] * (budget + 1), [0.0] * (budget + 1)
        for depth, chance in zip(free.depths, free.chances.tolist()):
            covered[depth], likeliest[depth] = covered[depth] + chance, max(likeliest[depth], chance)
        if likeliest[min(3, budget)] >= _LONG_MATCH:
            return []
        steps = zip(self._costly.outlook(budget), covered[self.depth + 1 :])
        return [[chance * max(0, 1 - mass) for chance in chances] for chances, mass in steps]

    def step(self, row: int, lookahead: "Lookahead") -> None:
        self._costly.step(row, lookahead)
        self.depth += 1
        self._copy_state()

    def draft(self, budget: int) -> DraftTree:
        free, paid = self._from_table(budget), self._costly.draft(budget)
        if len(paid) == 1:
            return free
        if self.proposals and not self._branching:
            return paid
        return tree_of(paid.tokens[0], _union(paid, free), budget, [token for token, _ in self.proposals])

    def close(self) -> None:
        self._costly.close()

    def _from_table(self, budget: int) -> DraftTree:
        if self._free is None:
            self._free = self._ngrams.draft(budget)
        return self._free

    def _copy_state(self) -> None:
        self.proposals = self._costly.proposals
        self.reason = self._costly.reason and f"only the n-gram table drafts, as {self._costly.reason}"


def _union(*trees: DraftTree) -> Paths:
    """Merge trees. A token that several trees hold gets a higher chance, and siblings' chances add up to 1 at most."""
    steps: Paths = {}
    for tree in trees:
        for path, chance in steps_of(tree).items():
            steps[path] = 1 - (1 - steps.get(path, 0)) * (1 - chance)
    totals = defaultdict[tuple[int, ...], float](float)
    for path, chance in steps.items():
        totals[path[:-1]] += chance
    paths: Paths = {}
    for path, chance in steps.items():
        paths[path] = paths.get(path[:-1], 1) * chance / max(1, totals[path[:-1]])
    return paths
