"""The limits on schemas, by every route, and the trial that catches what they miss."""

import json
import re

import pytest
from served import CHAT, END, RESPONSES, byte_tokenizer, refused, schema, send, text, turns

from anpd.serving.grammar import Grammars
from anpd.serving.schemas import Schema


def routes(content):
    """Each way to send a strict schema, as a path and a body."""
    chat, response = {"messages": turns("a"), "max_tokens": 3}, {"input": "a", "max_output_tokens": 3}
    function = {"name": "f", "parameters": content, "strict": True}
    yield CHAT, chat | schema(content, strict=True)
    yield CHAT, chat | {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    yield RESPONSES, response | {"text": {"format": {"type": "json_schema", "schema": content, "strict": True}}}
    yield RESPONSES, response | {"tools": [{"type": "function", **function}]}


def ref(number):
    return {"$ref": f"#/$defs/{number}"}


def chain(length, link):
    return {"$defs": {str(i): link(ref(i + 1)) for i in range(length)} | {str(length): {}}, "properties": {"a": ref(0)}}


def wide(count, required, each=None):
    names = [f"p{i}" for i in range(count)]
    return {"properties": dict.fromkeys(names, each or {"type": "integer"}), "required": names if required else []}


REFUSED = {
    "properties": (chain(900, lambda inner: {"properties": {"a": inner}}), "more than 100 levels"),
    "anyOf": (chain(900, lambda inner: {"anyOf": [inner, {"type": "null"}]}), "more than 100 levels"),
    "allOf": (chain(900, lambda inner: {"allOf": [inner]}), "more than 100 levels"),
    "items": (chain(900, lambda inner: {"items": inner}), "more than 100 levels"),
    "optional": (wide(7000, required=False), "7000 optional properties, and the limit is 2000"),
    "required": (wide(10_001, required=True), "the limit is 10000"),
    "long pattern": (wide(1, True, {"type": "string", "pattern": "a?" * 5001}), "over 10000 characters"),
    "deep pattern": (wide(1, True, {"type": "string", "pattern": "(" * 4000 + ")" * 4000}), "not valid"),
    "uniqueItems": (wide(1, True, {"type": "array", "uniqueItems": True}), "uniqueItems.* set strict to false"),
    "own options": (wide(1, True, {"uniqueItems": True}) | {"x-guidance": {"lenient": True}}, "uniqueItems"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_schema_is_refused_by_every_route(client, name):
    content, words = REFUSED[name]
    for path, body in routes(content):
        assert re.search(words, refused(client, path, body))


def test_a_schema_that_would_crash_or_stall_llguidance_is_refused(client, monkeypatch):
    # Every definition is near the root, but llguidance follows the chain to its end.
    shallow = chain(5000, lambda inner: {"items": inner}) | {"anyOf": list(map(ref, range(5000)))}
    assert "too complex" in refused(client, *next(routes(shallow)))
    slow = {"type": "object", "patternProperties": {f"^a{i}b": {} for i in range(5000)}}
    for name, value in {"_MOST_SECONDS": 0.2, "_MOST_BYTES": 1 << 20}.items():
        with monkeypatch.context() as patch:
            patch.setattr("anpd.serving.trial._MOST_SECONDS", 600)
            patch.setattr(f"anpd.serving.trial.{name}", value)
            assert "too complex" in refused(client, *next(routes(slow)))
    assert text(client, **schema({"const": 1})) == "1"


@pytest.mark.parametrize("item", [{"const": "a" * 1000}, {"type": "string", "pattern": "^(a{30}){30}$"}])
def test_a_schema_that_forces_endless_text_is_answered_token_by_token(client, item):
    assert text(client, max_tokens=5, **schema({"type": "array", "items": item, "minItems": 10**9})) == '["aaa'


def test_large_and_recursive_schemas_that_people_send_are_enforced(client):
    nested = {"enum": [f"value {i}" for i in range(1000)]}
    for _ in range(20):
        nested = wide(1, True, {"anyOf": [nested, {"type": "null"}]})
    nodes = {str(i): {"properties": {"child": {"anyOf": list(map(ref, range(60)))}}} for i in range(60)}
    for content in (nested, wide(5000, required=True), wide(1000, required=False), {"$defs": nodes, **ref(0)}):
        body = {"messages": turns("a"), "max_tokens": 8, "logit_bias": {ord("{"): 50, ord("}"): -50}}
        status, reply = send(client, CHAT, body | schema(content, strict=True))
        assert status == 200 and reply["choices"][0]["message"]["content"].startswith('{"'), reply


def test_a_value_within_a_schema_may_not_be_deep_either(client):
    deep = json.loads('{"const": %s}' % ("[" * 245 + "]" * 245))
    for path, body in routes(wide(1, True, deep)):
        assert "nested more than 120" in refused(client, path, body)


def test_a_loose_tool_does_not_excuse_a_strict_one():
    grammars, unique = Grammars(byte_tokenizer(), END + 1, [END]), {"type": "array", "uniqueItems": True}
    matcher = grammars.matcher([Schema("a", unique, strict=False), Schema("b", {"const": 1}, strict=True)])
    assert [bool(grammars.after(matcher, json.dumps(value).encode())) for value in ([], 1, 2)] == [True, True, False]
    with pytest.raises(ValueError, match="The schema of b is strict"):
        grammars.matcher([Schema("a", unique, strict=False), Schema("b", unique, strict=True)])


def test_a_tokenizer_that_llguidance_cannot_read_refuses_every_schema():
    with pytest.raises(ValueError, match="cannot read this model's tokenizer"):
        Grammars(["no tokenizer"], 1, [0]).matcher([Schema("a", {}, strict=False)])
