import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from anpd.kernels import attention, choice, linear, rowwise, simd, slots
from anpd.kernels.launch import KINDS

dtypes = st.sampled_from(list(KINDS))
threads = st.integers(1, 5)
seeds = st.integers(0, 2**16)


@pytest.fixture(autouse=True)
def _restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def draw(seed, dtype, *shapes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def assert_rounds_like(ours, exact, roundings=2):
    tolerance = max(roundings * torch.finfo(ours.dtype).eps, 1e-5)
    torch.testing.assert_close(ours.double(), exact.double(), rtol=tolerance, atol=tolerance)


widths = st.integers(1, 70) | st.sampled_from([32, 96, 255, 256, 257, 600, 1024, 1120])


@given(dtypes, st.integers(1, 140), widths, st.integers(1, 200), st.booleans(), threads, seeds)
def test_linear_agrees_with_torch(dtype, tokens, width, outputs, biased, count, seed):
    torch.set_num_threads(count)
    x, weight, bias = draw(seed, dtype, (1, tokens, width), (outputs, width), (outputs,))
    weight /= math.sqrt(width)
    exact = F.linear(x.double(), weight.double(), bias.double() if biased else None)
    assert_rounds_like(linear.linear(x, weight, bias if biased else None), exact)


@given(dtypes, st.integers(1, 70), widths, st.integers(1, 200), threads, seeds)
def test_gated_product_agrees_with_torch(dtype, tokens, width, outputs, count, seed):
    torch.set_num_threads(count)
    x, gate, up = draw(seed, dtype, (tokens, width), (outputs, width), (outputs, width))
    x /= math.sqrt(width)
    exact = linear.gated_reference(x.double(), gate.double(), up.double())
    assert_rounds_like(linear.gated(x, gate, up), exact, roundings=4)


@given(dtypes, st.integers(2, 70), widths, threads, seeds)
def test_a_tokens_product_does_not_depend_on_the_pass(dtype, tokens, width, count, seed):
    x, weight = draw(seed, dtype, (tokens, width), (150, width))
    alone = linear.linear(x[-1:], weight)
    torch.set_num_threads(count)
    assert torch.equal(linear.linear(x, weight)[-1:], alone)


def test_operands_that_cannot_be_read_are_declined():
    class Quantised(torch.Tensor):
        pass

    x, weight = torch.ones(3, 8), torch.ones(4, 8)
    assert linear.linear(x, weight).tolist() == [[8.0] * 4] * 3
    for bad in (
        weight.double(), weight.bfloat16(), torch.ones(8, 4).T, torch.ones(4, 7), weight.to("meta"),
        weight.as_subclass(Quantised), torch.ones(8), weight.to_sparse(),
    ):  # fmt: skip
        assert linear.linear(x, bad) is None
        assert linear.gated(x, weight, bad) is None
    assert linear.linear(x, weight, torch.ones(3)) is None
    assert rowwise.rms_norm(x, torch.ones(7), 1e-6) is None
    q = torch.ones(1, 2, 3, 8)
    assert rowwise.rotate(q, torch.ones(1, 2, 8), torch.ones(1, 2, 8)) is None
    assert attention.attention(q, q[:, :, :2], q, None, 1.0, False) is None
    assert attention.attention(q, q, q, torch.zeros(1, 1, 3, 2), 1.0, False) is None


def test_threads_may_launch_at_once():
    xs, (weight,) = draw(0, torch.float32, *[(9, 300)] * 40), draw(1, torch.float32, (500, 300))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: linear.linear(x, weight), xs))
    assert all(torch.equal(result, linear.linear(x, weight)) for x, result in zip(xs, results))


@given(
    dtypes, st.integers(1, 2), st.integers(1, 3), st.integers(1, 4), st.integers(1, 30), st.integers(0, 110),
    st.integers(1, 70), st.integers(1, 70), st.sampled_from(["none", "causal", "bool", "added", "per head"]),
    threads, seeds,
)  # fmt: skip
def test_attention_agrees_with_torch(dtype, batch, kv, groups, tokens, past, size, v_size, kind, count, seed):
    torch.set_num_threads(count)
    length = tokens + past
    q, k, value, noise = draw(
        seed, dtype, (batch, tokens, kv * groups, size), (batch, kv, length + 3, size),
        (batch, kv, length, v_size), (batch, kv * groups, tokens, length),
    )  # fmt: skip
    q, k, scale = q.transpose(1, 2), k[:, :, :length], size**-0.5
    hidden = noise[:, :1] > 1
    hidden[..., -1] = False
    added = torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, torch.finfo(dtype).min)
    mask = {"bool": ~hidden, "added": added, "per head": noise}.get(kind)
    exact_mask = mask.double() if kind in ("added", "per head") else mask
    exact = attention.reference(q.double(), k.double(), value.double(), exact_mask, scale, kind == "causal")
    assert_rounds_like(attention.attention(q, k, value, mask, scale, kind == "causal"), exact)
    if kind in ("bool", "added"):
        torch.testing.assert_close(attention.folded(q.double(), k.double(), value.double(), exact_mask, scale), exact)


def test_a_query_that_sees_nothing_gets_zeros():
    (q,) = draw(0, torch.float32, (1, 1, 2, 8))
    mask = torch.tensor([[[[False, False], [False, True]]]])
    out = attention.attention(q, q, q, mask, 1.0, False)
    assert out[0, :, 0].tolist() == [[0.0] * 8, q[0, 0, 1].tolist()]


