"""What it costs when a replay leaves operations to torch."""

from collections import Counter

from torch import Tensor

_PRODUCTS = {"mm", "addmm", "bmm", "_grouped_mm"}
_FEW_STEPS = 48  # Up to this many torch operations cost a pass little. The embedding and the rope need up to 24.
# torch gives a number the same bits in these operations wherever it lies in a tensor. They move or choose numbers,
# or IEEE 754 defines their result. For those on the last line, torch runs the same vector code on a tensor's tail.
_STEADY = {
    "_to_copy", "cat", "clone", "constant_pad_nd", "copy", "embedding", "fill", "flip", "gather", "index",
    "index_copy", "index_put", "index_select", "masked_fill", "masked_scatter", "repeat", "roll", "scatter", "stack",
    "lift_fresh", "tril", "triu", "where", "zero", "full_like", "ones_like", "zeros_like", "new_full", "new_ones",
    "new_zeros", "abs", "amax", "amin", "clamp", "clamp_max", "clamp_min", "max", "maximum", "min", "minimum", "relu",
    "sign", "sort", "topk", "add", "ceil", "div", "floor", "mul", "neg", "reciprocal", "round", "rsub", "sqrt", "sub",
    "cos", "expm1", "log", "log1p", "sin",
}  # fmt: skip


class LeftToTorch:
    """The operations of a captured pass that no kernel of ours runs."""

    def __init__(self) -> None:
        self._counts, self._unsteady = Counter[str](), set[str]()

    def add(self, name: str, given: list[Tensor], results: list[Tensor]) -> None:
        self._counts[name] += 1
        rounds = all(any(t.is_floating_point() or t.is_complex() for t in side) for side in (given, results))
        if rounds and name.removesuffix("_") not in _STEADY:
            self._unsteady.add(name)

    def cost(self) -> str | None:
        """What the user should know of these operations, for `slowed_by`: that they are slow, or may round unevenly."""
        count, products, costs = self._counts.total(), _PRODUCTS & self._counts.keys(), []
        if count > _FEW_STEPS or products:
            examples = dict.fromkeys([*sorted(products), *(name for name, _ in self._counts.most_common(3))])
            costs.append(f"{count} operations in each pass have no kernel of ours ({', '.join(examples)})")
        if self._unsteady:
            costs.append(
                f"torch runs {', '.join(sorted(self._unsteady))}, so the logits' bits may depend on the drafts"
            )
        return "; ".join(costs) or None
