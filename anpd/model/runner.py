"""What we keep for a model between calls."""

import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from anpd.model.replay import PlanPool


@dataclass(frozen=True)
class Verdict:
    """The probe's result for one kind of call: why not trees and why not chains, or None where they are safe."""

    no_tree: str | None
    no_chain: str | None
    no_fixed: str | None = None  # why not trees of fixed shapes, if those were asked for


class ModelRunner:
    """One for each model, shared by all threads.

    It holds no module, weight, hook or text, so the model is freed when the user drops it, and this goes with it.
    """

    def __init__(self) -> None:
        self.verdicts: dict[Hashable, Verdict] = {}
        self.matches: dict[Hashable, Any] = {}  # which operation each kind of module was traced to be
        self.costs: dict[Hashable, Any] = {}  # what the sizer has measured
        self.drafts: dict[Hashable, Any] = {}  # what drafters made of the model, such as a low-bit copy
        self.lock = threading.Lock()  # for making those once
        self._plans = PlanPool(None)

    @staticmethod
    def of(model: Any) -> "ModelRunner":
        return _runners.get(model) or _runners.setdefault(model, ModelRunner())

    def plans(self, fingerprint: Hashable) -> PlanPool:
        """The plans for the model as it is now. Any change to it discards the earlier ones."""
        plans = self._plans
        if plans.fingerprint != fingerprint:
            plans = self._plans = PlanPool(fingerprint)
        return plans


_runners: weakref.WeakKeyDictionary[Any, ModelRunner] = weakref.WeakKeyDictionary()
