"""Turn a guesser's own confidence into the chance that the model agrees."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

_MEMORY = 0.99  # the share of the past that each trial leaves
_SURE = 0.98
_FIRST_MARGINS = {4: (0.5, 0.87), 6: (0.15, 0.95), 8: (0.06, 0.98)}  # by bits: what `Margins` starts from


@dataclass(frozen=True, slots=True)
class Guess:
    token: int
    claim: float  # the guesser's own probability
    kind: Hashable  # guesses that are judged together
    chance: float


class Calibration:
    """A claim counts for as much as claims of its kind have lately come true. It holds no text."""

    def __init__(self) -> None:
        self._scale: dict[Hashable, tuple[float, float]] = {}  # hits and claims
        self._usual: defaultdict[Hashable, dict[int, float]] = defaultdict(dict)

    def weigh(self, source: Hashable, tokens: Sequence[int], claims: Sequence[float]) -> list[Guess]:
        """Rival guesses at one token, likeliest first."""
        guesses, left = [], _SURE
        for rank, (token, claim) in enumerate(zip(tokens, claims)):
            kind = source, min(rank, 1), claim > 0.6
            hits, claimed = self._scale.get(kind, (0, 0))
            chance = min(left, claim * (hits + 0.8) / (claimed + 1)) if claim > 0 else 0.0
            guesses.append(Guess(token, claim, kind, chance))
            left -= chance
        return guesses

    def usual(self, source: Hashable, priors: Sequence[float]) -> list[float]:
        """How often a first guess is right, a second, and so on."""
        return [self._usual[source].get(rank, prior) for rank, prior in enumerate(priors)]

    def learn(self, source: Hashable, guesses: Sequence[Guess], token: int, priors: Sequence[float]) -> None:
        for guess in guesses:
            hits, claimed = self._scale.get(guess.kind, (0, 0))
            if guess.claim > 0:
                self._scale[guess.kind] = hits * _MEMORY + (guess.token == token), claimed * _MEMORY + guess.claim
        for rank, (guess, usual) in enumerate(zip(guesses, self.usual(source, priors))):
            self._usual[source][rank] = usual + 0.05 * ((guess.token == token) - usual)


class Margins:
    """The chance that the model agrees with its low-bit copy, from the gap between the copy's two best logits.

    It disagrees with chance exp(-margin / scale) / 2. The scale is learnt for each kind: (bits, whether sampling).
    """

    def __init__(self) -> None:
        self._learnt: dict[tuple[int, bool], tuple[float, float]] = {}  # the scale, and how often it agrees

    def chance(self, kind: tuple[int, bool], margin: float) -> float:
        return min(0.995, 1 - math.exp(-margin / self._of(kind)[0]) / 2)

    def usual(self, kind: tuple[int, bool]) -> float:
        return self._of(kind)[1]

    def learn(self, kind: tuple[int, bool], margin: float, agreed: bool) -> None:
        """One step up the gradient of the likelihood."""
        (scale, usual), chance = self._of(kind), self.chance(kind, margin)
        slope = min(margin / scale, 4) * (-(1 - chance) / chance if agreed else 1)
        self._learnt[kind] = max(0.01, scale * math.exp(0.03 * slope)), usual + 0.01 * (agreed - usual)

    def _of(self, kind: tuple[int, bool]) -> tuple[float, float]:
        return self._learnt.get(kind) or _FIRST_MARGINS[kind[0]]
