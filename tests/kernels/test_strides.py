"""Weights of any strides run on our kernels, and what is left to torch is named if its bits may vary."""

import pytest
import torch
import zoo

from anpd import NGramAssistant
from anpd.kernels.launch import KINDS
from anpd.kernels.linear import SILU, Dense
from anpd.kernels.selection import Kernels
from anpd.kernels.transposed import Transposed
from anpd.model.replay import lowering

LAYOUTS = {
    "every other row": lambda x: x.repeat_interleave(2, 0)[::2],
    "every other column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "transposed": lambda x: x.mT.contiguous().mT if x.dim() > 1 else x,
    "transposed, with gaps": lambda x: x.mT.repeat_interleave(2, -2)[..., ::2, :].mT if x.dim() > 1 else x,
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("dtype", list(KINDS), ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_product_has_the_same_bits_for_any_strides(dtype, layout):
    torch.manual_seed(0)
    x, other = torch.randn(9, 72).to(dtype), Dense(torch.randn(43, 72).to(dtype))
    matrix, bias = LAYOUTS[layout](torch.randn(43, 72).to(dtype)), LAYOUTS[layout](torch.randn(43).to(dtype))
    strided, packed = Dense(matrix), Dense(matrix.contiguous())
    assert torch.equal(strided.linear(x, bias), packed.linear(x, bias.contiguous()))
    assert torch.equal(other.gated(x, strided, SILU), other.gated(x, packed, SILU))
    if matrix.stride(0) == 1:
        wanted = Transposed(matrix.T.contiguous()).linear(x, bias)
        assert torch.equal(Transposed(matrix.T).linear(x, LAYOUTS["every other row"](bias)), wanted)


def stats_of_equal_bits(model):
    options = zoo.prompt() | {"max_new_tokens": 20, "return_dict_in_generate": True, "output_logits": True}
    wanted = model.generate(**options, assistant=NGramAssistant(draft_tokens=0))
    found = model.generate(**options, assistant=(assistant := zoo.oracle(wanted.sequences[:, 24:])))
    zoo.assert_same(found, wanted, tolerance=0)
    plain = model(wanted.sequences[:, :-1]).logits[0, 23:].float()
    assert ((torch.cat(found.logits) - plain).norm(dim=1) / plain.norm(dim=1)).median() < 0.1
    zoo.assert_speculated(assistant.stats)
    zoo.assert_backend(model, assistant.stats)
    return assistant.stats


@pytest.mark.parametrize(("name", "layout"), [
    *(("qwen2", layout) for layout in LAYOUTS), ("gpt2", "every other row"), ("gpt2", "every other column"),
    ("gpt_oss", "every other row"), ("gpt_oss", "every other column"), ("lfm2", "every other row"),
])  # fmt: skip
def test_strided_weights_give_the_same_bits_whatever_the_drafts(name, layout):
    if zoo.ZOO[name][0] != "tree":
        pytest.skip("with this transformers the model takes no trees")
    model = zoo.build(name, torch.bfloat16, **{"conv_bias": True} if name == "lfm2" else {})
    model.generate(**zoo.prompt(), max_new_tokens=4, assistant=NGramAssistant())  # Its verdicts must not be reused.
    for key, weight in model.named_parameters():
        if layout != "expanded" or "up_proj" in key or weight.dim() == 1:
            weight.data = LAYOUTS[layout](weight.data + 0.1 * torch.randn_like(weight) * (weight.dim() == 1))
    causes = stats_of_equal_bits(model).slowed_by
    assert ["collect them in every pass" in cause for cause in causes] == [True] * (layout == "every other column")


def test_a_norm_that_takes_a_power_of_minus_one_half_is_lowered():
    x, out = torch.rand(3, 5) + 0.1, torch.empty(3, 5)
    assert lowering.lower(Kernels(x.device, x.dtype), "pow", [out], (x, -0.5), {})
    torch.testing.assert_close(out, x**-0.5)


def test_an_operation_whose_bits_may_vary_is_named():
    stats = zoo.compare_on_kernels(zoo.build("llama", hidden_act="mish"))[2]
    assert stats.slowed_by == ("torch runs mish, so the logits' bits may depend on the drafts",)
