"""Find the hooks and patches of the user's that a pass of the model would run.

Such code may count passes, record what it sees, or begin to act late in the answer. No probe can rule that out, so it
is found by who wrote it, without running it.
"""

import functools
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from huggingface_hub.constants import HF_HUB_CACHE
from torch import nn
from transformers import PreTrainedModel

from anpd.model import compat, modes
from anpd.model.code import LIBRARIES, Code, callables_named, closure_of, home_of, names_in, package_of

GLOBAL_HOOKS = (nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks)

# The hooks and wrappers of these packages treat every token and every call alike. `transformers_modules` holds the
# code that comes with a checkpoint.
_WRAPPERS = {"accelerate", "anpd", "deepspeed", "kernels", "peft", "transformers", "transformers_modules", "trl"}
_QUANTISERS = {
    "aqlm", "auto_gptq", "auto_round", "auto_round_extension", "awq", "bitsandbytes", "compressed_tensors", "eetq",
    "fbgemm_gpu", "flute", "fouroversix", "fp_quant", "gptqmodel", "hqq", "optimum", "quark", "sinq", "spqr_quant",
    "torchao", "vptq",
}  # fmt: skip
_KERNELS = {"apex", "causal_conv1d", "einops", "fla", "flash_attn", "liger_kernel", "mamba_ssm", "triton", "xformers"}
TRUSTED = LIBRARIES | _WRAPPERS | _QUANTISERS | _KERNELS | {"timm", "typing_extensions"}
# Other hooks from torch, such as a profiler's or an observer's, record what they see.
_TORCHS_HOOKS = ("torch.distributed.", "torch.nn.utils.", "torch.utils._device")
# The functions that these modules' functions name are looked at too.
_FOLLOWED = ("transformers", "peft.", "torch.nn.")
# A pass may call these attributes of a module, although the module's forward does not name them.
_STEP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_CALLED = {"forward", "_old_forward", "_call_impl", "__getattr__", *_STEP_METHODS}


class Findings(NamedTuple):
    users: str | None  # names the first hook or patch of the user's, as in "a forward hook on model.norm"
    functions: list[Any]  # all the hooks and functions of the user's
    is_stable: bool  # If this is True, a pass does the same in every call with an equal `identity`.
    identity: int  # a hash of all the code that was found


def inspect_model(model: Any, cache: Any = None) -> Findings:
    """Look at the code of a pass of `model` on `cache`."""
    # An architecture is defined beside its config. A script is the user's code, whatever it defines.
    package = package_of(type(model.config).__module__)
    search = _Search(own=None if package == "__main__" else package)
    places = list(search.in_model(model, cache))
    return Findings(
        next(iter(places), None), search.found, not places and package in TRUSTED, hash(tuple(search.codes))
    )


def are_from_libraries(callbacks: list[Any], packages: set[str]) -> bool:
    """Whether the objects' classes, and the functions that they hold, are all from known libraries or `packages`."""
    search = _Search(also=packages)
    held = [value for callback in callbacks for value in getattr(callback, "__dict__", {}).values() if callable(value)]
    listed = [item for callback in callbacks if isinstance(callback, list) for item in callback]
    return not search.foreign([*callbacks, *held]) and (not listed or are_from_libraries(listed, packages))


def in_a_pass(model: Any) -> Iterator[tuple[str, Any]]:
    """The modules that a pass may run, with their names. An encoder runs only before the passes, and is left out."""
    decoder, encoder = model.get_decoder(), None
    for name, module in model.named_modules(remove_duplicate=False):
        if encoder is not None and name.startswith(encoder):
            continue
        if is_encoder(module, decoder):
            encoder = f"{name}."
        else:
            yield name or "the model", module


def is_encoder(module: Any, decoder: Any) -> bool:
    return isinstance(module, PreTrainedModel) and decoder not in module.modules() and module not in decoder.modules()


