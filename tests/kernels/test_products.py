"""Every form of the product, on any processor."""

import math

import forms
import pytest
import torch
import torch.nn.functional as F
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st

from anpd import NGramAssistant
from anpd.kernels import extensions, launch, linear, product, selection, simd
from anpd.kernels.linear import Dense

LOGITS = {"return_dict_in_generate": True, "output_logits": True}
widths = st.integers(1, 70) | st.sampled_from([96, 255, 256, 257, 1120, 2100])


def draw(seed, dtype, *shapes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def assert_rounds_like(ours, exact, roundings=2):
    tolerance = max(roundings * torch.finfo(ours.dtype).eps, 1e-5)
    torch.testing.assert_close(ours.double(), exact, rtol=tolerance, atol=tolerance)


@forms.EVERY
def test_a_form_passes_the_checks(form, dtype, monkeypatch):
    forms.use(monkeypatch, form, dtype)
    assert all(selection.agrees(name, dtype) for name in ("linear", "int8", "experts"))


@forms.EVERY
@settings(max_examples=40)
@given(st.integers(1, 70) | st.integers(120, 300), widths, st.integers(1, 100), st.integers(1, 9), st.data())
def test_a_form_agrees_with_torch_and_gives_a_token_the_bits_that_it_has_alone(
    form, dtype, monkeypatch, threads, tokens, width, outputs, count, data
):
    forms.use(monkeypatch, form, dtype)
    x, gate, up, bias = draw(tokens, dtype, (tokens, width), (outputs, width), (outputs, width), (outputs,))
    x, token = x / math.sqrt(width), data.draw(st.integers(0, tokens - 1))
    threads(1)
    alone = Dense(gate).linear(x[token], bias), Dense(gate).gated(x[token], Dense(up), linear.SILU)
    threads(count)
    plain, gated = Dense(gate).linear(x, bias), Dense(gate).gated(x, Dense(up), linear.SILU)
    assert torch.equal(plain[token], alone[0]) and torch.equal(gated[token], alone[1])
    assert_rounds_like(plain, F.linear(x.double(), gate.double(), bias.double()))
    assert_rounds_like(gated, linear.gated_reference(x.double(), gate.double(), up.double(), linear.SILU), 4)


@forms.EVERY
@pytest.mark.parametrize("tokens", [5, 100, 333])
def test_a_form_reads_nothing_beside_its_operands_and_no_stale_scratch(form, dtype, tokens, monkeypatch):
    """With rows this long, 100 tokens take two rounds, and 333 are packed for several pieces."""
    forms.use(monkeypatch, form, dtype)
    x, weight = draw(0, dtype, (tokens, 4099), (37, 4099))
    wanted, framed = Dense(weight / 64).linear(x), torch.full((80, 4200), math.nan, dtype=dtype)
    framed[1:38, 3:4102] = weight / 64
    launch.local.scratch[0][:] = 255  # These bytes are NaN in every dtype.
    assert torch.equal(Dense(framed[1:38, 3:4102]).linear(x), wanted)
    assert_rounds_like(wanted, F.linear(x.double(), weight.double() / 64))


@forms.EVERY
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_long_prefill_has_the_bits_of_single_steps_and_of_trees(form, dtype, name, monkeypatch):
    forms.use(monkeypatch, form, dtype)
    model, options = zoo.build(name, dtype), zoo.prompt((110,)) | LOGITS | {"max_new_tokens": 30}
    monkeypatch.setitem(extensions.ADVERTISED, extensions.AMX, form == "AMX")
    if simd.ARM and dtype is torch.float32:  # There torch takes a long prefill by default.
        monkeypatch.setenv("ANPD_KERNELS", "lanes")
    steps = model.generate(**options, assistant=NGramAssistant(draft_tokens=0))
    assistant = zoo.oracle(steps.sequences[:, 110:], draft_tokens=40)
    zoo.assert_same(model.generate(**options, assistant=assistant), steps, tolerance=0)
    zoo.assert_speculated(assistant.stats)
    zoo.assert_backend(model, assistant.stats)
    read = model.generate(steps.sequences[:, :-1], **LOGITS, max_new_tokens=1, assistant=NGramAssistant())
    assert torch.equal(read.logits[0], steps.logits[-1])


def test_each_dtype_gets_the_form_that_suits_the_processor(monkeypatch):
    def chosen():
        return [product.form_for(dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)]

    monkeypatch.setitem(extensions.faults, extensions.AMX, None)
    assert chosen() == [product.LANE, product.DOT, product.AMX]
    monkeypatch.setitem(extensions.faults, extensions.AMX, "it is switched off")
    for has_dots, form in ((True, product.LANE), (False, product.DOT)):
        monkeypatch.setattr(product, "has_bfloat16_dots", lambda has_dots=has_dots: has_dots)
        assert chosen() == [product.LANE, product.DOT, form]
