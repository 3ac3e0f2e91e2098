"""Strict tools, where the model chooses whether to call one."""

import functools

import pytest
import torch
from chat_families import template_of, tokenizer_of
from replies import reader_for
from served import END, TOOLS, ask, both_ways, text

from anpd.serving import tools
from anpd.serving.grammar import Grammars, masking
from anpd.serving.job import Delta
from anpd.serving.strict import StrictCalls

WRONG = '{"name": "look_up", "arguments": {"town": "Bern"}}'
MENDED = "look_up", '{"town": "Oslo"}'


def wishing(tokens, size=END + 1):
    """Scores under which a model writes `tokens` and ends. Where a mask forbids the next one, it prefers an O."""
    for token in [*tokens, END]:
        scores = torch.zeros(1, size)
        scores[0, ord("O")], scores[0, token] = 1, 2
        yield scores


@functools.cache
def strict_calls(family, tool):
    grammars, strict = Grammars(tokenizer_of(family), END + 1, [END]), [TOOLS[tool]]
    unused = grammars.matcher([tools.call_schema(TOOLS[tool])])
    return functools.partial(StrictCalls, unused, strict, grammars, template_of(family).syntaxes)


def written(family, script, tool=1):
    tokenizer, reader = tokenizer_of(family), reader_for(family, TOOLS, strict_calls=strict_calls(family, tool))
    whole, mask = Delta(), masking(lambda: reader.strict.matcher)
    for scores in wishing(tokenizer.encode(script), len(tokenizer)):
        whole.add(reader.read(int(mask(None, scores).argmax()), None))
    whole.add(reader.end(cut_short=False))
    return whole.reasoning, whole.text, whole.calls


@both_ways
def test_the_arguments_of_a_freely_chosen_call_fit_the_schema(client, stream, monkeypatch):
    ending = {"extra_body": {"generation_config": f'{{"eos_token_id": {END}}}'}}

    def call(**options):
        script = wishing(WRONG.encode())
        monkeypatch.setattr("anpd.serving.logits.Penalties", lambda _: lambda ids, scores: next(script))
        (found,) = ask(client, max_tokens=99, presence_penalty=1, **ending, **options).choices[0].message.tool_calls
        return found.function.name, found.function.arguments

    loose = [{"type": "function", "function": tool["function"] | {"strict": False}} for tool in TOOLS]
    assert call(stream=stream, tools=TOOLS) == MENDED
    assert call(tools=loose) == ("look_up", '{"town": "Bern"}')


def test_text_that_is_no_call_is_what_the_model_would_write_anyway(client, monkeypatch):
    with_strict = text(client, tools=TOOLS, temperature=1, seed=1)
    monkeypatch.setattr("anpd.serving.tools.is_strict", lambda _: False)
    assert text(client, tools=TOOLS, temperature=1, seed=1) == with_strict


@pytest.mark.parametrize(
    ("family", "script"),
    [
        ("none", f"{WRONG}\n" * 2),
        ("bare", WRONG.replace("arguments", "parameters") * 2),
        ("tagged", f"<tool_call>\n{WRONG}\n</tool_call>\n" * 2),
        ("older mistral", f"[TOOL_CALLS] [{WRONG}, {WRONG}]"),
        ("mistral", '[TOOL_CALLS]look_up[ARGS]{"town": "Bern"}' * 2),
        ("channels", '<|channel|>commentary to=functions.look_up <|constrain|>json<|message|>{"town": "Bern"}' * 2),
        ("xml", "</think>" + "<tool_call>\n<function=look_up><parameter=town>\n</function>\n</tool_call>\n" * 2),
        ("gemma", '<|tool_call>call:look_up{town: "Bernese"<tool_call|>' * 2),
    ],
)
def test_every_call_is_steered_in_the_models_own_form(family, script):
    assert written(family, script)[1:] == ("", [MENDED] * 2)


def test_reasoning_prose_and_other_tools_are_left_alone():
    other = WRONG.replace("look_up", "book")
    found = written("tagged", f"<think>{WRONG}</think>So {WRONG}<tool_call>{other}</tool_call>")
    assert found == (WRONG, f"So {WRONG}", [("book", '{"town": "Bern"}')])


def test_a_call_that_cannot_be_steered_is_passed_on_only_if_it_fits():
    call = '<tool_call>{"arguments": {"town": "Oslo"}, "name": "look_up"}</tool_call>'
    assert written("tagged", call)[2] == [MENDED]
    with pytest.raises(ValueError, match="do not fit its schema"):
        written("tagged", call.replace("Oslo", "Bern"))


def test_such_a_call_may_have_its_arguments_in_any_order():
    call = '<|tool_call_start|>[book(by_train=True, destination={"town": "Oslo"})]<|tool_call_end|>'
    assert written("python", call, tool=0)[2] == [("book", '{"by_train": true, "destination": {"town": "Oslo"}}')]
    with pytest.raises(ValueError, match="do not fit its schema"):
        written("python", call.replace("True", "1"), tool=0)
