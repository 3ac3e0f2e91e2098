"""A cheap summary of everything that a captured plan depends on, to notice what changed between calls.

Tensors count by their address and layout. Their values do not count, as plans read them in place.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from anpd.kernels.launch import PLAIN
from anpd.model.code import Code

_SCALARS = {int, float, bool, str, type(None), torch.dtype, torch.device}
# Hooks are looked for before every pass, children are walked, and `generate`'s settings never reach a pass.
_SKIPPED = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers"} | {"generation_config"}
_DEPTH = 5  # of containers and objects within an attribute
_LARGEST = 4096  # items in a container that is looked into


class Fingerprinter:
    """Summaries compare equal, and refer to no module or tensor. Use a new one whenever the model may have changed."""

    def __init__(self) -> None:
        self.storages: dict[int, Any] = {}  # of the tensors seen, by address. Holding them keeps the addresses valid.
        self._objects: dict[int, Hashable] = {}  # Most modules share one config.

    def of_model(self, model: nn.Module, code_of: Callable[[type], Code]) -> Hashable:
        modules, seen = [model], {id(model)}
        for module in modules:  # It grows as we go.
            for child in module._modules.values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)
        code = [self.of_code(code_of(kind)) for kind in dict.fromkeys(map(type, modules))]
        return *code, *((type(m), tuple(map(id, m._modules.values())), self.of_attributes(m)) for m in modules)

    def of_code(self, code: Code) -> Hashable:
        return tuple((id(function), getattr(function, "__code__", None)) for function in code.functions)

    def of_attributes(self, module: nn.Module, tensors: bool = True) -> Hashable:
        skipped = _SKIPPED if tensors else _SKIPPED | {"_parameters", "_buffers"}
        return tuple([
            (name, value if type(value) in _SCALARS else self._of(value, _DEPTH))
            for name, value in vars(module).items() if name not in skipped
        ])  # fmt: skip

    def _of(self, value: Any, depth: int) -> Hashable:
        if type(value) in _SCALARS:
            return value
        if isinstance(value, Tensor):
            return self._of_tensor(value)
        if not depth or isinstance(value, (nn.Module, type)):
            return id(value)
        if isinstance(value, dict) and len(value) <= _LARGEST:
            return tuple([(self._of(key, 0), self._of(item, depth - 1)) for key, item in value.items()])
        if isinstance(value, (list, tuple, set, frozenset)) and len(value) <= _LARGEST:
            return tuple([self._of(item, depth - 1) for item in value])
        if id(value) not in self._objects:
            attributes = vars(value) if isinstance(getattr(value, "__dict__", None), dict) else None
            function = getattr(value, "__func__", value)  # peft binds its methods anew in every call.
            self._objects[id(value)] = id(value)  # in case it refers to itself
            self._objects[id(value)] = (
                id(function),
                getattr(function, "__code__", None),
                self._of(attributes, depth - 1),
            )
        return self._objects[id(value)]

    def _of_tensor(self, tensor: Tensor) -> Hashable:
        if type(tensor) not in PLAIN or tensor.layout is not torch.strided:  # A quantised one holds plain ones.
            return type(tensor), id(tensor), self._of(dict(vars(tensor)), 2)
        storage = tensor.untyped_storage()
        self.storages[storage.data_ptr()] = storage
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
