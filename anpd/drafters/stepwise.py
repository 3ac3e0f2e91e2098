"""Draft with a cheaper model, one token a step. Its runners-up join the tree as leaves."""

import functools
from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from anpd.decode.costly import CostlyDrafter
from anpd.decode.lookahead import Lookahead
from anpd.draft import Context, DraftTree, Verified
from anpd.drafters.calibration import Calibration, Guess
from anpd.model.replay.backend import StandIn
from anpd.paths import Paths, tree_of

Peek = Callable[[StandIn, list[int]], Tensor | None]  # `Lookahead.peek` for one row

_USUAL = (0.65, 0.12, 0.05)  # At first, the three best guesses are assumed to be right this often.
_SHARPNESS = 0.7  # A greedy model agrees with a guess more often than the guess's own probability says.
_LOOKAHEAD = 6  # The outlook covers this many further steps.


class StepwiseDrafter(CostlyDrafter):
    def __init__(self, calibration: Calibration) -> None:
        super().__init__()
        self._calibration = calibration
        self._steps: list[list[Guess]] = []  # Each step's first guess extends the chain.
        self._stuck = False

    @abstractmethod
    def _logits_after(self, chain: list[int], peek: Peek) -> Tensor | None:
        """The cheaper model's logits after the text and `chain`."""

    def start(self, context: Context) -> None:
        self._temperature = context.temperature or _SHARPNESS

    def observe(self, result: Verified) -> None:
        for guesses, token in zip(self._steps, self._outcome(result) if self._steps else ()):
            self._calibration.learn(self.samples, guesses, token, _USUAL)
            if token != guesses[0].token:
                break
        self._root, self._branching = int(result.tokens[-1]), result.branching
        self._steps, self.proposals, self._stuck, self.depth = [], [], False, 0

    def outlook(self, budget: int) -> list[list[float]]:
        if self.reason or self._stuck:
            return []
        paths = self._paths()
        reach = paths[tuple(self._chain())] if self._steps else 1.0
        usual = self._calibration.usual(self.samples, _USUAL)[: self._rivals()]
        if sum(chance > reach * usual[0] for chance in paths.values()) >= budget:
            return []  # The tree is full of likelier nodes.
        further = range(min(_LOOKAHEAD, budget - len(self._steps)))
        return [[reach * usual[0] ** ahead * chance for chance in usual] for ahead in further]

    def step(self, row: int, lookahead: Lookahead) -> None:
        logits = self._logits_after(self._chain(), functools.partial(lookahead.peek, row))
        self.depth += 1
        self._stuck = logits is None
        if logits is not None:
            self._steps.append(self._calibration.weigh(self.samples, *self._guess(logits.float().nan_to_num())))

    def draft(self, budget: int) -> DraftTree:
        return tree_of(self._root, self._paths(), budget, self._chain() if self.samples else ())

    def _guess(self, logits: Tensor) -> tuple[list[int], list[float]]:
        claims, tokens = torch.softmax(logits / self._temperature, -1).topk(min(self._rivals(), len(logits)))
        return tokens.tolist(), claims.tolist()

    def _outcome(self, result: Verified) -> list[int]:
        """The tokens that really followed the text from which the steps began."""
        return list(result.tokens.tolist())

    def _rivals(self) -> int:
        return len(_USUAL) if self._branching and not self.samples else 1

    def _chain(self) -> list[int]:
        return [guesses[0].token for guesses in self._steps]

    def _paths(self) -> Paths:
        paths: Paths = {}
        stem: tuple[int, ...] = ()
        for guesses in self._steps:
            paths |= {(*stem, guess.token): paths.get(stem, 1) * guess.chance for guess in guesses}
            stem += (guesses[0].token,)
        return paths
