"""Find out whether a module quantises its activations, which would turn any change in rounding into other tokens.

No library is known by name. A module may declare it in its settings, for which all libraries use similar words.
Otherwise a linear layer that shows a sign of quantisation is run on a sample, to observe what it does to its input.
"""

import copy
import functools
import re
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from anpd import errors, signals
from anpd.kernels.launch import PLAIN
from anpd.locks import new_lock
from anpd.model.code import packages_of
from anpd.model.modes import ThreadSafeMode
from anpd.model.packed import PackedTensor
from anpd.model.users_code import TRUSTED

# A setting with such a name, as in `input_activations` or `act_quant_kwargs`, is about quantising activations.
_SETTING = re.compile(
    r"_?(act|activations?|inputs?|outputs?|kv_cache)_"
    r"(activations|(fake_)?quant(izer|ization|_kwargs|_func)?|post_process|qtype|qspec|scale_ub|scheme)"
)
_SIGN = re.compile(r"quant|round|bit|scale|fp[48]|float8|int[248]", re.IGNORECASE)
_ROUNDING = re.compile(r"(round|floor|ceil|trunc|bucketize|searchsorted)_?|.*fake_quant.*|linear.*_dynamic")
_INTEGERS = torch.int16, torch.int32, torch.int64
_TOKENS = 32  # A sample has this many tokens. Some kernels quantise only a wide pass.
_NONLINEAR = 0.02  # Arithmetic in bfloat16 leaves a layer less than half this far from linear.
_lock = new_lock()


def is_declared(module: nn.Module) -> bool:
    """Whether a setting of the module, or of one of its weights, says that activations are quantised."""
    if _declares(vars(module)) or (module._modules and _declares(module._modules)):
        return vars(module).get("quantization_enabled") is not False
    for weight in (*module._parameters.values(), *module._buffers.values()):
        if weight is not None and type(weight) not in PLAIN and is_declared_in(weight):
            return True
    return False


def is_declared_in(weight: Any) -> bool:
    return _declares(getattr(weight, "__dict__", {}))


def _declares(attributes: Any, nested: bool = False) -> bool:
    settings, groups = _telling(tuple(attributes.keys()))
    if settings and any(_is_on(attributes[name]) for name in settings):
        return True
    if nested or not groups:
        return False
    # A module may keep its settings together, in an attribute such as `quantization_scheme`.
    return any(_declares(getattr(attributes[name], "__dict__", {}), nested=True) for name in groups)


