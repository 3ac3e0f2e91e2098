"""Make an answer follow a JSON schema, with llguidance."""

import json
from typing import Any

import llguidance.hf
import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from anpd.errors import first_line
from anpd.ignored import warn_once

_MOST_BYTES = 256 << 10  # for all schemas of one request together, since compiling larger ones would be slow
# With one fixed layout, more of the text is forced and can be drafted. The model also cannot get stuck writing white
# space.
_LAYOUT: Any = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_LENIENT: Any = {"lenient": True, "coerce_one_of": True}


class Grammars:
    """Compiles schemas for one tokenizer."""

    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: list[int]) -> None:
        self._tokenizer, self._tokens, self._failure = tokenizer, None, ""
        try:
            size = max(vocabulary, len(tokenizer))
            self._tokens = llguidance.hf.from_tokenizer(tokenizer, size, end_tokens or None)
        except ValueError as error:
            self._failure = first_line(error)

    def matcher(self, schemas: dict[str, Any]) -> LLMatcher | None:
        """A matcher for JSON that fits any of `schemas`. Each key names its schema in error messages."""
        if self._tokens is None:
            warn_once(f"schemas are not enforced, as llguidance cannot read the tokenizer ({self._failure})")
            return None
        if len(json.dumps(schemas)) > _MOST_BYTES:
            raise ValueError(f"The schemas are larger than {_MOST_BYTES >> 10} KiB. Shorten them.")
        matchers = [self._compile(schema, place) for place, schema in schemas.items()]
        if len(matchers) == 1:
            return matchers[0]
        parts = {str(i): relocated(schema, f"/$defs/{i}") for i, schema in enumerate(schemas.values())}
        return self._compile({"anyOf": [{"$ref": f"#/$defs/{i}"} for i in parts], "$defs": parts}, "the tools")

    def spell(self, token: int) -> bytes:
        """The bytes of a token, which may be only part of a character."""
        if self._tokens is None or self._tokens.is_special_token(token):
            return self._tokenizer.decode([token]).encode()
        return self._tokens.decode_bytes([token])

    def _compile(self, schema: Any, place: str) -> LLMatcher:
        assert self._tokens is not None
        for options in (_LAYOUT, _LAYOUT | _LENIENT):
            grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=options)
            matcher = LLMatcher(self._tokens, grammar, log_level=0)
            if not matcher.is_error():
                if options is not _LAYOUT:
                    warn_once("a JSON schema has keywords that llguidance cannot enforce, which have no effect")
                return matcher
        raise ValueError(f"The schema of {place} is not valid: {_cause(matcher)}. Correct it.")


def relocated(schema: Any, path: str) -> Any:
    """A copy of `schema` whose references stay correct when it is placed at `path` within a larger schema."""
    if isinstance(schema, list):
        return [relocated(item, path) for item in schema]
    # References under an $id are relative to it, so they stay correct.
    if not isinstance(schema, dict) or isinstance(schema.get("$id"), str):
        return schema
    result = {key: relocated(value, path) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target[:2] in ("#", "#/"):
        result["$ref"] = f"#{path}{target[1:]}"
    return result


class GrammarProcessor:
    """A logits processor for one row. The decoding loop looks for `matchers`, and drafts the text that they force."""

    def __init__(self, matcher: LLMatcher) -> None:
        self.matchers, self._begun = [matcher], False

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        matcher = self.matchers[0]
        if self._begun:
            matcher.consume_token(int(input_ids[0, -1]))
        self._begun = True
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        if matcher.is_error():
            raise ValueError(f"The answer cannot follow the schema: {_cause(matcher)}. Simplify the request.")
        return scores.masked_fill(torch.from_numpy(bits[: scores.shape[-1]] == 0).to(scores.device), -torch.inf)


def _cause(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().split())[:300].rstrip(".")
