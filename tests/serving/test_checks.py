"""What a request may not ask for, and what is only a hint."""

import json
import re

import openai
import pytest
from openai.types import completion_create_params, responses
from openai.types.chat import completion_create_params as chat_params
from served import CHAT, COMPLETIONS, RESPONSES, TOOLS, refused, schema, send, text, turns

from anpd.serving import checks
from anpd.warn import warn_once

LEAST = {
    CHAT: {"messages": turns("a"), "max_tokens": 2},
    COMPLETIONS: {"prompt": "a", "max_tokens": 2},
    RESPONSES: {"input": "a", "max_output_tokens": 2},
}


def settings(**values):
    return {"generation_config": json.dumps(values)}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"n": 129}, "n is 129. Give a whole number from 1 to 128"),
        ({"messages": turns("a") * 2001}, "The prompt has at least 2001 tokens"),
        ({"top_logprobs": 21}, "from 0 to 20"),
        (schema({"type": "nonsense"}), "schema of the response format is not valid: .*nonsense"),
        (schema({"$ref": "#/$defs/missing"}), "not valid: .*missing"),
        (schema({"type": "object", "required": 5}), "not valid: .*required"),
        (schema("text"), "not an object"),
        (schema({"enum": list(range(300_000))}), "larger than 2 MiB"),
        ({"response_format": {"type": "xml"}}, 'has the type "xml"'),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "names 'x'"),
        ({"tools": [{"name": "f", "parameters": {"type": 3}}], "tool_choice": "required"}, "the tool 'f' is not valid"),
        (
            {"messages": turns("a " * 1_950_000)},
            "The prompt has over [0-9]{5} tokens, but the model takes at most 2000",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_input_gets_a_400_with_its_cause(client, fields, words):
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(model="m", messages=turns("a"), stream=True, extra_body=fields)
    assert re.search(words, refused.value.body["message"])


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id .* --prompt-cache"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation .* Send the whole conversation"),
        (RESPONSES, {"prompt": {"id": "pmpt_1"}}, "prompt .* as instructions"),
        (RESPONSES, {"background": True}, "background .* set stream"),
        (RESPONSES, {"tools": [{"type": "custom", "name": "a"}]}, "'custom' .* as a function"),
        (RESPONSES, {"tools": [{"type": "namespace", "name": "a", "tools": []}]}, "'namespace' .* as a function"),
        (RESPONSES, {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice asks for a call"),
        (RESPONSES, {"tools": TOOLS, "tool_choice": {"type": "file_search"}}, "tool_choice asks for a call"),
        (RESPONSES, {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "tools": [], "mode": "x"}}, "The mode"),
        (COMPLETIONS, {"suffix": "!"}, "suffix .* into prompt"),
        (COMPLETIONS, {"best_of": 3}, "best_of .* with n"),
        (COMPLETIONS, {"echo": True, "logprobs": 0}, "echo with logprobs"),
        (CHAT, {"functions": [{"name": "a"}]}, "functions .* in tools"),
        (CHAT, {"function_call": {"name": "a"}}, "function_call .* tool_choice"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"moderation": {"model": "a"}}, "moderation"),
        (CHAT, {"messages": [{"role": "assistant", "function_call": {"name": "a"}}]}, "in tool_calls"),
        (CHAT, {"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "text only"),
        (CHAT, {"messages": [{"role": "function", "content": "sunny"}]}, "leaves out .* 'function'"),
        (CHAT, schema({}) | settings(min_new_tokens=5), "min_new_tokens"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_input_or_a_promise_is_never_dropped(client, path, fields, words):
    assert re.search(words, refused(client, path, LEAST[path] | fields))


@pytest.mark.parametrize(
    ("path", "honoured", "request_type"),
    [
        (CHAT, checks.CHAT, chat_params.CompletionCreateParamsStreaming),
        (COMPLETIONS, checks.COMPLETIONS, completion_create_params.CompletionCreateParamsStreaming),
        (RESPONSES, checks.RESPONSES, responses.response_create_params.ResponseCreateParamsStreaming),
    ],
    ids=["chat", "completions", "responses"],
)
def test_each_other_field_of_openais_is_a_hint_or_is_refused_by_name(client, path, honoured, request_type):
    others = request_type.__annotations__.keys() - honoured.keys()
    assert others - checks._HINTS
    for name in others - checks._HINTS:
        assert refused(client, path, LEAST[path] | {name: "x"}).startswith(f"{name} is not supported")
    assert send(client, path, LEAST[path] | {name: "x" if name in checks._HINTS else None for name in others})[0] == 200


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (CHAT, {"repetition_penalty": 1e-40, "logprobs": True}, "repetition_penalty .* from 0.001 to 1000"),
        (CHAT, settings(repetition_penalty=1e-40), "repetition_penalty in generation_config"),
        (CHAT, settings(no_repeat_ngram_size=10**6), "from 0 to 256"),
        (CHAT, settings(eos_token_id=[1] * 2000), "up to 1024"),
        (CHAT, settings(eos_token_id=2**70), "eos_token_id .* not in the vocabulary"),
        (CHAT, {"stop": ["a" * 1025]}, "at most 1024 characters"),
        (CHAT, {"tools": [{"type": "web_search"}] * 2049}, "up to 2048"),
        (CHAT, {"n": 128, "max_tokens": 1900, "top_logprobs": 20}, "more than 2097152 tokens"),
        (COMPLETIONS, {"prompt": ["a" * 1900] * 16, "n": 128, "echo": True}, "more than 2097152 tokens"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_request_past_a_limit_is_refused_before_it_runs(client, path, fields, words):
    assert re.search(words, refused(client, path, LEAST[path] | fields | {"stream": True}))


def test_a_reply_with_no_stated_length_is_stopped_at_the_limit(client, monkeypatch):
    monkeypatch.setattr("anpd.serving.job.MOST_REPLY_TOKENS", 150)
    body = {"prompt": "a" * 1900, "n": 2}  # Each choice has room for 100 tokens.
    assert "more than 150 tokens" in refused(client, COMPLETIONS, body)
    assert send(client, COMPLETIONS, body | {"n": 1})[0] == 200


def test_hints_and_built_in_tools_are_answered_and_logged_once(client, caplog):
    warn_once.cache_clear()
    unique = {"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1, "uniqueItems": True}
    hints = {"reasoning_effort": "low", "tools": [{"type": "web_search"}], "modalities": ["text"]}
    for _ in range(2):
        assert text(client, **hints, **schema(unique)) == "[1]"
    logged = "reasoning_effort is a hint", "cannot enforce", "built-in tools"
    assert [caplog.text.count(words) for words in logged] == [1, 1, 1]
