"""From messages and tools to the prompt, and how a template shows its forms."""

import itertools
import json

import pytest
from chat_families import FAMILIES, SAVE, template_of, tokenizer_of
from served import PROMPT, TEMPLATE, byte_tokenizer, turns

from anpd.chat import template as module
from anpd.chat.template import NO_THINKING, Template
from anpd.serving.messages import converted


def call(number, arguments=None):
    arguments = json.dumps({"text": f"value_{number}"}) if arguments is None else arguments
    return {"id": f"call_with_a_long_id_{number}", "function": {"name": "save", "arguments": arguments}}


def result(number):
    return {"role": "tool", "tool_call_id": call(number)["id"], "content": f"result{number}"}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def render(template, messages, tools=(SAVE,), **variables):
    return template.render(converted(messages), tools, variables)


def in_order(prompt, *words):
    return all(0 <= first <= second for first, second in itertools.pairwise(map(prompt.find, words)))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("tools", [[SAVE], []], ids=["tools", "no tools"])
@pytest.mark.parametrize("last", [None, "system", "developer", "user"])
def test_the_history_reaches_the_model_whole_and_in_order(name, tools, last):
    messages = [said("system", "rule1"), said("developer", "rule2"), said("assistant", "greeting")]
    messages += [said("user", "question1"), said("user", "question2")]
    messages += [said("assistant", "preamble", reasoning_content="thought1", tool_calls=[call(1), call(2)])]
    messages += [result(2), result(1), said("assistant", None, reasoning="thought2", tool_calls=[call(3)]), result(3)]
    prompt = render(template_of(name), messages + [said(last, "final word")] * bool(last), tools)
    assert in_order(prompt, "rule1", "rule2", "greeting", "question1", "question2", "preamble", "value_1", "result1")
    assert in_order(prompt, "value_1", "value_2", "result2", "value_3", "result3", *["final word"] * bool(last))
    assert in_order(prompt, "result1", "result2")
    assert last == "user" or in_order(prompt, "question2", "thought1", "value_1", "thought2", "value_3")
    assert prompt.count("result1") == prompt.count("preamble") == 1 and "anpd" not in prompt


@pytest.mark.parametrize("name", ["tagged", "xml", "mistral", "other tags"])
def test_a_history_that_the_template_takes_is_not_rewritten(name):
    messages = converted([*turns("a"), said("assistant", "b", tool_calls=[call(1), call(2)]), result(1), result(2)])
    own = tokenizer_of(name).apply_chat_template(messages, tools=[SAVE], add_generation_prompt=True, tokenize=False)
    assert template_of(name).render(messages, [SAVE]) == own


@pytest.mark.parametrize("name", FAMILIES)
def test_an_earlier_call_with_broken_arguments_is_shown(name):
    messages = [*turns("a"), said("assistant", "", tool_calls=[call(1, '{"cut'), call(2, "")]), result(1), result(2)]
    assert in_order(render(template_of(name), messages), "cut", "result1", "result2")


@pytest.mark.parametrize(("name", "opening"), [("gemma", "<|channel>thought\n"), ("channels", "analysis<|message|>")])
def test_text_beside_a_call_joins_the_reasoning_where_a_message_would_end_the_turn(name, opening):
    calling = said("assistant", "preamble", reasoning="thought", tool_calls=[call(1), call(2)])
    assert f"{opening}thought\n\npreamble" in render(template_of(name), [*turns("a"), calling, result(1), result(2)])


def test_a_template_that_drops_the_reasoning_of_earlier_turns_has_its_way():
    messages = [*turns("a"), said("assistant", "b", reasoning_content="thought"), *turns("c")]
    assert "thought" not in render(template_of("tagged"), messages)
    assert "[THINK]thought[/THINK]b" in render(template_of("mistral"), messages)


@pytest.mark.parametrize(("name", "written", "is_reminded"), [
    ("tagged, no calls", '<tool_call>\n{"name": "save", "arguments": {"text": "value_1"}}\n</tool_call>', True),
    ("python", '<|tool_call_start|>[save(text="value_1")]<|tool_call_end|>', False),
    ("none", '{"name": "save", "arguments": {"text": "value_1"}}', True),
])  # fmt: skip
def test_a_call_that_the_template_drops_is_written_in_the_models_form(name, written, is_reminded):
    prompt = render(template_of(name), [*turns("a"), said("assistant", "", tool_calls=[call(1)]), result(1)])
    assert f"assistant:{written};" in prompt and ("Now answer the question" in prompt) == is_reminded


@pytest.mark.parametrize("name", FAMILIES)
def test_the_tools_are_listed_once(name):
    prompt = render(template_of(name), turns("a"))
    assert prompt.count("save") == 1 and ("You can call" in prompt) == (name in ("none", "deepseek"))


