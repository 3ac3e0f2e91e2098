"""From messages and tools to the prompt."""

import pytest
from served import PROMPT, TEMPLATE, TOOLS, both_ways, byte_tokenizer, slowly, text, turns

pytest.importorskip("anpd.serving.reading", exc_type=ImportError, reason="this transformers cannot serve")

from anpd.serving import template as module
from anpd.serving.template import Template


@both_ways
def test_the_developer_role_reaches_the_model(client, model, stream):
    messages = [{"role": "developer", "content": "be brief"}, *turns("one and two")]
    assert text(client, stream, messages=messages) == slowly(model, f"system:be brief;{PROMPT}")[0]


@pytest.mark.parametrize(
    "template", [TEMPLATE, TEMPLATE.replace("'system', ", ""), "{{ tools | tojson }}{{ messages | tojson }}"]
)
def test_every_template_shows_the_tools_the_calls_and_the_instructions(template):
    calls = [{"id": "1", "type": "function", "function": {"name": "earlier", "arguments": '{"town": "Bern"}'}}]
    messages = [{"role": "developer", "content": "be brief"}, *turns("a"), {"role": "assistant", "tool_calls": calls}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "sunny"})
    prompt = Template(byte_tokenizer(template)).render(messages, TOOLS, {})
    assert all(part in prompt for part in ("be brief", "look_up", "by_train", "earlier", '{"town": "Bern"}', "sunny"))


def test_a_refusal_in_the_history_reaches_the_model():
    messages = [*turns("a"), {"role": "assistant", "refusal": "I cannot"}]
    assert "assistant:I cannot;" in Template(byte_tokenizer()).render(messages, [], {})


def test_too_many_messages_and_too_slow_a_template_are_refused(monkeypatch):
    cubic = "{% for a in messages %}{% for b in messages %}{% for c in messages %}{% if c.x %}{% endif %}"
    template = Template(byte_tokenizer(cubic + "{% endfor %}" * 3 + TEMPLATE))
    monkeypatch.setattr(module, "_MOST_SECONDS", 0.2)
    with pytest.raises(ValueError, match="the limit is 16384"):
        template.render(turns("a") * 16385, [], {})
    with pytest.raises(ValueError, match=r"needs more than 0\.2 seconds"):
        template.render(turns("a") * 2000, [], {})
    assert template.render(turns("one and two"), [], {}) == PROMPT
