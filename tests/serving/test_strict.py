"""Strict tools, where the model chooses whether to call one."""

import functools

import pytest
import torch
import transformers
from served import END, TOOLS, ask, both_ways, byte_tokenizer, text

pytest.importorskip("anpd.serving.reading", exc_type=ImportError, reason="this transformers cannot serve")

from anpd.serving import tools
from anpd.serving.grammar import Grammars, masking
from anpd.serving.job import Delta, Job
from anpd.serving.reading import Reader
from anpd.serving.strict import StrictCalls

WRONG = '{"name": "look_up", "arguments": {"town": "Bern"}}'
MENDED = "look_up", '{"town": "Oslo"}'


def wishing(script):
    """Scores under which a model writes `script` and ends. Where a mask forbids the next byte, it prefers an O."""
    for token in [*script.encode(), END]:
        scores = torch.zeros(1, END + 1)
        scores[0, ord("O")], scores[0, token] = 1, 2
        yield scores


@functools.cache
def strict_calls():
    grammars = Grammars(byte_tokenizer(), END + 1, [END])
    return functools.partial(StrictCalls, grammars.matcher([tools.call_schema(TOOLS[1])]), TOOLS[1:], grammars)


def written(model_type, script):
    tokenizer, config = byte_tokenizer(), transformers.AutoConfig.for_model(model_type)
    job = Job([], 1, None, {}, None, [], {}, 0, 0, None, is_chat=True, tools=TOOLS, strict_calls=strict_calls())
    prompt = "<|turn>model\n" if model_type == "gemma4" else "<|im_start|>assistant\n"
    reader = Reader(job, tokenizer.encode(prompt), tokenizer, config)
    whole, mask = Delta(), masking(lambda: reader.strict.matcher)
    for scores in wishing(script):
        whole.add(reader.read(int(mask(None, scores).argmax()), None))
    whole.add(reader.end(cut_short=False))
    return whole.reasoning, whole.text, whole.calls


@both_ways
def test_the_arguments_of_a_freely_chosen_call_fit_the_schema(client, stream, monkeypatch):
    ending = {"extra_body": {"generation_config": f'{{"eos_token_id": {END}}}'}}

    def call(**options):
        script = wishing(WRONG)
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
    ("model_type", "call"),
    [
        ("llama", WRONG + "\n"),
        ("qwen3", f"<tool_call>\n{WRONG}\n</tool_call>\n"),
        ("qwen3_5", "<tool_call>\n<function=look_up><parameter=town>\n</function>\n</tool_call>\n"),
        ("gemma4", '<|tool_call>call:look_up{town: "Bernese"<tool_call|>'),
    ],
)
def test_every_call_is_steered_in_the_models_own_form(model_type, call):
    assert written(model_type, call * 2)[2] == [MENDED] * 2


def test_reasoning_prose_and_other_tools_are_left_alone():
    other = WRONG.replace("look_up", "book")
    found = written("qwen3", f"<think>{WRONG}</think>{WRONG} so<tool_call>{other}</tool_call>")
    assert found == (WRONG, f"{WRONG} so", [("book", '{"town": "Bern"}')])


def test_a_call_that_cannot_be_steered_is_passed_on_only_if_it_fits():
    call = '<tool_call>{"arguments": {"town": "Oslo"}, "name": "look_up"}</tool_call>'
    assert written("qwen3", call)[2] == [MENDED]
    with pytest.raises(ValueError, match="do not fit its schema"):
        written("qwen3", call.replace("Oslo", "Bern"))
