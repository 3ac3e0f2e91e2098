"""Self-speculative decoding (arXiv 2309.08168): the model drafts for itself with some layers left out."""

import torch
from torch import Tensor

from anpd import errors
from anpd.draft import Context
from anpd.drafters.calibration import Calibration
from anpd.drafters.skipping import Skipping, layers_of
from anpd.drafters.stepwise import Peek, StepwiseDrafter
from anpd.model.runner import ModelRunner

_TRIAL_TOKENS = 12
_SHARES = (0.15, 0.3, 0.45, 0.6)  # The trial leaves out each of these shares of the layers.


class LayerSkipDrafter(StepwiseDrafter):
    def __init__(self, calibration: Calibration, skip: frozenset[int] | None) -> None:
        super().__init__(calibration)
        self._skip = skip
        self._lighter: Skipping | None = None

    def start(self, context: Context) -> None:
        super().start(context)
        self._model, self._layers = context.model, len(layers_of(context.model))
        if self._skip is None:
            self._skip = ModelRunner.of(self._model).drafts.get("skipped layers")
        elif self._layers and (max(self._skip) >= self._layers or len(self._skip) == self._layers):
            raise ValueError(
                f"skip is {sorted(self._skip)}, and the model has {self._layers} layers. "
                f"Name some of 0 to {self._layers - 1}, but not all."
            )
        if self._layers < 2:
            self.reason = "the model has no list of layers to leave some out of"
        # Until the layers are chosen, a first step is made to look cheap, so that they get chosen.
        self.step_cost = self._cost(self._skip) if self._skip and self._layers else _SHARES[1]

    def close(self) -> None:
        if self._lighter:
            self._lighter.close()

    def _logits_after(self, chain: list[int], peek: Peek) -> Tensor | None:
        try:
            self._lighter = self._lighter or Skipping(self._model)
            if not self._lighter.works:
                self.reason = "the model's layers are offloaded or wrapped, and cannot be left out"
                return None
            self._skip = self._skip or self._choose(self._lighter, peek)
            logits = peek(self._lighter.without(self._skip), [self._root, *chain])
        except Exception as error:  # In some models a layer needs something that an earlier layer stored.
            errors.raise_if_out_of_memory(error)
            self.reason = f"the model fails with layers left out ({type(error).__name__})"
            return None
        return None if logits is None else logits[-1]

    def _choose(self, lighter: Skipping, peek: Peek) -> frozenset[int]:
        """Let the whole model write a few tokens. Then find how many of its least active layers are best left out."""
        text, whole = [self._root], torch.empty(0)
        while len(text) <= _TRIAL_TOKENS and (logits := peek(lighter.measuring(), text)) is not None:
            whole = logits.float().softmax(-1)
            text.append(int(whole[-1].argmax()))
        idlest = sorted(range(1, self._layers), key=lighter.influence.__getitem__)

        def worth(skip: frozenset[int]) -> float:
            logits = peek(lighter.without(skip, trial=True), text[:-1])
            overlap = 0 if logits is None else float(torch.minimum(whole, logits.float().softmax(-1)).sum(-1).mean())
            return (1 + overlap) / (1 + self._cost(skip))

        counts = sorted({max(1, round(share * self._layers)) for share in _SHARES})
        skip = max((frozenset(idlest[:count]) for count in counts), key=worth)
        if len(text) > _TRIAL_TOKENS:
            ModelRunner.of(self._model).drafts["skipped layers"] = skip
        return skip

    def _cost(self, skip: frozenset[int]) -> float:
        return 1 - 0.85 * len(skip) / self._layers  # The output layer is never left out.
