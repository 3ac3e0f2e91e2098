"""A call that would run a hook or a patch of the user's decodes plainly. The wrappers of libraries still draft."""

import functools
import itertools
import sys
import types

import accelerate
import pytest
import torch
import transformers
import zoo
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations import sdpa_attention
from transformers.models.llama import modeling_llama as llama
from zoo import build, compare, prompt

from anpd import (
    Assistant,
    DraftModelAssistant,
    LayerSkipAssistant,
    NGramAssistant,
    QuantizedAssistant,
)


class Late:
    """Records what it is shown, and steers from its eleventh call on, which is later than any probe looks."""

    def __init__(self):
        self.shapes = []

    def __call__(self, x):
        self.shapes.append(x.shape)
        return x + torch.linspace(-2, 2, x.shape[-1]) * (len(self.shapes) > 10)


def after(function, late):
    return functools.wraps(function)(lambda *args, **kwargs: late(function(*args, **kwargs)))


def a_hook(model, late, patch):
    model.model.norm.register_forward_hook(lambda _, args, output: late(output))


def a_pre_hook(model, late, patch):
    model.lm_head.register_forward_pre_hook(lambda _, args: late(*args))


def a_global_hook(model, late, patch):
    hooks = torch.nn.modules.module._global_forward_hooks
    patch.setitem(hooks, -1, lambda module, _, output: late(output) if module is model.lm_head else None)


def an_instance_patch(model, late, patch):
    model.model.norm.forward = after(model.model.norm.forward, late)


def a_class_patch(model, late, patch):
    patch.setattr(llama.LlamaMLP, "forward", after(llama.LlamaMLP.forward, late))


def a_module(model, late, patch):
    class Steering(torch.nn.Module):
        def forward(self, x):
            return late(x)

    model.model.norm = torch.nn.Sequential(model.model.norm, Steering())


def a_function(model, late, patch):
    patch.setattr(llama, "rotate_half", after(llama.rotate_half, late))


def a_function_in_another_file(model, late, patch):
    patch.setattr(sdpa_attention, "use_gqa_in_sdpa", lambda *_: False)
    patch.setattr(sdpa_attention, "repeat_kv", after(sdpa_attention.repeat_kv, lambda x: late(x).flip(-1)))


def a_tensor_method(model, late, patch):
    patch.setattr(torch.Tensor, "cos", lambda x: late(torch.cos(x)), raising=False)


def a_step_method(model, late, patch):
    def prepare(*args, stock=model.prepare_inputs_for_generation, **kwargs):
        inputs = stock(*args, **kwargs)
        return inputs | {"position_ids": late(inputs["position_ids"]).long().abs() * 2}

    model.prepare_inputs_for_generation = functools.wraps(model.prepare_inputs_for_generation)(prepare)


def a_cache_update(model, late, patch):
    update = transformers.DynamicLayer.update
    patch.setattr(transformers.DynamicLayer, "update", lambda self, k, v, *a, **kw: update(self, k, late(v), *a, **kw))


def a_property(model, late, patch):
    class Attention(llama.LlamaAttention):
        scaling = property(lambda _: float(late(torch.ones(1, 2))[0, 1]))

    model.model.layers[0].self_attn.__class__ = Attention


def an_operator(model, late, patch):
    patch.setattr(torch.Tensor, "__neg__", lambda x: late(torch.neg(x)), raising=False)


def a_patch_beside_a_config_class(model, late, patch):
    model.config.__class__ = type("Config", (transformers.LlamaConfig,), {"__module__": __name__})
    a_class_patch(model, late, patch)


def borrowed_code(model, late, patch):
    patch.setattr(llama, "late", late, raising=False)
    patch.setattr(llama.rotate_half, "__code__", (lambda x: globals()["late"](x.flip(-1))).__code__)


def a_patch_inside_accelerates_wrapper(model, late, patch):
    an_instance_patch(model, late, patch)
    accelerate.hooks.add_hook_to_module(model.model.norm, accelerate.hooks.AlignDevicesHook("cpu"))


def a_hook_for_accelerate(model, late, patch):
    class Hook(accelerate.hooks.ModelHook):
        def post_forward(self, module, output):
            return late(output)

    accelerate.hooks.add_hook_to_module(model.model.norm, Hook())


@pytest.mark.parametrize("install", [
    a_hook, a_pre_hook, a_global_hook, an_instance_patch, a_class_patch, a_module, a_function,
    a_function_in_another_file, a_tensor_method, a_step_method, a_cache_update, a_patch_inside_accelerates_wrapper,
    a_hook_for_accelerate, a_property, an_operator, a_patch_beside_a_config_class, borrowed_code,
])  # fmt: skip
def test_code_that_counts_steps_sees_what_it_does_without_anpd(install, monkeypatch):
    model, late = build(), Late()
    unsteered, _, stats = compare(model)  # A verdict from before the patch must not count.
    assert stats.backend == "replay"
    install(model, late, monkeypatch)
    plain = model.generate(**prompt(), max_new_tokens=48)
    wanted, late.shapes, assistant = late.shapes, [], zoo.oracle(plain[:, 24:])
    zoo.assert_same(model.generate(**prompt(), max_new_tokens=48, assistant=assistant), plain)
    assert late.shapes == wanted and not torch.equal(plain, unsteered)
    assert (assistant.stats.mode, assistant.stats.passes) == ("plain", 48)
    assert "trust_hooks=True" in assistant.stats.reason


