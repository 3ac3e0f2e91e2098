"""Turn a guesser's own confidence into the chance that the model agrees."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_MEMORY = 0.99  # Each new observation multiplies the earlier counts by this.
_SURE = 0.98  # The chances of rival guesses add up to at most this.
_FIRST_MARGINS = {4: (0.5, 0.87), 6: (0.15, 0.95), 8: (0.06, 0.98)}  # `Margins` starts from these, by bits.


@dataclass(frozen=True, slots=True)
class Guess:
    token: int
    claim: float  # the guesser's own probability
    group: Hashable  # Guesses of one group are calibrated together.
    chance: float


class Calibration:
    """Scales each claim by how often the claims of its group have lately come true. It holds no text."""

    def __init__(self) -> None:
        self._scale: dict[Hashable, tuple[float, float]] = {}  # for each group: the hits, and the sum of the claims
        self._usual: defaultdict[Hashable, dict[int, float]] = defaultdict(dict)

    def weigh(self, source: Hashable, tokens: Sequence[int], claims: Sequence[float]) -> list[Guess]:
        """Give calibrated chances to rival guesses at one token, which come likeliest first."""
        guesses, left = [], _SURE
        for rank, (token, claim) in enumerate(zip(tokens, claims)):
            group = source, min(rank, 1), claim > 0.6
            hits, claimed = self._scale.get(group, (0, 0))
            chance = min(left, claim * (hits + 0.8) / (claimed + 1)) if claim > 0 else 0.0
            guesses.append(Guess(token, claim, group, chance))
            left -= chance
        return guesses

    def usual(self, source: Hashable, priors: Sequence[float]) -> list[float]:
        """How often a first guess is right, a second, and so on."""
        return [self._usual[source].get(rank, prior) for rank, prior in enumerate(priors)]

    def learn(self, source: Hashable, guesses: Sequence[Guess], token: int, priors: Sequence[float]) -> None:
        for guess in guesses:
            hits, claimed = self._scale.get(guess.group, (0, 0))
            if guess.claim > 0:
                self._scale[guess.group] = hits * _MEMORY + (guess.token == token), claimed * _MEMORY + guess.claim
        for rank, (guess, usual) in enumerate(zip(guesses, self.usual(source, priors))):
            self._usual[source][rank] = usual + 0.05 * ((guess.token == token) - usual)


class CopyKey(NamedTuple):
    bits: int
    sampling: bool


class Margins:
    """The chance that the model agrees with its low-bit copy, from the gap between the copy's two best logits.

    The model disagrees with chance exp(-margin / scale) / 2, and a scale is learnt for each key.
    """

    def __init__(self) -> None:
        self._learnt: dict[CopyKey, tuple[float, float]] = {}  # the scale, and how often the model agrees

    def chance(self, key: CopyKey, margin: float) -> float:
        return min(0.995, 1 - math.exp(-margin / self._of(key)[0]) / 2)

    def usual(self, key: CopyKey) -> float:
        return self._of(key)[1]

    def learn(self, key: CopyKey, margin: float, agreed: bool) -> None:
        """Move the scale one step up the gradient of the likelihood."""
        (scale, usual), chance = self._of(key), self.chance(key, margin)
        slope = min(margin / scale, 4) * (-(1 - chance) / chance if agreed else 1)
        self._learnt[key] = max(0.01, scale * math.exp(0.03 * slope)), usual + 0.01 * (agreed - usual)

    def _of(self, key: CopyKey) -> tuple[float, float]:
        return self._learnt.get(key) or _FIRST_MARGINS[key.bits]
