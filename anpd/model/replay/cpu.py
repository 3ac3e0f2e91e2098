"""The fast path on a CPU: replay a captured plan of kernel jobs, with none of the model's Python."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anpd.kernels import launch
from anpd.model.replay import lowering
from anpd.model.replay.backend import Pass, Report
from anpd.model.replay.capture import Capture
from anpd.model.replay.capturing import Capturing, Uncapturable
from anpd.model.replay.plan import PlanSet
from anpd.model.replay.pool import PlanKey


class Replay(Capturing):
    name, uses_kernels = "replay", True

    def why_not(self) -> str | None:
        kernels, parts = self.work.kernels, self.work.keys_and_values()
        if "cache" not in kernels:
            return kernels.why_none or kernels.left_out["cache"]
        if not (parts and all(launch.readable(part, part.dtype) for part in parts)):
            return "no replay, as our kernels cannot read the cache"
        return super().why_not()

    def rounded(self, width: int, rows: int) -> int:
        """A product costs the same for any number of tokens up to a whole vector or tile of them."""
        return width + -width % max(1, self.work.kernels.costs.free // rows) if width > 1 else width

    def open(self) -> None:
        super().open()
        self._set_key = replace(self._key, shape=(len(self.work.keys_and_values()[0]),))
        self._borrowed: list[PlanSet] = []  # This waits for the first pass, since shared passes do not need it.

    def close(self) -> None:
        while self._borrowed:
            self._pool.give_back(self._set_key, self._borrowed.pop())

    def _replay(self, step: Pass, key: PlanKey) -> tuple[Tensor, Report]:
        if not self._borrowed:
            self._borrowed.append(self._pool.borrow(self._set_key) or PlanSet())
        (own,) = self._borrowed
        if (plan := own.plans.get(key)) is None:
            allocate = own.allocator(step.inputs[0].shape[1], self.work.widest)
            plan = own.plans[key] = Capture(self._weights, self.work.kernels, allocate).run(self.forward, step)
            return plan.result, Report(self.name, False, plan.slowed_by)

        # A stand-in only drafts, so its replays need no proof.
        steady = key in self._pool.validated or key.stand_in is not None
        logits = plan.replay(step.inputs, descriptors_of(step))
        if not steady:  # The inputs are new, so a value that the capture took for a constant would show.
            if not are_equal(logits, step.run(lowering.Lowered(self.forward, self.work.kernels), *step.inputs)):
                raise Uncapturable("a replay gave other logits than the model's own code")
            self._pool.validated.add(key)
        return logits, Report(self.name, steady, plan.slowed_by)


def descriptors_of(step: Pass) -> NDArray[np.int64]:
    return np.concatenate((np.array([launch.describe(tensor) for tensor in step.moving], np.int64), step.slots()))


def are_equal(logits: Tensor, wanted: Tensor) -> bool:
    return torch.equal(logits, wanted) or torch.equal(logits.nan_to_num(), wanted.nan_to_num())