@functools.lru_cache(4096)
def _telling(names: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """The names of settings for activations, and the names of attributes that may hold such settings."""
    return [name for name in names if _SETTING.fullmatch(name)], [name for name in names if "quant" in name]


def _is_on(setting: Any) -> bool:
    switches = (getattr(setting, name, True) for name in ("is_enabled", "is_quant_enabled"))
    return not (setting is None or isinstance(setting, nn.Identity) or any(x is False for x in (setting, *switches)))


def setup_to_try(module: nn.Module) -> Hashable | None:
    """For a linear layer with a sign of quantisation, what it has in common with layers that are set up alike.

    The result is None for any other module. A layer around other layers, such as a LoRA, is judged by those.
    """
    attributes = vars(module)
    is_stock = type(module) is nn.Linear and "forward" not in attributes
    # Our packed weights round each token's activations on their own, so drafts cannot change the result.
    weight = type(module._parameters.get("weight"))
    if (is_stock and weight in PLAIN) or weight is PackedTensor or not _width_of(module):
        return None
    inner = [part for part in module.modules() if part is not module]
    if any(_width_of(part) or any(x.dim() > 1 for x in part.parameters(recurse=False)) for part in inner):
        return None
    if "forward" in attributes and not packages_of(attributes["forward"]) <= TRUSTED:
        return None  # A patch of the user's may keep state where no copy of the layer would protect it.
    tensors = {name: x for name, x in (module._parameters | module._buffers).items() if x is not None}
    forward = attributes.get("forward", type(module).forward)
    code = getattr(forward, "__code__", None)
    words = [*map(str, map(type, (module, *tensors.values()))), *attributes, *tensors, *module._modules]
    is_narrow = any(x.dtype.itemsize == 1 or not x.is_floating_point() for x in tensors.values())
    if not (is_narrow or _SIGN.search(" ".join((*words, *getattr(code, "co_names", ()))))):
        return None
    stored = [(name, type(x), x.dtype, x.device.type, *_scalars(vars(x))) for name, x in tensors.items()]
    return code, *stored, *_scalars(attributes), *map(type, module._modules.values())


def _width_of(module: nn.Module) -> int:
    """The size of a linear layer's input, or 0 for another module."""
    attributes = vars(module)
    size = attributes.get("in_features") or attributes.get("infeatures") or attributes.get("input_size")
    return size if type(size) is int else 0


def _scalars(attributes: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """A summary of settings that leaves out the sizes and names in which a model's layers differ."""
    for name, value in attributes.items():
        is_switch = isinstance(value, bool | torch.dtype) or (isinstance(value, int) and value <= 32)
        yield name, value if is_switch and not re.search("idx|index|features", name) else type(value)


def is_observed(layer: nn.Module, packages: frozenset[str], dtype: torch.dtype) -> bool:
    """Whether the layer, whose class has code from `packages`, quantises a sample. False if it cannot run one.

    The layer does so if it rounds the sample in torch. Where compiled code hides that, the rounding shows as a
    failure to be linear, in one half of the tokens or the other. The first half has an outlier, which makes
    integers coarse. The second has none, as an outlier would drown the error of 8-bit floats.
    """
    width, generator = _width_of(layer), torch.Generator().manual_seed(0)
    parts = torch.randn((2, 1, _TOKENS, width), generator=generator, device="cpu")
    parts[:, :, : _TOKENS // 2, 0] = 2 * width**0.5
    devices = [x.device for x in (*layer.parameters(), *layer.buffers()) if not x.is_meta]
    one, other = parts.to(devices[0] if devices else "cpu", dtype)
    samples = [one + other, one, other, 0 * one]
    watch = _Rounding(samples)
    try:
        # Code that we do not know may remember its first input, which must be the prompt. So a copy of it is tried.
        if not packages <= TRUSTED or any(part._forward_pre_hooks or part._forward_hooks for part in layer.children()):
            layer = _silent_copy(layer)
        # A compiled function would hide its operations. The lock keeps two threads from leaving the stance set.
        with _lock, signals.uninterrupted(), torch.compiler.set_stance("force_eager"), torch.no_grad(), watch:
            both, first, second, neither = [layer.forward(sample).float() for sample in samples]
        error, size = (x.reshape(2, -1).norm(dim=1) for x in (both - first - second + neither, both))
        return watch.saw_rounding or bool((error > _NONLINEAR * size).any())
    except Exception as error:
        errors.raise_if_out_of_memory(error)
        return watch.saw_rounding


def _silent_copy(layer: nn.Module) -> nn.Module:
    """A deep copy without hooks. It raises TypeError for a forward that would run on the original all the same."""
    if getattr(layer.forward, "__self__", None) is not layer:
        raise TypeError("the layer's forward is not a method of the layer")
    hooks = [table for part in layer.modules() for table in (part._forward_pre_hooks, part._forward_hooks)]
    return copy.deepcopy(layer, {id(table): type(table)() for table in hooks})


class _Rounding(ThreadSafeMode):
    """Follows what is computed from `samples`, and notes whether any of it is rounded to whole numbers or to 8 bits."""

    def __init__(self, samples: list[Tensor]) -> None:
        super().__init__()
        self.saw_rounding = False
        self._derived = {id(x): x for x in samples}  # Holding the tensors keeps their ids from being reused.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(cls not in PLAIN for cls in types):
            return NotImplemented  # The quantised tensor then takes the operation apart, and we see its parts.
        result = func(*args, **(kwargs or {}))
        if any(id(operand) in self._derived for operand in _pytree.tree_leaves((args, kwargs))):
            name, results = (
                func.overloadpacket.__name__,
                [x for x in _pytree.tree_leaves(result) if isinstance(x, Tensor)],
            )
            # A tensor that only copies the sample's shape or device, or a view of its bytes, rounds nothing.
            if not (name.startswith("new_") or name.endswith("_like")):
                self._derived |= {id(x): x for x in results}
                narrow = not func.is_view and any(x.dtype.itemsize == 1 and x.dtype is not torch.bool for x in results)
                whole = name == "_to_copy" and args[0].is_floating_point() and result.dtype in _INTEGERS
                self.saw_rounding |= narrow or whole or bool(_ROUNDING.fullmatch(name))
        return result
