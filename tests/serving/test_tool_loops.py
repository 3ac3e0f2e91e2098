"""A tool loop against a live server, for each form: a tiny model calls a tool, reads the result, and answers."""

import json

import pytest
from chat_families import ARGUMENTS, FAMILIES, SAVE, overfitted, template_of, tokenizer_of
from openai.types.responses import Response
from served import RESPONSES, ask, both_ways, respond, send, serving, turns

from anpd.serving.messages import converted

FLAT = {"type": "function", **SAVE["function"]}
NAMES = "tagged", "tagged, no calls", "bare", "mistral", "xml", "channels", "gemma", "python", "none"


@pytest.fixture(scope="module", params=NAMES)
def served(request):
    """A client, and the reasoning of its model."""
    family, template = FAMILIES[request.param], template_of(request.param)
    reasoning = "Hm." * family.reasons
    calls = [{"id": "1", "function": {"name": "save", "arguments": ARGUMENTS}}]
    history = [*turns("Save x."), {"role": "assistant", "reasoning": reasoning, "tool_calls": calls}]
    first = template.render(converted(history[:1]), [SAVE])
    second = template.render(converted([*history, {"role": "tool", "content": "saved"}]), [SAVE])
    replies = family.says(reasoning, family.call), family.says(reasoning, family.answer.format("Done."))
    with serving(
        overfitted(request.param, zip((first, second), replies)), tokenizer=tokenizer_of(request.param)
    ) as client:
        yield client, reasoning


@both_ways
def test_chat_completions(served, stream):
    (client, reasoning), messages = served, turns("Save x.")
    first = ask(client, stream, messages=messages, tools=[SAVE], max_tokens=300)
    message = first.choices[0].message
    ((call_id, function),) = ((call.id, call.function) for call in message.tool_calls)
    assert (function.name, json.loads(function.arguments)) == ("save", ARGUMENTS)
    assert (message.content or "", getattr(message, "reasoning_content", "")) == ("", reasoning)
    assert first.choices[0].finish_reason == "tool_calls"
    assert bool(first.usage.completion_tokens_details) == bool(reasoning)
    messages += [message.model_dump(exclude_none=True), {"role": "tool", "tool_call_id": call_id, "content": "saved"}]
    (second,) = ask(client, stream, messages=messages, tools=[SAVE], max_tokens=300).choices
    assert (second.message.content, second.message.tool_calls, second.finish_reason) == ("Done.", None, "stop")


@both_ways
def test_responses(served, stream):
    (client, reasoning), items = served, turns("Save x.")
    *thoughts, call = (first := respond(client, stream, input=items, tools=[FLAT], max_output_tokens=300)).output
    assert (call.name, json.loads(call.arguments)) == ("save", ARGUMENTS)
    assert "".join(item.content[0].text for item in thoughts) == reasoning
    items += [item.model_dump(exclude_none=True, warnings=False) for item in first.output]
    items.append({"type": "function_call_output", "call_id": call.call_id, "output": "saved"})
    assert respond(client, stream, input=items, tools=[FLAT], max_output_tokens=300).output_text == "Done."


def test_a_response_fits_openais_type_and_a_call_that_is_cut_off_is_left_out(served):
    client, body = served[0], {"input": "Save x.", "tools": [FLAT]}
    whole = Response.model_validate(send(client, RESPONSES, body | {"max_output_tokens": 300})[1])
    cut = Response.model_validate(
        send(client, RESPONSES, body | {"max_output_tokens": whole.usage.output_tokens - 35})[1]
    )
    assert (cut.status, cut.output_text) == ("incomplete", "")
    assert [item.type for item in whole.output].count("function_call") == 1
    assert "function_call" not in [item.type for item in cut.output]
