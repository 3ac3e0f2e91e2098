"""How wide a pass should be: the width with the most expected tokens for its measured cost."""

import math
from collections.abc import Sequence
from itertools import accumulate

from anpd.draft import DraftTree
from anpd.verify.costs import Costs

WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 48, 64)  # nodes a row, with the root
COMPILED_WIDTHS = (1, 4, 16, 32, 64)  # few, as each is compiled


class Sizer:
    """Chooses widths for one stretch of one call. `table` keeps the costs for later calls; None uses no clock."""

    def __init__(
        self,
        widths: Sequence[int],
        table: dict[int, Costs] | None,
        warm_up: bool = False,
        knee: float | None = None,
    ) -> None:
        self._widths, self._table, self._knee = widths, table, knee
        self._costs = Costs(widths, knee)
        self._cold = set(widths) if warm_up else set()  # widths whose next pass will include compiling
        self._last = self._passes = 0
        self._afresh = True
        self._expected = self._promised = self._delivered = 0.0

    def ceiling(self) -> int:
        """The widest draft that is worth asking for."""
        return min(self._widths[-1], max(16, 2 * self._last))

    def choose(self, trees: Sequence[DraftTree], together: bool, context: int, widest: int) -> int:
        gains = _gains(trees, together)
        # A drafter's chances count for as much as they have lately come true.
        honesty = min(1.0, (self._delivered + 2) / (self._promised + 2))
        best, best_worth = 1, -math.inf
        for width, cost in zip(self._widths, self._costs_at(context).hoped()):
            if width > widest:
                break
            worth = math.log1p(honesty * gains[min(width, len(gains)) - 1]) - cost
            if worth > best_worth:
                best, best_worth = width, worth
            if width >= len(gains):
                break
        self._expected = gains[min(best, len(gains)) - 1]
        return best

    def record(self, width: int, seconds: float | None, accepted: float) -> None:
        self._promised = self._promised * 0.97 + self._expected
        self._delivered = self._delivered * 0.97 + accepted
        self._last, self._passes = width, self._passes + 1
        if self._passes == 1 or width in self._cold:  # The first pass allocates.
            self._cold.discard(width)
        elif self._table is not None and seconds is not None:
            self._costs.learn(width, seconds, self._afresh)
            self._afresh = False

    def _costs_at(self, context: int) -> Costs:
        if self._table is None:
            return self._costs
        band = max(context.bit_length() - 7, 0) // 2  # up to 255 tokens, 1023, 4095...
        if band not in self._table:
            self._table[band] = Costs(self._widths, self._knee, self._table.get(band - 1) or self._table.get(band + 1))
        if self._costs is not self._table[band]:
            self._costs, self._afresh = self._table[band], True
        return self._costs


def _gains(trees: Sequence[DraftTree], together: bool) -> list[float]:
    """[width - 1]: the drafted tokens that a row is expected to accept."""
    width = max(map(len, trees))
    rows = [[min(p, 1.0) if p > 0 else 0.0 for p in tree.chances.tolist()[1:]] for tree in trees]
    if len(rows) == 1:
        return [0.0, *accumulate(rows[0])]
    columns = zip(*(row + [0.0] * (width - 1 - len(row)) for row in rows))
    return [0.0, *accumulate(math.prod(c) if together else sum(c) / len(c) for c in columns)]
