"""How wide a pass should be: the width with the most expected tokens for its measured cost."""

import math
from collections.abc import Hashable, Sequence
from itertools import accumulate

from anpd.draft import DraftTree

WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 48, 64)  # nodes a row, with the root
COMPILED_WIDTHS = (1, 4, 16, 32, 64)  # few, as each is compiled
_GUESSED_GROWTH = 0.15  # An untried width is hoped to cost width ** this, so it is tried once it might pay.
_DOUBT = 0.08  # taken off the log cost of a width that was measured once; less with more, more with age
_FORGETTING = 0.99


class Costs:
    """The log cost of each width relative to the others. It need not rise with the width.

    The speed of the machine drifts and the context grows, so only neighbouring passes are compared.
    """

    def __init__(self, like: "Costs | None" = None) -> None:
        self.relative: dict[int, float] = dict(like.relative) if like else {}
        self.trials: dict[int, float] = dict.fromkeys(self.relative, 0.5)

    def hoped(self, width: int) -> float:
        if width in self.relative:
            return self.relative[width] - _DOUBT / math.sqrt(self.trials.get(width, 0) + 0.05)
        nearest = min(list(self.relative), key=lambda known: abs(math.log(known / width)), default=1)
        # Narrower may well be much cheaper; wider is hoped to be hardly dearer.
        growth = _GUESSED_GROWTH if width > nearest else 0.4
        return self.relative.get(nearest, 0) + growth * math.log(width / nearest)

    def learn(self, width: int, relative: float) -> None:
        trials = self.trials.get(width, 0)
        known = self.relative.get(width, relative)
        step = max(-0.7, min(relative - known, 0.7))
        self.trials[width] = min(trials + 1, 12)
        self.relative[width] = known + step / (trials + 1)


class Sizer:
    """Chooses widths for one stretch of one call. `table` keeps the costs for later calls; None uses no clock."""

    def __init__(
        self, widths: Sequence[int], table: dict[Hashable, Costs] | None, warm_up: bool = False
    ) -> None:
        self._widths, self._table = widths, table
        self._costs = Costs()
        self._cold = set(widths) if warm_up else set()  # widths whose next pass will include compiling
        self._level: float | None = None  # log seconds, less the relative cost
        self._last = self._passes = 0
        self._expected = self._promised = self._delivered = 0.0

    def ceiling(self) -> int:
        """The widest draft that is worth asking for."""
        return min(self._widths[-1], max(16, 2 * self._last))

    def choose(self, trees: Sequence[DraftTree], together: bool, context: int, widest: int) -> int:
        if self._table is not None:
            self._costs = self._costs_at(context, self._table)
        gains = _gains(trees, together)
        # A drafter's chances count for as much as they have lately come true.
        honesty = min(1.0, (self._delivered + 1) / (self._promised + 1))
        best, best_worth = 1, -math.inf
        for width in self._widths:
            if width > widest:
                break
            worth = math.log1p(honesty * gains[min(width, len(gains)) - 1]) - self._costs.hoped(width)
            if worth > best_worth:
                best, best_worth = width, worth
            if width >= len(gains):
                break
        self._expected = gains[min(best, len(gains)) - 1]
        return best

    def record(self, width: int, seconds: float, accepted: float) -> None:
        self._promised = self._promised * 0.97 + self._expected
        self._delivered = self._delivered * 0.97 + accepted
        self._passes += 1
        last, self._last = self._last, width
        if self._table is None or self._passes == 1 or width in self._cold:  # The first pass allocates.
            self._cold.discard(width)
            return
        costs, observed = self._costs, math.log(max(seconds, 1e-9))
        for known in list(costs.trials):
            costs.trials[known] *= _FORGETTING
        if width not in costs.relative and self._level is None:
            costs.learn(width, costs.hoped(width))
        if self._level is None:
            self._level = observed - costs.relative[width]
        elif width != last or width not in costs.relative:
            costs.learn(width, observed - self._level)
        else:
            costs.trials[width] = min(costs.trials.get(width, 0) + 0.25, 12)
        # A pass can be held up but never hurried, so believe a fast one more than a slow one.
        surprise = observed - costs.relative[width] - self._level
        self._level += 0.7 * surprise if surprise < 0 else 0.4 * min(surprise, 0.3)

    @staticmethod
    def _costs_at(context: int, table: dict[Hashable, Costs]) -> Costs:
        band = max(context.bit_length() - 7, 0) // 2  # up to 255 tokens, 1023, 4095...
        if band not in table:
            table[band] = Costs(table.get(band - 1) or table.get(band + 1))
        return table[band]


def _gains(trees: Sequence[DraftTree], together: bool) -> list[float]:
    """[width - 1]: the drafted tokens that a row is expected to accept."""
    width = max(map(len, trees))
    rows = [[min(p, 1.0) if p > 0 else 0.0 for p in tree.chances.tolist()[1:]] for tree in trees]
    if len(rows) == 1:
        return [0.0, *accumulate(rows[0])]
    columns = zip(*(row + [0.0] * (width - 1 - len(row)) for row in rows))
    return [0.0, *accumulate(math.prod(c) if together else sum(c) / len(c) for c in columns)]
