"""Hooks and adapters that ask which module they were given, or count positions from the end of a pass."""

import pytest
import torch
import zoo
from zoo import build, compare, prompt

from anpd import NGramAssistant

PUSH = torch.linspace(-2, 2, 32)
BATCHES = pytest.mark.parametrize("lengths", [(24,), (24, 19, 21)], ids=["one", "batch"])


@BATCHES
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_global_hook_is_shown_the_users_own_module(when, lengths):
    model = build(dtype=torch.float32)
    target, hooks = model.model.layers[0].mlp, torch.nn.modules.module
    unsteered, *_ = compare(model, prompt(lengths), trust_hooks=True)
    if when == "before":
        handle = hooks.register_module_forward_pre_hook(lambda m, args: (args[0] + PUSH,) if m is target else None)
    else:
        handle = hooks.register_module_forward_hook(lambda m, _, out: out + PUSH if m is target else None)
    with handle:
        ours, _, stats = compare(model, prompt(lengths), trust_hooks=True)
    assert not torch.equal(ours, unsteered) and any("global forward hook" in cause for cause in stats.slowed_by)


@pytest.mark.parametrize("way", ["hook", "patch"])
@pytest.mark.parametrize("last", [1, 1000])
def test_an_offloaded_model_that_is_steered_after_a_first_call(way, last, tmp_path):
    import accelerate

    model = accelerate.disk_offload(build(dtype=torch.float32), tmp_path, execution_device="cpu")
    unsteered, *_ = compare(model, trust_hooks=True)
    layer = model.model.layers[0].mlp

    def steer(output):
        output[:, -last:] += PUSH
        return output

    if way == "hook":
        layer.register_forward_hook(lambda _, args, output: steer(output))
    else:
        layer.forward = lambda x, forward=layer.forward: steer(forward(x))
    ours, _, stats = compare(model, speculates=last > 1, trust_hooks=True)
    assert not torch.equal(ours, unsteered) and (stats.mode == "plain") == (last == 1)


@pytest.mark.parametrize("positions", [slice(-11, None), slice(11)], ids=["last", "first"])
def test_a_hook_that_reaches_further_than_a_short_probe(positions):
    model = build(dtype=torch.float32)

    def steer(module, args, output):
        output[:, positions] += PUSH

    model.model.layers[0].mlp.register_forward_hook(steer)
    plain = model.generate(**prompt(), max_new_tokens=60)
    assistant = NGramAssistant(draft_tokens=30, prediction=plain[0, 24:], trust_hooks=True)
    zoo.assert_same(model.generate(**prompt(), max_new_tokens=60, assistant=assistant), plain)
    assert assistant.stats.mode == "plain" and "other logits" in assistant.stats.reason


@BATCHES
@pytest.mark.parametrize("after", [0, 3, 10])
def test_activated_lora_drafts(after, lengths):
    import peft

    settings = {"target_modules": ["v_proj", "down_proj"], "init_lora_weights": False, "lora_alpha": 16}
    config = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[61, 62], **settings)
    model, inputs = peft.get_peft_model(build(dtype=torch.float32), config).eval(), prompt(lengths)
    for row in range(min(len(lengths), 2)):  # A third row never invokes it.
        inputs["input_ids"][row, 22 - after - row : 24 - after - row] = torch.tensor([61, 62])
    ours, _, stats = compare(model, inputs)
    with model.disable_adapter():
        assert stats.mode == "tree" and not torch.equal(compare(model, inputs)[0][0], ours[0])
