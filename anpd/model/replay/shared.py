"""Replay one pass for several sequences, each with a cache of its own, on one axis of tokens.

The plan is that of a single sequence with as many tokens, except that each job that reads the cache runs once for
every sequence. So a plan depends only on the total width, and a token has the bits that it would have alone.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anpd.model.replay import lowering
from anpd.model.replay.backend import Backend, Pass, Report
from anpd.model.replay.capture import Capture
from anpd.model.replay.capturing import Uncapturable
from anpd.model.replay.cpu import Replay, are_equal, descriptors_of
from anpd.model.replay.plan import PlanSet
from anpd.model.replay.pool import PlanKey, PlanPool


class SharingKey(NamedTuple):
    """Segments with an equal key make the same operations on the same weights, and so may share a pass."""

    pool: PlanPool
    plans: PlanKey

    @classmethod
    def of(cls, backend: Backend, layout: Hashable) -> "SharingKey":
        assert backend.work.plans is not None
        pool, key, _ = backend.work.plans()
        return cls(pool, replace(key, layout=layout, is_shared=True))

    @property
    def obstacle(self) -> str | None:
        obstacles = self.pool.obstacles
        return obstacles.get(self.plans) or obstacles.get(replace(self.plans, is_shared=False))


class SharedReplay:
    """Borrows the plans for one key, until `close`."""

    def __init__(self, key: SharingKey) -> None:
        self._key = key
        self._set: PlanSet = key.pool.borrow(key.plans) or PlanSet()
        self._is_steady = True

    def has_plan(self, width: int) -> bool:
        return width in self._set.plans

    def capture(self, backend: Backend, step: Pass) -> None:
        """Make the plan for the width of `step`, which is one sequence's pass on `backend`."""
        work, width = backend.work, step.inputs[0].shape[1]
        assert work.plans is not None
        capture = Capture(work.plans().weights, work.kernels, self._set.allocator(width, work.widest), is_shared=True)
        if not (plan := capture.run(backend.forward, step)).outlives_call:
            raise Uncapturable("a pass reads a tensor that belongs to one request")
        self._set.plans[width], self._is_steady = plan, False

    def run(self, backends: Sequence[Backend], steps: Sequence[Pass]) -> tuple[Tensor, Report]:
        """The logits, [tokens, vocabulary], of each sequence's step after the one before."""
        sizes = [step.inputs[0].shape[1] for step in steps]
        plan, firsts = self._set.plans[sum(sizes)], [0, *accumulate(sizes)]
        spans = np.array([[(first, size, len(steps), 0, 0)] for first, size in zip(firsts, sizes)])
        table = np.concatenate((spans, [descriptors_of(step) for step in steps]), axis=1)
        logits = plan.replay([torch.cat(parts, -1) for parts in zip(*(step.inputs for step in steps))], table)[0]
        is_steady, self._is_steady = self._is_steady, True
        if (key := replace(self._key.plans, shape=(sum(sizes),))) not in self._key.pool.validated:
            # An operation that mixed the sequences, or a value that the capture took for a constant, would show here.
            backend, step = backends[-1], steps[-1]
            alone = step.run(lowering.Lowered(backend.forward, backend.work.kernels), *step.inputs)
            if not are_equal(logits[firsts[-2] :], alone[0]):
                raise Uncapturable("a shared pass gave other logits than a request's own")
            self._key.pool.validated.add(key)
            is_steady = False
        return logits, Report(Replay.name, is_steady, plan.slowed_by)

    def close(self) -> None:
        self._key.pool.give_back(self._key.plans, self._set)
