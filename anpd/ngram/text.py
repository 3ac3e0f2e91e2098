"""Accept text or token ids in any form that users give them, and identify a tokenizer's vocabulary."""

import hashlib
import json
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LARGEST_ID = 2**31 - 1
_PIECE = 1 << 18  # characters tokenised at a time, since a tokenizer needs over 100 bytes for each
# For each tokenizer: its vocab_size when the fingerprint was computed, and the fingerprint.
_fingerprints: weakref.WeakKeyDictionary[Any, tuple[int, str]] = weakref.WeakKeyDictionary()


class Texts:
    """One text, or a list of texts. Each is a string, token ids, or None for no text. Errors call the value `name`."""

    def __init__(self, name: str, value: Any) -> None:
        self._name = name
        value = _on_host(value)
        several = isinstance(value, np.ndarray) and value.ndim == 2
        if isinstance(value, list) and value:
            several = value[0] is None or isinstance(_on_host(value[0]), str | list) or np.ndim(_on_host(value[0])) > 0
        self._rows = [self._checked(row) for row in (value if several else [value])]

    def __len__(self) -> int:
        return len(self._rows)

    @staticmethod
    def check_tokenizer(tokenizer: Any) -> None:
        if tokenizer is not None and (not callable(tokenizer) or hasattr(tokenizer, "generate")):
            raise TypeError(
                f"tokenizer must be a loaded tokenizer, not {type(tokenizer).__name__}. "
                "Pass AutoTokenizer.from_pretrained(name)."
            )

    def ids(self, index: int, tokenizer: Any, where: str) -> NDArray[np.int64]:
        """The token ids of text number `index`. `where` tells the user, in an error, what takes a tokenizer."""
        row = self._rows[index]
        if not isinstance(row, str):
            return row
        if tokenizer is None:
            raise ValueError(
                f"{self._name} is text, and there is no tokenizer to turn it into ids. "
                f"Pass tokenizer= to {where}, or give token ids."
            )
        row, pieces, start = row.encode(errors="replace").decode(), [], 0
        while start < len(row):
            end = start + _PIECE
            if end < len(row):  # Cut before a space, since a token is likely to begin there anyway.
                end = max(row.rfind(" ", start, end), start + _PIECE // 2)
            encoded = of_text(tokenizer)(row[start:end], add_special_tokens=False, verbose=False)
            pieces.append(np.array(encoded["input_ids"], np.int64))
            start = end
        return np.concatenate(pieces)

    def _checked(self, row: Any) -> str | NDArray[np.int64]:
        row = [] if row is None else _on_host(row)
        if isinstance(row, str):
            return row or np.zeros(0, np.int64)
        try:
            ids = np.asarray(row) if isinstance(row, list | np.ndarray) else None
        except (ValueError, TypeError):
            ids = None
        if ids is None or ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            odd = next((v for v in row if type(v) is not int), row[0]) if isinstance(row, list) else row
            got = f"an array of {odd.dtype}, shaped {odd.shape}," if isinstance(odd, np.ndarray) else type(odd).__name__
            raise TypeError(
                f"{self._name} must be text or a list of token ids, and {got} is neither. "
                "Pass a str, the ids, or a list of those."
            )
        outside = ids[(ids < 0) | (ids > _LARGEST_ID)]
        if outside.size:
            raise ValueError(f"{self._name} holds {outside[0]}, which is not a token id. Remove it, or pass text.")
        return ids.astype(np.int64)


def _on_host(value: Any) -> Any:
    """Turn a torch tensor into a numpy array, and a tuple or range into a list. Return other values unchanged."""
    if hasattr(value, "detach"):  # a torch tensor, on any device
        return value.detach().cpu().float().numpy() if value.is_floating_point() else value.cpu().numpy()
    return list(value) if isinstance(value, tuple | range) else value


def of_text(tokenizer: Any) -> Any:
    """The tokenizer for text: `tokenizer` itself or, if it is a multimodal processor, the tokenizer within it."""
    return tokenizer if hasattr(tokenizer, "get_vocab") else getattr(tokenizer, "tokenizer", tokenizer)


def fingerprint(tokenizer: Any) -> str:
    """A hash of the vocabulary, or "" if it cannot be read. Tokenizers whose ordinary tokens agree share a hash."""
    tokenizer = of_text(tokenizer)
    if not hasattr(tokenizer, "get_vocab"):
        return ""
    size, known = _fingerprints.get(tokenizer, (None, ""))
    if size != tokenizer.vocab_size:
        # Added tokens, such as a padding token, are left out, since they change the meaning of no other id.
        tokens = sorted((index, token) for token, index in tokenizer.get_vocab().items())[: tokenizer.vocab_size]
        known = hashlib.sha256(json.dumps(tokens).encode()).hexdigest()
        _fingerprints[tokenizer] = tokenizer.vocab_size, known
    return known
