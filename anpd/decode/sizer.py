"""How wide a pass should be: the width with the most expected tokens for its measured cost."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from statistics import median

from anpd.decode.costs import Costs
from anpd.draft import DraftTree

# A width is the number of nodes in each row, with the root.
WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 48, 64)
SHARED_WIDTHS = (*WIDTHS[:-2], 40, 48, 56, 64, 80, 96, 112, 128, 192, 256)  # These count the nodes of all sequences.
WIDEST_WITH_STEPS = 32  # A costly drafter may always fill this width.
_MARGIN = 1.15  # A step must earn this multiple of its cost, which leaves out its slow steps of catching up.
_PATIENCE = 100  # A costly drafter that does not pay is tried again after this many times its cost.


def widths_for(rows: int, free: int, fewest: int, widths: Sequence[int] = WIDTHS) -> list[int]:
    """The widths worth offering, for products whose `TokenCosts` have these values."""
    widest = {-(-max(width * rows, fewest) // free): width for width in widths}
    return sorted({*widest.values(), *([1] if rows > 2 else [])})


class Sizer:
    """Chooses the widths of one segment. `table` keeps measured costs for later calls. With None, nothing is timed."""

    def __init__(
        self,
        widths: Sequence[int],
        table: dict[int, Costs] | None,
        warm_up: bool = False,
        knee: float | None = None,
        together: bool = True,  # whether a draft counts only if every row's is right
        calibrates: bool = True,
        temperature: float = 0.0,
    ) -> None:
        self._calibrates, self._margin = calibrates, _MARGIN if calibrates else 1.0
        self._widths, self._table, self._knee, self._together = widths, table, knee, together
        self._costs = Costs(widths, knee)
        self._cold = set(widths) if warm_up else set()  # widths whose next pass will include compiling
        self._last = self._passes = 0
        self._afresh = True
        self._expected = self._promised = self._delivered = 0.0
        self._trust = 1 / max(1.0, temperature)  # Drafters learn from greedy text, and overrate sampled text.
        # The unit of time is one pass of the narrowest width.
        self._tokens = self._time = 2.0  # These are moving sums over recent passes.
        self._spent = 0.0  # the time spent on this pass
        # Recent steps' times over their estimates. Their median ignores the slow steps in which a drafter catches up.
        self._step_costs = deque([1.0] * 3, maxlen=15)

    def ceiling(self, context: int) -> int:
        """Begin a pass after `context` tokens. Returns the widest draft that is worth asking for."""
        self._log_costs = self._costs_at(context).optimistic()
        self._spent = 0.0
        return min(self._widths[-1], max(16, 2 * self._last))

    def wants_step(
        self, trees: Sequence[DraftTree], outlooks: Sequence[list[list[float]]], guess: float, widest: int
    ) -> bool:
        """Whether some run of a costly drafter's next steps would earn more than decoding does in that time."""
        cost, rows = guess * median(self._step_costs) * self._margin, _chances(trees)
        # One lucky pass sets a recent rate that cannot be kept up, so this pass's own rate caps it.
        rate = min(self._tokens / self._time, max(map(self._worth, self._offers(rows, 1, widest))))

        def surplus(rows: list[list[float]]) -> float:
            return max(self._calibration() * gain - rate * price for _, gain, price in self._offers(rows, 1, widest))

        now = surplus(rows)
        for steps in range(1, 1 + max(map(len, outlooks))):
            added = [outlook[steps - 1] if steps <= len(outlook) else [] for outlook in outlooks]
            rows = [sorted(row + more, reverse=True) for row, more in zip(rows, added)]
            if surplus(rows) - rate * cost * steps > now:
                return True
        return self._costs.idle > _PATIENCE * cost

    def record_step(self, seconds: float | None, guess: float) -> None:
        """Note a costly drafter's step. It was estimated at `guess` passes, and took `guess` times `seconds`."""
        if seconds and (unit := self._costs.seconds()):
            self._step_costs.append(seconds / unit)
        self._spent += guess * median(self._step_costs)
        self._costs.idle = 0.0

    def choose(self, trees: Sequence[DraftTree], least: int, widest: int) -> int:
        return self._choose(_chances(trees), least, widest)

    def choose_shared(self, trees: Sequence[DraftTree], widest: int) -> int:
        """The total width of a pass in which each tree has its root, and the likeliest nodes fill the other lanes."""
        ranked = sorted((chance / len(trees) for row in _chances(trees) for chance in row), reverse=True)
        return self._choose([[0.0] * (len(trees) - 1) + ranked], len(trees), widest)

    def record(self, width: int, seconds: float | None, accepted: float) -> None:
        self._promised = self._promised * 0.97 + self._expected
        self._delivered = self._delivered * 0.97 + accepted
        self._tokens, self._time = self._tokens * 0.8 + 1 + accepted, self._time * 0.8 + self._spent
        self._last, self._passes = width, self._passes + 1
        self._costs.idle += self._spent
        if self._passes == 1 or width in self._cold:  # The first pass also allocates memory, so it is not timed.
            self._cold.discard(width)
        elif self._table is not None and seconds is not None and width in self._widths:
            self._costs.learn(width, seconds, self._afresh)
            self._afresh = False

    def _choose(self, rows: list[list[float]], least: int, widest: int) -> int:
        width, self._expected, price = max(self._offers(rows, least, widest), key=self._worth)
        self._spent += price
        return width

    def _worth(self, offer: tuple[int, float, float]) -> float:
        """An offer's expected tokens for each unit of time, counting the costly drafter's steps."""
        return (1 + self._calibration() * offer[1]) / (offer[2] + self._spent)

    def _calibration(self) -> float:
        """The share of a drafter's promised tokens that were lately accepted. Its chances are multiplied by this."""
        return min(1.0, (self._delivered + 2 * self._trust) / (self._promised + 2)) if self._calibrates else 1.0

    def _offers(self, rows: list[list[float]], least: int, widest: int) -> list[tuple[int, float, float]]:
        """Widths, each with the drafted tokens that it is expected to accept, and its cost in narrowest passes."""
        gains = _gains(rows, self._together)
        offers: list[tuple[int, float, float]] = []
        for width, cost in zip(self._widths, self._log_costs):
            if width >= least and (width <= widest or not offers):
                width, price = min(width, widest), math.exp(cost - self._log_costs[0])
                offers.append((width, gains[min(width, len(gains)) - 1], price))
                if width >= max(len(gains), self._last):
                    break
        return offers

    def _costs_at(self, context: int) -> Costs:
        if self._table is None:
            return self._costs
        band = max(context.bit_length() - 7, 0) // 2  # Bands end at 255 tokens, 1023, 4095 and so on.
        if band not in self._table:
            self._table[band] = Costs(self._widths, self._knee, self._table.get(band - 1) or self._table.get(band + 1))
        if self._costs is not self._table[band]:
            self._costs, self._afresh = self._table[band], True
        return self._costs


def _chances(trees: Sequence[DraftTree]) -> list[list[float]]:
    return [[min(p, 1.0) if p > 0 else 0.0 for p in tree.chances.tolist()[1:]] for tree in trees]


def _gains(rows: list[list[float]], together: bool) -> list[float]:
    """Entry w - 1 is the number of drafted tokens that a row is expected to accept at width w."""
    width = 1 + max(map(len, rows))
    if len(rows) == 1:
        return [0.0, *accumulate(rows[0])]
    columns = zip(*(row + [0.0] * (width - 1 - len(row)) for row in rows))
    return [0.0, *accumulate(math.prod(c) if together else sum(c) / len(c) for c in columns)]
