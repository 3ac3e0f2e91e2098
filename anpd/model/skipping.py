"""A patched model that can leave layers out."""

from typing import Any

import torch
from torch import Tensor, nn

from anpd.kernels.selection import Kernels
from anpd.model.ops import Ops
from anpd.model.patch import Forward, PatchedModel
from anpd.model.verifiers import StandIn


def layers_of(model: Any) -> list[nn.Module]:
    """The decoder's stack: its list with the most weights."""
    stacks = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=[]))


class Skipping:
    def __init__(self, model: Any) -> None:
        self._indices = {id(layer): index for index, layer in enumerate(layers_of(model))}
        self.influence = dict.fromkeys(self._indices.values(), 0.0)  # how far each layer turns the hidden state
        self._skip: frozenset[int] | None = None  # None while measuring
        self._form: Any = None  # what the last layer returned
        self._reached = 0
        self._ops = Ops(model, Kernels(model.device, model.dtype))
        self._patched = PatchedModel(model, self, muted=True)
        self.works = self._reached == len(self._indices)

    def measuring(self) -> StandIn:
        """The whole model, which updates `influence`."""
        self._skip = None
        return StandIn(self._patched.model)

    def without(self, skip: frozenset[int], trial: bool = False) -> StandIn:
        """A `trial` is not worth capturing."""
        self._skip = skip
        return StandIn(self._patched.model, None if trial else ("without", skip))

    def close(self) -> None:
        self._patched.close()
        self._ops.close()
        del self._patched

    def runs_library_code(self, module: nn.Module) -> bool:
        return self._ops.runs_library_code(module)

    def forward_for(self, original: Any, copy: Any) -> Forward | None:
        index = self._indices.get(id(original))
        if index is None:
            return self._ops.forward_for(original, copy)
        self._reached += 1

        def forward(*args: Any, **kwargs: Any) -> Any:
            hidden = args[0] if args else kwargs["hidden_states"]
            if self._skip and index in self._skip and self._form is not None:
                return (hidden, *self._form[1:]) if self._form else hidden
            result = type(original).forward(copy, *args, **kwargs)
            self._form = () if isinstance(result, Tensor) else (None, *result[1:])
            if self._skip is None:
                after = result if isinstance(result, Tensor) else result[0]
                self.influence[index] = -float(torch.cosine_similarity(hidden.float(), after.float(), -1).mean())
            return result

        return forward
