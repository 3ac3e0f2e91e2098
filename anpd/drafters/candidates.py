"""The n-gram drafter for code that runs transformers' own assisted loop."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation.candidate_generator import CandidateGenerator

from anpd.draft import DraftTree
from anpd.ngram.guesses import GUESSES
from anpd.ngram.tree import NgramTable

_WORTH_A_TRY = 0.05


class NGramCandidateGenerator(CandidateGenerator):
    """Offers the table's best chain, of up to `draft_tokens`, and never runs past `max_length` tokens in all."""

    def __init__(self, draft_tokens: int = 10, *, max_length: int | None = None) -> None:
        if isinstance(draft_tokens, bool) or not isinstance(draft_tokens, int) or draft_tokens < 0:
            raise ValueError(f"draft_tokens is {draft_tokens!r}. Give a whole number, 0 or more.")
        self.num_drafting_tokens = draft_tokens
        self._max_length = max_length
        self._seen = np.zeros(0, np.int64)
        self._table: NgramTable | None = None
        self._chain: DraftTree | None = None

    def get_candidates(self, input_ids: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
        if len(input_ids) != 1:
            raise ValueError(
                f"transformers' assisted loop takes one row, not {len(input_ids)}. "
                "For a batch, pass assistant=NGramAssistant() to generate."
            )
        budget = self.num_drafting_tokens
        if self._max_length is not None:
            budget = min(budget, self._max_length - input_ids.shape[1] - 1)
        chain = self._follow(input_ids).grow(max(budget, 0), branching=False)
        self._chain = chain.first(int((chain.chances >= _WORTH_A_TRY).sum()))
        return torch.cat((input_ids, input_ids.new_tensor(self._chain.tokens[None, 1:])), dim=1), None

    def update_candidate_strategy(self, input_ids: Tensor, scores: Tensor, num_matches: int) -> None:
        rooted_at, before = len(self._seen), self._table
        table, chain = self._follow(input_ids), self._chain
        if table is before and chain is not None and rooted_at and scores.shape[1] == len(chain):
            chances, ids = scores[0].float().softmax(-1).topk(min(GUESSES, scores.shape[-1]))
            table.recycle(chain, len(self._seen) - rooted_at, ids.cpu().numpy(), chances.cpu().numpy())

    def _follow(self, input_ids: Tensor) -> NgramTable:
        """Bring the table up to `input_ids`, or begin again if that is another text."""
        ids = input_ids[0].cpu().numpy().astype(np.int64)
        if self._table is not None and np.array_equal(ids[: len(self._seen)], self._seen):
            self._table.extend(ids[len(self._seen) :])
        else:
            self._table = NgramTable(ids)
        self._seen = ids
        return self._table
