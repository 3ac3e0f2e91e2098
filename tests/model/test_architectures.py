import pytest
import torch
import transformers
import zoo
from vision import llava, qwen2_vl
from zoo import ZOO, assert_same, assert_same_cache, build, cache_of, prompt
from zoo import compare_on_kernels as compare

from anpd import NGramAssistant

MODES = ["plain", "chain", "tree"]
EVERYTHING = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["float64", "float32-lanes"])
@pytest.mark.parametrize("name", ZOO)
def test_tokens_logits_and_cache_are_those_of_plain_decoding(name, dtype, monkeypatch):
    monkeypatch.setenv("ANPD_KERNELS", "lanes")
    model, least = zoo.shared(name, dtype), ZOO[name][0]
    ours, plain, stats = compare(model, speculates=least != "plain", **EVERYTHING)
    assert len(set(plain.sequences[0, -40:].tolist())) > 3, "this model's text would hide a fault"
    assert MODES.index(stats.mode) >= MODES.index(least), stats
    assert (stats.reason is None) == (stats.mode == "tree")
    assert stats.tokens == stats.passes + stats.accepted == 48
    if name != "whisper":  # Its own generate repacks the cache.
        assert_same_cache(cache_of(ours), cache_of(plain), 1e-4 if dtype is torch.float64 else 2e-3)


@pytest.mark.parametrize("name", ZOO)
def test_padded_batches(name):
    model = zoo.shared(name)
    compare(model, zoo.inputs_for(model, (24, 9, 17)), speculates=ZOO[name][0] != "plain")


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text", "bloom", "lfm2", "t5"])
def test_the_ngram_drafter_on_every_path(name):
    model, assistant = zoo.shared(name), NGramAssistant(draft_tokens=8)
    plain = model.generate(**prompt(), max_new_tokens=150)
    assert_same(model.generate(**prompt(), max_new_tokens=150, assistant=assistant), plain)
    zoo.assert_speculated(assistant.stats)
    zoo.assert_backend(model, assistant.stats)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "bloom"])
@pytest.mark.parametrize("lengths", [(24,), (24, 5)])
def test_an_answer_that_outgrows_the_first_buffers(name, lengths):
    model = build(name, torch.float32, max_position_embeddings=1024)
    compare(model, prompt(lengths), max_new_tokens=400)


@pytest.mark.parametrize("name", ["mistral", "gpt_neo"])
def test_a_window_that_the_probe_cannot_see(name):
    model = build(name, **{"sliding_window" if name == "mistral" else "window_size": 50})
    stats = zoo.compare(model, max_new_tokens=90)[2]  # Past its window, GPT-Neo goes on with chains.
    assert (stats.mode, stats.backend) == ("tree", "replay" if name == "mistral" else "eager")
    assert compare(model, prompt((70,)))[2].mode == ("tree" if name == "mistral" else "chain")


def test_a_sliding_model_with_a_cache_that_does_not_slide():
    stats = zoo.compare(zoo.shared("gemma3_text"), make=lambda: {zoo.CACHE: transformers.DynamicCache()})[2]
    assert (stats.mode, stats.backend) == ("chain", "eager")


def test_no_draft_passes_the_last_position():
    compare(build("gpt2", n_positions=64), max_new_tokens=41)


def test_an_end_of_text_just_before_the_positions_run_out():
    model = build("gpt2", n_positions=64)

    def end_in_time(ids, scores):
        return scores.index_fill(1, torch.tensor([63]), 1e9 if ids.shape[1] == 64 else -1e9)

    ours, *_ = compare(model, max_new_tokens=100, eos_token_id=63, logits_processor=[end_in_time])
    assert ours.shape[1] == 65


@pytest.mark.parametrize("lengths", [(24,), (24, 15)])
@pytest.mark.parametrize("name", ["phi3", "llama"])
def test_the_long_rope_switch(name, lengths):
    factors = {
        "short_factor": [1.0] * 4,
        "long_factor": [2.0, 3.0, 5.0, 7.0],
        "original_max_position_embeddings": 40,
    }
    extra = {"original_max_position_embeddings": 40} if name == "phi3" else {}
    model = build(name, rope_parameters={"rope_type": "longrope", "rope_theta": 100.0, **factors}, **extra)
    *_, stats = compare(model, prompt(lengths), **EVERYTHING)
    if name != "phi3" or transformers.__version__ != "5.17.0":  # In 5.17 Phi-3 loses its cache at the switch.
        assert stats.accepted > 16 * len(lengths), "drafting must resume after the switch"


def test_dynamic_rope_drafts_up_to_its_limit_and_keeps_its_state():
    def make():
        rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
        return build(rope_parameters=rope, max_position_embeddings=50)

    ours, theirs = make(), make()
    plain = theirs.generate(**prompt(), max_new_tokens=48)
    assistant = zoo.oracle(plain[:, 24:])
    assert_same(ours.generate(**prompt(), max_new_tokens=48, assistant=assistant), plain)
    zoo.assert_speculated(assistant.stats)
    assert "rope changes" in assistant.stats.reason
    assert torch.equal(ours.model.rotary_emb.inv_freq, theirs.model.rotary_emb.inv_freq)


@pytest.mark.parametrize("make", [llava, qwen2_vl])
def test_image_placeholders_are_never_drafted(make):
    torch.manual_seed(0)
    model, inputs = make()
    model, inputs = zoo.enliven(model), inputs | prompt()
    inputs["input_ids"][0, 4:9] = torch.tensor([61, 63, 63, 63, 63])
    if make is qwen2_vl:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == 63).long()
    options = {"max_new_tokens": 48, "suppress_tokens": [62, 63]}
    _, plain, stats = compare(model, inputs, **options)
    assert stats.mode == "tree"
    fed = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0]))
    assistant = zoo.oracle(plain[:, 24:], junk=[5, 63], trust_hooks=True)
    assert_same(model.generate(**inputs, **options, assistant=assistant), plain)
    passes = [ids for ids in fed if ids.dim() == 2]
    assert len(passes) > 5 and not any((ids == 63).any() for ids in passes[1:])


def test_an_encoder_decoder_drafts_from_its_source():
    model, inputs, assistant = zoo.shared("t5"), prompt(), NGramAssistant(draft_tokens=6)
    source = inputs["input_ids"][0].tolist()
    copy = {"prefix_allowed_tokens_fn": lambda _, ids: [source[len(ids) - 1]], "max_new_tokens": 20}
    assert model.generate(**inputs, **copy, assistant=assistant)[0, 1:].tolist() == source[:20]
    assert assistant.stats.accepted >= 12


def test_dropout_in_training_mode_decodes_plainly():
    *_, stats = compare(build("gpt2").train(), speculates=False)
    assert stats.mode == "plain" and "model.eval()" in stats.reason
    assert compare(build("llama").train())[2].mode == "tree"  # It has no dropout.


def test_positions_that_are_counted_from_the_ids_skip_pad_tokens():
    model = build("m2m_100")
    script = [5, 0, 7, 8, 0, 0, 9, 10, 11] * 5
    compare(model, prefix_allowed_tokens_fn=lambda _, ids: [script[len(ids)]], max_new_tokens=40, **EVERYTHING)


def test_state_kept_in_the_modules_is_not_moved_by_the_probe():
    sizes = zoo.SIZES | {"num_hidden_layers": 3, "lru_width": 32, "attention_window_size": 128}
    config = transformers.RecurrentGemmaConfig(**sizes)
    assert compare(zoo.enliven(transformers.RecurrentGemmaForCausalLM(config)), speculates=False)[2].mode == "plain"
