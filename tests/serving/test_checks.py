"""What a request may not ask for, and what has no effect."""

import re

import openai
import pytest
from served import TOOLS, schema, text, turns

from anpd import ignored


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
        (schema({"enum": list(range(100_000))}), "larger than 256 KiB"),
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


def test_what_cannot_be_honoured_is_answered_and_logged_once(client, caplog):
    ignored.warn_once.cache_clear()
    unique = {"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1, "uniqueItems": True}
    for _ in range(2):
        assert text(client, reasoning_effort="low", **schema(unique)) == "[1]"
    assert [caplog.text.count(words) for words in ("reasoning_effort is not supported", "cannot enforce")] == [1, 1]
