"""Count the transfers that each pass would make on a GPU."""

import sys
from collections import Counter

import torch
from torch.overrides import TorchFunctionMode

from anpd.decode import turn
from anpd.model import modes

WAITS = {"cpu", "item", "tolist", "nonzero", "equal", "__bool__", "__int__", "__index__", "__float__"}


def _moves_in_our_code(name, args, kwargs):
    """Models often move a tensor to the device that it is on already, so only anpd's own calls count."""
    frame = sys._getframe(2)
    while frame.f_globals["__name__"].startswith("torch."):
        frame = frame.f_back
    names_a_device = "device" in kwargs or any(isinstance(x, torch.device | str) for x in args[1:])
    return name == "to" and names_a_device and frame.f_globals["__name__"].startswith("anpd.")


class Traffic(TorchFunctionMode):
    """`passes` counts, for each step, what would wait for a GPU ("down") and what would copy to it ("up")."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.passes, self._counts, step = [], Counter(), turn.step

        def counted(*args):
            self._counts = Counter()
            step(*args)
            self.passes.append(self._counts.copy())

        monkeypatch.setattr(turn, "step", counted)
        # A mode of the user's would rule drafts out.
        monkeypatch.setattr(modes, "active", lambda active=modes.active: [x for x in active() if x is not self])

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in WAITS:
            self._counts["down"] += 1
        elif name in ("tensor", "new_tensor", "as_tensor", "cuda") or _moves_in_our_code(name, args, kwargs):
            self._counts["up"] += 1
        return func(*args, **kwargs)
