"""Refuse a request that is malformed, or that asks for more than text from the one model."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from anpd.chat.template import RESERVED
from anpd.serving import wire
from anpd.warn import warn_once

_LARGEST = 1e30  # A larger number could overflow a logit.
MOST_TOOLS = 2048
_MOST_UNKNOWN = 100  # names of unknown fields are logged
_logged_unknown = set[str]()


class _Rule(NamedTuple):
    wanted: str  # completes the refusal's "Give ..."
    accepts: Callable[[Any], bool]


def is_list_of(value: Any, cls: type) -> bool:
    return isinstance(value, list) and all(type(item) is cls for item in value)


def _whole(least: int, most: int) -> _Rule:
    return _Rule(f"a whole number from {least} to {most}", lambda v: type(v) is int and least <= v <= most)


def _number(least: float, most: float) -> _Rule:
    return _Rule(f"a number from {least} to {most}", lambda v: type(v) in (int, float) and least <= v <= most)


_OBJECT = _Rule("an object", lambda v: isinstance(v, dict))
_STRING = _Rule("a string", lambda v: isinstance(v, str))
_FLAG = _Rule("true or false", lambda v: isinstance(v, bool))
_NUMBER = _Rule("a number", lambda v: type(v) in (int, float) and abs(v) < _LARGEST)
_COUNT = _Rule("a whole number of 1 or more", lambda v: type(v) is int and v >= 1)
_WHOLE = _Rule("a whole number of at most 64 bits", lambda v: type(v) is int and -(2**63) <= v < 2**63)
_IDS = _Rule("a token id, or up to 1024 of them", lambda v: type(v) is int or (is_list_of(v, int) and len(v) <= 1024))
_STOP = _Rule(
    "a string or up to 64 strings, each of at most 1024 characters",
    lambda v: (
        is_list_of(stops := [v] if isinstance(v, str) else v, str)
        and len(stops) <= 64
        and all(len(stop) <= 1024 for stop in stops)
    ),
)

_BIASES = _Rule(
    'an object such as {"15": -100}, from token ids to numbers',
    lambda v: isinstance(v, dict) and all(key.isdecimal() and _NUMBER.accepts(bias) for key, bias in v.items()),
)

_SAMPLING = {
    "temperature": _Rule(f"a number from 0 to {_LARGEST:g}", lambda v: _NUMBER.accepts(v) and v >= 0),
    **dict.fromkeys(("top_p", "min_p"), _number(0, 1)),
    "top_k": _whole(-1, 2**31),
    "repetition_penalty": _number(0.001, 1000),  # A logit is divided or multiplied by it, and must stay finite.
}
_SHARED = {
    **_SAMPLING,
    **dict.fromkeys(("model", "generation_config", "prompt_cache_key"), _STRING),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), _number(-2, 2)),
    **{"seed": _WHOLE, "stop": _STOP, "logit_bias": _BIASES, "stream": _FLAG, "stream_options": _OBJECT},
}
_MODES = "auto", "none", "required"
_DIALOGUE = {
    "tools": _Rule(f"a list of up to {MOST_TOOLS} objects", lambda v: is_list_of(v, dict) and len(v) <= MOST_TOOLS),
    "tool_choice": _Rule('"auto", "none", "required" or an object', lambda v: v in _MODES or isinstance(v, dict)),
    **{"parallel_tool_calls": _FLAG, "chat_template_kwargs": _OBJECT, "top_logprobs": _whole(0, 20)},
}
_REASONING = _Rule(
    'an object such as {"effort": "low"}', lambda v: isinstance(v, dict) and isinstance(v.get("effort") or "", str)
)
_CHOICES = {"n": _whole(1, 128), "max_tokens": _COUNT}
_ANY = _Rule("anything", lambda _: True)  # for a field that is checked where it is read

# The fields that each path honours. The first field of each table is required.
CHAT = {"messages": _ANY, **_SHARED, **_DIALOGUE, **_CHOICES, "max_completion_tokens": _COUNT, "logprobs": _FLAG}
CHAT |= {"response_format": _OBJECT, "prediction": _ANY, "reasoning_effort": _STRING}
COMPLETIONS = {"prompt": _ANY, **_SHARED, **_CHOICES, "logprobs": _whole(0, 20), "echo": _FLAG, "best_of": _COUNT}
RESPONSES = {"input": _ANY, **_SHARED, **_DIALOGUE, "max_output_tokens": _COUNT, "text": _OBJECT, "store": _FLAG}
RESPONSES |= {"instructions": _STRING, "previous_response_id": _STRING, "metadata": _OBJECT, "reasoning": _REASONING}
RESPONSES |= {"include": _Rule("a list of strings", lambda v: is_list_of(v, str))}

# These fields carry no input, and promise nothing about the answer. A prompt that is too long is refused whatever
# `truncation` and `context_management` say, and `max_tool_calls` counts only OpenAI's built-in tools.
_HINTS = {
    "access_programs", "context_management", "image", "max_tool_calls", "metadata",
    "prompt_cache_options", "prompt_cache_retention", "safety_identifier",
    "service_tier", "storage_routing", "store", "truncation", "user", "verbosity", "web_search_options",
}  # fmt: skip
# Any other field of OpenAI's is refused, unless its value asks for nothing. These have a cure beyond leaving them out.
_CURES = {
    "background": "Leave it out and wait for the answer, or set stream",
    "conversation": "Send the whole conversation as input, or use previous_response_id",
    "function_call": "Use tools and tool_choice",
    "functions": 'Give each in tools, as {"type": "function", "function": ...}',
    "modalities": 'Give ["text"]',
    "moderation": "Leave it out, and moderate the text elsewhere",
    "prompt": "Send the stored prompt's text as instructions or input",
    "suffix": "Write the model's own fill-in-the-middle tokens and the suffix into prompt",
}
# Other servers take these fields. They carry input or a promise, so they cannot be passed over like other unknown ones.
_FOREIGN_CURES = {
    **dict.fromkeys(("json_schema", "guided_json", "structured_outputs"), "Give a JSON schema as the response format"),
    **dict.fromkeys(("grammar", "guided_choice", "guided_grammar", "guided_regex"), "Give a JSON schema instead"),
    "chat_template": "Start the server with --chat-template",
    "continue_final_message": "Use /v1/completions",
    "documents": "Put the documents into a message",
}
_ASKS_NOTHING = {"modalities": ["text"], "function_call": "none"}

# The settings in `generation_config` become arguments of `generate`. Only these are allowed, since others, such as
# `custom_generate`, can load code.
_SETTINGS = {
    **_SAMPLING,
    **{"typical_p": _number(0, 1), "no_repeat_ngram_size": _whole(0, 256), "min_new_tokens": _whole(0, 2**31)},
    **dict.fromkeys(("bos_token_id", "pad_token_id"), _WHOLE),
    **{"do_sample": _FLAG, "max_new_tokens": _COUNT, "eos_token_id": _IDS, "stop_strings": _STOP},
    "transformers_version": _STRING,  # `GenerationConfig.to_json_string` always writes this field.
}


def checked(body: dict[str, Any], honoured: dict[str, _Rule], openai_type: Any) -> dict[str, Any]:
    """Return the fields that are `honoured` and not null, or raise ValueError with the cause and the cure.

    `openai_type` is the request's type in the `openai` package. Of its other fields, hints are logged and the rest are
    refused. A field that is in neither is logged too.
    """
    for name, value in body.items():
        if name not in honoured and name not in openai_type.__annotations__ and name not in _FOREIGN_CURES:
            _log_unknown(name)
            continue
        wire.check(name, value)
        if name in honoured or not value or value == _ASKS_NOTHING.get(name):
            continue
        if name not in _HINTS:
            cure = (_CURES | _FOREIGN_CURES).get(name, "Leave it out")
            raise ValueError(f"{name} is not supported by this server. {cure}.")
        warn_once(f"the request field {name} is a hint that this server does not follow")
    body = {name: value for name, value in body.items() if name in honoured and value is not None}
    if (needed := next(iter(honoured))) not in body:
        raise ValueError(f"The request has no {needed}. Add that field.")
    _check_types(body, honoured, "")
    if "generation_config" in body:
        _check_settings(body["generation_config"])
    if taken := sorted(RESERVED & set(body.get("chat_template_kwargs") or ())):
        raise ValueError(f"chat_template_kwargs may hold the template's variables only. Leave out {taken[0]}.")
    return body


def is_text(content: Any, types: tuple[str, ...] = ("text", "input_text", "output_text")) -> bool:
    """Whether `content` is a string, or a list of parts such as {"type": "text", "text": "..."}."""
    if is_list_of(content, dict):
        return all(part.get("type") in types and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str)


def _log_unknown(name: str) -> None:
    if len(_logged_unknown) < _MOST_UNKNOWN:
        _logged_unknown.add(name[:64])
        warn_once(f"the request field {name[:64]!a} is unknown, and has no effect")
    elif name[:64] not in _logged_unknown:
        warn_once(f"requests have had more than {_MOST_UNKNOWN} unknown fields, so no further ones are named")


def _check_types(values: dict[str, Any], rules: dict[str, _Rule], place: str) -> None:
    for name, rule in rules.items():
        if values.get(name) is not None and not rule.accepts(values[name]):
            raise ValueError(f"{name}{place} is {json.dumps(values[name])[:60]}. Give {rule.wanted}.")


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
