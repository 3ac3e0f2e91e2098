"""A cheap summary of everything that a captured plan depends on, to notice what changed between calls.

A tensor is summarised by its address and layout. Its values do not matter, because plans read them in place.
"""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from anpd.kernels.launch import PLAIN

_SCALARS = {int, float, bool, str, type(None), torch.dtype, torch.device}
# These attributes are left out. Hooks are looked for before every pass, child modules get summaries of their own,
# and neither the generation config nor the handles that a trainer renews at every step reach a pass.
_SKIPPED = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers"} | {"generation_config"}
_SKIPPED |= {"_require_grads_hook", "_require_grads_hooks"}
SKIPPED_WITH_TENSORS = _SKIPPED | {"_parameters", "_buffers"}
_DEPTH = 5  # Containers and objects within an attribute are followed this many levels down.
_LARGEST = 4096  # A container with more items than this is summarised by its identity.


class Fingerprint(NamedTuple):
    code: Hashable
    modules: Hashable


class Fingerprinter:
    """Makes summaries that refer to no module or tensor. It caches, so make a new one if the model may have changed."""

    def __init__(self) -> None:
        self.storages: dict[int, Any] = {}  # the storages seen, by address. Holding them keeps the addresses valid.
        self._objects: dict[int, Hashable] = {}  # Most modules share one config.

    def of_modules(self, modules: Iterable[Any]) -> Hashable:
        return tuple([(id(type(m)), tuple(map(id, m._modules.values())), self.of_attributes(m)) for m in modules])

    def of_settings(self, modules: Iterable[Any], config: Any) -> Hashable:
        """A hash of the config and of the modules' scalar attributes. Unlike `of_modules`, it ignores tensors."""
        scalars = [value for module in modules for value in vars(module).values() if type(value) in _SCALARS]
        return hash((*scalars, self._of(config, _DEPTH)))

    def of_attributes(self, module: nn.Module, tensors: bool = True) -> Hashable:
        skipped = _SKIPPED if tensors else SKIPPED_WITH_TENSORS
        return tuple([
            (name, value if type(value) in _SCALARS else self._of(value, _DEPTH))
            for name, value in vars(module).items() if name not in skipped
        ])  # fmt: skip

    def of_value(self, value: Any) -> Hashable:
        return self._of(value, _DEPTH)

    def _of(self, value: Any, depth: int) -> Hashable:
        if type(value) in _SCALARS:
            return value
        if isinstance(value, Tensor):
            return self._of_tensor(value)
        # These go by value, because a new one often gets the address of one that was just freed.
        if isinstance(value, np.generic | np.ndarray):
            return value.dtype.str, value.shape, hash(value.tobytes())
        if not depth or isinstance(value, (nn.Module, type)):
            return id(value)
        if isinstance(value, dict) and len(value) <= _LARGEST:
            return tuple([(self._of(key, 0), self._of(item, depth - 1)) for key, item in value.items()])
        if isinstance(value, (list, tuple, set, frozenset)) and len(value) <= _LARGEST:
            return tuple([self._of(item, depth - 1) for item in value])
        if id(value) not in self._objects:
            attributes = vars(value) if isinstance(getattr(value, "__dict__", None), dict) else None
            function = getattr(value, "__func__", value)  # peft binds its methods anew in every call.
            self._objects[id(value)] = id(value)  # This ends the recursion if the object refers to itself.
            code = getattr(function, "__code__", None)
            self._objects[id(value)] = id(function), code, self._of(attributes, depth - 1)
        return self._objects[id(value)]

    def _of_tensor(self, tensor: Tensor) -> Hashable:
        if type(tensor) not in PLAIN or tensor.layout is not torch.strided:  # A quantised tensor holds plain tensors.
            return type(tensor), id(tensor), self._of(dict(vars(tensor)), 2)
        storage = tensor.untyped_storage()
        self.storages[storage.data_ptr()] = storage
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
