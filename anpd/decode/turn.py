"""A call's decoding is a generator, so that a scheduler can run other calls between its passes."""

import contextlib
from collections.abc import Generator
from typing import Any, NamedTuple

from anpd.decode.drafting import RowDrafting
from anpd.decode.pacing import InStep
from anpd.decode.scores import Score
from anpd.decode.step import step
from anpd.model import modes
from anpd.model.verify.call import ModelCall
from anpd.model.verify.verifier import Verifier


class Turn(NamedTuple):
    """The call's next pass, which whoever runs the generator must make, or have it share."""

    drafting: RowDrafting
    verifier: Verifier
    score: Score
    pacing: InStep
    call: ModelCall
    is_lasting: bool  # False for the few steps at a limit, or at an answer's end

    def take(self) -> None:
        step(self.drafting, self.verifier, self.score, self.pacing)


# A number stands between two chunks of the prefill, and counts the columns that are left to read. The generator
# returns what `generate` does. If it is closed early, it leaves the model and the user's cache fit to go on with.
Turns = Generator[Turn | int, None, Any]


def run_alone(turns: Turns) -> Any:
    with modes.restored(), contextlib.closing(turns):
        while True:
            try:
                turn = next(turns)
            except StopIteration as end:
                return end.value
            except RuntimeError as error:  # Python makes this of a StopIteration from the user's streamer.
                is_converted = isinstance(error.__cause__, StopIteration) and "generator raised" in str(error)
                raise (error.__cause__ if is_converted else error) from error.__cause__  # type: ignore[misc]
            if isinstance(turn, Turn):
                turn.take()
