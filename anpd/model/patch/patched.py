"""A shallow copy of a model's module tree whose forwards we can replace, so that the user's model is not touched.

The copy shares weights, buffers and hooks with the original, and takes a few milliseconds to make. Each call makes
a new one. A copy that was kept would keep alive whatever the user's hooks refer to, which may be the model itself.
"""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import nn

from anpd import signals
from anpd.model import compat
from anpd.model.patch.fusions import Fuser
from anpd.model.patch.site import Context, has_hooks
from anpd.model.patch.wrappers import Wrappers
from anpd.model.replay import lowering
from anpd.model.replay.backend import Forward
from anpd.model.snapshot import Snapshot
from anpd.model.users_code import GLOBAL_HOOKS, is_encoder

Wrap = Callable[[nn.Module, Forward], Forward]  # This is given each module with its new forward, and may wrap that.

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def is_compiled(model: nn.Module) -> bool:
    return model._compiled_call_impl is not None or _has_compiled_forward(model)


def _has_compiled_forward(module: nn.Module) -> bool:
    inside = getattr(vars(module).get("forward"), "_torchdynamo_orig_callable", None)
    bound = getattr(inside, "__self__", None) is module
    return bound and inspect.unwrap(inside.__func__) is inspect.unwrap(type(module).forward)  # type: ignore[union-attr]


def _is_users(hook: Forward) -> bool:
    """Whether a hook is in use. transformers leaves idle ones in place once it has gathered hidden states."""
    return not (getattr(hook, "__module__", None) or "").startswith("transformers.")


def _users_hooks(*tables: dict[int, Forward]) -> bool:
    return any(_is_users(hook) for hooks in tables for hook in hooks.values())


class _Copied(NamedTuple):
    original: nn.Module
    copy: nn.Module
    synced: dict[str, Any]  # the copy's attributes when it last agreed with the original


