"""Drafts from the adaptive n-gram table."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anpd.draft import Context, DraftTree, Verified
from anpd.ngram.evidence import ORDER
from anpd.ngram.guesses import GUESSES
from anpd.ngram.knowledge import Knowledge
from anpd.ngram.memory import Memory, corpus_of
from anpd.ngram.text import Texts
from anpd.ngram.tree import NgramTable


class NGramDrafter:
    """A best-first tree from counts, copied passages and the model's own recycled guesses."""

    top_guesses = GUESSES

    def __init__(self, prediction: Texts | None = None, memory: Memory | None = None, tokenizer: Any = None) -> None:
        self._prediction, self._memory, self._tokenizer = prediction, memory, tokenizer
        self._branching, self._unsaid, self._previewed = True, 0, False

    def start(self, context: Context) -> None:
        tokenizer = context.tokenizer if self._tokenizer is None else self._tokenizer
        if self._memory is not None:
            corpus = corpus_of(self._memory)
            corpus.bind(tokenizer)
            tokenizer = corpus.tokenizer if tokenizer is None else tokenizer
        expected = np.asarray(self._expected(context, tokenizer), np.int64)
        key = Knowledge, expected.tobytes()
        known = context.siblings[key] = context.siblings.get(key) or Knowledge()
        self._table = NgramTable(context.prompt, context.source, expected, self._memory, known)
        self._has_text = len(context.prompt) > 0

    def observe(self, result: Verified) -> None:
        # If a low-bit copy has already guessed at these tokens, the scorer would learn that guesses are always right.
        self._table.extend(result.tokens, learns=not self._previewed)
        self._previewed = False
        if self._has_text:
            self._table.recycle(result.tree, len(result.path), result.top_ids, result.top_chances)
        self._has_text, self._branching = True, result.branching

    def draft(self, budget: int) -> DraftTree:
        return self._table.grow(budget, self._branching)

    def draft_after(self, after: list[int], budget: int) -> DraftTree:
        """Draft as if the provisional tokens `after` followed the committed text. They are not counted."""
        return self._table.grow(budget, self._branching, after)

    def recycle_after(
        self, after: list[int], tree: DraftTree, top_ids: NDArray[np.int64], top_chances: NDArray[np.float32]
    ) -> None:
        """Keep a model's guesses at the nodes of a tree from `draft_after`."""
        self._previewed = True
        self._table.recycle(tree, 0, top_ids, top_chances, after)

    def retract(self, count: int) -> None:
        """The last `count` observed tokens were never emitted, so `finish` keeps them out of the memory."""
        self._unsaid += count

    def finish(self) -> None:
        self._table.remember(self._unsaid)

    def _expected(self, context: Context, tokenizer: Any) -> ArrayLike:
        if self._prediction is None:
            return ()
        if len(self._prediction) not in (1, context.rows):
            raise ValueError(
                f"prediction holds {len(self._prediction)} answers, but the batch has {context.rows} row(s). "
                "Give one for each row, or a single one for all."
            )
        return self._prediction.ids(context.row % len(self._prediction), tokenizer, "NGramAssistant or to generate")


class PaperDrafter:
    """ANPD as published (arXiv 2404.08698): the commonest follower of the longest known context, repeatedly."""

    def start(self, context: Context) -> None:
        self._table = NgramTable(context.prompt, context.source)
        self._recent = context.prompt[-ORDER:].tolist()

    def observe(self, result: Verified) -> None:
        self._table.extend(result.tokens)
        self._recent = [*self._recent, *result.tokens.tolist()][-ORDER:]

    def draft(self, budget: int) -> DraftTree:
        text, shares = list(self._recent), [1.0]
        for _ in range(budget):
            found = (self._table.followers(text[-order:]) for order in range(ORDER, 0, -1))
            followers, total = next((counts for counts in found if counts[1]), ({}, 0))
            if not total:
                break
            token = next(iter(followers))
            text.append(token)
            shares.append(followers[token] / total)
        return DraftTree(text[-len(shares) :], np.arange(len(shares)) - 1, np.cumprod(shares))
