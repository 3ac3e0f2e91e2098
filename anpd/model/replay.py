"""Decide when a pass is captured or replayed, and prove for each kind of pass that a replay is the same."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anpd.kernels import launch
from anpd.model.capture import Capture
from anpd.model.plan import Plan

_POOL_BYTES = 256 << 20  # of plans' buffers, which are mostly logits; as much again may be in use in a call
_TOKENS_AFTER = 20  # A plan that ends with its call is captured only this far from the answer's limit.


@dataclass
class _Kind:
    """What is known of one kind of pass, at any width."""

    uncapturable: str | None = None  # why
    validated: bool = False  # whether a replay has been compared with an eager pass
    outlives_call: bool = True
    uses: Counter[Hashable] = field(default_factory=Counter)  # eager passes, by shape


def _size(plan: Plan) -> int:
    return sum(buffer.nbytes for buffer in plan.buffers)


class PlanPool:
    """The idle plans for one state of a model. A call borrows those that it uses, so threads never share one."""

    def __init__(self, fingerprint: Hashable) -> None:
        self.fingerprint = fingerprint
        self.kinds = defaultdict[Hashable, _Kind](_Kind)
        self._idle: list[tuple[Hashable, Plan, int]] = []  # longest unused first, with their sizes
        self._lock = threading.Lock()

    def borrow(self, key: Hashable) -> Plan | None:
        with self._lock:
            index = next((i for i, (other, _, _) in enumerate(self._idle) if other == key), None)
            return None if index is None else self._idle.pop(index)[1]

    def give_back(self, key: Hashable, plan: Plan) -> None:
        if plan.outlives_call:
            plan.clear()
            with self._lock:
                self._idle.append((key, plan, _size(plan)))
                while sum(size for _, _, size in self._idle) > _POOL_BYTES:
                    del self._idle[0]


class Replayer:
    """Runs one kind of pass for one segment of a call.

    `weights` holds the storages that the pool's plans read, by address. `users_code` names any that a pass would run.
    """

    def __init__(
        self, pool: PlanPool, kind: Hashable, weights: dict[int, Any], users_code: Callable[[], str | None], adds: bool
    ) -> None:
        self._pool, self._key, self._weights, self._users_code, self._adds = pool, kind, weights, users_code, adds
        self._kind = pool.kinds[kind]
        self._plans: dict[Hashable, Plan] = {}  # by shape
        self.replayed = False  # whether the last pass was
        self.steady = True  # False after a pass that took longer than later ones of its width will
        self.slowed_by: str | None = None

    def variant(self, name: Hashable, weights: dict[int, Any]) -> "Replayer":
        """For a stand-in for the model, which reads these weights too."""
        return Replayer(self._pool, (self._key, name), self._weights | weights, self._users_code, self._adds)

    def run(
        self, call: Callable[..., Tensor], inputs: list[Tensor], masks: list[Tensor],
        slots: Callable[[], NDArray[np.int64]], left: int,
    ) -> Tensor:  # fmt: skip
        """`call(*inputs)`, with at most `left` tokens to come. `slots` gives the KV cache's descriptors."""
        kind, shape = self._kind, inputs[0].shape
        self.replayed = False
        code = self._users_code()
        if (
            obstacle := f"{code} prevents replay"
            if code
            else kind.uncapturable and f"no replay, as {kind.uncapturable}"
        ):
            self.steady, self.slowed_by = True, obstacle
            return call(*inputs)
        self.steady = False
        if plan := self._plans.get(shape) or self._pool.borrow((self._key, shape)):
            self._plans[shape], self.slowed_by = plan, plan.slowed_by
            result = plan.replay(inputs, np.concatenate(([launch.describe(mask) for mask in masks], slots())))
            self.replayed = self.steady = kind.validated
            if kind.validated:
                return result
            eager = call(*inputs)
            kind.validated = torch.equal(result.nan_to_num(), eager.nan_to_num())
            kind.uncapturable = None if kind.validated else "a replay gave other logits than the model's own code"
            return eager
        kind.uses[shape] += 1
        full = sum(map(_size, self._plans.values())) > _POOL_BYTES
        if kind.uses[shape] < 2 or full or not (kind.outlives_call or left >= _TOKENS_AFTER):
            return call(*inputs)
        capture = Capture(self._weights, len(masks) + len(slots()), self._adds)
        result, plan = capture.run(call, inputs, masks, strict=not kind.validated)
        kind.uncapturable = capture.uncapturable
        if plan:
            self._plans[shape], kind.outlives_call = plan, plan.outlives_call
        return result

    def close(self) -> None:
        while self._plans:
            shape, plan = self._plans.popitem()
            self._pool.give_back((self._key, shape), plan)
