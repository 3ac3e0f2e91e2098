"""Keep captured plans and arenas between calls, and remember which passes could not be captured."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from anpd.locks import new_lock

POOL_BYTES = 256 << 20  # Idle plans may hold this much, which is mostly logits. The last two sets are always kept.


@dataclass(frozen=True)
class PlanKey:
    """Names a plan or a graph. A key that leaves the last fields out names all the plans that share the others."""

    call: Hashable  # the settings of the call that affect a pass
    arena: Hashable = None  # the size of the arena, for a graph
    layout: Hashable = None
    stand_in: Hashable = None
    is_shared: bool = False  # whether several sequences share the pass
    shape: tuple[int, ...] | None = None  # rows and width, or only the rows for a set of plans


class _Idle(NamedTuple):
    key: PlanKey
    plan: Any
    size: int


def _size_of(plan: Any) -> int:
    return sum(buffer.nbytes for buffer in plan.buffers)


class PlanPool:
    """The idle sets of plans, or a GPU's idle arenas, for a model with one fingerprint.

    A call borrows the ones that it uses, so two threads never share one.
    """

    def __init__(self, fingerprint: Hashable) -> None:
        self.fingerprint = fingerprint
        self.obstacles: dict[PlanKey, str] = {}  # why passes cannot be replayed, at any shape
        self.validated: set[PlanKey] = set()  # the shapes at which a replay has matched the model's Python
        self._idle: list[_Idle] = []  # The least recently used comes first.
        self._lock = new_lock()

    def borrow(self, key: PlanKey) -> Any:
        with self._lock:
            index = next((index for index, idle in enumerate(self._idle) if idle.key == key), None)
            return None if index is None else self._idle.pop(index).plan

    def give_back(self, key: PlanKey, plan: Any) -> None:
        if plan.outlives_call:
            plan.clear()
            with self._lock:
                self._idle.append(_Idle(key, plan, _size_of(plan)))
                while len(self._idle) > 2 and sum(idle.size for idle in self._idle) > POOL_BYTES:
                    del self._idle[0]


class Plans(NamedTuple):
    """One call's access to a pool."""

    pool: PlanPool
    key: PlanKey  # Only its `call` is filled in.
    weights: dict[int, Any]  # the storages that the pool's plans read, by address