def test_a_torch_mode_of_the_users_counts_as_a_hook():
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    with Counting():
        assert "the torch mode Counting" in compare(build(), speculates=False)[2].reason


def test_a_patch_deep_in_a_library_is_proved_even_when_it_is_trusted(monkeypatch):
    model = build()
    before = compare(model)[0]
    monkeypatch.setattr(sdpa_attention, "use_gqa_in_sdpa", lambda *_: False)
    monkeypatch.setattr(sdpa_attention, "repeat_kv", after(sdpa_attention.repeat_kv, lambda x: x.flip(-1)))
    ours, _, stats = compare(model, trust_hooks=True)
    assert stats.backend == "eager" and not torch.equal(ours, before)


def test_a_patch_on_one_layer_of_a_cache_counts():
    def make():
        cache = transformers.DynamicCache(config=zoo.shared().config)
        cache.layers[0].update = lambda k, v, *args, update=cache.layers[0].update, **_: update(k, -v)
        return {zoo.CACHE: cache}

    assert "trust_hooks=True" in compare(zoo.shared(), make=make, speculates=False)[2].reason


def test_an_architecture_from_another_package_drafts(monkeypatch):
    package = from_package("novel", _REMOTE + _ARCHITECTURE, monkeypatch)
    model = zoo.enliven(package.Model(package.Config(**zoo.SIZES)))
    model.model.layers[0].mlp.__class__ = package.MLP
    assert compare(model)[2].mode == "tree"


def test_a_hook_on_the_encoder_leaves_drafts_on():
    model = build("bart")
    model.get_encoder().layers[0].register_forward_hook(lambda *_: None)
    assert compare(model)[2].mode == zoo.ZOO["bart"][0]


def from_package(name, source, monkeypatch):
    """Code as it would be in a package that the tests do not install."""
    monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
    exec(source, vars(module))
    return module


_WRAPPER = """
def wrap(model):
    forward = model.forward
    model.forward = lambda *args, **kwargs: forward(*args, **kwargs)
    model.forward.__wrapped__ = forward
    model.model.norm.register_forward_hook(lambda module, args, output: None)
"""
_ARCHITECTURE = """
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    pass

class Model(LlamaForCausalLM):
    pass
"""
_REMOTE = """
from transformers.models.llama.modeling_llama import LlamaMLP

class MLP(LlamaMLP):
    def forward(self, x):
        return super().forward(x) * 1.5
"""


@pytest.mark.parametrize("library", ["accelerate", "mixed precision", "trl", "remote code", "pruning", "device"])
def test_the_wrappers_of_libraries_still_draft(library, monkeypatch, tmp_path):
    model = build()
    if library == "accelerate":
        model = accelerate.disk_offload(model, tmp_path, execution_device="cpu")
    elif library == "mixed precision":
        model.forward = accelerate.utils.convert_outputs_to_fp32(model.forward)
    elif library == "trl":
        from_package("trl.trainer.utils", _WRAPPER, monkeypatch).wrap(model)
    elif library == "remote code":
        model.model.layers[0].mlp.__class__ = from_package("transformers_modules.x.modeling", _REMOTE, monkeypatch).MLP
    elif library == "pruning":
        from torch.nn.utils import prune

        prune.l1_unstructured(model.lm_head, "weight", amount=0.3)
    with torch.device("cpu") if library == "device" else torch.no_grad():
        assert compare(model)[2].mode == "tree"


@pytest.mark.parametrize("trust_hooks", [False, True])
def test_a_wrapped_forward_makes_no_more_passes_than_plain_in_a_short_sampled_batch(trust_hooks):
    model, passes, assistant = build(), itertools.count(), NGramAssistant(trust_hooks=trust_hooks)
    model.forward = after(model.forward, lambda output: (next(passes), output)[1])
    zoo.check(model, assistant, speculates=False, do_sample=True, num_return_sequences=4, max_new_tokens=15)
    assert next(passes) == 2 * 15 and assistant.stats.mode == "plain"
    assert ("does not repay a probe" if trust_hooks else "trust_hooks=True") in assistant.stats.reason


@pytest.mark.parametrize("make", [
    NGramAssistant, QuantizedAssistant, LayerSkipAssistant, functools.partial(Assistant, object),
    lambda **settings: DraftModelAssistant(zoo.shared(), **settings),
])  # fmt: skip
def test_every_assistant_takes_the_setting(make):
    assert (make().trust_hooks, make(trust_hooks=True).trust_hooks) == (False, True)
    with pytest.raises(TypeError, match="Give True or False"):
        make(trust_hooks="no")
