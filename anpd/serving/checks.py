"""Refuse a request that is malformed, or that asks for more than text from the one model."""

import inspect
import json
import math
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedTokenizerBase

_Rule = tuple[str, Callable[[Any], bool]]  # what is wanted, and the test of it


def _all(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)


_OBJECT: _Rule = "an object", lambda v: isinstance(v, dict)
_STRING: _Rule = "a string", lambda v: isinstance(v, str)
_FLAG: _Rule = "true or false", lambda v: isinstance(v, bool)
_NUMBER: _Rule = "a number", lambda v: type(v) in (int, float) and -math.inf < v < math.inf
_COUNT: _Rule = "a whole number of 1 or more", lambda v: type(v) is int and v >= 1
_WHOLE: _Rule = "a whole number of at most 64 bits", lambda v: type(v) is int and -(2**63) <= v < 2**63
_IDS: _Rule = "a token id, or a list of them", lambda v: type(v) is int or _all(v, int)
_STOP: _Rule = "a string, or a list of strings", lambda v: isinstance(v, str) or _all(v, str)

_BIASES: _Rule = (
    'an object such as {"15": -100}, from token ids to numbers',
    lambda v: isinstance(v, dict) and all(key.isdecimal() and _NUMBER[1](bias) for key, bias in v.items()),
)

_FIELDS = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), _COUNT),
    "temperature": ("a number of 0 or more", lambda v: _NUMBER[1](v) and v >= 0),
    "top_p": ("a number from 0 to 1", lambda v: _NUMBER[1](v) and 0 <= v <= 1),
    "frequency_penalty": ("a number above -1", lambda v: _NUMBER[1](v) and v > -1),
    "tools": ("a list of objects", lambda v: _all(v, dict)),
    **dict.fromkeys(("stream_options", "chat_template_kwargs"), _OBJECT),
    **dict.fromkeys(("model", "generation_config"), _STRING),
    **{"seed": _WHOLE, "stop": _STOP, "stream": _FLAG, "logit_bias": _BIASES},
}
# `generation_config` becomes arguments of `generate`, and some others, such as `custom_generate`, load code.
_SETTINGS = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p", "repetition_penalty"), _NUMBER),
    **dict.fromkeys(("top_k", "min_new_tokens", "no_repeat_ngram_size", "bos_token_id", "pad_token_id"), _WHOLE),
    **{"do_sample": _FLAG, "max_new_tokens": _COUNT, "eos_token_id": _IDS, "stop_strings": _STOP},
    "transformers_version": _STRING,  # `GenerationConfig.to_json_string` writes it
}
# Beside the template's variables, `chat_template_kwargs` could hold these, such as a template to run.
_NOT_VARIABLES = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "processor_kwargs"}


def check(body: dict[str, Any]) -> None:
    """Raises ValueError, with the cause and the cure."""
    _check_types(body, _FIELDS, "")
    if body.get("generation_config") is not None:
        _check_settings(body["generation_config"])
    if taken := sorted(_NOT_VARIABLES & set(body.get("chat_template_kwargs") or ())):
        raise ValueError(f"chat_template_kwargs may hold the template's variables only. Leave out {taken[0]}.")


def tidy(body: dict[str, Any]) -> None:
    """Put what OpenAI's API allows into the forms that `generate` takes. `body` has been checked."""
    stop, biases = body.pop("stop", None) or [], body.pop("logit_bias", None)
    if stops := [text for text in ([stop] if isinstance(stop, str) else stop) if text]:
        body["stop"] = stops
    if biases:
        body["logit_bias"] = {token: float(bias) for token, bias in biases.items()}


def check_messages(messages: Any) -> None:
    """Text only: for a picture or a sound, transformers would open whatever address or file the client names."""
    if not (messages and _all(messages, dict) and all(isinstance(m.get("role"), str) for m in messages)):
        raise ValueError('messages is not a list of messages. Give [{"role": "user", "content": "..."}].')
    for content in (message.get("content") for message in messages):
        if not (content is None or isinstance(content, str) or (_all(content, dict) and all(map(_is_text, content)))):
            raise ValueError('This server takes text only. Give content as a string, or as {"type": "text"} parts.')


def _is_text(part: dict[str, Any]) -> bool:
    return part.get("type") in ("text", "input_text", "output_text") and isinstance(part.get("text"), str)


def _check_types(values: dict[str, Any], rules: dict[str, _Rule], place: str) -> None:
    for name, (wanted, holds) in rules.items():
        if values.get(name) is not None and not holds(values[name]):
            raise ValueError(f"{name}{place} is {json.dumps(values[name])[:60]}. Give {wanted}.")


def _check_settings(text: str) -> None:
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        raise ValueError('generation_config does not hold a JSON object. Give a string such as "{\\"top_k\\": 5}".')
    if others := sorted(settings.keys() - _SETTINGS.keys()):
        raise ValueError(f"generation_config may not set {others[0][:60]!r}. It takes {', '.join(sorted(_SETTINGS))}.")
    _check_types(settings, _SETTINGS, " in generation_config")
