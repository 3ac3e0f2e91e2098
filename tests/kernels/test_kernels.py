import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from anpd.kernels import attention, experts, int8, launch, linear, pointwise, rowwise, selection, slots
from anpd.kernels.launch import KINDS
from anpd.kernels.linear import Dense, Int8
from anpd.kernels.transposed import Transposed

dtypes = st.sampled_from(list(KINDS))
thread_counts = st.integers(1, 5)
activations = st.sampled_from(list(linear.ACTIVATIONS))
seeds = st.integers(0, 2**16)


def draw(seed, dtype, *shapes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def assert_rounds_like(ours, exact, roundings=2):
    tolerance = max(roundings * torch.finfo(ours.dtype).eps, 1e-5)
    torch.testing.assert_close(ours.double(), exact.double(), rtol=tolerance, atol=tolerance)


widths = st.integers(1, 70) | st.sampled_from([32, 96, 255, 256, 257, 600, 1024, 1120])


@given(dtypes, st.integers(1, 140), widths, st.integers(1, 200), st.booleans(), thread_counts, seeds)
def test_linear_agrees_with_torch(dtype, tokens, width, outputs, biased, count, seed):
    torch.set_num_threads(count)
    x, weight, bias = draw(seed, dtype, (1, tokens, width), (outputs, width), (outputs,))
    weight /= math.sqrt(width)
    exact = F.linear(x.double(), weight.double(), bias.double() if biased else None)
    assert_rounds_like(Dense(weight).linear(x, bias if biased else None), exact)


@given(dtypes, st.integers(1, 70), widths, st.integers(1, 200), activations, thread_counts, seeds)
def test_gated_product_agrees_with_torch(dtype, tokens, width, outputs, activation, count, seed):
    torch.set_num_threads(count)
    x, gate, up = draw(seed, dtype, (tokens, width), (outputs, width), (outputs, width))
    x /= math.sqrt(width)
    exact = linear.gated_reference(x.double(), gate.double(), up.double(), activation)
    assert_rounds_like(Dense(gate).gated(x, Dense(up), activation), exact, roundings=4)


@given(dtypes, st.integers(2, 70), widths, thread_counts, seeds)
def test_a_tokens_product_does_not_depend_on_the_pass(dtype, tokens, width, count, seed):
    x, weight = draw(seed, dtype, (tokens, width), (150, width))
    alone = Dense(weight).linear(x[-1:])
    torch.set_num_threads(count)
    assert torch.equal(Dense(weight).linear(x)[-1:], alone)


@given(dtypes, st.integers(2, 300), st.integers(1, 150), st.integers(1, 150), thread_counts, seeds)
def test_a_transposed_product_agrees_with_torch_and_does_not_depend_on_the_pass(
    dtype, tokens, width, outputs, count, seed
):
    x, matrix, bias = draw(seed, dtype, (tokens, width), (width, outputs), (outputs,))
    weights = Transposed(matrix / math.sqrt(width))
    alone = weights.linear(x[-1:], bias)
    torch.set_num_threads(count)
    assert_rounds_like(together := weights.linear(x, bias), x.double() @ weights.matrix.double() + bias)
    assert torch.equal(together[-1:], alone)


def test_operands_that_cannot_be_read_are_declined():
    class Quantised(torch.Tensor):
        pass

    x, weight = torch.ones(3, 8), torch.ones(4, 8)
    assert Dense(weight).linear(x).tolist() == [[8.0] * 4] * 3
    for bad in (
        weight.double(), weight.bfloat16(), torch.ones(4, 7), weight.to("meta"),
        weight.as_subclass(Quantised), torch.ones(8), weight.to_sparse(),
    ):  # fmt: skip
        assert Dense(bad).linear(x) is None
        assert Dense(weight).gated(x, Dense(bad), linear.SILU) is None
    assert Dense(weight).linear(x, torch.ones(3)) is None
    assert rowwise.rms_norm(x, torch.ones(7), 1e-6) is None
    q = torch.ones(1, 2, 3, 8)
    assert rowwise.rotate(q, torch.ones(1, 2, 8), torch.ones(1, 2, 8)) is None
    assert attention.attention(q, q[:, :, :2], q, None, 1.0, False) is None
    assert attention.attention(q, q, q, torch.zeros(1, 1, 3, 2), 1.0, False) is None


def test_threads_may_launch_at_once():
    xs, (weight,) = draw(0, torch.float32, *[(9, 300)] * 40), draw(1, torch.float32, (500, 300))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: Dense(weight).linear(x), xs))
    assert all(torch.equal(result, Dense(weight).linear(x)) for x, result in zip(xs, results))


