"""Adapters, offloading, quantisation, compiling, hooks: the model stays the user's own."""

import copy
import gc
import weakref

import pytest
import torch
import transformers
import zoo
from zoo import assert_same, build, compare, prompt

from anpd import NGramAssistant
from anpd.kernels import attention, linear, rowwise


@pytest.fixture(autouse=True)
def _lanes(monkeypatch):
    monkeypatch.setenv("ANPD_KERNELS", "lanes")


@pytest.mark.parametrize("setting", ["lanes", "torch"])
def test_the_setting_decides_whether_our_kernels_run(monkeypatch, setting):
    monkeypatch.setenv("ANPD_KERNELS", setting)
    ran, model = set(), build(dtype=torch.float32, attention_bias=True)
    compare(model)  # The kernels' own checks come first.
    kernels = {
        "linear": linear.Dense,
        "gated": linear.Dense,
        "attention": attention,
        "rms_norm": rowwise,
        "rotate": rowwise,
    }
    for name, module in kernels.items():

        def spy(*args, name=name, real=getattr(module, name)):  # noqa: B008
            out = real(*args)
            ran.update([name] * (out is not None))
            return out

        monkeypatch.setattr(module, name, spy)
    compare(model)
    assert ran == (set(kernels) if setting == "lanes" else set())


def test_the_model_is_left_as_it_was_and_is_not_kept_alive():
    model = build(dtype=torch.float32)
    model.generate(**prompt(), max_new_tokens=2)

    def snapshot():
        attributes = [{key: id(value) for key, value in vars(module).items()} for module in model.modules()]
        return attributes, [len(module._forward_hooks) for module in model.modules()], model.config.to_dict()

    before, weights = snapshot(), copy.deepcopy(model.state_dict())
    compare(model)
    assert snapshot() == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    weight = weakref.ref(model.lm_head.weight)
    model = None
    gc.collect()
    assert weight() is None


def test_changes_to_the_model_are_noticed():
    model = build(dtype=torch.float32)
    first, *_ = compare(model)
    model.model.layers[0].mlp.up_proj = torch.nn.Linear(32, 48)
    assert not torch.equal(compare(model)[0], first)
    compare(model.double())


def test_hooks_fire_once_a_pass_with_their_own_module():
    model, calls = build(dtype=torch.float32), []
    watched = [model, model.model.embed_tokens, model.model.layers[1], model.model.layers[0].mlp.gate_proj]
    plain = model.generate(**prompt(), max_new_tokens=48)
    for module in watched:
        module.register_forward_hook(lambda module, args, output: calls.append(module))
    assistant = zoo.oracle(plain[:, 24:], trust_hooks=True)
    assert_same(model.generate(**prompt(), max_new_tokens=48, assistant=assistant), plain)
    zoo.assert_speculated(assistant.stats)
    assert [calls.count(module) for module in watched] == [assistant.stats.passes] * 4


@pytest.mark.parametrize(("positions", "mode"), [(slice(None), "tree"), (slice(-1, None), "plain")])
def test_a_steering_hook_is_part_of_what_is_proved(positions, mode):
    model = build(dtype=torch.float32)
    unsteered, *_ = compare(model, trust_hooks=True)

    def steer(module, args, output):
        output[:, positions] += torch.linspace(-2, 2, 32)

    model.model.layers[0].mlp.register_forward_hook(steer)
    ours, _, stats = compare(model, speculates=mode == "tree", trust_hooks=True)
    assert stats.mode == mode and not torch.equal(ours, unsteered)


@pytest.mark.parametrize("way", ["single steps only", "through .data", "inference mode", "turned up", "patched"])
def test_steering_that_is_easy_to_miss(way):
    model, strength = build(dtype=torch.float32), [0.0]
    layer = model.model.layers[0].mlp

    def steer(module, args, output):
        if way != "single steps only" or output.shape[1] == 1:
            output.data[:, -1] += strength[0] * torch.linspace(-2, 2, 32)
        return output * 1 if way == "turned up" else None

    def patched(x, forward=layer.forward):
        steer(layer, (), output := forward(x))
        return output

    if way != "patched":
        layer.register_forward_hook(steer)
    unsteered, *_ = compare(model, trust_hooks=True)
    strength[0] = 1.0
    if way == "patched":
        layer.forward = patched
    with torch.inference_mode(way == "inference mode"):
        ours, _, stats = compare(model, speculates=False, trust_hooks=True)
    assert stats.mode == "plain" and not torch.equal(ours, unsteered)


