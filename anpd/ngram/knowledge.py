"""The counts and guesses of one call's text. The answers to one prompt share them, and so draft from one another."""

import numpy as np

from anpd.ngram.counts import ENTRY, rehash
from anpd.ngram.guesses import GUESS, rehash_guesses
from anpd.ngram.scorer import PRIORS


class Knowledge:
    def __init__(self) -> None:
        self.weights = PRIORS["tree"].copy()
        self.entries, self.used = np.zeros(4096, ENTRY), 0
        self.guesses, self.guessed = np.zeros(1, GUESS), 0
        self.tables = 0  # how many have used this, and not yet handed their text to a memory
        self.horizon = 1 << 31  # Guesses for this position or later may follow tokens that were never emitted.

    def reserve_entries(self, slots: int) -> None:
        if self.used + slots > 0.7 * len(self.entries):
            larger = np.zeros(3 * (self.used + slots), ENTRY)
            rehash(self.entries, larger)
            self.entries = larger

    def reserve_guesses(self, slots: int) -> None:
        if (needed := self.guessed + slots) > 0.7 * len(self.guesses):
            larger = np.zeros(max(3 * needed, 4096), GUESS)
            rehash_guesses(self.guesses, larger)
            self.guesses = larger
