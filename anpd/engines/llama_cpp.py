"""anpd's drafter in llama-cpp-python."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from anpd.ngram.chain import Chains

__all__ = ["DraftModel"]

_LONGEST_TEXT = 2**31 - 1  # llama-cpp-python cuts a draft to its own context.


# Llama only ever calls its draft model, so this needs no base class, and imports without the engine.
class DraftModel:
    """For `Llama(path, draft_model=DraftModel(), logits_all=True)`. Give each Llama its own.

    A draft has up to `draft_tokens`, and ends before its chance of being right falls under `least_chance`.
    """

    def __init__(self, draft_tokens: int = 48, *, least_chance: float = 0.1) -> None:
        if isinstance(draft_tokens, bool) or not isinstance(draft_tokens, int) or not 0 <= draft_tokens <= 1024:
            raise ValueError(f"draft_tokens is {draft_tokens!r}. Give a whole number from 0 to 1024.")
        self._chains = Chains(1, _LONGEST_TEXT, draft_tokens, least_chance)

    def __call__(self, input_ids: NDArray[np.intc], /, **kwargs: Any) -> NDArray[np.intc]:
        ids = np.asarray(input_ids)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ValueError(f"input_ids is {ids.dtype}, shaped {ids.shape}. Give the token ids of one text.")
        self._chains.recheck(0)  # Nothing signals a new request, and one text is quick to compare.
        return np.array(self._chains.draft(ids[None], [len(ids)])[0], np.intc)
