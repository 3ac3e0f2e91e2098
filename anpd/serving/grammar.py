"""Make an answer follow a JSON schema, with llguidance."""

from collections.abc import Callable
from typing import Any

import llguidance.hf
import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from anpd.errors import first_line
from anpd.serving import trial
from anpd.serving.schemas import Schema, any_of, check_limits
from anpd.warn import warn_once


class Grammars:
    """Compiles schemas for one tokenizer."""

    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: list[int]) -> None:
        self._tokenizer, self._tokens, self._failure = tokenizer, None, ""
        # This thread has far more stack than the trial has, so a schema that passed the trial cannot overflow it.
        self._trial, self._thread = trial.Trial(), trial.thread_with_stack(4 * trial.STACK_BYTES)
        try:
            size = max(vocabulary, len(tokenizer))
            self._tokens = llguidance.hf.from_tokenizer(tokenizer, size, end_tokens or None)
        except ValueError as error:
            self._failure = first_line(error)

    def matcher(self, schemas: list[Schema]) -> LLMatcher:
        """A matcher for JSON that fits any of `schemas`. Raise ValueError if they cannot be enforced."""
        if self._tokens is None:
            raise ValueError(
                f"The schema of {schemas[0].place} cannot be enforced, as llguidance cannot read this model's "
                f"tokenizer ({self._failure}). Leave out the response format, strict and tool_choice, or serve "
                "another model."
            )
        check_limits(schemas)
        return self._thread.submit(self._compile, schemas).result()

    def after(self, matcher: LLMatcher, text: bytes) -> LLMatcher | None:
        """A copy of `matcher` that has read `text`, or None if `text` does not fit."""
        assert self._tokens is not None
        copy, tokens = matcher.deep_copy(), self._tokens.tokenize_bytes(text)
        return copy if copy.try_consume_tokens(tokens) == len(tokens) else None

    def spell(self, token: int) -> bytes:
        """The bytes of a token, which may be only part of a character."""
        if self._tokens is None or self._tokens.is_special_token(token):
            return self._tokenizer.decode([token]).encode()
        return self._tokens.decode_bytes([token])

    def _compile(self, schemas: list[Schema]) -> LLMatcher:
        assert self._tokens is not None
        whole = any_of(schemas)
        if lenient := self._trial.needs_leniency(whole, schemas):
            warn_once("a JSON schema that is not strict has keywords that llguidance cannot enforce")
        if (matcher := trial.compiled(self._tokens, whole, lenient)).is_error():
            raise ValueError(f"The schemas are too complex: {trial.cause(matcher)}. Simplify them.")
        return matcher


class GrammarProcessor:
    """A logits processor for one row. The decoding loop looks for `matchers`, and drafts the text that they force."""

    def __init__(self, matcher: LLMatcher) -> None:
        self.matchers, self._begun = [matcher], False

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        matcher = self.matchers[0]
        if self._begun:
            matcher.consume_token(int(input_ids[0, -1]))
        self._begun = True
        return _masked(scores, matcher)


def masking(current: Callable[[], LLMatcher | None]) -> Callable[[Tensor, Tensor], Tensor]:
    """A logits processor for an answer that has a grammar only in places. The caller feeds the `current` matcher."""
    return lambda input_ids, scores: scores if (matcher := current()) is None else _masked(scores, matcher)


def _masked(scores: Tensor, matcher: LLMatcher) -> Tensor:
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    if matcher.is_error():
        raise ValueError(f"The answer cannot follow the schema: {trial.cause(matcher)}. Simplify the request.")
    return scores.masked_fill(torch.from_numpy(bits[: scores.shape[-1]] == 0).to(scores.device), -torch.inf)
