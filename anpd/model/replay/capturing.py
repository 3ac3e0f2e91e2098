"""What the two back ends that capture a pass and replay it have in common."""

import copy
from abc import abstractmethod
from dataclasses import replace
from typing import Self

from torch import Tensor

from anpd import errors
from anpd.model.replay.backend import Backend, Pass, Report, StandIn, Workload
from anpd.model.replay.eager import Eager
from anpd.model.replay.pool import PlanKey


class Uncapturable(Exception):
    """The pass cannot be replayed, and the message says why. If `lasting`, later calls do not try again."""

    def __init__(self, cause: str, lasting: bool = True) -> None:
        super().__init__(f"no replay, as {cause}")
        self.lasting = lasting


class Capturing(Backend):
    """Captures the first pass of each shape, compares the first replay with the model's Python, and then replays."""

    def __init__(self, work: Workload) -> None:
        self.work, self.forward = work, work.model
        self._obstacles: dict[PlanKey, str] = {}  # These hold for this segment only.

    @abstractmethod
    def _replay(self, step: Pass, key: PlanKey) -> tuple[Tensor, Report]:
        """Run the pass from the plan with this key, or capture that plan. It may raise `Uncapturable`."""

    def why_not(self) -> str | None:
        users_code = self.work.users_code()
        return users_code and f"{users_code} prevents replay"

    def open(self) -> None:
        assert self.work.plans is not None
        self._pool, self._key, self._weights = self.work.plans()

    def run(self, step: Pass) -> tuple[Tensor, Report]:
        key, steady = replace(self._key, layout=step.layout), True
        # `why_not` is asked again because the user may add a hook in mid-call.
        if not (obstacle := Capturing.why_not(self) or self._obstacles.get(key) or self._pool.obstacles.get(key)):
            try:
                return self._replay(step, replace(key, shape=step.inputs[0].shape))
            except Uncapturable as error:
                obstacle, steady = str(error), False
                (self._pool.obstacles if error.lasting else self._obstacles)[key] = obstacle
            except Exception as error:  # If the fault is the model's own, the eager pass raises it again.
                errors.raise_if_out_of_memory(error)
                obstacle = self._obstacles[key] = f"no replay, as capturing failed ({errors.summary(error)})"
                steady = False
        return step.run(self.forward, *step.inputs), Report(Eager.name, steady, obstacle)

    def for_stand_in(self, stand_in: StandIn) -> Self | Eager:
        if stand_in.name is None:
            return Eager(self.work, stand_in.model)
        other = copy.copy(self)  # It shares this back end's plans, under keys of its own.
        other.forward, other._weights = stand_in.model, self._weights | stand_in.weights
        other._key = replace(self._key, stand_in=stand_in.name)
        return other
