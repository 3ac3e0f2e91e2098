"""Capture a pass of each width, replay it from then on, and prove for each kind of pass that a replay is the same."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anpd.kernels import launch
from anpd.kernels.selection import Kernels
from anpd.model.capture import Capture
from anpd.model.plan import Plan

_POOL_BYTES = 256 << 20  # of plans' buffers, which are mostly logits; as much again may be in use in a call


@dataclass
class _Kind:
    """What is known of one kind of pass, at any width."""

    uncapturable: str | None = None  # why
    validated: bool = False  # whether a replay has been compared with the model's own code

    def obstacle(self, users_code: str | None) -> str | None:
        if users_code:
            return f"{users_code} prevents replay"
        return self.uncapturable and f"no replay, as {self.uncapturable}"


def _size(plan: Any) -> int:
    return sum(buffer.nbytes for buffer in plan.buffers)


class PlanPool:
    """The idle plans, or a GPU's arenas, for one state of a model.

    A call borrows those that it uses, so threads never share one.
    """

    def __init__(self, fingerprint: Hashable) -> None:
        self.fingerprint = fingerprint
        self.kinds = defaultdict[Hashable, _Kind](_Kind)
        self._idle: list[tuple[Hashable, Any, int]] = []  # longest unused first, with their sizes
        self._lock = threading.Lock()

    def borrow(self, key: Hashable) -> Any:
        with self._lock:
            index = next((i for i, (other, _, _) in enumerate(self._idle) if other == key), None)
            return None if index is None else self._idle.pop(index)[1]

    def give_back(self, key: Hashable, plan: Any) -> None:
        if plan.outlives_call:
            plan.clear()
            with self._lock:
                self._idle.append((key, plan, _size(plan)))
                while len(self._idle) > 2 and sum(size for _, _, size in self._idle) > _POOL_BYTES:
                    del self._idle[0]


class Replayer:
    """Runs one kind of pass for one segment of a call.

    `weights` holds the storages that the pool's plans read, by address. `users_code` names any that a pass would run.
    """

    def __init__(
        self,
        pool: PlanPool,
        kind: Hashable,
        weights: dict[int, Any],
        users_code: Callable[[], str | None],
        kernels: Kernels,
    ) -> None:
        self._pool, self._key, self._weights, self._users_code = pool, kind, weights, users_code
        self._kernels = kernels
        self._kind = pool.kinds[kind]
        self._plans: dict[Hashable, Plan] = {}  # by shape
        self.backend = "eager"  # of the last pass. One that is captured counts as replayed.
        self.steady = True  # False after a pass that took longer than later ones of its width will
        self.slowed_by: str | None = None

    def variant(self, name: Hashable, weights: dict[int, Any]) -> "Replayer":
        """For a stand-in for the model, which reads these weights too."""
        return Replayer(self._pool, (self._key, name), self._weights | weights, self._users_code, self._kernels)

    def run(
        self, call: Callable[..., Tensor], inputs: list[Tensor], moving: list[Tensor],
        slots: Callable[[], NDArray[np.int64]],
    ) -> Tensor:  # fmt: skip
        """`call(*inputs)`, which may be made twice. It reads `moving`, and the slots that `slots` describes."""
        kind, shape = self._kind, inputs[0].shape
        self.backend, self.steady = "eager", False
        if obstacle := kind.obstacle(self._users_code()):
            self.steady, self.slowed_by = True, obstacle
            return call(*inputs)
        replayed = None
        if plan := self._plans.pop(shape, None) or self._pool.borrow((self._key, shape)):
            self._plans[shape], self.slowed_by = plan, plan.slowed_by
            described = np.array([launch.describe(tensor) for tensor in moving], np.int64)
            replayed = plan.replay(inputs, np.concatenate((described, slots())))
            if kind.validated:
                self.backend, self.steady = "replay", True
                return replayed
        # A capture puts more operations on our kernels than an eager pass does, so it alone rounds as a replay will.
        capture = Capture(self._weights, len(moving) + len(slots()), self._kernels)
        plan, kind.uncapturable = capture.run(call, inputs, moving, strict=not kind.validated), capture.uncapturable
        if plan is None:
            self.slowed_by = kind.obstacle(None)
            return call(*inputs)
        self.backend = "replay"
        if replayed is not None:
            kind.validated = torch.equal(replayed.nan_to_num(), plan.result.nan_to_num())
            kind.uncapturable = None if kind.validated else "a replay gave other logits than the model's own code"
            return plan.result
        while self._plans and sum(map(_size, self._plans.values())) > _POOL_BYTES:
            del self._plans[next(iter(self._plans))]
        self._plans[shape], self.slowed_by = plan, plan.slowed_by
        return plan.result

    def close(self) -> None:
        while self._plans:
            shape, plan = self._plans.popitem()
            self._pool.give_back((self._key, shape), plan)
