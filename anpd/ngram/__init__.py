"""Drafts from n-grams: trees for `generate`, chains for other engines, and the memory. Nothing here knows of torch.

`index` finds earlier passages that end as the text does, and `counts` knows what followed each short context.
`evidence` turns both into candidates for the next token, and `scorer` gives each its chance. `tree` and `chain`
repeat that, token by token, to make a draft. A memory is a `corpus`: counts that outlive their text.
"""

import functools

import numpy as np

from anpd.ngram.memory import Memory
from anpd.ngram.tree import NgramTable


@functools.cache
def compile_all() -> None:
    """Compile now all that a tree drafter or a memory can need, so that no later call stalls."""
    table = NgramTable(range(600), memory=Memory())  # enough tokens that the table and the memory both grow
    table.recycle(table.grow(0), 0, np.zeros((1, 1), np.int64), np.ones((1, 1), np.float32))
    table.followers([0])
    table.remember()
