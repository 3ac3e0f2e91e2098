"""A shallow copy of a model's module tree, so that we can tune it without touching the user's model.

It shares weights, buffers and hooks with the original, and takes a few milliseconds to make. So each call
makes its own, and sees whatever was changed before it.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, MutableMapping
from types import FunctionType
from typing import Any, cast

import torch
from torch import nn
from transformers import PreTrainedModel

Forward = Callable[..., Any]
Tuner = Callable[[nn.Module, nn.Module], Forward | None]  # (original, copy) to the copy's forward

_LIBRARIES = ("torch.", "transformers.", "peft.", "kernels.")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_compiled(model: nn.Module) -> bool:
    return model._compiled_call_impl is not None or _has_compiled_forward(model)


def _has_compiled_forward(module: nn.Module) -> bool:
    inside = getattr(vars(module).get("forward"), "_torchdynamo_orig_callable", None)
    bound = getattr(inside, "__self__", None) is module
    return bound and inspect.unwrap(inside.__func__) is inspect.unwrap(type(module).forward)  # type: ignore[union-attr]


def is_from_a_library(function: Any) -> bool:
    # Not `__module__`, which a patch made with `functools.wraps` copies.
    home = getattr(function, "__globals__", {}).get("__name__", "")
    inside = getattr(function, "__wrapped__", None)
    return home.startswith(_LIBRARIES) and (not inside or is_from_a_library(inside))


def _runs_library_code(forward: Any) -> bool:
    """Whether a forward, and the functions that it names, are unpatched."""
    bare = inspect.unwrap(forward)
    if not is_from_a_library(forward):
        return False
    named = (bare.__globals__.get(name) for name in bare.__code__.co_names)
    return all(is_from_a_library(value) or value is cast for value in named if isinstance(value, FunctionType))


@contextlib.contextmanager
def attributes_restored(model: nn.Module) -> Iterator[None]:
    """Undo what passes assign to the modules: a recurrent model may keep its state there."""
    scopes = [names for module in model.modules() for names in (vars(module), module._buffers)]
    saved = [(names, dict(names)) for names in scopes if isinstance(names, dict)]  # A script's are not.
    try:
        yield
    finally:
        for names, before in saved:
            names.update(before)


class Twin:
    """`model` is the copy. With `muted`, the user's hooks do not fire on it."""

    def __init__(self, original: Any, tune: Tuner, muted: bool = False) -> None:
        self.steered = False  # whether a patch of the user's, or a hook, may change what passes through
        self.observing = True  # whether to look for hooks that change tensors in place, which costs a copy
        self._runs_library_code = functools.cache(_runs_library_code)
        self._tune, self._muted = tune, muted
        self._hooks = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
        self._foreign = False
        self._decoder = original.get_decoder()
        self._copies: dict[int, tuple[nn.Module, nn.Module, dict[str, Any]]] = {}
        self.model: Any = self._copy(original, inside=False)

    def has_hooks(self) -> bool:
        return any(self._hooks)

    def is_watched(self) -> bool:
        """Whether a pass runs code of the user's, which has to run in every pass."""
        return self._foreign or self.has_hooks()

    def sync(self) -> None:
        """Some models keep state in attributes. Hand it to the original, where plain decoding leaves it."""
        for original, copy, agreed in self._copies.values():
            _carry(copy, original, agreed)

    def close(self) -> None:
        """Break reference cycles, which would keep the weights alive after the user drops the model."""
        for _, copy, _ in self._copies.values():
            vars(copy).pop("forward", None)
        self._copies.clear()
        self.model = None

    def _copy(self, module: Any, inside: bool) -> Any:
        if module is None or id(module) in self._copies:
            return module if module is None else self._copies[id(module)][1]
        if "_orig_mod" in module._modules and not has_hooks(module):  # from torch.compile(module)
            return self._copy(module._orig_mod, inside)
        inside = inside or module is self._decoder
        aside = not inside and isinstance(module, PreTrainedModel) and self._decoder not in module.modules()
        # A forward of its own, as offloading installs, is bound to the original. Encoders run only once.
        wrapped = "forward" in vars(module) and not _has_compiled_forward(module)
        self._foreign |= not aside and (wrapped or not self._runs_library_code(type(module).forward))
        self.steered |= wrapped and not aside and not hasattr(module, "_hf_hook")
        if aside or wrapped or isinstance(module, torch.jit.ScriptModule):
            return module

        copy = object.__new__(type(module))
        state = vars(copy)
        state.update(vars(module), _compiled_call_impl=None)
        state.pop("forward", None)
        state["_modules"] = {name: self._copy(child, inside) for name, child in module._modules.items()}
        state.update(state["_modules"])  # spares each lookup the trip through Module.__getattr__
        for name in _HOOKS:
            self._hooks.append(getattr(module, name))
            state[name] = _LiveHooks(getattr(module, name), functools.partial(self._fire, module))
        if forward := self._tune(module, copy):
            state["forward"] = forward
        elif not module._modules:
            state["forward"] = functools.partial(type(module).forward, module)  # Its state stays its own.
        self._copies[id(module)] = module, copy, dict(state)
        return copy

    def _fire(self, original: nn.Module, hook: Forward, copy: nn.Module, *values: Any) -> Any:
        # transformers gathers hidden states and router logits through hooks, which the model relies on.
        internal = getattr(hook, "__module__", "").startswith("transformers.")
        if self._muted and not internal:
            return None
        watched = _tensors(values) if self.observing and not internal else []
        before, attributes = [tensor.clone() for tensor in watched], dict(vars(original))
        result = hook(original, *values)
        if (result is not None and result is not values[-1]) or not all(map(torch.equal, watched, before)):
            self.steered = True
        _carry(original, copy, attributes, self._copies[id(original)][2])
        return result


def _carry(source: nn.Module, target: nn.Module, before: dict[str, Any], *also: dict[str, Any]) -> None:
    for name, value in list(vars(source).items()):
        if name not in before or before[name] is not value:
            for state in (vars(target), before, *also):
                state[name] = value


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [] if value.is_meta else [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return [tensor for part in parts for tensor in _tensors(part)]


class _LiveHooks(MutableMapping[int, Forward]):
    """The original's hooks as they are now, each called through `fire`."""

    def __init__(self, hooks: dict[int, Forward], fire: Forward) -> None:
        self._hooks, self._fire = hooks, fire

    def __len__(self) -> int:
        return len(self._hooks)

    def __iter__(self) -> Iterator[int]:
        return iter(tuple(self._hooks))

    def __getitem__(self, key: int) -> Forward:
        return functools.partial(self._fire, self._hooks[key])

    def __setitem__(self, key: int, hook: Forward) -> None:
        self._hooks[key] = hook

    def __delitem__(self, key: int) -> None:
        del self._hooks[key]
