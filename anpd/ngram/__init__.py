"""Drafts from n-grams: trees for `generate`, chains for other engines, and the memory. Nothing here uses torch.

`index` finds earlier passages that end with the same tokens as the text, and `counts` records what followed each short
context. `guesses` records what the model would have said. For a tree, `evidence` turns these into candidates for the
next token, and `network` gives each candidate its chance. For a chain, `chain_evidence` and `scorer` do the same from
the index alone. `tree` and `chain` repeat those steps, token by token, to make a draft. `corpus` holds a memory's
counts, which are kept after their text is gone.
"""

import functools

import numpy as np

from anpd import jit
from anpd.ngram.memory import Memory
from anpd.ngram.tree import NgramTable


@functools.cache
def compile_all() -> None:
    """Compile every function that a tree drafter or a memory may need, so that no later call stops to compile."""
    if jit.DISABLED:
        return
    table = NgramTable(range(600), memory=Memory())  # 600 tokens make both the table and the memory grow.
    table.recycle(table.grow(0), 0, np.zeros((1, 1), np.int64), np.ones((1, 1), np.float32))
    table.followers([0])
    table.remember()
