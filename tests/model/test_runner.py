"""What is kept for a model between calls never outlasts a change to it, and keeps nothing alive."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
import zoo
from transformers.models.llama import modeling_llama as llama
from zoo import build, compare, prompt

from anpd import LayerSkipAssistant, NGramAssistant
from anpd.kernels import rowwise, selection
from anpd.model.replay.capture import Capture
from anpd.model.verify.probe import Probe

LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def warm(name="llama", dtype=torch.float32, **changes):
    model = build(name, dtype, **changes)
    assert compare(model)[2].backend == "replay"
    return model


def test_a_second_call_neither_probes_nor_captures(monkeypatch):
    model = warm()
    compare(model)
    for kind in (Capture, Probe):
        monkeypatch.setattr(kind, "__init__", None)
    model.generation_config.temperature = 1.0
    assert compare(model, prompt((24,), seed=3), **LOGITS)[2].backend == "replay"


def replace_a_weight(model, _):
    model.model.layers[1].mlp.down_proj.weight = torch.nn.Parameter(torch.randn(32, 48))


def swap_a_weights_data(model, _):
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)


def write_through_data(model, _):
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()


def change_an_attribute(model, _):
    model.model.layers[0].self_attn.scaling = 3.0


def change_an_epsilon(model, _):
    model.model.layers[1].input_layernorm.variance_epsilon = 5.0


def change_the_config(model, _):
    model.config.num_hidden_layers = 1


def replace_a_buffer(model, _):
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq * 3


def swap_an_activation(model, _):
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()


def swap_two_layers(model, _):
    model.model.layers[0].mlp, model.model.layers[1].mlp = model.model.layers[1].mlp, model.model.layers[0].mlp


def patch_a_function(_, monkeypatch):
    monkeypatch.setattr(llama, "rotate_half", lambda x: x.flip(-1))


def patch_in_another_familys_function(_, monkeypatch):
    monkeypatch.setattr(llama, "rotate_half", transformers.models.cohere.modeling_cohere.rotate_half)


def patch_torch(_, monkeypatch):
    monkeypatch.setattr(F, "silu", lambda x, inplace=False: x.tanh())


def patch_a_class(_, monkeypatch):
    monkeypatch.setattr(llama.LlamaRMSNorm, "forward", lambda self, x: x.tanh())


@pytest.mark.parametrize("change", [
    replace_a_weight, swap_a_weights_data, write_through_data, change_an_attribute, change_an_epsilon,
    change_the_config, replace_a_buffer, swap_an_activation, swap_two_layers, patch_a_function,
    patch_in_another_familys_function, patch_torch, patch_a_class,
])  # fmt: skip
def test_a_change_between_calls_counts(change, monkeypatch):
    model = warm()
    before, *_ = compare(model)
    change(model, monkeypatch)
    assert not torch.equal(compare(model, trust_hooks=True, **LOGITS)[0].sequences, before)


def test_a_bare_function_of_the_users_runs_in_every_pass():
    model, strength = warm(), [1.0]
    del model.model.layers[0].mlp.act_fn
    model.model.layers[0].mlp.act_fn = lambda x: F.silu(x) * strength[0]
    before, *_ = compare(model, trust_hooks=True)
    strength[0] = -2.0
    after, _, stats = compare(model, trust_hooks=True)
    assert not torch.equal(after, before) and "model.layers.0.mlp" in stats.slowed_by[0]


def test_an_adapters_scaling_changed_in_place_counts():
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build(dtype=torch.float32), config).eval()
    before, _, stats = compare(model)
    assert stats.backend == "replay"
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.scaling["default"] = -3.0
    assert not torch.equal(compare(model)[0], before)


def test_autocast_and_inference_mode_do_not_share_plans():
    model = build(dtype=torch.float32)
    with torch.inference_mode():
        compare(model)
    assert compare(model)[2].backend == "replay"
    assistant = NGramAssistant(draft_tokens=12)
    with torch.autocast("cpu", torch.bfloat16):
        logits = torch.cat(model.generate(**prompt(), max_new_tokens=30, **LOGITS, assistant=assistant).logits)
    assert torch.equal(logits, logits.bfloat16().float()) and "autocast" in assistant.stats.slowed_by[0]


@pytest.mark.parametrize(
    "assistant",
    [NGramAssistant(draft_tokens=7, trust_hooks=True), LayerSkipAssistant([1], draft_tokens=3, trust_hooks=True)],
)
@pytest.mark.parametrize("hooked", [False, True])
def test_dropping_the_model_frees_its_weights_at_once(assistant, hooked):
    model = warm()
    if hooked:
        model.model.norm.register_forward_hook(lambda *_: None)
    gc.collect()
    gc.disable()
    try:
        model.generate(**prompt(), max_new_tokens=48, assistant=assistant, logits_processor=[lambda _, x: x])
        storages = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
        del model
        assert not any(storage() is not None for storage in storages)
    finally:
        gc.enable()


def test_converting_the_model_frees_the_old_weights_and_it_still_pickles():
    model = warm("gpt2")
    storages = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
    model.double()
    assert not any(storage() is not None for storage in storages)
    compare(pickle.loads(pickle.dumps(model)).float())


def test_a_second_call_leaves_the_first_calls_cache_and_logits_alone():
    model = warm()
    first, *_ = compare(model, **LOGITS)
    before = copy.deepcopy((zoo.cache_of(first), first.logits))
    compare(model, prompt(seed=4), **LOGITS)
    zoo.assert_same_cache(zoo.cache_of(first), before[0], 0)
    torch.testing.assert_close(first.logits, before[1], rtol=0, atol=0)


def test_a_plan_that_reads_an_input_of_its_call_is_not_kept():
    model = build("gpt2", torch.float32)
    for kind in (1, 2):
        inputs = prompt() | {"token_type_ids": torch.full((1, 24), kind)}
        assert compare(model, inputs, max_new_tokens=100, **LOGITS)[2].backend == "replay"


@pytest.mark.parametrize(("name", "changes"), [
    ("qwen3", {}), ("gemma3_text", {}), ("mistral", {}), ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
])  # fmt: skip
def test_operations_are_recognised_in_any_family(name, changes):
    model = build(
        name, torch.float32, num_hidden_layers=8, **changes | ({"layer_types": None} if "gemma" in name else {})
    )
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.linspace(-0.3, 0.3, len(weight)) if weight.dim() == 1 else 0
    stats = compare(model, **LOGITS)[2]
    assert (stats.backend, stats.slowed_by) == ("replay", ())


def test_a_lookalike_is_left_to_its_own_code():
    model = build(dtype=torch.float32, hidden_act="gelu_10")  # It clips.
    with torch.no_grad():
        model.model.layers[0].mlp.gate_proj.weight *= 20
    compare(model, **LOGITS)


@pytest.mark.parametrize(("make", "backend", "words"), [
    (lambda: build(dtype=torch.float64), "eager", "torch.float64"),
    (lambda: build(dtype=torch.float32, hidden_act="mish", num_hidden_layers=50), "replay", "mish"),
    (lambda: build("llama4_text", torch.float32), "eager", "uses the cache's length"),
    (lambda: build("bloom", torch.float32), "eager", "chain mode"),
])  # fmt: skip
def test_stats_say_why_the_fast_path_did_not_run(make, backend, words):
    stats = compare(make())[2]
    assert stats.backend == backend and words in stats.slowed_by[0] and words in str(stats)


def test_stats_name_the_hook_that_prevents_replay():
    model = warm()
    with model.model.layers[1].register_forward_hook(lambda *_: None):
        stats = compare(model, trust_hooks=True)[2]
    assert stats.backend == "eager" and "a forward hook on model.layers.1" in stats.slowed_by[0]
    model(**prompt(), output_hidden_states=True)  # This leaves hooks of transformers' own behind.
    assert compare(model, trust_hooks=True)[2].backend == "replay"


@pytest.mark.parametrize("fault", ["wrong", "does not compile"])
def test_a_faulty_kernel_is_left_out_and_named(fault, monkeypatch, caplog):
    def broken(x, *_):
        if fault == "wrong":
            return x
        raise RuntimeError("LLVM gave up")

    monkeypatch.setattr(selection, "_faults", {})
    monkeypatch.setattr(rowwise, "rms_norm", broken)
    stats = compare(build(dtype=torch.float32), **LOGITS)[2]
    assert stats.backend == "replay" and "the norm kernel" in stats.slowed_by[0]
    assert ("disagrees" if fault == "wrong" else "LLVM gave up") in caplog.text


@pytest.mark.parametrize("lengths", [(24,), (24, 9, 17)], ids=["one", "batch"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text"])
def test_in_half_precision_no_bit_depends_on_what_was_drafted(name, dtype, lengths):
    model, options = build(name, dtype), prompt(lengths) | LOGITS | {"max_new_tokens": 120, "no_repeat_ngram_size": 4}
    alone = model.generate(**options, assistant=NGramAssistant(draft_tokens=0))
    answers = alone.sequences[:, 24:]
    long_and_wrong_at_times = [row.index_fill(0, torch.tensor([70, 90, 110]), 1) for row in answers]
    for assistant in (
        zoo.oracle(answers),
        NGramAssistant(draft_tokens=100, prediction=long_and_wrong_at_times),
        NGramAssistant(prediction=long_and_wrong_at_times),
    ):
        zoo.assert_same(model.generate(**options, assistant=assistant), alone, tolerance=0)
        zoo.assert_speculated(assistant.stats)


@pytest.mark.parametrize("lengths", [(24,), (24, 9)], ids=["one", "batch"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_sliding_window_bounds_the_memory(cache, lengths):
    model, slots = build("mistral", torch.float32, sliding_window=8, max_position_embeddings=1024), []

    def note(module, args, kwargs):
        keys = kwargs[zoo.CACHE].layers[0].keys
        slots.append(0 if keys is None else keys.untyped_storage().nbytes() // (len(lengths) * 2 * 8 * 4))

    options = {"max_new_tokens": 600, "return_dict_in_generate": True, "cache_implementation": cache}
    ours, plain, _ = compare(model, prompt(lengths), **options)
    zoo.assert_same_cache(zoo.cache_of(ours), zoo.cache_of(plain), 2e-3)
    held = [zoo.cache_of(result).layers[0].keys.untyped_storage().nbytes() for result in (ours, plain)]
    assert held[0] <= held[1]
    model.model.register_forward_pre_hook(note, with_kwargs=True)
    model.generate(**prompt(lengths), **options, assistant=zoo.oracle(plain.sequences[:, 24:], trust_hooks=True))
    assert 0 < max(slots) < (80 if len(lengths) == 1 else 210)  # A row may run 128 tokens ahead.
