"""Turn a guesser's own confidence into the chance that the model agrees."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

_MEMORY = 0.99  # the share of the past that each trial leaves
_SURE = 0.98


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
