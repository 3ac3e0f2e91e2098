"""No bit depends on the number of threads, nor on how a job is cut into pieces for them."""

import math

import pytest
import torch
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st

from anpd import NGramAssistant, QuantizedAssistant
from anpd.kernels import attention, launch
from anpd.kernels.launch import KINDS
from anpd.kernels.linear import Dense
from anpd.kernels.lowbit.rounding import rounded
from anpd.kernels.transposed import Transposed

LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def draw(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


@pytest.fixture
def jobs(monkeypatch):
    """Every job that is launched or captured."""
    made, job = [], launch.Kernel.job
    monkeypatch.setattr(launch.Kernel, "job", lambda *args: made.append(job(*args)) or made[-1])
    return made


@pytest.mark.parametrize("tokens", [7, 200])
def test_products_have_the_same_bits_on_1_to_64_threads(tokens, threads):
    x, matrix = draw(torch.bfloat16, (tokens, 300), (1100, 300))
    threads(1)
    formats = Dense(matrix), Transposed(matrix.T.contiguous()), rounded(matrix, 4)
    wanted = [weights.linear(x) for weights in formats]
    for count in range(2, 65) if tokens == 7 else (2, 3, 7, 33, 64):
        threads(count)
        assert all(torch.equal(weights.linear(x), out) for weights, out in zip(formats, wanted)), count


@pytest.mark.parametrize("count", [2, 8])
def test_a_large_product_has_several_pieces_for_each_thread(count, threads, jobs):
    threads(count)
    Dense(torch.ones(4096, 2048, dtype=torch.bfloat16)).linear(torch.ones(8, 2048, dtype=torch.bfloat16))
    assert jobs[-1].pieces >= 2 * count


@settings(max_examples=60)
@given(
    st.sampled_from(list(KINDS)), st.integers(2, 64), st.integers(1, 2), st.integers(1, 3), st.integers(1, 12),
    st.integers(250, 600), st.sampled_from([8, 20, 64]), st.sampled_from(["none", "tree", "blind", "nan", "sinks"]),
)  # fmt: skip
def test_split_attention_has_the_bits_of_whole_attention(threads, dtype, count, kv, groups, tokens, keys, size, style):
    shapes = (1, kv * groups, tokens, size), (1, kv, keys, size), (1, kv, keys, size + 3), (1, 1, tokens, keys)
    q, k, value, noise, sinks = draw(dtype, *shapes, (kv * groups,))
    hidden = noise > 0.5
    hidden[..., : keys // 2] = count % 2  # A window or padding hides whole parts of the keys.
    if style == "blind":
        hidden[:, :, 0] = True
    if style == "nan":
        value[:, :, keys - 5, 1], k[:, :, keys - 9, 2] = math.nan, math.inf
    mask = torch.zeros_like(noise).masked_fill(hidden, torch.finfo(dtype).min)
    operands = q, k, value, None if style == "none" else mask, 0.3, False, *((2.0, sinks) if style == "sinks" else ())
    threads(1)
    whole = attention.attention(*operands)
    threads(count)
    torch.testing.assert_close(attention.attention(*operands), whole, rtol=0, atol=0, equal_nan=True)


def test_a_narrow_pass_with_few_key_heads_gives_every_thread_a_piece(threads, jobs):
    threads(32)
    q, k = draw(torch.float32, (1, 8, 1, 128), (1, 4, 1000, 128))
    attention.attention(q, k, k, None, 0.1, False)
    assert [job.pieces for job in jobs] == [32] * 3


@pytest.mark.parametrize("count", [3, 16, 64])
@pytest.mark.parametrize(("name", "lengths", "changes"), [
    ("llama", (40,), {}), ("llama", (40, 3, 29), {}), ("mistral", (40, 21), {"sliding_window": 50}),
    ("gpt_oss", (40,), {"sliding_window": 50}),
], ids=["one", "padded", "windowed", "sinks"])  # fmt: skip
def test_trees_that_straddle_a_split_have_the_bits_of_single_steps_on_one_thread(
    name, lengths, changes, count, threads, jobs, monkeypatch
):
    """Splitting begins in mid-answer, between replays of one plan. With many threads it cuts at every few keys."""
    monkeypatch.setattr(attention, "_SPLIT_KEYS", 48)
    model, options = zoo.build(name, torch.bfloat16, **changes), zoo.prompt(lengths) | LOGITS | {"max_new_tokens": 40}
    threads(1)
    steps = model.generate(**options, assistant=NGramAssistant(draft_tokens=0))
    assert not any(job.shared for job in jobs)
    threads(count)
    assistant = zoo.oracle(steps.sequences[:, 40:])
    zoo.assert_same(model.generate(**options, assistant=assistant), steps, tolerance=0)
    zoo.assert_speculated(assistant.stats)
    zoo.assert_backend(model, assistant.stats)
    assert count == 3 or any(job.shared for job in jobs)


def test_a_low_bit_copy_drafts_the_same_on_any_number_of_threads(threads):
    model, counts = zoo.build("llama", hidden_size=64, intermediate_size=96), set()
    for count in (1, 5):
        threads(count)
        stats = zoo.check(model, QuantizedAssistant(4, draft_tokens=12), max_new_tokens=24)
        zoo.assert_backend(model, stats)
        counts.add((stats.drafted, stats.accepted))
    assert len(counts) == 1
