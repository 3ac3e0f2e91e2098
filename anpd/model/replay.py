"""Decide when a pass is recorded or replayed, and prove once for a model that a replay is the same."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from anpd.model.capture import Tape

_MOST_TAPES = 8
# Recording costs about what three replays save. So the answer must be far from its limit, and a width that is
# not among the usual ones must have been used before.
_USUAL_WIDTH, _TOKENS_AFTER = 12, 20


@dataclass
class Standing:
    """Whether a kind of call can be replayed. None until a replay has been compared with a real pass."""

    faithful: bool | None = None


class Replayer:
    def __init__(self, standing: Standing, is_watched: Callable[[], bool], tokens: int, patience: int = 0) -> None:
        """At most `tokens` are to come. Each width runs `patience` more times than usual before it is recorded."""
        self._patience = patience
        self._standing, self._is_watched, self._tokens = standing, is_watched, tokens
        self._tapes: dict[int, Tape] = {}
        self._uses = Counter[int]()
        self.steady = True  # False after a pass that also recorded or compared

    def run(self, call: Callable[..., Tensor], fed: list[Tensor], masks: list[Tensor], done: int) -> Tensor:
        """`call(*fed)`, after `done` tokens. The first of `fed` is the token ids."""
        standing, width = self._standing, fed[0].shape[1]
        self.steady = standing.faithful is False or self._is_watched()
        if self.steady:
            return call(*fed)
        if tape := self._tapes.get(width):
            result = tape.replay(fed, masks)
            self.steady = standing.faithful is True
            if self.steady:
                return result
            real = call(*fed)
            standing.faithful = torch.equal(result, real)
            return real
        self._uses[width] += 1
        worthwhile = (
            self._uses[width] > self._patience + (width > _USUAL_WIDTH) and self._tokens - done >= _TOKENS_AFTER
        )
        self.steady = not worthwhile or len(self._tapes) >= _MOST_TAPES
        if self.steady:
            return call(*fed)
        tape = Tape()
        result = tape.record(call, fed, masks, strict=standing.faithful is None)
        if tape.spoilt:
            standing.faithful = False
        else:
            self._tapes[width] = tape
        return result
