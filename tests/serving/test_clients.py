"""What real clients send, and what they rely on in a reply."""

import contextlib
import http.client
import json
import time

import openai
import pytest
from chat_families import tokenizer_of
from openai.types import responses
from served import (
    CHAT,
    END,
    PROMPT,
    RESPONSES,
    ask,
    both_ways,
    build,
    refused,
    respond,
    send,
    serving,
    slowly,
    text,
    turns,
)

from anpd.frontend.models import Loaded
from anpd.serving import checks, endpoints, planner, reading
from anpd.serving.responses import History


def raw(client, method, path, body=None, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=120)) as connection:
        connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"} | headers)
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read().decode()


def prompt_for(body, family="tagged", variables=None, path=RESPONSES):
    tokenizer = tokenizer_of(family)
    loaded = Loaded(build(), tokenizer)
    loaded.model.config.vocab_size = len(tokenizer)
    endpoint = endpoints.plan(path, body, planner.Planner(loaded, 2000, variables), "m", History(0))
    return tokenizer.decode(endpoint.job.prompts[0])


def test_unknown_fields_are_answered_and_logged_once_escaped_and_up_to_a_hundred(client, warned, monkeypatch):
    monkeypatch.setattr(checks, "_logged_unknown", set())
    extra = {"num_ctx": 4096, "keep_alive": "5m", "repeat_penalty": 1.1, "client_metadata": {}, "\x1b[2J\n": 1}
    assert text(client, extra_body=extra) == text(client, extra_body=extra) == text(client)
    assert len(warned()) == 5 and "'\\x1b[2J\\n' is unknown" in warned()[-1]
    assert text(client, extra_body={f"field {i}": i for i in range(300)})
    assert len(warned()) == 101 and "more than 100" in warned()[-1]


def test_another_servers_field_that_makes_a_promise_is_refused(client):
    assert "response format" in refused(client, CHAT, {"messages": turns("a"), "guided_json": {"type": "object"}})


