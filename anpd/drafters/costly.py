"""What the verify step needs from a drafter whose guesses take time. It is not public."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

from anpd.decode.accept import Proposal
from anpd.draft import Context, DraftTree, Verified

# Feeds a row's last token and those after it to a `StandIn` for the model, on the model's cache, and keeps
# nothing. Gives the logits after each, or None if there is no room for so many.
Peek = Callable[[Any, list[int]], Tensor | None]


class CostlyDrafter(ABC):
    """It works in steps, and the verify step decides before each whether it will pay. `draft` itself is cheap."""

    top_guesses = 0
    wants_hidden_state = False
    samples = False  # whether it draws its drafts at random
    step_cost = 1.0  # a first guess, in passes of the model

    def __init__(self) -> None:
        self.proposals: list[Proposal] = []  # the chain drawn for this pass, with which the draft begins
        self.reason: str | None = None  # why it has given up

    @abstractmethod
    def start(self, context: Context) -> None: ...

    @abstractmethod
    def observe(self, result: Verified) -> None: ...

    @abstractmethod
    def draft(self, budget: int) -> DraftTree: ...

    @abstractmethod
    def outlook(self, budget: int) -> list[list[float]]:
        """For each further step that it could take, the chances of the nodes that it would add."""

    @abstractmethod
    def step(self, peek: Peek) -> None: ...

    def close(self) -> None:  # noqa: B027
        """The call has ended, well or not."""
