"""The fast path on a CPU: replay a captured plan of kernel jobs, with none of the model's Python."""

from dataclasses import replace

import numpy as np
import torch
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
        self._set: PlanSet = self._pool.borrow(self._set_key) or PlanSet()

    def close(self) -> None:
        self._pool.give_back(self._set_key, self._set)

    def _replay(self, step: Pass, key: PlanKey) -> tuple[Tensor, Report]:
        if (plan := self._set.plans.get(key)) is None:
            allocate = self._set.allocator(step.inputs[0].shape[1], self.work.widest)
            plan = self._set.plans[key] = Capture(self._weights, self.work.kernels, allocate).run(self.forward, step)
            return plan.result, Report(self.name, False, plan.slowed_by)

        # A stand-in only drafts, so its replays need no proof.
        steady = key in self._pool.validated or key.stand_in is not None
        moving = np.array([launch.describe(tensor) for tensor in step.moving], np.int64)
        logits = plan.replay(step.inputs, np.concatenate((moving, step.slots())))
        if not steady:  # The inputs are new, so a value that the capture took for a constant would show.
            wanted = step.run(lowering.Lowered(self.forward, self.work.kernels), *step.inputs)
            if not (torch.equal(logits, wanted) or torch.equal(logits.nan_to_num(), wanted.nan_to_num())):
                raise Uncapturable("a replay gave other logits than the model's own code")
            self._pool.validated.add(key)
        return logits, Report(self.name, steady, plan.slowed_by)