@given(
    dtypes, st.integers(1, 2), st.integers(1, 3), st.integers(1, 4), st.integers(1, 30), st.integers(0, 110),
    st.integers(1, 70), st.integers(1, 70), st.sampled_from(["none", "causal", "bool", "added", "per head"]),
    thread_counts, seeds,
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
    if kind == "causal":
        after_past = torch.ones((1, 1, tokens, length), dtype=torch.bool).tril(past)
        masked = attention.attention(q, k, value, after_past, scale, False)
        assert torch.equal(attention.attention(q, k, value, None, scale, True, past=past), masked)
    if kind in ("bool", "added"):
        torch.testing.assert_close(attention.folded(q.double(), k.double(), value.double(), exact_mask, scale), exact)


def test_a_query_that_sees_nothing_gets_zeros():
    (q,) = draw(0, torch.float32, (1, 1, 2, 8))
    mask = torch.tensor([[[[False, False], [False, True]]]])
    out = attention.attention(q, q, q, mask, 1.0, False)
    assert out[0, :, 0].tolist() == [[0.0] * 8, q[0, 0, 1].tolist()]


@given(dtypes, st.integers(1, 70), widths, st.sampled_from(rowwise.NORM_STYLES), thread_counts, seeds)
def test_rms_norm_agrees_with_torch(dtype, tokens, width, style, count, seed):
    torch.set_num_threads(count)
    x, weight = draw(seed, dtype, (tokens, width), (width,))
    assert_rounds_like(rowwise.rms_norm(x, weight, 1e-5, style), rowwise.rms_norm_reference(x, weight, 1e-5, style))


@given(dtypes, st.integers(1, 3), st.booleans(), st.integers(1, 90), st.integers(1, 40), thread_counts, seeds)
def test_rotation_equals_torchs(dtype, batch, shared, tokens, half, count, seed):
    torch.set_num_threads(count)
    angles = (1 if shared else batch, tokens, 2 * half)
    x, cos, sin = draw(seed, dtype, (batch, tokens, 5, 2 * half), angles, angles)
    x = x.transpose(1, 2)
    assert torch.equal(rowwise.rotate(x, cos, sin), rowwise.rotate_reference(x, cos, sin))


@given(dtypes, st.integers(1, 9), st.integers(8, 5000), st.integers(1, 8), st.floats(0.3, 2), thread_counts, seeds)
def test_top_leads_with_argmax_even_among_ties(dtype, rows, width, wanted, temperature, count, seed):
    torch.set_num_threads(count)
    logits = (2 * draw(seed, dtype, (rows, width))[0]).round()
    chances = (logits.double() / temperature).softmax(-1)
    for top in (rowwise.top, rowwise.top_reference):
        ids, found = map(torch.as_tensor, top(logits, wanted, temperature))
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
    slots.Buffers(ours).move(moves)
    for (moved, _), (buffer, offset) in zip(ours, theirs):
        slots.move_reference(buffer, offset, torch.tensor(moves).T)
        assert torch.equal(moved, buffer)
    with pytest.raises(IndexError):
        slots.Buffers(ours).move([(0, 20, 5)])


@given(dtypes, st.integers(1, 40000), thread_counts, seeds)
def test_a_sum_equals_torchs(dtype, size, count, seed):
    torch.set_num_threads(count)
    x, y = draw(seed, dtype, (size,), (size,))
    assert pointwise.apply(pointwise.ADD, out := torch.empty_like(x), x, y) and torch.equal(out, x + y)


@given(
    dtypes, dtypes, st.sampled_from(list(pointwise.REFERENCES)), st.permutations(range(3)), st.integers(1, 40), seeds
)
def test_pointwise_operations_on_any_layout(dtype, other_dtype, op, order, width, seed):
    x, y = draw(seed, dtype, (3, 5, 2 * width), (5, 1))
    x = (x.abs() + 0.1 if op == pointwise.RSQRT else x * 3)[..., ::2].permute(order)
    operands = (x, (y[None].abs() + 0.1).to(other_dtype).permute(order)) if op in pointwise.BINARY else (x,)
    exact = pointwise.REFERENCES[op](*(operand.double() for operand in operands))
    out = torch.empty(exact.shape, dtype=dtype)
    assert pointwise.apply(op, out, *operands)
    assert_rounds_like(out, exact.to(dtype))


@given(dtypes, st.integers(1, 20), st.integers(1, 70), st.integers(1, 70), st.booleans(), thread_counts, seeds)
def test_experts_agree_with_torch_whichever_way_they_are_stored(dtype, tokens, width, outputs, across, count, seed):
    torch.set_num_threads(count)
    x, matrices, bias = draw(seed, dtype, (tokens, width), (5, outputs, width), (5, outputs))
    ids, stored = torch.randint(5, (tokens, 2), generator=torch.Generator().manual_seed(seed)), matrices.mT.contiguous()
    ours = experts.Experts(Transposed(stored[0]) if across else Dense(matrices[0]), 5, matrices[0].nbytes)
    assert_rounds_like(ours.linear(x, ids, bias), experts.reference(x.double(), ids, matrices.double(), bias))


def test_more_tokens_than_share_one_reading_of_the_weights():
    x, weight = draw(0, torch.bfloat16, (333, 4096), (24, 4096))
    assert_rounds_like(Dense(weight / 64).linear(x), F.linear(x.double(), weight.double() / 64))


@given(
    dtypes, dtypes, st.integers(1, 40), st.integers(0, 3), st.integers(1, 3), st.integers(1, 70), thread_counts, seeds
)
def test_int8_weights_agree_with_torch(dtype, scale_dtype, tokens, groups, size, outputs, count, seed):
    torch.set_num_threads(count)
    width, scale_dtype = max(groups, 1) * size * int8.GROUP, dtype if groups else scale_dtype
    x, bias, levels, zeros = draw(seed, dtype, (tokens, width), (outputs,), (outputs, width), (outputs, groups))
    scales = draw(seed, scale_dtype, (outputs, max(groups, 1)))[0] / 400
    weights = Int8((levels * 25).to(torch.int8), scales, (zeros * 3).to(torch.int8) if groups else None)
    exact = weights.dequantized().double() if groups else weights.levels * scales.double()
    assert weights.is_readable()
    assert_rounds_like(weights.linear(x, bias), F.linear(x.double(), exact, bias.double()))
    gated = linear.gated_reference(x.double(), exact, exact, linear.SILU)
    assert_rounds_like(weights.gated(x, weights, linear.SILU), gated, roundings=4)


def test_one_thread_finishes_a_list_that_was_cut_for_many(monkeypatch):
    """torch runs the parts of a loop one after another when it is nested, or has no threads to give."""
    jobs, x, outs = [], torch.ones(1 << 16), torch.zeros(3, 1 << 16)
    torch.set_num_threads(4)
    with launch.recorded_by(type("Recorder", (), {"launched": staticmethod(jobs.append)})()):
        for before, out in zip((x, *outs), outs):
            pointwise.apply(pointwise.ADD, out, before, x)
    outs.zero_()
    torch.set_num_threads(1)
    launch.run(b"".join(job.encode(4 * index) for index, job in enumerate(jobs)), 4, 64)
    assert [job.pieces for job in jobs] == [4] * 3 and outs.unique(dim=1).tolist() == [[2], [3], [4]]


@pytest.mark.parametrize(("setting", "ours"), [("auto", True), ("lanes", True), ("torch", False)])
def test_the_setting_switches_the_kernels(monkeypatch, setting, ours):
    monkeypatch.setenv("ANPD_KERNELS", setting)
    assert ("linear" in selection.Kernels(torch.device("cpu"), torch.bfloat16)) == ours


def test_every_kernel_passes_its_own_check():
    for dtype in KINDS:
        kernels = selection.Kernels(torch.device("cpu"), dtype)
        assert all(map(kernels.check, selection.CHECKS)), kernels.left_out
