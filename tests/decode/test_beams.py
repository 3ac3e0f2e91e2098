"""transformers' beam search, over our passes."""

import gguf_files
import pytest
import torch
import transformers
import zoo

from anpd import NGramAssistant, load_model

BEAMS = {"num_beams": 3, "max_new_tokens": 30, "return_dict_in_generate": True, "output_scores": True}


def check(model, lengths=(24,), make=dict, **options):
    inputs, assistant, results = zoo.inputs_for(model, lengths), NGramAssistant(), []
    for each in (None, assistant):
        torch.manual_seed(0)
        results.append(model.generate(**inputs, **BEAMS | options, **make(), assistant=each))
    plain, ours = results
    zoo.assert_same(ours, plain, 2e-3)
    assert torch.equal(ours.beam_indices, plain.beam_indices) and "beam search" in assistant.stats.reason
    return ours, plain, assistant.stats


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_moe", "lfm2", "qwen3_5_text", "bart", "whisper"])
@pytest.mark.parametrize("lengths", [(24,), (24, 9)], ids=["one", "batch"])
def test_beams_are_replayed_with_plains_results(name, lengths):
    if zoo.ZOO[name][0] != "tree":
        pytest.skip("with this transformers the model takes no trees")
    ours, plain, stats = check(zoo.shared(name), lengths)
    assert (stats.backend, stats.slowed_by, stats.drafted) == ("replay", (), 0)
    if name != "whisper" and len(lengths) == 1:
        zoo.assert_same_cache(zoo.cache_of(ours), zoo.cache_of(plain))


@pytest.mark.parametrize("options", [
    {"do_sample": True}, {"eos_token_id": [5, 6], "num_return_sequences": 2}, {"no_repeat_ngram_size": 2},
    {"max_new_tokens": 1}, {"max_new_tokens": 2}, {"prefix_allowed_tokens_fn": lambda row, ids: [3, 4, int(ids[2])]},
])  # fmt: skip
def test_the_searchs_settings_are_followed(options):
    check(zoo.shared(), (24, 9), **options)


def test_beams_cross_a_rope_switch(tmp_path):
    model = load_model(gguf_files.rewritten("phi3", tmp_path, matrices=gguf_files.F32), dtype=torch.float32)
    stats = check(model, eos_token_id=None)[2]
    # In transformers 5.17, LongRoPE branches on a tensor's value, so it is not captured.
    assert (stats.passes, stats.backend) == (30, "eager" if transformers.__version__ == "5.17.0" else "replay")


@pytest.mark.parametrize("name", ["gpt2", "bart"])
def test_beams_with_dropout_keep_their_own_prefill(name):
    check(zoo.build(name).train())


@pytest.mark.parametrize(("name", "options", "words"), [
    ("bloom", {}, "not replayed"), ("t5", {}, "no replay"), ("llama", {"use_cache": False}, "use_cache=False"),
    ("llama", {"cache_implementation": "static"}, "cache of its own"),
])  # fmt: skip
def test_a_search_that_is_not_replayed_says_why(name, options, words):
    assert words in check(zoo.shared(name), **options)[2].slowed_by[0]


def test_a_processor_that_changes_the_model_is_followed():
    def make():
        def change(ids, scores):
            if ids.shape[1] in (24, 33):
                model.model.norm.weight.data.fill_(1 if ids.shape[1] == 24 else -1)
            return scores

        model.model.norm.weight.data.fill_(1)
        return {"logits_processor": [change]}

    model = zoo.build()
    assert "changed the model" in check(model, make=make)[2].slowed_by[0]