def test_a_cache_that_updates_in_a_way_of_its_own_decodes_plainly():
    class Fading(transformers.DynamicCache):
        def update(self, *args, **kwargs):
            keys, values = super().update(*args, **kwargs)
            return keys, values * (keys.shape[2] < 50)

    *_, stats = compare(build(), make=lambda: {zoo.CACHE: Fading()}, speculates=False, trust_hooks=True)
    assert "Fading updates itself" in stats.reason


def test_a_hook_that_sets_the_weight():
    from torch.nn.utils import prune

    model = build(dtype=torch.float32)
    prune.l1_unstructured(model.lm_head, "weight", amount=0.3)
    with torch.no_grad():
        model.lm_head.weight_orig.neg_()
    assisted = model.generate(**prompt(), max_new_tokens=8, assistant=NGramAssistant())
    assert_same(assisted, model.generate(**prompt(), max_new_tokens=8))


def test_hidden_states_are_not_captured_twice_afterwards():
    model = build(dtype=torch.float32)
    compare(model, output_hidden_states=True)
    assert len(model(**prompt(), output_hidden_states=True).hidden_states) == 3


def test_lora():
    import peft

    base = build(dtype=torch.float32)
    without, *_ = compare(base)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    assert not torch.equal(compare(model)[0], without)
    with model.disable_adapter():
        assert torch.equal(compare(model)[0], without)


def test_prompt_tuning_decodes_plainly():
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    *_, stats = compare(peft.get_peft_model(build(dtype=torch.float32), config).eval(), speculates=False)
    assert "prompt tuning" in stats.reason


def test_layers_offloaded_to_disk(tmp_path):
    build(dtype=torch.float32).save_pretrained(tmp_path / "model")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
    places |= {"model.layers.1": "disk", "lm_head": "disk"}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path / "offload"
    )
    assert model.lm_head.weight.is_meta
    assert compare(model)[2].mode == "tree"


def test_quantised_weights():
    from optimum import quanto

    model = build(dtype=torch.float32)
    quanto.quantize(model, weights=quanto.qint8)
    quanto.freeze(model)
    assert compare(model)[2].mode == "tree"


@pytest.mark.parametrize("way", ["module", "forward", "in place", "layers"])
def test_compiled_models(way):
    torch.compiler.reset()
    model = build(dtype=torch.float32)
    if way == "module":
        model = torch.compile(model, backend="eager")
    elif way == "forward":
        model.forward = torch.compile(model.forward, backend="eager")
    elif way == "in place":
        model.compile(backend="eager")
    else:
        model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    assert compare(model)[2].mode == "tree"


@pytest.mark.parametrize("setting", ["lanes", "torch"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_half_precision_each_token_is_the_top_choice_up_to_rounding(dtype, setting, monkeypatch):
    monkeypatch.setenv("ANPD_KERNELS", setting)
    model, assistant = build(dtype=dtype), NGramAssistant(draft_tokens=8)
    ids = model.generate(**prompt(), max_new_tokens=150, assistant=assistant)
    zoo.assert_speculated(assistant.stats)
    assert assistant.stats.mode == "tree"
    assert torch.equal(model.generate(**prompt(), max_new_tokens=150, assistant=assistant), ids)
    logits = model(ids).logits[0, 23:-1].float()
    gaps = logits.max(-1).values - logits.gather(1, ids[0, 24:, None])[:, 0]
    assert gaps.max() < 32 * torch.finfo(dtype).eps


def test_on_the_lanes_a_drafts_size_does_not_change_the_rounding():
    model, options = build(dtype=torch.bfloat16), {"return_dict_in_generate": True, "output_logits": True}
    runs = [
        model.generate(**prompt(), max_new_tokens=100, **options, assistant=NGramAssistant(draft_tokens=size))
        for size in (0, 5, 31, "auto")
    ]
    assert all(torch.equal(torch.cat(run.logits), torch.cat(runs[0].logits)) for run in runs)


def test_autocast_and_inference_mode():
    model = build(dtype=torch.float32)
    with torch.inference_mode():
        compare(model)
    with torch.autocast("cpu", torch.bfloat16):
        assistant, options = (
            NGramAssistant(draft_tokens=4),
            {"return_dict_in_generate": True, "output_logits": True},
        )
        logits = torch.cat(model.generate(**prompt(), max_new_tokens=99, **options, assistant=assistant).logits)
    zoo.assert_speculated(assistant.stats)
    assert torch.equal(logits, logits.bfloat16().float())