class PatchedModel:
    """`model` is the copy. If it is `muted`, the user's hooks do not fire on it."""

    def __init__(self, original: Any, context: Context, muted: bool = False, wrap: Wrap | None = None) -> None:
        self.context, self.modules = context, list[nn.Module]()  # These are the user's modules that a pass may run.
        self.steered = False  # This becomes True if a hook may change a pass's values.
        self.foreign: str | None = None  # This names the first code in the model that is not a library's.
        self.has_wrapper = False  # This becomes True if some forward is wrapped, other than for offloading.
        self.rounds_activations = self.prefilled = False
        self.observing = True  # While this is True, a hook's tensors are copied, to see whether it changes them.
        self.original, self._muted, self._wrap, self._fuser = original, muted, wrap, Fuser(context)
        self._hooks: list[dict[int, Forward]] = [*GLOBAL_HOOKS]
        self._decoder, self._has_compiled_part = original.get_decoder(), False
        self._copies: dict[int, _Copied] = {}
        # A global hook may ask which module it was given, and must find the user's own.
        self.model: Any = self._leave(original) if any(GLOBAL_HOOKS) else self._copy(original)
        self.steered |= _users_hooks(*GLOBAL_HOOKS)

    def hook(self) -> str | None:
        """The name of one of the user's hooks that is in place now, or None if there is none."""
        if not any(self._hooks):
            return None
        if _users_hooks(*GLOBAL_HOOKS):
            return "a global forward hook"
        hooked = (m for m in self.modules if has_hooks(m) and _users_hooks(m._forward_pre_hooks, m._forward_hooks))
        return next((f"a forward hook on {self._name(module)}" for module in hooked), None)

    def users_code(self) -> str | None:
        """The name of some code of the user's that a pass would run, and that a replay would leave out."""
        return self.foreign or self.hook()

    def sync(self) -> None:
        """Copy any state that passes left in the copy's attributes to the original, where plain decoding leaves it."""
        for original, copy, synced in self._copies.values():
            if not _same_values(vars(copy), synced):
                _carry(copy, original, synced)

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Run passes that leave no trace: hooks that only watch do not fire, and modules get their attributes back."""
        self.sync()
        modules = (*self.python_modules(), *(copied.copy for copied in self._copies.values()))
        saved, muted = Snapshot([names for module in modules for names in (vars(module), module._buffers)]), self._muted
        try:
            self._muted = muted or not self.steered
            yield
        finally:
            with signals.uninterrupted():
                self._muted = muted
                saved.restore()

    @contextlib.contextmanager
    def users_model(self) -> Iterator[Any]:
        """The user's own model, as the reference in a `trial`.

        If that model would fire hooks that must stay silent, or start a compilation, this is the copy with every
        fusion switched off.
        """
        self.context.enabled = False
        try:
            yield self.model if self._has_compiled_part or (self._muted and self.hook()) else self.original
        finally:
            self.context.enabled = True

    def close(self) -> None:
        """Break reference cycles, which would keep the weights alive after the user drops the model."""
        copies, self._copies, self.modules, self._hooks = self._copies, {}, [], []
        for copied in copies.values():
            vars(copied.copy).clear()
        self.model = self.original = self._decoder = self._wrap = None

    def python_modules(self) -> list[Any]:
        return [module for module in self.modules if not isinstance(module, torch.jit.ScriptModule)]

    def _name(self, module: nn.Module) -> str:
        return next((name for name, other in self.original.named_modules() if other is module), "") or "the model"

    def _watch(self, module: nn.Module) -> None:
        self.modules.append(module)
        self._hooks += module._forward_pre_hooks, module._forward_hooks
        self._has_compiled_part |= is_compiled(module)
        self.rounds_activations = self.rounds_activations or self.context.rounds_activations(module)

    def _leave(self, module: nn.Module) -> nn.Module:
        """Use the user's module itself. We cannot see what its hooks do, so we assume that they steer."""
        for part in module.modules():
            self._watch(part)
            is_patched = "forward" in vars(part) and not (_has_compiled_forward(part) or compat.offloaders(part))
            self.has_wrapper |= is_patched
            self.steered |= _users_hooks(part._forward_pre_hooks, part._forward_hooks)
        return module

    def _copy(self, module: Any) -> Any:
        if module is None or id(module) in self._copies:
            return module if module is None else self._copies[id(module)].copy
        if "_orig_mod" in module._modules and not has_hooks(module):  # `torch.compile(module)` made this wrapper.
            self._has_compiled_part = True
            return self._copy(module._orig_mod)
        if is_encoder(module, self._decoder):
            return module  # An encoder runs only once, so it is not worth patching.
        # A forward that is set on the module, as offloading does, is bound to the original and would ignore a copy.
        wrapped = "forward" in vars(module) and not _has_compiled_forward(module)
        # On a GPU, autocast is what makes a training run's passes fast, so its wrapper stays.
        wrappers = Wrappers(module) if wrapped and module is self.original and module.device.type == "cpu" else None
        wrapped &= not (wrappers and wrappers.are_trls)
        wrapped |= type(module).__name__ == "ParamWrapper"  # This class of peft's rebuilds its layer in every pass.
        if not self.foreign and (wrapped or not self.context.runs_library_code(module)):
            self.foreign = f"the {'wrapped' if wrapped else 'custom'} forward of {self._name(module)}"
        if wrapped or isinstance(module, torch.jit.ScriptModule):
            return self._leave(module)

        copy = object.__new__(type(module))
        state = vars(copy)
        state.update(vars(module), _compiled_call_impl=None)
        if module._modules:
            state["_modules"] = {name: self._copy(child) for name, child in module._modules.items()}
            state.update(state["_modules"])  # A child is then found without the slow `Module.__getattr__`.
        self._watch(module)
        for name in _HOOKS:
            state[name] = _LiveHooks(state[name], self, module)
        forward = self._fuser.forward_for(module, copy)
        forward = _activating(forward) if module is self._decoder else forward
        forward = wrappers.around(forward, copy) if wrappers else forward
        state["forward"] = self._wrap(module, forward) if self._wrap else forward
        self._copies[id(module)] = _Copied(module, copy, dict(state))
        return copy

    def fire(self, original: nn.Module, hook: Forward, copy: nn.Module, *values: Any) -> Any:
        """Call a hook with the user's own module as its first argument, and note whether the hook steers."""
        users = _is_users(hook)
        if self._muted and users:
            return None
        given = _leaves(values) if self.observing and users else []
        tensors = [value for value in given if isinstance(value, torch.Tensor) and not value.is_meta]
        before, attributes = [tensor.clone() for tensor in tensors], dict(vars(original))
        result = hook(original, *values)
        replaced = result is not None and result is not values[-1]
        if given and not replaced:  # The hook may have changed a tensor, or the keyword arguments, in place.
            now = _leaves(values)
            replaced = len(now) != len(given) or not all(map(operator.is_, now, given))
        self.steered |= replaced or not all(map(torch.equal, tensors, before))
        _carry(original, copy, attributes, self._copies[id(original)].synced)
        if self.prefilled and isinstance(values[-1], dict):
            compat.adapt_every_token(values[-1])
        return result


def _activating(forward: Forward) -> Forward:
    """The decoder's forward, which starts the prefill's lowering. An image encoder runs earlier, and stays in torch."""

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        lowering.activate()
        return forward(*args, **kwargs)

    return run


def _same_values(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one.values(), other.values()))


def _carry(source: nn.Module, target: nn.Module, before: dict[str, Any], *also: dict[str, Any]) -> None:
    """Copy to `target` the attributes of `source` that differ from `before`, and note them in `before` and `also`."""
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
