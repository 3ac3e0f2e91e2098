"""The optional part of the drafter protocol, for drafters whose guesses take time. It is not public."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Self

from anpd.decode.accept import Proposal
from anpd.draft import Drafter

if TYPE_CHECKING:  # `import anpd` must not need the private names of transformers.
    from anpd.decode.lookahead import Lookahead


class CostlyDrafter(Drafter, ABC):
    """A drafter that works in steps. Before each, the sizer decides whether it will pay. `draft` itself is cheap."""

    top_guesses = 0
    wants_hidden_state = False
    samples = False  # whether it draws its drafts at random
    step_cost = 1.0  # a first estimate of one step's time, in passes of the model
    steps_together = False  # whether one step serves all rows at that cost
    calibrated = False  # whether it corrects its chances by itself, so that the sizer need not
    depth = 0  # the depth to which it has drafted for this pass
    reason: str | None = None  # why it has given up

    def __init__(self) -> None:
        self.proposals: list[Proposal] = []  # If it samples, these are the draft's first nodes, which form a chain.

    @abstractmethod
    def outlook(self, budget: int) -> list[list[float]]:
        """For each further step that it could take, the chances of the nodes that it would add."""

    def step(self, row: int, lookahead: "Lookahead") -> None:
        raise NotImplementedError

    def step_all(self, drafters: dict[int, Self], lookahead: "Lookahead") -> None:
        """Take one step for each row in `drafters`, which includes this drafter's row."""
        for row, drafter in drafters.items():
            drafter.step(row, lookahead)

    def close(self) -> None:
        """Free what the drafter holds. This is called when the call ends, even by an error."""
