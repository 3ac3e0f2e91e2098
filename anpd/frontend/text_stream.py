"""Turn an answer's tokens into text while they arrive."""

from collections.abc import Sequence
from typing import Any


class TextStream:
    """Decodes one token at a time, at a cost that does not grow with the answer.

    A token's text can depend on the token before it: some tokenizers drop the space at the start of a text. So new
    tokens are decoded behind the previous ones. To continue a text, give its last few tokens as `context`.
    """

    def __init__(self, tokenizer: Any, context: Sequence[int] = ()) -> None:
        self._tokenizer, self._context, self._waiting = tokenizer, list(context), list[int]()

    def add(self, token: int) -> str:
        """Return the new text. It is empty while the last character still lacks some of its bytes."""
        self._waiting.append(token)
        text = self.held_back()
        if not text or text.endswith("\ufffd"):
            return ""
        self._context, self._waiting = self._waiting, []
        return text

    def held_back(self) -> str:
        """The text that `add` has not returned yet. An incomplete character appears as U+FFFD."""
        return self._decode(self._context + self._waiting)[len(self._decode(self._context)) :]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
