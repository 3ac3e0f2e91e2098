"""A hit never changes the answer: what changes the keys and values is a miss, and what might is refused."""

import copy

import numpy as np
import peft
import pytest
import torch
import transformers
import zoo
from prompting import DOCUMENT, Asker, padded, refusal
from vision import llava, qwen2_vl

import anpd
from anpd.model import compat, digest


def swap_two_embeddings(model):
    rows = model.get_input_embeddings().weight.data
    rows[DOCUMENT[5:7]] = rows[DOCUMENT[5:7][::-1]]


def nudge_one_expert(model):
    model.model.layers[0].mlp.experts.down_proj.data[3, 0, 0] += 1e-6


CHANGES = {
    "a write through .data": lambda model: model.model.layers[0].self_attn.q_proj.weight.data.neg_(),
    "two embedding rows": swap_two_embeddings,
    "one expert": nudge_one_expert,
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "an attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.1),
    "the dtype": lambda model: model.to(torch.bfloat16),
    "a module": lambda model: setattr(model.model.layers[0], "input_layernorm", torch.nn.Identity()),
    "the order of the layers": lambda model: model.model.layers.append(model.model.layers.pop(0)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_is_a_miss(change):
    ask = Asker(zoo.build("qwen3_moe"))
    assert (ask(DOCUMENT), ask(DOCUMENT)) == (0, 59)
    CHANGES[change](ask.model)
    assert (ask(DOCUMENT), ask(DOCUMENT)) == (0, 59)


def test_numpy_settings_go_by_value_and_not_by_address():
    ask = Asker(zoo.build())
    attention = ask.model.model.layers[0].self_attn
    for value in (0.1, 0.2, 0.3):
        attention.scaling = None  # The next number then takes this one's address.
        attention.scaling = np.float64(value)
        assert ask(DOCUMENT) == 0


def test_each_adapter_and_scale_has_its_own_texts():
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(zoo.build(), config).eval()
    model.add_adapter("other", copy.deepcopy(config))
    ask, found = Asker(model.eval()), []
    for adapter in ("default", "other", "default"):
        model.set_adapter(adapter)
        found.append(ask(DOCUMENT))
    with model.disable_adapter():
        found.append(ask(DOCUMENT))
    for scale in (-1.0, -2.0):  # Python's hash is the same for these.
        model.base_model.model.model.layers[0].self_attn.v_proj.scaling["default"] = scale
        found.append(ask(DOCUMENT))
    assert found == [0, 0, 59, 0, 0, 0]
    for adapter in ("default", "other"):
        assert ask(DOCUMENT, adapter_names=[adapter]) == 0 and "hook" in refusal(ask.stats)


def test_quantised_weights_are_seen_through():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    ask = Asker(zoo.build())
    quantize_(ask.model, Int8WeightOnlyConfig())
    assert (ask(DOCUMENT), ask(DOCUMENT)) == (0, 59)
    weight = ask.model.model.layers[0].mlp.up_proj.weight
    getattr(weight, weight.__tensor_flatten__()[0][0]).data.neg_()
    assert ask(DOCUMENT) == 0


def test_one_cache_serves_two_models():
    one = Asker(zoo.shared())
    other = Asker(zoo.shared("qwen3"), one.cache)
    assert [one(DOCUMENT), other(DOCUMENT), one(DOCUMENT), other(DOCUMENT)] == [0, 0, 59, 59]


def test_an_answer_during_which_the_model_changed_is_not_kept():
    ask = Asker(zoo.build())
    attention = ask.model.model.layers[0].self_attn
    usual = attention.scaling

    def steer(ids, scores):
        attention.scaling = 0.01 if 62 <= ids.shape[1] < 66 else usual
        return scores

    ask(DOCUMENT, logits_processor=[steer])
    assert ask(DOCUMENT + ask.answers[0] + [5]) == 60


@pytest.mark.parametrize("place", [30, 61])
def test_ids_that_a_processor_overwrote_do_not_label_what_the_model_read(place):
    def overwrite(ids, scores):
        if ids.shape[1] == 65:
            ids[0, place] = 63
        return scores

    ask = Asker(zoo.shared())
    ask(DOCUMENT, logits_processor=[overwrite])
    assert ask(ask.result.sequences[0].tolist()) == min(place, 60)


@pytest.mark.parametrize("trust_hooks", [True, False])
def test_a_hook_is_refused_and_its_removal_hits_again(trust_hooks):
    ask = Asker(zoo.build(), trust_hooks=trust_hooks)
    ask(DOCUMENT)
    with ask.model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output + 1):
        assert ask(DOCUMENT + [5] * 9) == 0 and "not used" in refusal(ask.stats) and "hook" in str(ask.stats)
    assert ask(DOCUMENT + [5] * 9) == 60


@pytest.mark.parametrize("make", [llava, qwen2_vl])
def test_another_image_behind_the_same_ids_is_a_miss(make):
    torch.manual_seed(0)
    model, image = make()
    ask, prompt = Asker(zoo.enliven(model)), [*DOCUMENT[:20], 61, 63, 63, 63, 63, *DOCUMENT[20:]]

    def about(pixels, prompt):
        types = {"mm_token_type_ids": (padded(prompt)["input_ids"] == 63).long()} if make is qwen2_vl else {}
        return ask(prompt, **image | {"pixel_values": pixels}, **types, suppress_tokens=[62, 63])

    pixels = image["pixel_values"]
    assert (about(pixels, prompt), about(-pixels, prompt)) == (0, 0)
    if "whose effect" in str(refusal(ask.stats)):
        pytest.skip("this transformers encodes an image within the prefill")
    assert about(-pixels, prompt + ask.answers[0] + [5]) == 74
    assert (about(pixels, [*prompt[:40], 1]), about(pixels, [*prompt[:10], 1, *prompt[10:]])) == (40, 0)


def test_other_positions_and_token_types_are_other_tokens():
    ask, positions = Asker(zoo.shared("gpt2")), torch.arange(60)[None]
    assert ask(DOCUMENT) == ask(DOCUMENT, position_ids=positions + 3) == 0
    assert ask(DOCUMENT, position_ids=positions + 3 * (positions >= 25)) == 25
    assert [ask(DOCUMENT, token_type_ids=torch.full((1, 60), kind)) for kind in (1, 2, 1)] == [0, 0, 59]


@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_each_side_of_a_rope_switch_has_its_own_texts(name):
    if name == "phi3" and transformers.__version__ == "5.17.0":
        pytest.skip("in this transformers Phi-3 loses its cache at the switch")
    factors = {"short_factor": [1.0] * 4, "long_factor": [1.0, 3.0, 9.0, 27.0], "original_max_position_embeddings": 40}
    extra = {"original_max_position_embeddings": 40} if name == "phi3" else {}
    ask = Asker(zoo.build(name, rope_parameters={"rope_type": "longrope", "rope_theta": 100.0, **factors}, **extra))
    assert ask(DOCUMENT[:35]) == 0  # Its answer crosses the switch.
    crossed = DOCUMENT[:35] + ask.answers[0]
    prompts = [*crossed, 5], crossed[:38], DOCUMENT, DOCUMENT[:40], DOCUMENT[:41]
    assert list(map(ask, prompts)) == [0, 35, 0, 35, 0]
    assert ask([*DOCUMENT[:50], 1]) == 50
    assert ask(DOCUMENT, DOCUMENT[:30]) == 0 and "one prompt a call" in refusal(ask.stats)


def test_dynamic_rope_is_cached_only_below_its_limit():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model, assistant = (
        zoo.build(rope_parameters=rope, max_position_embeddings=50),
        anpd.NGramAssistant(prompt_cache=True),
    )
    for length, cached in ((30, 0), (30, 29), (60, 0), (30, 0), (30, 29)):
        assert zoo.check(model, assistant, padded(DOCUMENT[:length]), False, max_new_tokens=1).cached_tokens == cached
        assert ("rope changes" in str(refusal(assistant.stats))) == (length == 60)
    model.model.rotary_emb.inv_freq.mul_(0.25)
    assert zoo.check(model, assistant, padded(DOCUMENT[:30]), False, max_new_tokens=1).cached_tokens == 0


def bidirectional():
    return zoo.build("gemma3_text", use_bidirectional_attention=True, sliding_window=64)


HOLES = torch.tensor([[1] * 5 + [0] + [1] * 54])
REFUSED = {
    "static": (zoo.shared, lambda _: {"cache_implementation": "static"}, "cache_implementation=None"),
    "beams": (zoo.shared, lambda _: {"num_beams": 2, "cache_implementation": "static"}, "transformers' own loop"),
    "holes": (zoo.shared, lambda _: {"attention_mask": HOLES}, "on the left"),
    "embeddings": (
        zoo.shared,
        lambda m: {"inputs_embeds": m.model.embed_tokens.weight[DOCUMENT][None]},
        "inputs_embeds",
    ),
    "encoder": (lambda: zoo.shared("bart"), lambda _: {}, "encoder"),
    "a state that is ignored": (lambda: zoo.shared("jamba"), lambda _: {}, "in parts"),
    "tokens that see later ones": (bidirectional, lambda _: {}, "in parts"),
    "dropout": (lambda: zoo.build("gpt2").train(), lambda _: {}, "model.eval()"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_cached_is_said(case):
    make, options, cause = REFUSED[case]
    model, assistant = make(), anpd.NGramAssistant(draft_tokens=3, prompt_cache=True)
    stats = zoo.check(model, assistant, padded(DOCUMENT) | options(model), False, max_new_tokens=4)
    assert cause in refusal(stats) and refusal(stats) in str(stats) and assistant.prompt_cache.used_megabytes == 0


def test_a_call_with_its_own_kv_cache_neither_reads_nor_adds():
    ask = Asker(zoo.shared())
    ask(DOCUMENT)
    size, own = ask.cache.used_megabytes, transformers.DynamicCache(config=ask.model.config)
    assistant = anpd.NGramAssistant(prompt_cache=ask.cache)
    ask.model.generate(**padded([*DOCUMENT, 1]), max_new_tokens=5, assistant=assistant, **{compat.CACHE_NAME: own})
    assert (own.get_seq_length(), assistant.stats.cached_tokens, ask.cache.used_megabytes) == (65, 0, size)
    assert "its own KV cache" in refusal(assistant.stats)


def negate_columns(x):
    return torch.where(torch.arange(x.shape[1]) % 4 == 3, -x, x)


@pytest.mark.parametrize("change", [negate_columns, torch.flipud, torch.fliplr, lambda x: x + (x == x[3, 3])])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_sums_that_stand_for_a_gpus_weights_notice_a_change(change, dtype):
    weight = torch.randn((16, 32), generator=torch.Generator().manual_seed(0)).to(dtype)
    assert digest.reduced(weight).nbytes < weight.nbytes
    assert not torch.equal(digest.reduced(weight), digest.reduced(change(weight)))


def test_the_digest_reads_every_byte_on_any_number_of_threads(monkeypatch):
    weight = torch.zeros(300, 7).T
    monkeypatch.setattr(digest, "_PIECE", 1000)
    seen = {digest.of_inputs({"x": weight}).values}
    for place in ((0, 0), (6, 299), (3, 150)):
        weight[place] = 1
        seen.add(digest.of_inputs({"x": weight}).values)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert len(seen) == 4 and digest.of_inputs({"x": weight}).values in seen
    weight.untyped_storage().resize_(0)  # This would raise if the digest had made a numpy view.
