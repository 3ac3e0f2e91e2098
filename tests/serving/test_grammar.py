"""Answers that must fit a schema, and tool calls that are forced."""

import json

import pytest
from served import TOOLS, Place, Trip, ask, both_ways, text, turns


@both_ways
def test_parse_gets_the_type_that_it_asks_for(client, stream):
    options = {"response_format": Trip, "max_tokens": 200, "n": 2, "temperature": 2, "seed": 0}
    if stream:
        answer = ask(client, True, **options)
    else:
        answer = client.chat.completions.parse(model="m", messages=turns("a"), **options)
    assert [(type(choice.message.parsed), choice.finish_reason) for choice in answer.choices] == [(Trip, "stop")] * 2
    closing = {ord("}"): 50, ord('"'): 40}
    assert json.loads(text(client, stream, response_format={"type": "json_object"}, logit_bias=closing)) == {}


@both_ways
def test_a_required_or_named_tool_is_called(client, stream):
    def call(choice, **options):
        found = ask(client, stream, tools=TOOLS, tool_choice=choice, max_tokens=200, **options).choices[0]
        assert found.finish_reason == "tool_calls" and not found.message.content
        (function,) = (call.function for call in found.message.tool_calls)
        {"book": Trip, "look_up": Place}[function.name].model_validate_json(function.arguments)
        return function.name

    assert call("required", logit_bias={ord("b"): 50}) == "book"
    assert call("required", logit_bias={ord("l"): 50}) == "look_up"
    assert call({"type": "function", "function": {"name": "book"}}, logit_bias={ord("l"): 50}) == "book"
    assert text(client, tools=TOOLS, tool_choice="none") == text(client)


@pytest.mark.parametrize("limit", [5, 15, 40])
def test_a_forced_call_that_is_cut_off_is_left_out(client, limit):
    (choice,) = ask(client, tools=TOOLS[:1], tool_choice="required", max_tokens=limit).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("", None, "length")


def test_with_a_format_and_tools_the_model_may_give_either(client):
    options = {"model": "m", "messages": turns("a"), "tools": TOOLS, "response_format": Trip}
    assert client.chat.completions.parse(**options, logit_bias={ord("n"): 50}).choices[0].message.tool_calls
    assert client.chat.completions.parse(**options, logit_bias={ord("d"): 50}).choices[0].message.parsed
