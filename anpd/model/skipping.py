"""A twin of a model that can leave layers out."""

from typing import Any

import torch
from torch import Tensor, nn

from anpd.kernels.choice import Chooser
from anpd.model.ops import Tuning
from anpd.model.patch import Forward, Twin
from anpd.model.replay import Replayer, Standing
from anpd.model.verifiers import StandIn

_MANY_TOKENS = 1 << 30
_PATIENCE = 4  # A step may be only a try, which is not worth recording.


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
        chooser = Chooser(model.device, model.dtype)
        self._tuning, self._native = Tuning(chooser), chooser.native
        self._twin = Twin(model, self._tune, muted=True)
        self._stand_ins: dict[frozenset[int], StandIn] = {}
        self.works = self._reached == len(self._indices)

    def measuring(self) -> StandIn:
        """The whole model, which updates `influence`."""
        self._skip = None
        return StandIn(self._twin.model, None)

    def without(self, skip: frozenset[int]) -> StandIn:
        self._skip = skip
        if skip not in self._stand_ins:
            replayer = Replayer(Standing(), self._twin.is_watched, _MANY_TOKENS, _PATIENCE) if self._native else None
            self._stand_ins[skip] = StandIn(self._twin.model, replayer)
        return self._stand_ins[skip]

    def close(self) -> None:
        self._stand_ins.clear()
        self._twin.close()

    def _tune(self, original: Any, copy: Any) -> Forward | None:
        index = self._indices.get(id(original))
        if index is None:
            return self._tuning(original, copy)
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
