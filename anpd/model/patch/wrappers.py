"""The wrappers that TRL and accelerate put around a model's forward while it is trained."""

from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import torch

from anpd.model.code import closure_of, home_of
from anpd.model.replay.backend import Forward

# These only choose a precision: the first runs the pass under autocast, and the second widens its results.
_AUTOCAST, _WIDENS = "torch.amp.autocast_mode", "accelerate.utils.operations"


class Wrappers:
    """The chain of functions from a module's own `forward` attribute down to its class's."""

    def __init__(self, module: Any) -> None:
        self._module, self._chain = module, list[Any]()
        function = vars(module).get("forward")
        while function is not None and _unbound(function) is not type(module).forward:
            self._chain.append(function)
            inner = list(_inner(function)) if len(self._chain) < 9 else []
            function = inner[0] if len(inner) == 1 else None
        # This is False if TRL has not wrapped the forward, or if some wrapper's effect is unknown.
        self.are_trls = function is not None and any(_home(wrapper).startswith("trl.") for wrapper in self._chain)

    @property
    def autocast(self) -> torch.dtype | None:
        held = (x for function in self._chain if _home(function) == _AUTOCAST for x in closure_of(_unbound(function)))
        return next((x.fast_dtype for x in held if isinstance(x, torch.autocast)), None)

    def around(self, forward: Forward, copy: Any) -> Forward:
        """TRL's wrappers, around the `forward` of the module's `copy`. Our kernels keep the weights' own precision."""
        for wrapper in reversed(self._chain):
            if _home(wrapper).startswith("trl."):
                function, (inner,) = _unbound(wrapper), _inner(wrapper)
                is_method = isinstance(inner, MethodType)  # A plain function is given the module as well.
                ours = forward if is_method else lambda _, *args, forward=forward, **kwargs: forward(*args, **kwargs)
                cells = [CellType(ours) if cell == CellType(inner) else cell for cell in function.__closure__]
                new = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
                new.__kwdefaults__ = function.__kwdefaults__
                vars(new).update(vars(function))
                takes_module = wrapper is not function or function.__code__.co_varnames[:1] == ("self",)
                forward = MethodType(new, copy) if takes_module else new
        return forward


def _unbound(function: Any) -> Any:
    return getattr(function, "__func__", function)


def _home(function: Any) -> str:
    return home_of(_unbound(function))


def _inner(wrapper: Any) -> Iterator[Any]:
    """What a known wrapper may call in its turn."""
    function, home = _unbound(wrapper), _home(wrapper)
    if home == _WIDENS and not isinstance(function, FunctionType):
        yield function.model_forward
    elif isinstance(function, FunctionType) and (home in (_AUTOCAST, _WIDENS) or home.startswith("trl.")):
        held = closure_of(function)
        yield from (x for x in held if isinstance(x, FunctionType | MethodType) or _home(x) == _WIDENS)
