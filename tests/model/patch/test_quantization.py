"""A model that quantises its activations decodes plainly, whichever library made it. Weight-only models draft."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn
from transformers.integrations.bitnet import AutoBitLinear
from transformers.integrations.finegrained_fp8 import FP8Linear

from anpd import NGramAssistant
from anpd.kernels.selection import Kernels
from anpd.model.patch.site import Context

ROUNDINGS = {
    "per token": lambda x: (x / (step := x.abs().amax(-1, keepdim=True) / 127 + 1e-9)).round() * step,
    "static": lambda x: (x * 20).clamp(-127, 127).to(torch.int8).to(x.dtype) / 20,
    "float8": lambda x: x.to(torch.float8_e4m3fn).to(x.dtype),
    "16 bits": lambda x: (x * 512).to(torch.int16).to(x.dtype) / 512,
}


class Packed(nn.Module):
    """Stands for the layer of a library that we have never heard of. It rounds its weights in every pass."""

    def __init__(self, layer, before=None, is_compiled_code=False):
        super().__init__()
        self.in_features, self.weight, self.weight_scale = layer.in_features, layer.weight, 0.01
        self.before, self.is_compiled_code, self.first_input = before, is_compiled_code, None

    def forward(self, x):
        self.first_input = x.shape if self.first_input is None else self.first_input
        if self.before and self.is_compiled_code:
            with torch._C._DisableTorchDispatch():
                x = self.before(x)
        elif self.before:
            x = self.before(x)
        return F.linear(x, (self.weight.to(x) / self.weight_scale).round() * self.weight_scale)


def with_last_layer(replace, dtype=torch.float32):
    """Only the model's very last MLP is changed, so the layers that are like it must not answer for it."""
    model = zoo.build(dtype=dtype, intermediate_size=256)
    mlp = model.model.layers[-1].mlp
    mlp.down_proj = replace(mlp.down_proj)
    return model


def assert_decodes_plainly(model, trust_hooks=False):
    ours, plain, stats = zoo.compare(
        model,
        trust_hooks=trust_hooks,
        speculates=False,
        max_new_tokens=12,
        return_dict_in_generate=True,
        output_logits=True,
    )
    zoo.assert_same(ours, plain, tolerance=0)
    assert stats.mode == "plain" and "quantises its activations" in stats.reason


def is_recognised(module, dtype=torch.float32):
    return Context(zoo.build(), Kernels(torch.device("cpu"), dtype)).rounds_activations(module)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_an_unknown_layer_that_rounds_its_input_is_recognised(rounding):
    model = with_last_layer(lambda layer: Packed(layer, ROUNDINGS[rounding]), torch.bfloat16)
    model.model.layers[0].mlp.down_proj = Packed(model.model.layers[0].mlp.down_proj)
    assert_decodes_plainly(model, trust_hooks=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rounding", ["per token", "static", "float8", None])
def test_rounding_that_torch_cannot_see_is_told_from_half_precision(rounding, dtype):
    before = ROUNDINGS.get(rounding, lambda x: x.bfloat16().to(x.dtype))
    assert is_recognised(Packed(nn.Linear(512, 32), before, is_compiled_code=True), dtype) == (rounding is not None)


def test_an_unknown_layer_that_rounds_only_its_weights_drafts_and_first_sees_the_prompt():
    model = with_last_layer(Packed)
    model.generate(**zoo.prompt(), max_new_tokens=1, assistant=NGramAssistant(draft_tokens=7, trust_hooks=True))
    assert model.model.layers[-1].mlp.down_proj.first_input == (1, 24, 256)
    stats = zoo.compare(model, trust_hooks=True)[2]
    assert (stats.mode, stats.backend) == ("tree", "eager")


@pytest.mark.parametrize("where", ["mlp.up_proj", "self_attn"], ids=["inputs", "keys and values"])
def test_a_scheme_as_compressed_tensors_sets_it_is_read_in_every_call(where):
    model = zoo.build()
    module = model.model.layers[1].get_submodule(where)
    module.quantization_scheme = SimpleNamespace(weights=8, input_activations=None, output_activations=None)
    zoo.compare_on_kernels(model)
    module.quantization_scheme.input_activations = SimpleNamespace(num_bits=8)
    assert_decodes_plainly(model)
    module.quantization_enabled = False
    zoo.compare_on_kernels(model)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchs_dynamic_quantisation_is_recognised():
    assert_decodes_plainly(torch.ao.quantization.quantize_dynamic(zoo.build(), {"model.layers.1.mlp.up_proj"}))


def test_transformers_own_layers_are_recognised():
    assert is_recognised(AutoBitLinear(32, 32, online_quant=True))
    assert is_recognised(FP8Linear(128, 128))  # It cannot run without a GPU.


@pytest.mark.parametrize(("quantizer", "is_on"), [
    (None, False), (nn.Identity(), False), (SimpleNamespace(is_enabled=False), False), (nn.Module(), True),
])  # fmt: skip
def test_an_input_quantizer_counts_only_if_it_is_on(quantizer, is_on):
    layer = nn.Linear(32, 32)
    layer.input_quantizer = quantizer
    assert is_recognised(layer) == is_on
