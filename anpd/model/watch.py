"""Notice when the user's processor, criterion or streamer changes the model in mid-answer."""

import contextlib
import functools
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anpd.kernels.launch import PLAIN
from anpd.model import compat
from anpd.model.reach import everything_held, reachable
from anpd.model.snapshot import Snapshot, parts_of
from anpd.model.users_code import GLOBAL_HOOKS

_DEPTH = 4  # This reaches the settings of a rope in the text config of a module's config.
# No pass reads these tables of a module, such as its hooks for `state_dict`, unless it also has a forward hook.
_UNREAD = {name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)}
_UNREAD -= {"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
# These write to their first operand, as do the functions whose names end in one underscore. numpy may write later.
_WRITES = {"__setitem__", "numpy", "__array__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "pow"))}


class Watch(TorchFunctionMode):
    """Compares the model's attributes, hooks and classes with a snapshot, and sees each write to its tensors.

    A tensor's version counter is not enough, since a write through `.data` or by a fused optimiser leaves it alone.
    """

    def __init__(self, model: Any, functions: list[Any], callbacks: list[Any]) -> None:
        """`functions` are the user's hooks and patches. Their variables may steer the model, and are watched too."""
        super().__init__()
        self._model, self.functions, self._callbacks = model, functions, callbacks
        self._snapshot: Snapshot | None = None

    def begin(self) -> None:
        """Take the model as it is now for unchanged. Call this after a pass, which may itself set attributes."""
        self._variables = reachable(self.functions)
        if self._snapshot is None or self._model_differs():
            self._take_snapshot()
        self._storages.update(_storage_of(value) for value in self._variables if isinstance(value, Tensor))

    def saw_a_change(self) -> bool:
        if self._model_differs():
            return True
        now = reachable(self.functions) if self.functions else []
        return len(now) != len(self._variables) or not all(map(operator.is_, now, self._variables))

    def run(self, callback: Callable[..., Any], *args: Any) -> Any:
        with self if self._storages else contextlib.nullcontext():
            return callback(*args)

    def _model_differs(self) -> bool:
        assert self._snapshot is not None
        return self._was_written or any(self._empty) or self._snapshot.differs() or self._marks != self._marks_now()

    def _take_snapshot(self) -> None:
        modules = list(self._model.modules())
        classes = {base for cls in set(map(type, modules)) for base in cls.__mro__[:-1]}
        scopes = {id(scope): scope for cls in classes for scope in _scopes_of(cls)}
        containers, tensors = parts_of(modules, _DEPTH)
        containers += *map(vars, classes), *scopes.values()
        # Checking every module after each token would cost a small model 7% of its speed.
        if not self._may_hold([*containers, *classes], tensors):
            modules, containers, tensors = [], [], []
        unread = {id(vars(module).get(name)) for module in modules for name in _UNREAD}
        containers = [container for container in containers if id(container) not in unread]
        containers += *GLOBAL_HOOKS, *compat.registries()
        self._snapshot = Snapshot([container for container in containers if container])
        self._empty = [container for container in containers if not container]  # These are quicker to check.

        self._modules, self._storages = modules, set(map(_storage_of, tensors))
        self._plain = [x for x in tensors if type(x) in PLAIN and x.layout is torch.strided]
        self._counted = [x for x in self._plain if not x.is_inference()]
        self._marks = self._marks_now()
        # A write through a numpy view of a weight cannot be seen, so a callback that holds one is taken to write.
        named = reachable(self._callbacks) if self._plain else []
        arrays = [value for value in named if isinstance(value, np.ndarray)]
        self._was_written = any(_lies_in(array, tensor) for array in arrays for tensor in self._plain)

    def _may_hold(self, parts: list[Any], tensors: list[Tensor]) -> bool:
        """Whether the callbacks may have a way to any of these parts of the model, or to its tensors' memory."""
        if (held := everything_held(self._callbacks)) is None:
            return True
        held += [vars(value) for value in held if isinstance(value, ModuleType)]
        if not set(map(id, held)).isdisjoint(map(id, parts)):
            return True
        has_a_view = any(isinstance(value, np.ndarray) and value.base is not None for value in held)
        storages = {_storage_of(value) for value in held if isinstance(value, Tensor)}
        return has_a_view or not storages.isdisjoint(map(_storage_of, tensors))

    def _marks_now(self) -> tuple[list[Any], ...]:
        """These show a new class, swapped tensors, and most writes from another thread."""
        addresses, versions = map(Tensor.data_ptr, self._plain), map(operator.attrgetter("_version"), self._counted)
        return list(map(type, self._modules)), list(addresses), list(versions)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and ("out" in kwargs or kwargs.get("inplace") or _writes(func)):
            target = kwargs.get("out", args[0] if args else next(iter(kwargs.values()), None))
            targets = target if isinstance(target, list | tuple) else [target]
            self._was_written |= any(isinstance(x, Tensor) and _storage_of(x) in self._storages for x in targets)
        return func(*args, **kwargs)


def _scopes_of(cls: type) -> list[dict[str, Any]]:
    """The globals that a class's forward looks its functions up in, and those of torch's own functions."""
    forward = vars(cls).get("forward")
    return [getattr(getattr(forward, "__wrapped__", forward), "__globals__", {}), vars(nn.functional)]


def _writes(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ == "data" if name == "__set__" else _is_name_of_a_write(name)


@functools.cache
def _is_name_of_a_write(name: str) -> bool:
    name = name.partition(".")[0]  # An operator from `torch.ops` has its overload after a dot.
    return name in _WRITES or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")


def _lies_in(array: np.ndarray, tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return 0 <= array.ctypes.data - storage.data_ptr() < storage.nbytes()


def _storage_of(tensor: Tensor) -> object:
    """The address of a tensor's memory. Tensors that keep their numbers in a way of their own go by their class."""
    with contextlib.suppress(RuntimeError):  # A sparse tensor has no storage, and nor has one under `vmap`.
        if type(tensor) in PLAIN:
            return tensor.untyped_storage().data_ptr()
    return type(tensor)
