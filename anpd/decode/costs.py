"""What a pass of each width costs, learnt from real passes.

Cost need not rise with width, and the clock is noisy: the machine's speed drifts, the context grows, and a
pass can be held up. So a Kalman filter tracks the log cost of every width, with a drift that all share.
"""

import math
from collections.abc import Sequence

import numpy as np

_GROWTH = 0.3  # Before any pass is timed, the cost is assumed to be width ** _GROWTH.
# These three are the variances of that assumption, in log cost.
_TREND = 0.35**2  # of the exponent
_SHAPE = 0.25**2  # added by each doubling of the width
_BUMPS = 0.06**2  # of each width on its own
_KNOWN = 0.06  # On our kernels the curve is roughly known, and the variances are multiplied by this.
_NOISE = 0.1**2  # This is the variance of one timing.
_HICCUPS = 0.5  # A pass that is slower than expected gets this much of its squared excess as extra variance.
_DRIFT = 0.04**2  # All costs drift together with this variance from pass to pass.
_AGEING = 3e-4  # With each pass, this share of the first uncertainty returns.
_OPTIMISM = 1.2  # A width is tried if it would pay at a cost this many standard deviations below the estimate.


class Costs:
    def __init__(self, widths: Sequence[int], knee: float | None = None, like: "Costs | None" = None) -> None:
        """`knee` is the width at which arithmetic takes as long as reading the weights, if that is known."""
        self._widths = list(widths)
        logs, doublings = np.log(self._widths), np.log2(self._widths)
        shape = _SHAPE * np.minimum.outer(doublings, doublings) + _BUMPS * np.eye(len(logs))
        shape += _TREND * np.outer(logs, logs)
        prior = _GROWTH * logs
        if knee is not None:
            prior, shape = np.log(np.hypot(1, np.divide(self._widths, knee))), _KNOWN * shape
        self._step = _DRIFT + _AGEING * shape
        self._mean: np.ndarray = like._mean if like else prior
        self._covariance: np.ndarray = like._covariance + 0.03 * shape if like else shape
        self._last: int = like._last if like else 0
        self._timed: bool = like._timed if like else False
        self.idle = 0.0  # the time since a costly drafter's last step, in narrowest passes and across calls

    def seconds(self) -> float | None:
        """The time of the narrowest pass, or None if no pass has been timed."""
        return math.exp(self._mean[0]) if self._timed else None

    def optimistic(self) -> list[float]:
        """For each width, a low but plausible log cost. The last pass's width is the one that counts as certain."""
        covariance, last = self._covariance, self._last
        doubt = np.sqrt(np.abs(covariance.diagonal() + covariance[last, last] - 2 * covariance[last]))
        first, *others = (self._mean - _OPTIMISM * doubt).tolist()
        floor = first + 0.04  # No draft makes a pass cheaper, and a tiny gain is not worth a try.
        return [first, *(max(cost, floor) for cost in others)]

    def learn(self, width: int, seconds: float, afresh: bool) -> None:
        """Take in one timing. `afresh` says that the machine's speed may have changed by any amount since the last."""
        index = self._last = self._widths.index(width)
        self._timed = True
        mean, covariance = self._mean, self._covariance + self._step
        surprise = math.log(max(seconds, 1e-9)) - mean[index]
        if afresh:
            mean, covariance, surprise = mean + surprise, covariance + 100, 0.0
        shared = covariance[index]
        # A pass can be held up but never hurried, so a surprisingly slow one is believed less.
        variance = shared[index] + _NOISE + _HICCUPS * max(surprise, 0) ** 2
        self._mean = mean + shared * (surprise / variance)
        self._covariance = covariance - shared[:, None] * (shared / variance)
