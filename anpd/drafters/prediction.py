"""The expected answer, in any of the forms that users give it."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anpd.draft import Context

_LARGEST_ID = 2**31 - 1


class Prediction:
    """Text or token ids for every row, or a list with one of them (or None) for each row."""

    def __init__(self, value: Any = None, tokenizer: Any = None) -> None:
        if tokenizer is not None and (isinstance(tokenizer, str | bytes) or not callable(tokenizer)):
            raise TypeError(
                f"tokenizer must be a loaded tokenizer, not {type(tokenizer).__name__}. "
                "Pass AutoTokenizer.from_pretrained(name)."
            )
        self._tokenizer = tokenizer
        value = _listed(value)
        nested = isinstance(value, list) and any(
            not np.isscalar(_listed(v)) or isinstance(v, str) for v in value
        )
        self._rows = [_checked(row) for row in (value if nested else [value])]

    def ids_for(self, context: Context) -> NDArray[np.int64]:
        if len(self._rows) not in (1, context.rows):
            raise ValueError(
                f"prediction holds {len(self._rows)} answers, but the batch has {context.rows} row(s). "
                "Give one for each row, or a single one for all."
            )
        row = self._rows[context.row % len(self._rows)]
        if not isinstance(row, str):
            return row
        tokenizer = context.tokenizer if self._tokenizer is None else self._tokenizer
        if tokenizer is None:
            raise ValueError(
                "prediction is text, and there is no tokenizer to turn it into ids. "
                "Pass tokenizer= to NGramAssistant or to generate, or give the prediction as token ids."
            )
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
        return np.array(tokenizer(row, add_special_tokens=False, verbose=False)["input_ids"], np.int64)


def _listed(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value


def _checked(row: Any) -> str | NDArray[np.int64]:
    row = [] if row is None else _listed(row)
    if isinstance(row, str):
        return row or np.zeros(0, np.int64)
    ids = [_listed(value) for value in row] if isinstance(row, list) else None
    odd = [row] if ids is None else [v for v in ids if not isinstance(v, Integral) or isinstance(v, bool)]
    if ids is None or odd:
        raise TypeError(
            f"prediction must be text or a list of token ids, and {type(odd[0]).__name__} is neither. "
            "Pass a str, the ids, or a list with one of those for each row."
        )
    if outside := [token for token in ids if not 0 <= token <= _LARGEST_ID]:
        raise ValueError(f"prediction holds {outside[0]}, which is not a token id. Remove it, or pass text.")
    return np.array(ids, np.int64)
