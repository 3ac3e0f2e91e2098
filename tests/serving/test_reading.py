"""From an answer's tokens to its text, reasoning and tool calls, in every form."""

import json
import re
import types

import pytest
from chat_families import ARGUMENTS, FAMILIES, SAVE, template_of, tokenizer_of
from hypothesis import given, settings
from hypothesis import strategies as st
from replies import deltas, read, whole
from served import turns
from transformers.utils.chat_parsing import ResponseParser

every_family = pytest.mark.parametrize("name", FAMILIES)
SAVED = "save", json.dumps(ARGUMENTS)
CALL = '{"name": "save", "arguments": {"count": 1}}'
TAGGED, COUNTED = f"<tool_call>\n{CALL}\n</tool_call>", ("save", '{"count": 1}')


@every_family
def test_reasoning_calls_and_text_are_told_apart(name):
    family = FAMILIES[name]
    reasoning = "Hm, Köln." * family.reasons
    assert read(name, family.says(reasoning, family.call)) == (reasoning, "", [SAVED], "tool_calls")
    assert read(name, family.says(reasoning, family.call * 2))[1:] == ("", [SAVED] * 2, "tool_calls")
    assert read(name, family.says(reasoning, family.call * 2), one_call=True)[1:] == ("", [SAVED], "tool_calls")
    for text in ("    indented 🚂\n", "a < b, [c] and {d}, <think> to=e"):
        assert read(name, family.says(reasoning, family.answer.format(text))) == (reasoning, text, [], "stop")


@every_family
def test_a_call_that_is_cut_off_anywhere_is_whole_or_absent(name):
    family, tokenizer = FAMILIES[name], tokenizer_of(name)
    ids = tokenizer.encode(family.call)
    for length in range(len(ids)):
        part = tokenizer.decode(ids[:length])
        _, text, calls, finish = read(name, family.says("hm", part), cut_short=True)
        assert finish == "length" and calls in ([], [SAVED]) and "x =" not in text
        # If the model itself ends there, what it wrote is not lost.
        _, text, calls, _ = read(name, family.says("hm", part))
        assert calls == [SAVED] or (not calls and ("x =" in text) == ("x =" in part))


@every_family
def test_a_call_to_a_withheld_tool_is_text_with_its_markers(name):
    family, other = FAMILIES[name], SAVE | {"function": {"name": "other"}}
    text = re.sub(r"<\|(call\||eom_id\||tool_response)>$", "", family.call)  # Such a token ends the reply.
    for tools in ([], [other]):
        assert read(name, family.says("hm", family.call), tools=tools, withheld={"save"})[1:] == (text, [], "stop")


_PIECES = ["</tool_call>", "<tool_call>", "[TOOL_CALLS]a[ARGS]{}", "<|tool_call_end|>", "<|other|>", "</think>", "007"]
_TEXTS = st.lists(st.sampled_from([*_PIECES, *"\"'\\{}[]<>,: \n\té🚂"]), max_size=8).map("".join)


@every_family
@settings(max_examples=25)
@given(text=_TEXTS, more=st.recursive(_TEXTS | st.integers(-9, 9) | st.booleans(), lambda x: st.lists(x, max_size=2)))
def test_arguments_are_exact(name, text, more):
    arguments = {"text": text, "count": 7, "more": {"file-name": more, "none": None}}
    written = FAMILIES[name].says("hm", template_of(name).calls.write("save", arguments))
    assert read(name, written)[1:3] == ("", [("save", json.dumps(arguments, ensure_ascii=False))])


def test_reasoning_and_text_stream_as_they_come():
    sent = [delta.reasoning + delta.text for delta in deltas("tagged", "<think>\nabc\n</think>\n\nde")]
    assert list(filter(None, sent)) == list("abcde")


def test_stop_strings_apply_to_the_answer_alone():
    assert read("tagged", "<think>a x b</think>c x d", stops=["x"]) == ("a x b", "c ", [], "stop")
    assert read("tagged", FAMILIES["tagged"].call + "x" + TAGGED, stops=["x"]) == ("", "", [SAVED], "tool_calls")


def test_only_the_answers_tokens_have_scores():
    assert bytes(score.token for score in whole("tagged", "<think>\nab\n</think>\n\nöd").scores) == "öd".encode()


def test_text_around_calls_is_kept():
    assert read("tagged", f"Köln\n\n{TAGGED}\n{TAGGED}\nBonn") == ("", "Köln\nBonn", [COUNTED] * 2, "tool_calls")
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    call = ' to=functions.save<|channel|>commentary json<|message|>{"count": 1}'
    assert read("channels", FAMILIES["channels"].says("hm", preamble + call))[:3] == ("hm", "Wait.", [COUNTED])


@pytest.mark.parametrize("bad", ["{no", "{no}", '{"name": 1}', '{"name": "save", "arguments": {"a": NaN}}', "words"])
def test_a_malformed_call_is_text_and_a_later_one_still_counts(bad):
    text = f"<tool_call>{bad}</tool_call> so"
    assert read("tagged", text + TAGGED)[1:3] == (text, [COUNTED])


