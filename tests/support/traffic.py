"""Count the transfers that a pass would make on a GPU."""

from collections import Counter

from torch.overrides import TorchFunctionMode

WAITS = {"cpu", "item", "tolist", "nonzero", "equal", "__bool__", "__int__", "__index__", "__float__"}


class Traffic(TorchFunctionMode):
    """Counts what would wait for a GPU or copy to it, from one pass's start to the next."""

    def __init__(self):
        super().__init__()
        self.passes = [Counter()]

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name in WAITS:
            self.passes[-1]["down"] += 1
        elif name in ("tensor", "new_tensor", "as_tensor"):
            self.passes[-1]["up"] += 1
        return func(*args, **(kwargs or {}))
