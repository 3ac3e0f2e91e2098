"""Ctrl-C at any moment leaves the model, the user's cache and torch's modes fit to go on with."""

import gc

import pytest
import torch
import transformers
import zoo
from interrupting import Interrupter, moments
from torch.utils import _python_dispatch as dispatch
from zoo import CACHE, build, prompt

import anpd
from anpd.model.runner import _runners

TOKENS, KNOWN = 20, 10


def ngrams(answer):
    return anpd.NGramAssistant(draft_tokens=7, prediction=list(answer.index_fill(1, torch.tensor([6, 13]), 1)))


SETTINGS = {
    "llama": ("llama", (24,), ngrams),
    "windows in a batch": ("gemma3_text", (24, 19), ngrams),
    "static": ("gemma3_text", (24,), ngrams),
    "recurrent trees": ("qwen3_5_text", (24,), ngrams),
    "recurrent chains": ("jamba", (24,), lambda _: anpd.LayerSkipAssistant([0], draft_tokens=3)),
    "low-bit copy": ("llama", (24,), lambda _: anpd.QuantizedAssistant(4, draft_tokens=7, memory=anpd.Memory())),
    "draft model": ("llama", (24,), lambda _: anpd.DraftModelAssistant(zoo.blurred(zoo.shared()), draft_tokens=3)),
    "plain": ("llama", (24,), lambda _: anpd.NGramAssistant(draft_tokens=0)),
}


def sweep(setting, count):
    name, lengths, make = SETTINGS[setting]
    model, inputs = build(name), prompt(lengths)
    options = {"max_length": 24 + TOKENS, "return_dict_in_generate": True, "output_logits": True}
    plain = model.generate(**inputs, **options)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, TOKENS), value=1)
    assistant = make(plain.sequences[:, 24:])
    if setting != "plain":  # Later calls may reject nothing, once a memory knows the answer.
        zoo.check(model, make(plain.sequences[:, 24:]), inputs)
    cached = 23 if name == "jamba" else KNOWN  # Jamba ignores its state when it is given several tokens.

    def start():
        _runners.clear()  # Each call then traces, probes and captures, as a model's first call does.
        static = {"max_cache_len": 64} if setting == "static" else {}
        cache = (transformers.StaticCache if static else transformers.DynamicCache)(config=model.config, **static)
        with torch.no_grad():
            first = inputs["input_ids"][:, :cached], mask[:, :cached]
            model.generate(first[0], attention_mask=first[1], max_new_tokens=1, **{CACHE: cache})
        ours = {CACHE: cache, "assistant": assistant, "logits_processor": [lambda _, scores: scores]}
        return cache, list(cache.layers), lambda: model.generate(**inputs, **options, **ours)

    start()[2]()  # This compiles.
    (counter := Interrupter()).run(start()[2])
    for n in moments(counter.calls, count, seed=len(setting)):
        (cache, layers, call), interrupter = start(), Interrupter(n)
        was_interrupted, where = interrupter.run(call), interrupter.calls[-1]
        assert was_interrupted or len(interrupter.calls) < n, where
        assert not (dispatch._get_current_dispatch_mode_stack() or dispatch.is_in_torch_dispatch_mode()), where
        assert not torch.overrides._get_current_function_mode_stack(), where
        assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled(), where
        assert list(map(id, cache.layers)) == list(map(id, layers)), where
        held = {int(layer.get_seq_length()) for layer in layers if getattr(layer, "keys", None) is not None}
        length = held.pop()
        assert not held and (length == cached or length >= 24), where

        known = min(max(24, length + 1), 24 + TOKENS)
        more = {"input_ids": plain.sequences[:, :known], "attention_mask": mask[:, :known], "max_new_tokens": 3}
        more |= {"return_dict_in_generate": True, "output_logits": True}
        wanted = model.generate(**more)
        zoo.assert_same(model.generate(**more, **{CACHE: cache}), wanted, 2e-3)
        before = torch.cat([x.flatten() for layer in layers for x in states_of(layer)])
        del interrupter
        gc.collect(1)  # What the interrupted frames held must not touch the cache as it is dropped.
        assert torch.equal(before, torch.cat([x.flatten() for layer in layers for x in states_of(layer)])), where
        zoo.assert_same(model.generate(**inputs, **options, assistant=assistant), plain, 2e-3)
        if setting != "plain":
            assert assistant.stats.accepted, where
            zoo.assert_backend(model, assistant.stats)


def states_of(layer):
    states = [getattr(layer, "keys", None), *getattr(layer, "recurrent_states", {}).values()]
    return [state for state in states if state is not None]


@pytest.mark.parametrize("setting", SETTINGS)
def test_ctrl_c_in_any_function_of_ours(setting):
    if zoo.ZOO[SETTINGS[setting][0]][0] == "plain":
        pytest.skip("this transformers cannot roll the model back")
    sweep(setting, 12)


@pytest.mark.parametrize("trust_hooks", [True, False])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("known", [0, KNOWN])
def test_ctrl_c_in_the_prefill_rolls_the_cache_back(known, name, trust_hooks):
    model, assistant = build(name), anpd.NGramAssistant(draft_tokens=7, trust_hooks=trust_hooks)
    cache = transformers.DynamicCache(config=model.config)
    if known:
        model.generate(prompt()["input_ids"][:, :known], max_new_tokens=1, **{CACHE: cache})

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model.generate(**prompt(), max_new_tokens=30, **{CACHE: cache}, assistant=assistant)
    options = prompt() | {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    zoo.assert_same(model.generate(**options, **{CACHE: cache}), model.generate(**options), 2e-3)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize(("where", "held"), [("a pass", 24 + 16), ("the processor", 24 + 19)])
def test_a_call_that_decodes_plainly_keeps_its_prompt_and_most_of_its_answer(where, held, error):
    model, assistant, steps = build("gemma3_text"), anpd.NGramAssistant(), iter(range(19))
    plain, cache = model.generate(**prompt(), max_new_tokens=30), transformers.DynamicCache(config=model.config)

    def stop(place):
        if place == where and next(steps, None) is None:
            raise error

    options = {CACHE: cache, "logits_processor": [lambda _, scores: stop("the processor") or scores]}
    with model.model.layers[1].register_forward_pre_hook(lambda *_: stop("a pass")), pytest.raises(error):
        model.generate(**prompt(), max_new_tokens=30, **options, assistant=assistant)
    assert [layer.get_seq_length() for layer in cache.layers] == [held] * 2 and "hook" in assistant.stats.reason
    zoo.assert_same(model.generate(plain[:, : held + 1], max_length=54, **{CACHE: cache}), plain)
