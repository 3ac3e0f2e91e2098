"""Drafts from the adaptive n-gram table."""

import numpy as np

from anpd.draft import Context, DraftTree, Verified
from anpd.drafters.prediction import Prediction
from anpd.ngram.entries import FOLLOWERS
from anpd.ngram.places import ORDER
from anpd.ngram.table import NgramTable


class NGramDrafter:
    """A best-first tree from counts, copied passages and the model's own recycled guesses."""

    top_guesses = FOLLOWERS

    def __init__(self, prediction: Prediction) -> None:
        self._prediction = prediction
        self._branching = True

    def start(self, context: Context) -> None:
        self._table = NgramTable(context.prompt, context.source, self._prediction.ids_for(context))
        self._has_text = len(context.prompt) > 0

    def observe(self, result: Verified) -> None:
        self._table.extend(result.tokens)
        if self._has_text:
            self._table.recycle(result.tree, len(result.path), result.top_ids, result.top_chances)
        self._has_text, self._branching = True, result.branching

    def draft(self, budget: int) -> DraftTree:
        return self._table.grow(budget, self._branching)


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
