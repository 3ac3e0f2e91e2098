"""The Responses API, through OpenAI's client."""

import openai
import pytest
from served import PROMPT, TOOLS, Place, Trip, both_ways, respond, slowly, turns

from anpd.serving import responses


@both_ways
def test_a_response_says_when_it_was_cut_short_and_can_be_continued(caching, model, stream):
    first = respond(caching, stream, input="one and two", max_output_tokens=30)
    assert (first.status, first.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert first.output_text == slowly(model)[0]
    second = respond(caching, stream, input="more", previous_response_id=first.id, max_output_tokens=30)
    assert second.output_text == slowly(model, f"{PROMPT}{first.output_text};user:more;assistant:")[0]
    assert second.usage.input_tokens_details.cached_tokens >= len(PROMPT) + 29
    unkept = respond(caching, stream, input="a", max_output_tokens=1, store=False)
    for options in ({"previous_response_id": unkept.id}, {"previous_response_id": first.id, "prompt_cache_key": "b"}):
        with pytest.raises(openai.BadRequestError, match="names no response"):
            respond(caching, stream, input="a", **options)


@both_ways
def test_responses_take_formats_and_tools(client, stream):
    answer = respond(client, stream, input="a", text_format=Trip)
    assert answer.status == "completed" and isinstance(answer.output_parsed, Trip)
    options = {"tools": TOOLS, "tool_choice": {"type": "function", "name": "look_up"}}
    (call,) = respond(client, stream, input="a", **options).output
    assert call.name == "look_up" and Place.model_validate_json(call.arguments)


def test_the_history_drops_its_oldest():
    history = responses.History(300)
    for name in "abc":
        history.keep(None, name, turns(name * 100))
    assert history.find(None, "b") == turns("b" * 100)
    with pytest.raises(ValueError, match="names no response"):
        history.find(None, "a")


@pytest.mark.parametrize("key", [None, "own"])
def test_a_response_that_is_not_stored_is_cached_only_if_it_names_a_key(caching, key):
    options = {"input": "a secret", "max_output_tokens": 3, "store": False, "prompt_cache_key": key}
    first, second = (respond(caching, False, **options) for _ in "ab")
    gained = second.usage.input_tokens_details.cached_tokens - first.usage.input_tokens_details.cached_tokens
    assert gained == (second.usage.input_tokens - 1 if key else 0)
    with pytest.raises(openai.BadRequestError, match="names no response"):
        respond(caching, False, previous_response_id=first.id, **options)
