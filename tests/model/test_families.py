"""Today's families run whole on our kernels: their own mix of layers, with norms and clamps that matter."""

import functools

import pytest
import torch
import zoo
from zoo import check, compare, prompt

from anpd import NGramAssistant, QuantizedAssistant
from anpd.kernels import experts
from anpd.kernels.linear import Dense
from anpd.model.replay.capture import Capture

LOGITS = {"return_dict_in_generate": True, "output_logits": True}
WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 4}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
DELTA = {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
EXPERTS = {"moe_intermediate_size": 32, "num_experts": 6}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 6.0, "query_pre_attn_scalar": 16},
    "gemma3_text": WINDOWS | {"query_pre_attn_scalar": 16},
    "phi3": {"partial_rotary_factor": 0.5},
    "mixtral": {},
    "granitemoe": {"residual_multiplier": 0.5, "logits_scaling": 2.0, "attention_multiplier": 0.2},
    "qwen3_moe": EXPERTS,
    "gpt_oss": WINDOWS | {"swiglu_limit": 1.0},
    "lfm2": {"layer_types": ["conv", "conv", "full_attention", "conv"], "conv_bias": True},
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 32},
}
HYBRIDS = ["lfm2", "qwen3_5_text", "qwen3_next"]
BATCHES = pytest.mark.parametrize("lengths", [(24,), (24, 2, 17)], ids=["one", "batch"])


@functools.cache
def build(name, dtype=torch.float32):
    if zoo.ZOO[name][0] != "tree":
        pytest.skip("this transformers has no shared function for the convolution")
    model, generator = zoo.build(name, torch.float32, **WIDE | FAMILIES[name]), torch.Generator().manual_seed(3)
    with torch.no_grad():
        for label, weight in model.named_parameters():
            if "A_log" in label:
                weight.fill_(-3)  # By default a state forgets so fast that a wrong one would not show.
            if weight.dim() == 1:  # norms, biases, sinks and decays
                weight += 0.3 * torch.randn(weight.shape, generator=generator)
    return model.to(dtype)


def assert_at_full_speed(stats):
    assert (stats.mode, stats.backend, stats.slowed_by) == ("tree", "replay", ()), stats


@BATCHES
@pytest.mark.parametrize("name", FAMILIES)
def test_trees_are_replayed_with_plains_logits_and_cache(name, lengths):
    ours, plain, stats = compare(build(name), prompt(lengths), max_new_tokens=90, **LOGITS)
    assert_at_full_speed(stats)
    assert len(set(ours.sequences[0, 24:].tolist())) > 3
    if len(lengths) == 1:  # What padding leaves in the cache is arbitrary.
        zoo.assert_same_cache(zoo.cache_of(ours), zoo.cache_of(plain), 2e-3)


@BATCHES
@pytest.mark.parametrize("name", FAMILIES)
def test_in_half_precision_no_bit_depends_on_what_was_drafted(name, lengths):
    model, options = build(name, torch.bfloat16), prompt(lengths) | LOGITS | {"max_new_tokens": 50}
    alone = model.generate(**options, assistant=NGramAssistant(draft_tokens=0))
    assistant = zoo.oracle(alone.sequences[:, 24:])
    zoo.assert_same(model.generate(**options, assistant=assistant), alone, tolerance=0)
    zoo.assert_speculated(assistant.stats)
    assert_at_full_speed(assistant.stats)