@given(dtypes, st.integers(1, 70), widths, threads, seeds)
def test_rms_norm_agrees_with_torch(dtype, tokens, width, count, seed):
    torch.set_num_threads(count)
    x, weight = draw(seed, dtype, (tokens, width), (width,))
    assert_rounds_like(rowwise.rms_norm(x, weight, 1e-5), rowwise.rms_norm_reference(x, weight, 1e-5))


@given(dtypes, st.integers(1, 3), st.booleans(), st.integers(1, 90), st.integers(1, 40), threads, seeds)
def test_rotation_equals_torchs(dtype, batch, shared, tokens, half, count, seed):
    torch.set_num_threads(count)
    angles = (1 if shared else batch, tokens, 2 * half)
    x, cos, sin = draw(seed, dtype, (batch, tokens, 5, 2 * half), angles, angles)
    x = x.transpose(1, 2)
    assert torch.equal(rowwise.rotate(x, cos, sin), rowwise.rotate_reference(x, cos, sin))


@given(dtypes, st.integers(1, 9), st.integers(8, 5000), st.integers(1, 8), st.floats(0.3, 2), threads, seeds)
def test_top_leads_with_argmax_even_among_ties(dtype, rows, width, wanted, temperature, count, seed):
    torch.set_num_threads(count)
    logits = (2 * draw(seed, dtype, (rows, width))[0]).round()
    chances = (logits.double() / temperature).softmax(-1)
    for top in (rowwise.top, rowwise.top_reference):
        ids, found = top(logits, wanted, temperature)
        assert torch.equal(ids[:, 0], logits.argmax(-1))
        assert torch.equal(logits.gather(1, ids), logits.topk(wanted).values)
        assert all(len(set(row)) == wanted for row in ids.tolist())
        torch.testing.assert_close(found.double(), chances.gather(1, ids), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("odd", [math.nan, math.inf])
@pytest.mark.parametrize("place", [3, 99])
def test_top_leaves_broken_logits_to_torch(odd, place):
    logits = torch.zeros(2, 100)
    logits[1, place] = odd
    assert rowwise.top(logits, 4, 1.0) is None
    assert rowwise.top_reference(logits, 4, 1.0)[0][:, 0].tolist() == [0, place]


@given(st.lists(st.integers(6, 19), unique=True, min_size=1), seeds)
def test_moves_equal_torchs(sources, seed):
    moves = [(row, source, 5 + i) for row in (0, 2) for i, source in enumerate(sorted(sources))]
    ours = list(zip(draw(seed, torch.bfloat16, (3, 2, 20, 4), (3, 1, 17, 7)), (0, 3)))
    theirs = [(buffer.clone(), offset) for buffer, offset in ours]
    slots.Mover(ours)(moves)
    for (moved, _), (buffer, offset) in zip(ours, theirs):
        slots.move_reference(buffer, offset, torch.tensor(moves).T)
        assert torch.equal(moved, buffer)
    with pytest.raises(IndexError):
        slots.Mover(ours)([(0, 20, 5)])


@pytest.mark.parametrize(("setting", "wins", "chosen"), [
    ("auto", True, True), ("auto", False, False), ("lanes", False, True), ("torch", True, False),
])  # fmt: skip
def test_the_setting_outranks_the_timing_and_a_choice_stays(monkeypatch, setting, wins, chosen):
    monkeypatch.setenv("ANPD_KERNELS", setting)
    monkeypatch.setattr(choice, "_choices", {})
    for outcome in (wins, not wins):
        monkeypatch.setattr(choice, "_wins", lambda *_, outcome=outcome: outcome)
        assert choice.Chooser(torch.device("cpu"), torch.float32).linear(torch.ones(8, 8), False) is chosen


@pytest.mark.skipif(not simd.HAS_FLOAT16 or simd.LANES == 4, reason="needs an x86 processor with AVX2")
@pytest.mark.skipif("ANPD_TEST_LANES" in os.environ, reason="this is the inner run")
@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_every_vector_width(lanes, tmp_path):
    """LLVM splits or narrows generic vectors, so AVX2 can run the code meant for NEON and AVX-512."""
    if lanes == simd.LANES:
        pytest.skip("this width is the one that the other tests run")
    source = simd.__file__
    script = f"""
import importlib.machinery as m, re, sys, pytest
load = m.SourceFileLoader.get_code
def get_code(self, name):
    if self.path != {source!r}:
        return load(self, name)
    text = re.sub(r"(?m)^LANES = .*", "LANES = {lanes}", self.get_source(name))
    return compile(re.sub(r"(?m)^REGISTERS = .*", "REGISTERS = {16 if lanes == 8 else 32}", text), self.path, "exec")
m.SourceFileLoader.get_code = get_code
from anpd.kernels.simd import LANES
assert LANES == {lanes}
sys.exit(pytest.main(["-qx", "-p", "no:cacheprovider", {__file__!r}]))
"""
    settings = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    env = {**os.environ, **settings, "NUMBA_CACHE_DIR": str(tmp_path), "ANPD_TEST_LANES": str(lanes)}
    # -P keeps a checkout in the working folder from hiding the installed package.
    result = subprocess.run([sys.executable, "-P", "-c", script], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_long_prefill_tells_whether_narrow_passes_will_be_on_the_lanes(monkeypatch):
    monkeypatch.setenv("ANPD_KERNELS", "lanes")
    chooser = choice.Chooser(torch.device("cpu"), torch.float32)
    assert chooser.linear(torch.ones(8, 8), wide=True) and chooser.on_lanes
