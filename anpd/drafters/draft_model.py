"""Speculative sampling (arXiv 2302.01318): a small model drafts for a large one."""

from typing import Any

import torch
import transformers
from torch import Tensor

from anpd import errors
from anpd.decode.accept import Proposal
from anpd.draft import Context, DraftTree, Verified
from anpd.drafters import vocabularies
from anpd.drafters.calibration import Calibration
from anpd.drafters.draft_runner import CannotDraft, DraftRunner
from anpd.drafters.stepwise import Peek, StepwiseDrafter
from anpd.model.prefill.prompt_cache import PromptCache
from anpd.paths import tree_of

_OVERHEAD = 0.04  # Even the smallest draft model's step costs this share of a pass.


class DraftModelDrafter(StepwiseDrafter):
    def __init__(
        self, calibration: Calibration, model: Any, own_tokenizer: Any, tokenizer: Any, prompt_cache: PromptCache | None
    ) -> None:
        super().__init__(calibration)
        self._prompt_cache = prompt_cache
        self._model, self._own_tokenizer, self._tokenizer = model, own_tokenizer, tokenizer
        self._runner: DraftRunner | None = None

    def start(self, context: Context) -> None:
        super().start(context)
        tokenizer = context.tokenizer if self._tokenizer is None else self._tokenizer
        self._translator = vocabularies.bridge(context.model, tokenizer, self._model, self._own_tokenizer)
        self._vocabulary = None if self._translator else vocabularies.size_of(context.model)
        self._text, self._own_text = context.prompt.tolist(), list[int]()
        size = _weights if self._model.device.type == "cpu" else _launches
        self.step_cost = _OVERHEAD + min(1.0, size(self._model) / size(context.model))
        self.samples = context.temperature > 0 and context.may_draw and self._translator is None
        if self.samples:
            # Earlier calls must not change a seed's tokens.
            self._calibration, self._warpers = Calibration(), _warpers(context)
        source = context.features
        if source is None and len(context.source):
            ids = context.source.tolist()
            source = torch.tensor([self._translator.source(ids) if self._translator else ids])
        self._runner = DraftRunner(self._model, source, context.encoder_output, self._prompt_cache)

    def observe(self, result: Verified) -> None:
        self._text += result.tokens.tolist()
        super().observe(result)

    def draft(self, budget: int) -> DraftTree:
        if self._translator is None or not self._steps:
            return super().draft(budget)
        return tree_of(self._root, self._translator.back(self._text, self._own_text, self._paths()), budget)

    def close(self) -> None:
        if self._runner:
            self._runner.close()

    def _logits_after(self, chain: list[int], peek: Peek) -> Tensor | None:
        assert self._runner is not None
        if not chain:
            self._own_text = self._translator.forth(self._text) if self._translator else self._text
        # In translation, a later token may change how the last few are tokenised.
        settled = len(self._own_text) - (vocabularies.UNSETTLED if self._translator else 0)
        try:
            return self._runner.logits(self._own_text + chain, settled)[: self._vocabulary]
        except Exception as error:  # For example, it may need other audio features than the main model.
            errors.raise_if_out_of_memory(error)
            cause = error if isinstance(error, CannotDraft) else errors.summary(error)
            self.reason = f"the draft model cannot draft ({cause})"
            return None

    def _guess(self, logits: Tensor) -> tuple[list[int], list[float]]:
        if not self.samples:
            return super()._guess(logits)
        q = torch.softmax(self._warpers(None, (logits - logits.max())[None]), -1)[0]
        token = int(torch.multinomial(q, 1))
        self.proposals.append(Proposal(token, q))
        return [token], [0.6 + 0.4 * float(q[token])]

    def _outcome(self, result: Verified) -> list[int]:
        if self._translator is None:
            return super()._outcome(result)
        before, now = self._own_text, self._translator.forth(self._text)
        return now[len(before) :] if now[: len(before)] == before else [-1]


def _weights(model: Any) -> int:
    return max(1, sum(weight.numel() for weight in model.parameters()))


def _launches(model: Any) -> int:
    """On a GPU, a small model's time depends on how many matrices it has, and hardly on their size."""
    return max(1, sum(weight.dim() > 1 for weight in model.parameters()))


def _warpers(context: Context) -> Any:
    """The call's warpers, for the draft model. The output is right without them, but more drafts are accepted."""
    config = context.generation_config
    warpers = [transformers.TemperatureLogitsWarper(context.temperature)]
    if config.top_k:
        warpers.append(transformers.TopKLogitsWarper(config.top_k))
    if config.top_p is not None and config.top_p < 1:
        warpers.append(transformers.TopPLogitsWarper(config.top_p))
    if config.min_p:
        warpers.append(transformers.MinPLogitsWarper(config.min_p))
    return transformers.LogitsProcessorList(warpers)