@BATCHES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt2", "qwen3_moe", "gpt_oss", "lfm2", "qwen3_5_text"])
def test_a_token_has_the_same_bits_in_the_prefill_in_a_single_step_and_in_a_tree(name, dtype, lengths):
    model, inputs = zoo.shared(name, dtype) if name == "gpt2" else build(name, dtype), prompt(lengths)
    steps = model.generate(**inputs, **LOGITS, max_new_tokens=60, assistant=NGramAssistant(draft_tokens=0))
    assistant = zoo.oracle(steps.sequences[:, 24:])
    zoo.assert_same(model.generate(**inputs, **LOGITS, max_new_tokens=60, assistant=assistant), steps, tolerance=0)
    zoo.assert_speculated(assistant.stats)
    assert_at_full_speed(assistant.stats)

    def continued(known, **options):
        """The first new token comes from the prefill, and the second from a plain step."""
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, known), value=1)
        options |= LOGITS | {"attention_mask": mask, "max_new_tokens": 2, "assistant": NGramAssistant()}
        result = model.generate(steps.sequences[:, : 24 + known], **options)
        torch.testing.assert_close(result.logits, steps.logits[known : known + 2], rtol=0, atol=0)
        return zoo.cache_of(result)

    continued(30, **{zoo.CACHE: continued(1)})
    cache = continued(58)
    if len(lengths) == 1:  # What padding leaves in the cache is arbitrary.
        zoo.assert_same_cache(cache, zoo.cache_of(steps), tolerance=0)
    continued(41, prefill_chunk_size=16)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_low_bit_copy_drafts(name):
    stats = check(build(name), QuantizedAssistant(8, draft_tokens=12), max_new_tokens=70, speculates=False)
    assert_at_full_speed(stats)
    assert stats.reason is None and stats.tokens_per_pass > 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "references"])
@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_samples_in_a_batch_and_its_cache_goes_on(name, dtype):
    model, inputs = build(name, dtype), prompt((24, 9, 17))
    assert compare(model, inputs, do_sample=True, temperature=0.3)[2].mode == "tree"
    ours, plain, _ = compare(model, inputs, eos_token_id=[5, 6, 7], min_new_tokens=6, **LOGITS)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, plain.sequences.shape[1] - 24), value=1)
    more = {"input_ids": plain.sequences, "attention_mask": mask, "max_new_tokens": 8} | LOGITS
    zoo.assert_same(*(model.generate(**more, **{zoo.CACHE: zoo.cache_of(x)}) for x in (ours, plain)), 2e-3)


def test_under_inference_mode_the_same_operations_are_on_kernels():
    with torch.inference_mode():
        assert_at_full_speed(compare(build("gpt_oss"), **LOGITS)[2])


@pytest.mark.parametrize("name", ["whisper", "gpt2", "opt"])
def test_layer_norms_and_an_encoders_keys_are_replayed_in_later_calls_too(name, monkeypatch):
    model = zoo.build(name, torch.float32)
    compare(model, max_new_tokens=100)
    widths, run = [], Capture.run
    monkeypatch.setattr(
        Capture, "run", lambda *args, **kw: widths.append(args[2].inputs[0].shape[1]) or run(*args, **kw)
    )
    other = {key: value.flip(-1) for key, value in zoo.inputs_for(model).items()}
    assert_at_full_speed(compare(model, other, max_new_tokens=100)[2])
    assert 13 not in widths


def test_eager_attention_that_does_more_is_left_to_its_own_code():
    model = zoo.build("llama4_text", torch.float32, attn_implementation="eager")
    compare(model, **LOGITS)
    model = zoo.build("gpt2", torch.float32, attn_implementation="eager", scale_attn_by_inverse_layer_idx=True)
    compare(model, **LOGITS)


def test_torch_breaks_the_ties_between_experts_in_float32():
    model = zoo.build("mixtral", torch.float32, num_local_experts=9)
    for layer in model.model.layers:
        layer.mlp.gate.weight.data.zero_()
    assert compare(model, **LOGITS)[2].backend == "replay"


def test_a_hook_on_an_experts_activation_still_fires():
    model, fired = zoo.build("mixtral", torch.float32), []
    model.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda _, args, out: fired.append(out) or out * 2)
    compare(model, **LOGITS, trust_hooks=True)
    assert fired


@pytest.mark.parametrize(("name", "targets"), [
    ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    ("qwen3_moe", {"target_modules": "all-linear"}),
    ("llama", {"target_modules": [], "target_parameters": ["q_proj.weight"]}),
])  # fmt: skip
def test_lora_on_bare_parameters(name, targets):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **targets)
    stats = compare(peft.get_peft_model(zoo.build(name, torch.float32), config).eval(), **LOGITS)[2]
    assert stats.mode == "tree" and "wrapped forward" in stats.slowed_by[0]


def test_a_choice_of_no_expert_adds_nothing():
    matrices, x = torch.ones(2, 3, 4), torch.ones(2, 4)
    out = experts.Experts(Dense(matrices[0]), 2, 48).linear(x, torch.tensor([[2, 1, 1], [1, -1, 1]]))
    assert out[:, 0].tolist() == [0, 4, 4, 4, 0, 4]