class _Search:
    """`own` is the package of the model's architecture. Its code counts only where its own classes lead to it."""

    def __init__(self, own: str | None = None, also: Iterable[str] = ()) -> None:
        self._own, self._trusted = own, TRUSTED.union(also)
        self._seen: dict[int, Any] = {}  # Holding each function keeps its id from being used again.
        self.codes: list[Any] = []
        self.found: list[Any] = []

    def in_model(self, model: Any, cache: Any) -> Iterator[str]:
        """Yield the name of each hook and patch of the user's."""
        if self._has_users_hook(hook for hooks in GLOBAL_HOOKS for hook in hooks.values()):
            yield "a global forward hook"
        yield from (f"the torch mode {type(mode).__name__}" for mode in modes.active() if self._has_users_hook([mode]))
        code_of: Callable[[type], Code] = functools.cache(Code.of)
        source = type(model).__module__
        for name, module in in_a_pass(model):
            hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values(), *compat.offloaders(module))
            if hooks and self._has_users_hook(hooks):
                yield f"a forward hook on {name}"
            if isinstance(module, torch.jit.ScriptModule):
                yield f"the scripted module {name}"
            elif called := self._called_by(module, code_of(type(module))):
                # A class from another package is trusted if the model's own file imports that package.
                home = type(module).__module__
                is_known = package_of(home) in self._trusted or package_of(home) == self._own
                if found := self.foreign(called, home if is_known else source):
                    yield f"the function {_name_of(found[0])} in {name}"
        if found := self.foreign(filter(None, compat.shared_functions(model, cache)), source):
            yield f"the function {_name_of(found[0])}"

    def foreign(self, functions: Iterable[Any], importer: str = "") -> list[Any]:
        """The user's functions among `functions` and what they call, apart from those that were found before.

        `importer` is the Python module whose code names `functions`.
        """
        queue, before = [(function, importer) for function in functions], len(self.found)
        for function, named_in in queue:  # The queue grows as the loop finds more functions.
            if id(function) in self._seen:
                continue
            self._seen[id(function)], home = function, home_of(function)
            self.codes.append(getattr(function, "__code__", None) or (home, str(getattr(function, "__name__", ""))))
            if not self._is_trusted(function, home, named_in):
                self.found.append(function)
                continue
            queue += [(inner, named_in) for inner in _wrapped_by(function, home)]
            if isinstance(function, FunctionType) and self._is_model_code(home):
                names = names_in(function.__code__)
                queue += [(inner, home) for inner in callables_named(function.__globals__, names, 2) if _is_code(inner)]
                queue += [(method, "") for method in map(vars(torch.Tensor).get, names) if _is_code(method)]
        return self.found[before:]

    def _called_by(self, module: nn.Module, code: Code) -> list[Any]:
        """The functions that the module's forward may call. Those of its class are given only once."""
        cls, attributes, weight = type(module), vars(module), type(module._parameters.get("weight"))
        self.codes.append(cls)
        called = [attributes[name] for name in attributes if name in _CALLED or name in code.names]
        if id(code) not in self._seen:
            self._seen[id(code)] = code
            members = (getattr(cls, name, None) for name in sorted(_CALLED | code.names))
            called += [cls.__call__, *(part.fget if isinstance(part, property) else part for part in members)]
        if weight is not nn.Parameter:
            called += [getattr(weight, name, None) for name in ("__torch_function__", "__torch_dispatch__")]
        return list(filter(_is_code, called))

    def _is_model_code(self, home: str) -> bool:
        return home.startswith(_FOLLOWED) or package_of(home) == self._own

    def _is_trusted(self, function: Any, home: str, named_in: str) -> bool:
        if _has_borrowed_code(function):
            return False
        if (package := package_of(home)) in self._trusted or package == self._own == package_of(named_in):
            return True
        # A kernel from the Hub has a made-up package name. Any other package counts if the model's code imports it.
        is_from_hub = getattr(getattr(function, "__code__", None), "co_filename", "").startswith(HF_HUB_CACHE)
        return is_from_hub or (self._is_model_code(named_in) and _imports(named_in, package))

    def _has_users_hook(self, hooks: Iterable[Any]) -> bool:
        before = len(self.found)
        for hook in hooks:
            head = hook
            while isinstance(head, functools.partial):
                head = head.func
            package = package_of(home := home_of(head))
            if package in _WRAPPERS or package in _QUANTISERS or home.startswith(_TORCHS_HOOKS):
                known = len(self.codes)
                if not self.foreign([hook]) and package == "transformers":
                    del self.codes[known:]  # These change no value, and a trainer adds one more at every step.
            else:
                self.found.append(hook)
        return len(self.found) > before


def _has_borrowed_code(function: Any) -> bool:
    """Whether a function's `__code__` was replaced by code from another file."""
    if not isinstance(function, FunctionType) or not (path := function.__code__.co_filename).endswith(".py"):
        return False
    return os.path.basename(path) != os.path.basename(function.__globals__.get("__file__") or path)


def _is_code(value: Any) -> bool:
    return callable(value) and not isinstance(value, type | nn.Module)


def _wrapped_by(function: Any, home: str) -> Iterator[Any]:
    """The functions that a decorator, a method or a partial function stands for."""
    inner = [getattr(function, "__wrapped__", None)]
    if isinstance(function, MethodType):
        inner = [function.__func__]
    elif isinstance(function, functools.partial):
        inner += function.func, *function.args, *function.keywords.values()
    elif isinstance(function, FunctionType) and not home.startswith("torch._"):  # torch.compile's cells hold its tools.
        inner += closure_of(function)
    return filter(_is_code, inner)


@functools.cache
def _imports(module: str, package: str) -> bool:
    source = "".join(linecache.getlines(getattr(sys.modules.get(module), "__file__", None) or ""))
    return re.search(rf"^\s*(from|import) {re.escape(package)}\b", source, re.MULTILINE) is not None


def _name_of(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return f"{home_of(function)}.{code.co_qualname if code else type(function).__qualname__}"
