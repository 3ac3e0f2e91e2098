"""A shallow copy of a model's module tree whose forwards we can replace, so that the user's model is not touched.

It shares weights, buffers and hooks with the original, and takes a few milliseconds to make. Each call makes its
own: one that was kept would keep alive whatever the user's hooks and attributes refer to, the model included.
"""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, Protocol

import torch
from torch import nn
from transformers import PreTrainedModel

from anpd.model import compat, formats

Forward = Callable[..., Any]

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_GLOBAL_HOOKS = (nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks)


class Patcher(Protocol):
    def forward_for(self, module: Any, copy: Any) -> Forward | None:
        """The copy's forward; None for the class's own."""

    def runs_library_code(self, module: nn.Module) -> bool: ...


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_compiled(model: nn.Module) -> bool:
    return model._compiled_call_impl is not None or _has_compiled_forward(model)


def _has_compiled_forward(module: nn.Module) -> bool:
    inside = getattr(vars(module).get("forward"), "_torchdynamo_orig_callable", None)
    bound = getattr(inside, "__self__", None) is module
    return bound and inspect.unwrap(inside.__func__) is inspect.unwrap(type(module).forward)  # type: ignore[union-attr]


def _is_users(hook: Forward) -> bool:
    """transformers gathers hidden states and router logits through hooks of its own, which it leaves in place."""
    return not (getattr(hook, "__module__", None) or "").startswith("transformers.")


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


