"""anpd's drafter in llama-cpp-python."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from anpd.ngram.chain import Chains

__all__ = ["DraftModel"]

_LONGEST_TEXT = 2**31 - 1  # No limit is needed here, since llama-cpp-python cuts a draft to fit its context.


# `Llama` only calls its draft model. So this class needs no base class, and can be imported without the engine.
class DraftModel:
    """Use it as `Llama(path, draft_model=DraftModel(), logits_all=True)`, with a new one for each `Llama`.

    A draft has up to `draft_tokens` tokens. It ends before the chance that all of it is right falls below
    `least_chance`.
    """

    def __init__(self, draft_tokens: int = 48, *, least_chance: float = 0.1) -> None:
        if isinstance(draft_tokens, bool) or not isinstance(draft_tokens, int) or not 0 <= draft_tokens <= 1024:
            raise ValueError(f"draft_tokens is {draft_tokens!r}. Give a whole number from 0 to 1024.")
        self._chains = Chains(1, _LONGEST_TEXT, draft_tokens, least_chance)

    def __call__(self, input_ids: NDArray[np.intc], /, **kwargs: Any) -> NDArray[np.intc]:
        ids = np.asarray(input_ids)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ValueError(f"input_ids is {ids.dtype}, shaped {ids.shape}. Give the token ids of one text.")
        # The engine does not say when a new request begins, so compare the whole text each time. For one text that is
        # quick.
        self._chains.recheck(0)
        return np.array(self._chains.draft(ids[None], [len(ids)])[0], np.intc)
