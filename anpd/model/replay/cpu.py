"""The fast path on a CPU: replay a captured plan of kernel jobs, with none of the model's Python."""

import numpy as np
import torch
from torch import Tensor

from anpd.kernels import launch
from anpd.kernels.tiles import TOKENS
from anpd.model.replay import lowering
from anpd.model.replay.backend import Pass, Report, Workload
from anpd.model.replay.capture import Capture
from anpd.model.replay.capturing import Capturing, Uncapturable
from anpd.model.replay.plan import Plan
from anpd.model.replay.pool import POOL_BYTES, PlanKey, size_of


class Replay(Capturing):
    name, uses_kernels = "replay", True

    def __init__(self, work: Workload) -> None:
        super().__init__(work)
        self._borrowed: dict[PlanKey, Plan] = {}  # The least recently used comes first.

    def why_not(self) -> str | None:
        kernels, parts = self.work.kernels, self.work.keys_and_values()
        if "cache" not in kernels:
            return kernels.why_none or kernels.left_out["cache"]
        if not (parts and all(launch.readable(part, part.dtype) for part in parts)):
            return "no replay, as our kernels cannot read the cache"
        return super().why_not()

    def rounded(self, width: int, rows: int) -> int:
        """A product costs the same for any number of tokens up to a whole vector of them."""
        return width + -width % max(1, TOKENS // rows) if width > 1 else width

    def close(self) -> None:
        while self._borrowed:
            self._pool.give_back(*self._borrowed.popitem())

    def _replay(self, step: Pass, key: PlanKey) -> tuple[Tensor, Report]:
        plan = self._borrowed.pop(key, None) or self._pool.borrow(key)
        if plan is None:
            plan = Capture(self._weights, self.work.kernels).run(self.forward, step)
            while self._borrowed and sum(map(size_of, self._borrowed.values())) > POOL_BYTES:
                del self._borrowed[next(iter(self._borrowed))]
            self._borrowed[key] = plan
            return plan.result, Report(self.name, False, plan.slowed_by)

        # A stand-in only drafts, so its replays need no proof.
        self._borrowed[key], steady = plan, key in self._pool.validated or key.stand_in is not None
        moving = np.array([launch.describe(tensor) for tensor in step.moving], np.int64)
        logits = plan.replay(step.inputs, np.concatenate((moving, step.slots())))
        if not steady:  # The inputs are new, so a value that the capture took for a constant would show.
            wanted = step.run(lowering.Lowered(self.forward, self.work.kernels), *step.inputs)
            if not torch.equal(logits.nan_to_num(), wanted.nan_to_num()):
                raise Uncapturable("a replay gave other logits than the model's own code")
            self._pool.validated.add(key)
        return logits, Report(self.name, steady, plan.slowed_by)
