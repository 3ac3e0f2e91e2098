"""A patched model that can leave layers out."""

from typing import Any

import torch
from torch import Tensor, nn

from anpd.kernels.selection import Kernels
from anpd.model.patch.patched import PatchedModel
from anpd.model.patch.site import Context
from anpd.model.replay.backend import Forward, StandIn


def layers_of(model: Any) -> list[nn.Module]:
    """The decoder's layers, which are taken to be its `ModuleList` with the most weights."""
    stacks = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=[]))


class Skipping:
    def __init__(self, model: Any) -> None:
        self._indices = {id(layer): index for index, layer in enumerate(layers_of(model))}
        self.influence = dict.fromkeys(self._indices.values(), 0.0)  # how far each layer turns the hidden state
        self._skip: frozenset[int] | None = None  # This is None while the influence is measured.
        self._form: Any = None  # A skipped layer must return a value of the same form as the last layer that ran.
        self._reached = 0
        context = Context(model, Kernels(model.device, model.dtype))
        self._patched = PatchedModel(model, context, muted=True, wrap=self._wrap)
        self.works = self._reached == len(self._indices)

    def measuring(self) -> StandIn:
        """The whole model, which updates `influence`."""
        self._skip = None
        return StandIn(self._patched.model)

    def without(self, skip: frozenset[int], trial: bool = False) -> StandIn:
        """The model without the layers in `skip`. A `trial` runs once, so its pass is not captured."""
        self._skip = skip
        return StandIn(self._patched.model, None if trial else ("without", skip))

    def close(self) -> None:
        self._patched.close()

    def _wrap(self, module: nn.Module, whole: Forward) -> Forward:
        if (index := self._indices.get(id(module))) is None:
            return whole
        self._reached += 1

        def forward(*args: Any, **kwargs: Any) -> Any:
            hidden = args[0] if args else kwargs["hidden_states"]
            if self._skip and index in self._skip and self._form is not None:
                return (hidden, *self._form[1:]) if self._form else hidden
            result = whole(*args, **kwargs)
            self._form = () if isinstance(result, Tensor) else (None, *result[1:])
            if self._skip is None:
                after = result if isinstance(result, Tensor) else result[0]
                self.influence[index] = -float(torch.cosine_similarity(hidden.float(), after.float(), -1).mean())
            return result

        return forward
