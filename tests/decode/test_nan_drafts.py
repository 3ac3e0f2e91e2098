"""Where torch does the attention, a mask cannot hide a NaN. A rejected token must still never reach the answer."""

import pytest
import torch
import zoo
from zoo import build, prompt

from anpd import NGramAssistant
from anpd.model.verify import probe

SAMPLED = probe.sample_tokens(zoo.VOCABULARY, bool)[0]  # The probe must do without these, if they give NaN.


def spoil(model, tokens, value):
    with torch.no_grad():
        model.get_decoder().get_input_embeddings().weight[tokens] = value
    return {"suppress_tokens": tokens, "max_new_tokens": 48}


@pytest.mark.parametrize("lengths", [(24,), (24, 9, 17)], ids=["one", "batch"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "mixtral", "qwen3_5_text", "lfm2", "bloom", "mamba2", "jamba"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_drafted_token_that_gives_nan(value, name, lengths, monkeypatch):
    if zoo.ZOO[name][0] == "plain":
        pytest.skip("this transformers cannot roll the model back")
    monkeypatch.setenv("ANPD_KERNELS", "torch")
    model, inputs = build(name), prompt(lengths)
    options = inputs | spoil(model, [63], value) | {"return_dict_in_generate": True, "output_logits": True}
    plain = model.generate(**options)
    assistant = zoo.oracle(plain.sequences[:, 24:], junk=[63, 2, 3, 4])
    ours = model.generate(**options, assistant=assistant)
    zoo.assert_same(ours, plain, 2e-3)
    zoo.assert_same_cache(zoo.cache_of(ours), zoo.cache_of(plain), 2e-3)
    zoo.assert_speculated(assistant.stats)
    assert (assistant.stats.mode, assistant.stats.backend) == (zoo.ZOO[name][0], "eager")


@pytest.mark.parametrize("setting", ["lanes", "torch"])
@pytest.mark.parametrize("place", [0, 4, -1], ids=["accepted", "rejected", "root"])
def test_the_probe_finds_other_tokens(place, setting, monkeypatch):
    monkeypatch.setenv("ANPD_KERNELS", setting)
    model, inputs = build(), prompt()
    inputs["input_ids"][inputs["input_ids"] == SAMPLED[place]] = 1
    stats = zoo.compare(model, inputs, **spoil(model, [SAMPLED[place]], torch.nan))[2]
    assert (stats.mode, stats.backend) == ("tree", "replay" if setting == "lanes" else "eager")


def test_a_prompt_that_gives_nan_leaves_no_verdict():
    model, inputs, assistant = build(), prompt(), NGramAssistant()
    options = spoil(model, [63], torch.nan)
    model.generate(inputs["input_ids"].index_fill(1, torch.tensor([3]), 63), **options, assistant=assistant)
    assert "logits are NaN" in assistant.stats.reason
    zoo.compare_on_kernels(model, inputs, **options)
