"""An enabled model drafts in every call that does not ask for something else, and stays the user's own."""

import copy
import functools
import gc
import pickle
import threading
import weakref

import pytest
import torch
import transformers
import zoo
from zoo import assert_same, assert_speculated, prompt

import anpd
from anpd import DraftModelAssistant, NGramAssistant, Stats

LONG = {"max_new_tokens": 48}


@pytest.fixture
def model():
    return zoo.build()


def check(model, inputs=None, enabled=None, **options):
    """Generate, enable an oracle, and generate again."""
    inputs = zoo.inputs_for(model) if inputs is None else inputs
    plain = model.generate(**inputs, **LONG, **options)
    assistant = anpd.enable(model if enabled is None else enabled, zoo.oracle(zoo.new_tokens(model, inputs, plain)))
    assert_same(model.generate(**inputs, **LONG, **options), plain)
    assert_speculated(assistant.stats)
    return assistant


@pytest.mark.parametrize("name", ["llama", "t5", "whisper"])
def test_calls_draft_from_enable_until_disable(name):
    model = zoo.build(name)
    assistant = check(model)
    last = assistant.stats
    model.generate(**zoo.inputs_for(model), max_new_tokens=3, assistant=None)
    for _ in range(2):
        anpd.disable(model)
        model.generate(**zoo.inputs_for(model), max_new_tokens=3)
    assert assistant.stats is last


def test_the_default_is_a_new_ngram_assistant_that_serves_every_thread(model):
    first, second = anpd.enable(model), anpd.enable(model)
    thread = threading.Thread(target=model.generate, kwargs=prompt() | LONG)
    thread.start()
    thread.join()
    assert type(second) is NGramAssistant and second.stats.tokens == 48 and first.stats == Stats()


def test_a_calls_own_assistant_wins(model):
    default = anpd.enable(model)
    plain = model.generate(**prompt(), **LONG, assistant=None)
    own = zoo.oracle(plain[:, 24:])
    assert_same(model.generate(**prompt(), **LONG, assistant=own), plain)
    assert_speculated(own.stats)
    assert default.stats == Stats()


@pytest.mark.parametrize("rival", ["assistant_model", "prompt_lookup_num_tokens"])
def test_a_call_that_asks_for_the_stock_drafting_gets_it(model, rival):
    small, plain = zoo.blurred(model), model.generate(**prompt(), max_new_tokens=12)
    assistant, smalls = anpd.enable(model), anpd.enable(small)
    assert_same(
        model.generate(**prompt(), max_new_tokens=12, **{rival: small if rival == "assistant_model" else 3}), plain
    )
    assert f"{rival}=" in assistant.stats.reason and smalls.stats == Stats()


@pytest.mark.parametrize("order", ["wrapper", "model"])
@pytest.mark.parametrize("wrapper", ["peft", "compile"])
def test_a_wrapper_and_its_model_are_enabled_together(model, wrapper, order):
    if wrapper == "peft":
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
        wrapped = peft.get_peft_model(model, config).eval()
    else:
        wrapped = torch.compile(model, backend="eager")
    one, other = (wrapped, model) if order == "wrapper" else (model, wrapped)
    assistant = check(wrapped, enabled=one)
    anpd.disable(other)
    wrapped.generate(**prompt(), max_new_tokens=2)
    assert assistant.stats.tokens == 48


def test_a_pipeline(model):
    pipe = transformers.pipeline("text-generation", model=model, tokenizer=zoo.tokenizer(), device="cpu")
    options = {"do_sample": False, "return_tensors": True} | LONG
    plain = pipe("abc abc abc", **options)
    assistant = anpd.enable(pipe, zoo.oracle([plain[0]["generated_token_ids"][11:]]))
    assert pipe("abc abc abc", **options, assistant=None) == plain and assistant.stats == Stats()
    assert pipe("abc abc abc", **options) == plain
    assert_speculated(assistant.stats)


def test_a_call_within_a_call_follows_the_outer_one(model):
    started = []

    class Counted(zoo.Oracle):
        def start(self, context):
            started.append(context)
            super().start(context)

    options = {"token_healing": True, "tokenizer": zoo.tokenizer()}

    def nested(ids, scores):
        model.generate(ids, max_new_tokens=1)
        return scores

    anpd.enable(model, anpd.Assistant(lambda: Counted([[]], {})))
    for keyword, calls in [({"assistant": None}, 0), ({}, 1)]:
        ids = options["tokenizer"]("abc abc", return_tensors="pt").input_ids
        model.generate(ids, max_new_tokens=3, logits_processor=[nested], **options, **keyword)
        assert len(started) == calls


def test_a_generate_within_custom_generate_drafts(model):
    check(model, custom_generate=lambda model, input_ids, **_: model.generate(input_ids, **LONG))


def test_a_draft_model_may_be_enabled_itself(model):
    small, plain = zoo.blurred(model), model.generate(**prompt(), **LONG)
    smalls, assistant = anpd.enable(small), anpd.enable(model, DraftModelAssistant(small, draft_tokens=4))
    assert_same(model.generate(**prompt(), **LONG), plain)
    assert_speculated(assistant.stats)
    assert smalls.stats == Stats()


def test_the_model_is_saved_copied_pickled_and_freed_as_ever(tmp_path, warned):
    model = zoo.build()
    model.generate(**prompt(), max_new_tokens=2)
    attributes = set(vars(model))
    assistant = check(model)
    assert set(vars(model)) == attributes and b"anpd" not in pickle.dumps(model)
    model.save_pretrained(tmp_path)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), type(model).from_pretrained(tmp_path)):
        other.generate(**prompt(), max_new_tokens=2)
    assert assistant.stats.tokens == 48 and not warned()
    alive = weakref.ref(model), weakref.ref(assistant)
    del model, assistant
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


@pytest.mark.parametrize(
    "make",
    [
        DraftModelAssistant,
        lambda model: anpd.Assistant(lambda: model),
        lambda model: anpd.Assistant(functools.partial(id, model)),
    ],
)
def test_an_assistant_that_keeps_its_model_alive_warns(warned, make):
    model = zoo.build()
    anpd.enable(model, make(model))
    assert "anpd.disable(model)" in warned()[0]
    anpd.disable(model)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_what_cannot_draft_says_so(model, warned):
    assistant = anpd.enable(model)
    model.generate(**prompt(), max_new_tokens=3, num_beams=2)
    assert "num_beams=1" in assistant.stats.reason
    model.generate_batch([])  # It has no max_new_tokens.
    assert "generate_batch" in warned()[0]
    model.generation_config.assistant = NGramAssistant()
    model.generate(**prompt(), max_new_tokens=3)
    assert "anpd.enable(model, assistant)" in warned()[1]


def test_bad_arguments_fail_at_once(model):
    for switch in (anpd.enable, anpd.disable):
        for wrong in ("gpt2", model.model, None):
            with pytest.raises(TypeError, match="a transformers model that can generate"):
                switch(wrong)
    with pytest.raises(TypeError, match="Call it"):
        anpd.enable(model, NGramAssistant)
