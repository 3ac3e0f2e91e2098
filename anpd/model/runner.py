"""What we keep for a model between calls."""

import weakref
from collections.abc import Hashable
from typing import Any

from anpd.locks import new_lock
from anpd.model.replay.pool import PlanPool


class ModelRunner:
    """Each model has one runner, which all threads share.

    A runner holds no module, weight, hook or text. So the model is freed when the user drops it, and the runner too.
    """

    def __init__(self) -> None:
        self.verdicts: dict[Hashable, str | None] = {}  # For each thing that was probed: why it failed, or None.
        self.resumes: dict[Hashable, Any] = {}  # the verdicts on reading a prompt in parts
        self.needs_no_lowering: set[Hashable] = set()  # With these model keys, torch rounds as our kernels do.
        self.matches: dict[Hashable, Any] = {}  # what each fusion recognised in a module or a function
        self.costs: dict[Hashable, Any] = {}  # what the sizer has measured
        self.drafts: dict[Hashable, Any] = {}  # what drafters made from the model, such as a low-bit copy
        self.lock = new_lock()  # A drafter holds this while it fills `drafts`, so that the work is done once.
        self._plans = PlanPool(None)

    @staticmethod
    def of(model: Any) -> "ModelRunner":
        return _runners.get(model) or _runners.setdefault(model, ModelRunner())

    def plans(self, fingerprint: Hashable) -> PlanPool:
        """The plans for the model as it is now. A new fingerprint discards the earlier plans."""
        plans = self._plans
        if plans.fingerprint != fingerprint:
            plans = self._plans = PlanPool(fingerprint)
        return plans


_runners: weakref.WeakKeyDictionary[Any, ModelRunner] = weakref.WeakKeyDictionary()