class PatchedModel:
    """`model` is the copy. With `muted`, the user's hooks do not fire on it."""

    def __init__(self, original: Any, patcher: Patcher, muted: bool = False) -> None:
        self.steered = False  # whether a patch of the user's, or a hook, may change what passes through
        self.foreign: str | None = None  # code in the model that is not a library's
        self.rounds_activations = False
        self.observing = True  # whether to look for hooks that change tensors in place, which costs a copy
        self.prefilled = False
        self._original, self._patcher, self._muted = original, patcher, muted
        self._hooks: list[dict[int, Forward]] = [*_GLOBAL_HOOKS]
        self._hooked: list[nn.Module | None] = [None, None]  # whose each of those is
        self._decoder = original.get_decoder()
        self._copies: dict[int, tuple[nn.Module, nn.Module, dict[str, Any]]] = {}
        # A global hook may ask which module it was given, and must find the user's own.
        self.model: Any = self._leave(original) if any(_GLOBAL_HOOKS) else self._copy(original, inside=False)
        self.steered |= any(map(_is_users, (*_GLOBAL_HOOKS[0].values(), *_GLOBAL_HOOKS[1].values())))

    @property
    def structure(self) -> int:
        """A hash of the modules' classes and modes."""
        return hash(tuple((type(module), module.training) for module in self._hooked[2::2] if module is not None))

    def hook(self) -> str | None:
        """One of the user's hooks as they are now, in words."""
        for hooks, module in zip(self._hooks, self._hooked) if any(self._hooks) else ():
            if hooks and any(map(_is_users, hooks.values())):
                return "a global forward hook" if module is None else f"a forward hook on {self._name(module)}"
        return None

    def users_code(self) -> str | None:
        """Code of the user's that a pass would run. It has to run in every pass."""
        return self.foreign or self.hook()

    def sync(self) -> None:
        """Some models keep state in attributes. Hand it to the original, where plain decoding leaves it."""
        for original, copy, agreed in self._copies.values():
            if not _same_values(vars(copy), agreed):
                _carry(copy, original, agreed)

    def close(self) -> None:
        """Break reference cycles, which would keep the weights alive after the user drops the model."""
        for _, copy, _ in self._copies.values():
            vars(copy).clear()
        self._copies, self._hooked, self._hooks = {}, [], []
        self.model = self._original = self._decoder = None

    def _name(self, module: nn.Module) -> str:
        return next((name for name, other in self._original.named_modules() if other is module), "") or "the model"

    def _watch(self, module: nn.Module) -> None:
        self._hooks += module._forward_pre_hooks, module._forward_hooks
        self._hooked += module, module
        self.rounds_activations |= formats.rounds_activations(module)

    def _leave(self, module: nn.Module) -> nn.Module:
        """It runs as it is, so we cannot see what its hooks and patches do, and must assume that they steer."""
        for part in module.modules():
            self._watch(part)
            hooks = (*part._forward_pre_hooks.values(), *part._forward_hooks.values())
            patched = "forward" in vars(part) and not _has_compiled_forward(part) and not compat.is_only_offloaded(part)
            self.steered |= patched or any(map(_is_users, hooks))
        return module

    def _copy(self, module: Any, inside: bool) -> Any:
        if module is None or id(module) in self._copies:
            return module if module is None else self._copies[id(module)][1]
        if "_orig_mod" in module._modules and not has_hooks(module):  # from torch.compile(module)
            return self._copy(module._orig_mod, inside)
        inside = inside or module is self._decoder
        if not inside and isinstance(module, PreTrainedModel) and self._decoder not in module.modules():
            return module  # An encoder runs only once.
        # A forward of its own, as offloading installs, is bound to the original.
        wrapped = "forward" in vars(module) and not _has_compiled_forward(module)
        wrapped |= type(module).__name__ == "ParamWrapper"  # peft's rebuilds the layer inside it in every pass.
        if not self.foreign and (wrapped or not self._patcher.runs_library_code(module)):
            self.foreign = f"the {'wrapped' if wrapped else 'custom'} forward of {self._name(module)}"
        if wrapped or isinstance(module, torch.jit.ScriptModule):
            return self._leave(module)

        copy = object.__new__(type(module))
        state = vars(copy)
        state.update(vars(module), _compiled_call_impl=None)
        state.pop("forward", None)
        if module._modules:
            state["_modules"] = {name: self._copy(child, inside) for name, child in module._modules.items()}
            state.update(state["_modules"])  # spares each lookup the trip through Module.__getattr__
        self._watch(module)
        for name in _HOOKS:
            state[name] = _LiveHooks(state[name], self, module)
        if forward := self._patcher.forward_for(module, copy):
            state["forward"] = forward
        elif not module._modules:
            state["forward"] = functools.partial(type(module).forward, module)  # Its state stays its own.
        self._copies[id(module)] = module, copy, dict(state)
        return copy

    def fire(self, original: nn.Module, hook: Forward, copy: nn.Module, *values: Any) -> Any:
        """Call a hook as its own module would, and note whether it steers."""
        users = _is_users(hook)
        if self._muted and users:
            return None
        given = _leaves(values) if self.observing and users else []
        tensors = [value for value in given if isinstance(value, torch.Tensor) and not value.is_meta]
        before, attributes = [tensor.clone() for tensor in tensors], dict(vars(original))
        result = hook(original, *values)
        replaced = result is not None and result is not values[-1]
        if given and not replaced:  # It may have changed a tensor, or the keyword arguments, in place.
            now = _leaves(values)
            replaced = len(now) != len(given) or not all(map(operator.is_, now, given))
        self.steered |= replaced or not all(map(torch.equal, tensors, before))
        _carry(original, copy, attributes, self._copies[id(original)][2])
        if self.prefilled and isinstance(values[-1], dict):
            compat.adapt_every_token(values[-1])
        return result


def _same_values(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one.values(), other.values()))


def _carry(source: nn.Module, target: nn.Module, before: dict[str, Any], *also: dict[str, Any]) -> None:
    for name, value in list(vars(source).items()):
        if name not in before or before[name] is not value:
            for state in (vars(target), before, *also):
                state[name] = value


def _leaves(value: Any) -> list[Any]:
    if not isinstance(value, dict | tuple | list):
        return [value]
    return [leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(part)]


class _LiveHooks(MutableMapping[int, Forward]):
    """The original's hooks as they are now, each called through `PatchedModel.fire`."""

    __slots__ = ("_hooks", "_original", "_patched")

    def __init__(self, hooks: dict[int, Forward], patched: PatchedModel, original: nn.Module) -> None:
        self._hooks, self._patched, self._original = hooks, patched, original

    def __len__(self) -> int:
        return len(self._hooks)

    def __iter__(self) -> Iterator[int]:
        return iter(tuple(self._hooks))

    def __getitem__(self, key: int) -> Forward:
        return functools.partial(self._patched.fire, self._original, self._hooks[key])

    def __setitem__(self, key: int, hook: Forward) -> None:
        self._hooks[key] = hook

    def __delitem__(self, key: int) -> None:
        del self._hooks[key]
