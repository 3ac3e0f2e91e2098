"""Low-bit products in every format, and rounding a matrix."""

import math

import gguf
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from anpd.kernels import extensions, launch, linear, simd
from anpd.kernels.checks import random_rows
from anpd.kernels.lowbit import formats, matrix
from anpd.kernels.lowbit.rounding import LARGEST, rounded

EVERY = pytest.mark.parametrize("format", formats.FORMATS.values(), ids=formats.FORMATS)
dtypes, tokens = st.sampled_from(list(launch.KINDS)), st.integers(1, 20) | st.integers(120, 300)


def draw(seed, dtype, *shapes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def weights_of(format, rows):
    """Our weights for a file's rows, and their numbers by the `gguf` package or by plain numpy."""
    exact = torch.from_numpy(formats.reference(format, rows)).double()
    weights = matrix.LowBit(format, matrix.allocate(format, exact.shape), tuple(exact.shape))
    matrix.interleave(format, rows, weights.data)
    return weights, exact


def on_the_grid(x):
    """Activations that rounding leaves as they are."""
    levels = (x.double() * 40).round().clamp(-127, 127)
    levels[:, ::32] = 127
    return (levels / 64).to(x.dtype)


@EVERY
def test_a_row_is_exactly_the_files(format):
    weights, exact = weights_of(format, random_rows(format, 37, 3))
    ids = torch.tensor([[36, 0], [17, 17]])
    assert torch.equal(weights.rows(ids, torch.float32).double(), exact[ids])
    assert torch.equal(weights.dequantized().double(), exact)
    assert weights.rows(torch.tensor([-1, 37]), torch.float32).isnan().all()


@EVERY
@settings(max_examples=12)
@given(dtypes, tokens, st.integers(1, 9), st.integers(1, 100), st.integers(1, 5), st.data())
def test_a_product_is_exact_and_gives_a_token_the_bits_that_it_has_alone(
    format, threads, dtype, tokens, blocks, outputs, count, data
):
    (gate, exact), (up, exact_up) = (weights_of(format, random_rows(format, outputs, blocks, seed)) for seed in (0, 1))
    x, bias = draw(tokens, dtype, (tokens, exact.shape[1]), (outputs,))
    token, even = data.draw(st.integers(0, tokens - 1)), on_the_grid(x)
    threads(1)
    alone = gate.linear(x[token], bias), gate.gated(x[token], up, linear.SILU)
    threads(count)
    assert torch.equal(gate.linear(x, bias)[token], alone[0])
    assert torch.equal(gate.gated(x, up, linear.SILU)[token], alone[1])
    for ours, theirs in (
        (gate.linear(even, bias), F.linear(even.double(), exact, bias.double())),
        (gate.gated(even, up, linear.SILU), linear.gated_reference(even.double(), exact, exact_up, linear.SILU)),
    ):
        assert (ours - theirs).abs().max() <= max(4 * torch.finfo(dtype).eps, 1e-4) * max(1, theirs.abs().max())


@EVERY
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
def test_no_integer_sum_overflows_at_the_extremes(format, fill, monkeypatch):
    """`sdot` takes signed levels, and AVX2 adds in 16 bits. Rows of equal numbers give the largest sums."""
    rows = random_rows(format, 5, 2)
    for name in {"low", "high", "factors", "high_factors"}.intersection(format.fields.names):
        rows.view(format.fields)[name] = fill * 0x01010101 % 256 ** format.fields[name].base.itemsize
    (weights, exact), faults = weights_of(format, rows), ["it is switched off"]
    x = torch.ones(2, exact.shape[1]) * torch.tensor([[1], [-1]])
    if format.name in ("Q4_0", "Q6_K", "Q8_0") and (extensions.usable(extensions.SDOT) or not simd.HAS_SDOT):
        faults.append(None)  # Without the instruction, this runs its generic twin.
    for fault in faults:
        monkeypatch.setitem(extensions.faults, extensions.SDOT, fault)
        assert (weights.linear(x) - x.double() @ exact.T).abs().max() <= 1e-5 * max(1, exact.abs().sum(1).max())


def test_scales_that_are_subnormal_in_float16_keep_their_value():
    format = formats.FORMATS["Q4_0"]
    rows = random_rows(format, 4, 1)
    rows.view(format.fields)["scale"] = np.array([0, 1, 0x83FF, 0x7BFF]).reshape(4, 1, 1)
    weights, exact = weights_of(format, rows)
    assert torch.equal(weights.rows(torch.arange(4), torch.float32).double(), exact)


@settings(max_examples=40)
@given(dtypes, st.sampled_from(formats.BITS), st.integers(1, 20), st.integers(1, 300), st.integers(1, 70))
def test_a_rounded_matrix_of_any_shape_agrees_with_torch(dtype, bits, tokens, width, outputs):
    x, dense, bias, sizes = draw(width, dtype, (tokens, width), (outputs, width), (outputs,), (width,))
    weights = rounded(dense / math.sqrt(width), bits, 1 + sizes.abs())
    exact = weights.dequantized().double()
    assert (exact * math.sqrt(width) - dense).abs().max() <= dense.abs().max() * (5 / 2**bits + 0.01)
    theirs = F.linear(x.double(), exact, bias.double())
    assert (weights.linear(x, bias) - theirs).abs().max() <= 0.05 * max(1, theirs.abs().max())


@pytest.mark.parametrize("size", [1e-4, 1, LARGEST / 5])
def test_rounding_errs_less_than_q4_0_and_takes_zeros(size):
    dense = draw(0, torch.float32, (64, 256))[0] * size
    dense[0] = 0
    kind = gguf.GGMLQuantizationType.Q4_0
    ours, theirs = rounded(dense, 4).dequantized(), gguf.dequantize(gguf.quantize(dense.numpy(), kind), kind)
    assert (ours - dense).norm() < 0.9 * (torch.from_numpy(theirs) - dense).norm()
    assert not ours[0].any()