def test_a_sample_call_counts_for_more_than_the_vocabulary():
    tokenizer = byte_tokenizer(FAMILIES["xml"].template)
    tokenizer.add_tokens(["[ARGS]", "<tool_call>"])
    assert Template(tokenizer).calls.name == "Qwen's XML"


def test_an_unknown_form_is_replaced_by_ours_unless_the_tokenizer_can_parse_it():
    calls = "{% for c in m.tool_calls or [] %}<do {{ c.function.name }}>{{ c.function.arguments }}</do>{% endfor %}"
    tokenizer = byte_tokenizer("{{ tools }}{% for m in messages %}{{ m.content }}" + calls + "{% endfor %}")
    assert "You can call" in render(Template(tokenizer), turns("a"))
    field = {"open_pattern": r"<do (?P<name>\w+)>", "close": "</do>", "content": "kv-lines"}
    field["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    tokenizer.response_template = {"fields": {"tool_calls": field, "thinking": {"open": "<hm>", "close": "</hm>"}}}
    template = Template(tokenizer)
    reply = template.reply(prompt := render(template, turns("a")), [SAVE])
    parts = [part for token in b"<hm>x</hm><do save>text: y</do>" for part in reply.read(token)] + reply.end(False)
    assert "You can call" not in prompt
    assert parts[0][:2] == ("x", True) and parts[-1].calls == [("save", {"text": "y"})]


@pytest.mark.parametrize("fault", ["{{ 1 + 'a' }}", "{% set tools = [] %}"])
def test_tools_that_the_template_fails_on_or_drops_are_described(warned, fault):
    fails = "{% if tools and tools[0].function.name == 'save' %}" + fault + "{% endif %}"
    assert "You can call" in render(Template(byte_tokenizer(fails + FAMILIES["tagged"].template)), turns("a"))
    assert "fails on a request's tools" in warned()[0]


@pytest.mark.parametrize(("name", "end"), [
    ("tagged", "assistant:<think>\n\n</think>\n\n"), ("xml", "assistant:<think>\n\n</think>\n\n"),
    ("bare", "assistant:"),
    ("channels", "<|start|>assistant<|channel|>analysis<|message|><|end|><|start|>assistant"),
])  # fmt: skip
def test_thinking_can_be_switched_off_whether_or_not_the_template_has_a_switch(name, end):
    prompt = render(template_of(name), turns("a"), **NO_THINKING)
    assert prompt.endswith(f"a;{end}") and template_of(name).reply(prompt).read(ord("b"))[-1][:2] == ("b", False)


@pytest.mark.parametrize(
    ("name", "end"), [("xml", "</think>\n\n"), ("channels", "assistant<|channel|>final<|message|>"), ("tagged", ":")]
)
def test_an_answer_under_a_grammar_does_not_begin_within_the_reasoning(name, end):
    assert template_of(name).before_answer(render(template_of(name), turns("a"))).endswith(end)


def test_a_long_conversation_is_rendered_in_full_only_twice(monkeypatch):
    template, tokenizer, lengths = template_of("bare"), tokenizer_of("bare"), []
    stock = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda x, **more: lengths.append(len(x)) or stock(x, **more))
    step = [said("assistant", "preamble", tool_calls=[call(1), call(2)]), result(1), result(2)]
    assert render(template, [*turns("a"), *step * 50, said("system", "b")]).count("value_2") == 50
    assert sum(length > 150 for length in lengths) == 2


def test_a_template_that_prints_one_message_gets_them_all_in_one():
    template = Template(byte_tokenizer("{{ messages[-1].content }}"))
    assert render(template, turns("a", "b", "c"), ()) == "user: a\n\nassistant: b\n\nuser: c"


def test_a_refusal_in_the_history_reaches_the_model():
    for message in ({"refusal": "I cannot"}, {"content": [{"type": "refusal", "refusal": "I cannot"}]}):
        messages = [*turns("a"), {"role": "assistant", **message}]
        assert "assistant:I cannot;" in render(Template(byte_tokenizer()), messages, ())


def test_too_many_messages_and_too_slow_a_template_are_refused(monkeypatch):
    cubic = "{% for a in messages %}{% for b in messages %}{% for c in messages %}{% if c.x %}{% endif %}"
    template = Template(byte_tokenizer(cubic + "{% endfor %}" * 3 + TEMPLATE))
    monkeypatch.setattr(module, "_MOST_SECONDS", 0.2)
    with pytest.raises(ValueError, match="the limit is 16384"):
        render(template, turns("a") * 16385)
    with pytest.raises(ValueError, match=r"needs more than 0\.2 seconds"):
        render(template, turns("a") * 2000)
    assert render(template, turns("one and two"), ()) == PROMPT
