"""Record which torch operations a function makes, so that two functions can be compared."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from anpd import errors, signals
from anpd.model.modes import ThreadSafeMode

_aten = torch.ops.aten
_UNTRACEABLE = {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}


class Trace(ThreadSafeMode):
    """Gives each tensor an expression: a name, or (operation, dtype of the result, arguments...)."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        super().__init__()
        self._known: dict[int, tuple[Tensor, Hashable]] = {id(x): (x, name) for name, x in inputs.items()}

    def of(self, function: Callable[[], Any]) -> Hashable | None:
        """The expression for what `function` returns. It is None if the function fails or has side effects."""
        try:
            with signals.uninterrupted(), torch.inference_mode(False), torch.no_grad(), self:
                return self._expression(function())
        except Exception as error:
            errors.raise_if_out_of_memory(error)
            return None

    def opaque(self, name: str, x: Tensor, outputs: int) -> Tensor:
        """Call this in place of a layer that should appear in the expression by its `name` alone."""
        result = x.new_ones((*x.shape[:-1], outputs))
        self._known[id(result)] = result, (name, self._expression(x))
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable or not _UNTRACEABLE.isdisjoint(func.tags):
            raise ValueError(f"{func} has an effect, or lets a value decide what happens next")
        result, kwargs = func(*args, **(kwargs or {})), kwargs or {}
        operands = [self._expression(arg) for arg in args]
        if func is _aten._to_copy.default:
            kwargs = {}
        if func in (_aten.add.Tensor, _aten.mul.Tensor) and not kwargs:
            operands.sort(key=repr)
        expression: Hashable = func, result.dtype, *operands, *sorted(kwargs.items())
        if func is _aten.detach.default or (func is _aten._to_copy.default and result.dtype is torch.float32):
            expression = operands[0]  # Widening changes no value.
        self._known[id(result)] = result, expression
        return result

    def _expression(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return self._known[id(value)][1]
        return tuple(map(self._expression, value)) if isinstance(value, list | tuple) else value


class Operations(ThreadSafeMode):
    """Collects the names of all operations except views."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names |= set() if func.is_view else {func.overloadpacket.__name__}
        return func(*args, **(kwargs or {}))


def constants(expression: Any) -> Iterator[float]:
    if isinstance(expression, tuple):
        for part in expression:
            yield from constants(part)
    elif isinstance(expression, float):
        yield expression