@both_ways
def test_a_prompt_that_is_too_long_has_the_code_that_agents_look_for(client, stream):
    for request in (
        lambda: ask(client, stream, messages=turns("a" * 2000)),
        lambda: respond(client, stream, input="a" * 10**5),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            request()
        assert refusal.value.code == "context_length_exceeded"


def test_a_model_goes_by_its_aliases_and_its_own_name():
    with serving(build(), names=["short", "team/long", "./folder"]) as client:
        assert [model.id for model in client.models.list()] == ["short", "team/long"]
        for name in ("short", "team/long", "./folder"):
            assert client.models.retrieve(name).id == ask(client, model=name, max_tokens=1).model == name
        assert send(client, "/v1/models/team/long")[1]["id"] == "team/long"
        with pytest.raises(openai.NotFoundError) as refusal:
            client.models.retrieve("other")
        assert refusal.value.code == "model_not_found"


def test_only_an_allowed_origin_is_let_in(client):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization, x-any"}
    page, allowed = {"Origin": "http://localhost:3000"}, "Access-Control-Allow-Origin"
    assert allowed not in raw(client, "OPTIONS", CHAT, **page, **asking)[1]
    with serving(build(), key="sesame", origins=[page["Origin"]]) as open_to_one:
        status, headers, _ = raw(open_to_one, "OPTIONS", CHAT, **page, **asking)
        assert (status, headers[allowed]) == (200, page["Origin"])
        status, headers, _ = raw(open_to_one, "GET", "/v1/models", **page)
        assert (status, headers[allowed]) == (401, page["Origin"])
        assert allowed not in raw(open_to_one, "OPTIONS", CHAT, Origin="http://other.invalid", **asking)[1]


def test_a_quiet_stream_sends_comments(client, monkeypatch):
    stock = reading.Reader.read
    monkeypatch.setattr("anpd.serving.app._QUIET_SECONDS", 0.01)
    monkeypatch.setattr(reading.Reader, "read", lambda *args: time.sleep(0.2) or stock(*args))
    assert raw(client, "POST", CHAT, {"messages": turns("a"), "max_tokens": 1, "stream": True})[2].startswith(": ")
    assert len(respond(client, True, input="a", max_output_tokens=2).output_text) == 2


def test_a_response_that_fails_ends_with_openais_events(client):
    settings = json.dumps({"eos_token_id": list(range(END + 1)), "min_new_tokens": 2})
    stream = raw(client, "POST", RESPONSES, {"input": "a", "stream": True, "generation_config": settings})[2]
    *_, failed, error = (line.removeprefix("data: ") for line in stream.splitlines() if line.startswith("data: "))
    assert "rules out" in responses.ResponseFailedEvent.model_validate_json(failed).response.error.message
    assert responses.ResponseErrorEvent.model_validate_json(error).sequence_number == 3
    with pytest.raises(openai.APIError, match="rules out"):
        respond(client, True, input="a", extra_body={"generation_config": settings})


def test_usage_says_what_the_cache_took(client, caching):
    def counts(client):
        details = ask(client, prompt_cache_key="written").usage.prompt_tokens_details
        return details.cached_tokens, details.cache_write_tokens

    assert [counts(client), counts(caching), counts(caching)] == [(0, 0), (0, len(PROMPT)), (len(PROMPT) - 1, 1)]


@both_ways
def test_the_developer_role_reaches_the_model(client, model, stream):
    messages = [{"role": "developer", "content": "be brief"}, *turns("one and two")]
    assert text(client, stream, messages=messages) == slowly(model, f"system:be brief;{PROMPT}")[0]


@both_ways
def test_a_tool_in_a_namespace_is_called_by_both_its_names(client, stream):
    tools = [
        {
            "type": "namespace",
            "name": "crm",
            "description": "Customers.",
            "tools": [{"type": "function", "name": "list"}],
        }
    ]
    choice = {"type": "function", "namespace": "crm", "name": "list"}
    (call,) = respond(client, stream, input="a", tools=tools, tool_choice=choice).output
    assert (call.namespace, call.name, call.arguments) == ("crm", "list", "{}")
    prompt = prompt_for({"input": [*turns("a"), call.model_dump(warnings=False)], "tools": tools}, "none")
    assert prompt.count("crm__list") == 2 and "Customers." in prompt
    clash = [*tools, {"type": "function", "name": "crm__list"}]
    assert "Rename one" in refused(client, RESPONSES, {"input": "a", "tools": clash})


def test_each_reasoning_item_stays_with_its_own_message():
    def thought(words):
        return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": words}]}

    call = {"type": "function_call", "call_id": "1", "name": "save", "arguments": "{}"}
    prompt = prompt_for({"input": [*turns("a"), thought("one"), *turns("", "b")[1:], thought("two"), call]})
    assert "<think>\none\n</think>\n\nb;assistant:<think>\ntwo\n</think>\n\n<tool_call>" in prompt


def test_text_after_a_call_does_not_part_the_call_from_its_result():
    call = {"type": "function_call", "call_id": "1", "name": "save", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "saved"}
    prompt = prompt_for({"input": [*turns("a", "before"), call, *turns("", "after")[1:], result]}, "mistral")
    assert "assistant:before after[TOOL_CALLS]save[ARGS]{};tool:saved;" in prompt


def test_a_request_or_the_server_sets_how_much_the_model_reasons():
    off, on = {"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": True}}
    assert "</think>" in prompt_for({"input": "a"}, variables=off)
    assert "</think>" not in prompt_for({"input": "a"} | on, variables=off)
    assert "</think>" in prompt_for({"messages": turns("a"), "reasoning_effort": "none"}, path=CHAT)
    assert prompt_for({"input": "a", "reasoning": {"effort": "high"}}, "channels").startswith("high")