@pytest.mark.parametrize(("text", "calls"), [
    ("\n" + CALL, 1), (CALL.replace(" ", ""), 1), (CALL.replace(", ", ",\n  "), 1), (f"{CALL}\n{CALL}\n", 2),
    (f"[{CALL}, {CALL}]", 2), (CALL + "\nObservation: x", 1), (CALL + " and more", 0), ("Like " + CALL, 0),
    ("  text", 0), (f"```json\n{CALL}\n```", 1), (f"```json\n{CALL}\n```\nSee?", 0),
    (CALL[:-1], 0), (CALL.replace("save", "other"), 0), ('{"name": "save", "age": 3}', 0),
])  # fmt: skip
def test_bare_json_is_a_call_only_if_it_names_a_tool_and_is_all_of_the_answer(text, calls):
    assert read("none", text, stops=["\nObservation"])[1:3] == ("" if calls else text, [COUNTED] * calls)


@pytest.mark.parametrize("name", ["tagged", "xml", "mistral"])
def test_a_call_that_lacks_its_markers_counts_as_bare_json(name):
    assert read(name, FAMILIES[name].says("hm", CALL)) == ("hm", "", [COUNTED], "tool_calls")


def test_json_that_only_begins_like_a_call_streams_and_survives_a_cut():
    assert (
        next(delta.text for delta in deltas("bare", '{"name": "Bo", "age": 3}') if delta.text) == '{"name": "Bo", "ag'
    )
    for text in (f"Write {CALL[:-1]} and so on", '{"name": "Bo', '{"name": "Bo", "parameters": {"a"'):
        assert read("bare", text, cut_short=True)[1] == text


@pytest.mark.parametrize(("schema", "text", "value"), [
    ({"type": "string"}, "12", "12"), ({"type": "integer"}, "3.0", 3), ({"type": "boolean"}, "True", True),
    ({"type": ["string", "integer"]}, "007", "007"), ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
    ({"$ref": "#/$defs/a"}, '{"b": 1}', {"b": 1}), ({"$ref": "#/%24defs/a/anyOf/0"}, "12", "12"),
    ({"enum": ["1", "2"]}, "1", "1"), ({}, "[1]", [1]),
    ({"type": ["string", "number"]}, "1.10", "1.10"),
    ({"type": "number"}, "NaN", "NaN"), ({"type": "string"}, "\n</parameter> \n", "\n</parameter> \n"),
])  # fmt: skip
def test_a_value_in_xml_gets_its_type_from_the_schema(schema, text, value):
    parameters = {"properties": {"a": schema}, "$defs": {"a": {"anyOf": [{"type": "object"}, {"$ref": "#/$defs/a"}]}}}
    tool = SAVE | {"function": {"name": "save", "parameters": parameters}}
    written = f"</think><function=save>\n<parameter=a>\n{text}\n</parameter>\n</function>"
    assert read("xml", written, tools=[tool])[2] == [("save", json.dumps({"a": value}))]


@pytest.mark.parametrize("text", [
    "<tool_call>\n<function=save>\n<parameter=text>\na\n<parameter=count>\n3\n</parameter>\n</function>\n</tool_call>",
    'Some write <function=save>{"text": "a"}</function> instead. More text.',
])  # fmt: skip
def test_xml_that_lacks_a_tag_or_is_only_quoted_is_text(text):
    assert read("xml", f"</think>{text}")[1:3] == (text, [])


def test_calls_that_end_an_unclosed_reasoning_count():
    call = FAMILIES["xml"].call
    assert read("xml", f"Hm.\n{call}\n{call}\n")[1:] == ("", [SAVED] * 2, "tool_calls")
    assert read("xml", f"Hm. {call} No.")[2] == read("xml", f"{call}</think>No.")[2] == []
    assert read("xml", call, cut_short=True)[2] == []


def test_a_long_call_is_not_read_again_for_every_token(monkeypatch):
    fed, feed = [], ResponseParser.feed
    monkeypatch.setattr(ResponseParser, "feed", lambda self, text: fed.append(text) or feed(self, text))
    arguments = {"text": 'a "b" ' * 3000}
    written = template_of("tagged").calls.write("save", arguments)
    assert read("tagged", f"{written} so")[1:3] == (" so", [("save", json.dumps(arguments))]) and len(fed) < 2000


@pytest.mark.parametrize("name", FAMILIES)
def test_no_marker_leaks_however_the_text_is_split(name):
    family, template = FAMILIES[name], template_of(name)
    written = family.says("hm", re.sub(r"<\|(call\||eom_id\||tool_response)>$", "", family.call) * 2)
    for size in range(2, 12):
        pieces = [written[start : start + size] for start in range(0, len(written), size)]
        reply = template.reply(template.render(turns("a")), [SAVE])
        reply._stream = types.SimpleNamespace(add=lambda token, pieces=pieces: pieces[-token - 1], held_back=str)
        parts = [part for number in range(len(pieces)) for part in reply.read(-number - 1)] + reply.end(False)
        assert [call for part in parts for call in part.calls] == [("save", ARGUMENTS)] * 2 and not reply.has_text


def test_gemmas_keys_need_not_be_words():
    written = '<|tool_call>call:save{file-name:<|"|>a,b:c<|"|>,more:{-n:[1,true]}}<tool_call|>'
    assert read("gemma", written)[2] == [("save", '{"file-name": "a,b:c", "more": {"-n": [1, true]}}')]
