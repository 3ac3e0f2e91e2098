"""The assistants that draft with weights: a draft model, the model's own layers, or Medusa heads."""

import os
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any, NamedTuple

import torch

from anpd.assistants import Assistant, DraftTokens, PromptCacheSetting
from anpd.decode.costly import CostlyDrafter
from anpd.draft import Drafter
from anpd.drafters.calibration import Calibration
from anpd.drafters.joined import JoinedDrafter
from anpd.drafters.medusa import MedusaDrafter
from anpd.drafters.ngram import NGramDrafter
from anpd.locks import IMPORTING
from anpd.medusa import checkpoint
from anpd.medusa.heads import Heads
from anpd.ngram.text import Texts
from anpd.signals import uninterrupted


class _CostlyAssistant(Assistant):
    """The base of assistants whose drafts take time to compute. With `ngrams`, the n-gram table drafts as well."""

    def __init__(
        self, draft_tokens: DraftTokens, ngrams: bool, trust_hooks: bool, prompt_cache: PromptCacheSetting
    ) -> None:
        super().__init__(NGramDrafter, draft_tokens=draft_tokens, trust_hooks=trust_hooks, prompt_cache=prompt_cache)
        self.ngrams = ngrams
        self._calibration = Calibration()
        self._drafter_maker()  # Check the settings now, so that a wrong one fails before the first call.

    def _costly_drafter(self, calibration: Calibration) -> CostlyDrafter:
        raise NotImplementedError

    def _new_drafter(self) -> Drafter:
        # With "auto", what was learnt about the drafter's accuracy is kept between calls. A fixed size starts afresh,
        # so that the same call always gives the same drafts.
        drafter = self._costly_drafter(self._calibration if self.draft_tokens == "auto" else Calibration())
        return JoinedDrafter(drafter) if self.ngrams else drafter

    def _drafter_maker(self) -> Callable[[], Drafter]:
        if not isinstance(self.ngrams, bool):
            raise TypeError(f"ngrams is {self.ngrams!r}. Give True, or False to draft without the n-gram table.")
        # Making a drafter checks the subclass's settings.
        self._costly_drafter(self._calibration)
        return self._new_drafter


class DraftModelAssistant(_CostlyAssistant):
    """Drafts with a smaller model, which is never altered.

    Sampled output has the same distribution as without drafts, but a seed gives other tokens. A draft model from
    another family needs its `draft_tokenizer`, and the main model's `tokenizer` either here or in `generate`.
    """

    def __init__(
        self,
        model: Any,
        *,
        draft_tokenizer: Any = None,
        tokenizer: Any = None,
        draft_tokens: DraftTokens = "auto",
        ngrams: bool = True,
        trust_hooks: bool = False,
        prompt_cache: PromptCacheSetting = False,
    ) -> None:
        self.model, self.draft_tokenizer, self.tokenizer = model, draft_tokenizer, tokenizer
        super().__init__(draft_tokens, ngrams, trust_hooks, prompt_cache)

    def _costly_drafter(self, calibration: Calibration) -> CostlyDrafter:
        # This import is late so that an unsupported transformers cannot break `import anpd`.
        with IMPORTING, uninterrupted():
            from anpd.drafters.draft_model import DraftModelDrafter

        if not (isinstance(self.model, torch.nn.Module) and hasattr(self.model, "generate")):
            raise TypeError(
                f"DraftModelAssistant needs a loaded model that can generate, not a {type(self.model).__name__}. "
                "Pass AutoModelForCausalLM.from_pretrained(name)."
            )
        Texts.check_tokenizer(self.draft_tokenizer)
        Texts.check_tokenizer(self.tokenizer)
        return DraftModelDrafter(calibration, self.model, self.draft_tokenizer, self.tokenizer, self.prompt_cache)


class LayerSkipAssistant(_CostlyAssistant):
    """Drafts with the model itself, leaving out the layers in `skip`. By default, a short trial chooses the layers."""

    def __init__(
        self,
        skip: Iterable[int] | None = None,
        *,
        draft_tokens: DraftTokens = "auto",
        ngrams: bool = True,
        trust_hooks: bool = False,
        prompt_cache: PromptCacheSetting = False,
    ) -> None:
        skip = skip.tolist() if isinstance(skip, torch.Tensor) else skip
        self.skip = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else skip
        super().__init__(draft_tokens, ngrams, trust_hooks, prompt_cache)

    def _costly_drafter(self, calibration: Calibration) -> CostlyDrafter:
        with IMPORTING, uninterrupted():
            from anpd.drafters.layer_skip import LayerSkipDrafter

        if self.skip is None:
            return LayerSkipDrafter(calibration, None)
        cure = "Give a list of layer indices from 0 up, such as [12, 15], or None to have them chosen."
        if not isinstance(self.skip, Iterable) or any(
            isinstance(n, bool) or not isinstance(n, Integral) for n in self.skip
        ):
            raise TypeError(f"skip is {self.skip!r}. {cure}")
        if min(skip := frozenset(map(int, self.skip)), default=-1) < 0:
            raise ValueError(f"skip is {self.skip!r}. {cure}")
        return LayerSkipDrafter(calibration, skip)


class _Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype


class MedusaAssistant(_CostlyAssistant):
    """Drafts a tree with Medusa heads, from a folder, a weights file or a name on the Hugging Face Hub."""

    def __init__(
        self,
        heads: str | os.PathLike[str],
        *,
        draft_tokens: DraftTokens = "auto",
        ngrams: bool = True,
        trust_hooks: bool = False,
        prompt_cache: PromptCacheSetting = False,
    ) -> None:
        if not isinstance(heads, str | os.PathLike):
            raise TypeError(f"heads must be a folder or a Hub name, not a {type(heads).__name__}. Pass the path.")
        self._heads = checkpoint.load(heads)
        self._copies: dict[_Placement, Heads] = {}
        super().__init__(draft_tokens, ngrams, trust_hooks, prompt_cache)

    def _costly_drafter(self, calibration: Calibration) -> CostlyDrafter:
        return MedusaDrafter(calibration, self._heads, self._placed)

    def _placed(self, device: torch.device, dtype: torch.dtype) -> Heads:
        """The heads on `device` and in `dtype`. Only the latest copy is kept, to save memory."""
        placement = _Placement(device, dtype)
        heads = self._copies.get(placement) or self._heads.to(device, dtype)
        self._copies = {placement: heads}
        return heads
