"""A token's bits depend on nothing else in its pass: not on hidden tokens, and not on the thread that ran it."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import zoo
from transformers.models.llama.modeling_llama import eager_attention_forward

from anpd import NGramAssistant, QuantizedAssistant
from anpd.kernels import attention, experts, pointwise, recurrence, reductions
from anpd.kernels.launch import KINDS
from anpd.kernels.linear import Dense
from anpd.kernels.lowbit.rounding import rounded
from anpd.kernels.transposed import Transposed

DTYPES = pytest.mark.parametrize("dtype", list(KINDS), ids=str)
LOGITS = {"max_new_tokens": 24, "return_dict_in_generate": True, "output_logits": True}
UNUSED = zoo.VOCABULARY - 1  # No prompt holds this token.


def draw(dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def additive(hidden, dtype):
    return torch.zeros(hidden.shape, dtype=dtype).masked_fill(hidden, torch.finfo(dtype).min)


@pytest.fixture
def flush():
    """Gives `torch.set_flush_denormal`, once torch has started its threads without flushing."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.ones(1 << 20).sum()
    if not torch.set_flush_denormal(False):
        pytest.skip("this processor cannot flush denormals")
    yield torch.set_flush_denormal
    torch.set_flush_denormal(False)
    torch.set_num_threads(threads)


@DTYPES
def test_flushing_denormals_does_not_show_a_padded_position(dtype, flush):
    torch.set_num_threads(1)  # The thread that flushes then runs the padded row.
    model, options = zoo.shared("llama", dtype), zoo.prompt((41, 40)) | LOGITS
    wanted = model.generate(**options, assistant=NGramAssistant(draft_tokens=0))
    flush(True)
    found = model.generate(**options, assistant=(assistant := zoo.oracle(wanted.sequences[:, 41:])))
    zoo.assert_same(found, wanted, tolerance=0)
    zoo.assert_speculated(assistant.stats)
    zoo.assert_backend(model, assistant.stats)


def test_every_piece_has_the_callers_flags_and_each_thread_gets_its_own_back(flush):
    tiny = torch.ones(1 << 22, dtype=torch.int32).view(torch.float32)  # the smallest denormal
    out, by_torch = torch.empty_like(tiny), []
    for flushing in (True, False) * 3:
        flush(flushing)
        before = (tiny * 2).view(torch.int32)
        pointwise.apply(pointwise.MUL, out, tiny, 2)
        assert out.view(torch.int32).unique().tolist() == [0 if flushing else 2]
        by_torch.append(torch.equal((tiny * 2).view(torch.int32), before))
    assert all(by_torch)


@DTYPES
@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf, "largest"])
@pytest.mark.parametrize("style", ["lowest", "bool", "per head", "capped, with sinks", "causal"])
def test_a_hidden_key_or_value_changes_no_bit(dtype, odd, style):
    q, k, value, sinks = draw(dtype, (2, 4, 60, 20), (2, 2, 60, 20), (2, 2, 60, 13), (4,))
    bad, readers = [50, 59] if style == "causal" else [0, 9, 50, 59], slice(50, None)
    hidden = torch.zeros(2, 4 if style == "per head" else 1, 60, 60, dtype=torch.bool)
    hidden[:, :, :50, bad] = True
    mask = {"bool": ~hidden, "causal": None}.get(style, additive(hidden, dtype))
    settings = mask, 0.3, style == "causal", *((2.0, sinks) if "sinks" in style else ())
    wanted = attention.attention(q, k, value, *settings)
    for spoilt in (value, k):
        spoilt[0, :, bad, 3] = torch.finfo(dtype).max if odd == "largest" else odd
        found = attention.attention(q, k, value, *settings)
        assert torch.equal(found[0, :50], wanted[0, :50]) and torch.equal(found[1], wanted[1])
        if spoilt is value and odd != "largest":  # The queries that do see such a value must not pass for sound.
            assert not found[0, readers, :, 3].isfinite().any()


@DTYPES
@pytest.mark.parametrize("odd", [math.nan, math.inf])
def test_a_broken_token_stays_in_its_own_lanes_of_a_product(dtype, odd):
    x, matrices = draw(dtype, (11, 70), (3, 40, 70))
    ids, kept = torch.arange(22).view(11, 2) % 3, torch.arange(11) != 4
    routed = experts.Experts(Dense(matrices[0]), 3, matrices[0].nbytes)
    formats = Dense(matrices[0]), Transposed(matrices[0].T.contiguous()), rounded(matrices[0], 4)
    products = [*(weights.linear for weights in formats), lambda x: routed.linear(x, ids).view(11, -1)]
    for product in products:
        assert torch.equal(product(x.index_fill(0, torch.tensor(4), odd))[kept], product(x)[kept])


def test_a_router_of_nan_still_names_distinct_experts():
    scores = torch.tensor([[math.nan] * 5, [1, math.nan, 3, -math.inf, 2], [-math.inf] * 5])
    assert reductions.largest(torch.empty(3, 3), ids := torch.empty(3, 3, dtype=torch.int64), scores)
    assert all(len({*row} & {*range(5)}) == 3 for row in ids.tolist())


def test_a_broken_sibling_or_stale_slot_never_enters_a_recurrence():
    slots, taps, state, queries = draw(torch.float32, (1, 1, 9, 15), (3, 15), (1, 1, 8, 5), (1, 4, 1, 8))
    lineage, spoilt = torch.tensor([[-3, 0, 0, 2]]), slots.index_fill(2, torch.tensor([3, 4, 6]), math.nan)
    for run in (
        lambda slots: recurrence.convolve(slots, lineage, taps, None),
        lambda slots: recurrence.scan(state, slots, lineage, queries),
    ):
        assert torch.equal(run(spoilt)[:, [0, 2, 3]], run(slots)[:, [0, 2, 3]])


def with_a_broken_token(name, dtype, odd=math.nan, **changes):
    model = zoo.build(name, dtype, **changes)
    model.get_input_embeddings().weight.data[UNUSED] = odd
    model.generation_config.suppress_tokens = [UNUSED]
    return model


@pytest.mark.parametrize("lengths", [(24,), (24, 9, 17)], ids=["one", "batch"])
@pytest.mark.parametrize(("name", "odd"), [
    ("llama", math.nan), ("gpt2", math.inf), ("gemma2", math.nan), ("gpt_oss", math.nan), ("qwen3_next", math.nan),
])  # fmt: skip
def test_rejected_drafts_of_nan_leave_plains_tokens(name, odd, lengths):
    if zoo.ZOO[name][0] != "tree":
        pytest.skip("with this transformers the model takes no trees")
    model, inputs = with_a_broken_token(name, torch.float32, odd), zoo.prompt(lengths)
    answers = model.generate(**inputs, max_new_tokens=30)[:, 24:]
    stats = zoo.check(model, zoo.oracle(answers, junk=[UNUSED, UNUSED, 5]), inputs, max_new_tokens=30)
    assert (stats.mode, stats.backend) == ("tree", "replay")


def test_a_low_bit_copy_may_be_shown_a_token_of_nan():
    model = with_a_broken_token("llama", torch.float32, hidden_size=64, intermediate_size=96)
    prediction = model.generate(**zoo.prompt(), max_new_tokens=48)[0, 24:]
    prediction[2::3] = UNUSED
    assert zoo.check(model, QuantizedAssistant(4, draft_tokens=12, prediction=prediction)).backend == "replay"


@DTYPES
def test_a_query_that_sees_no_key_gets_what_torch_gives_it(dtype):
    q, k, value = draw(dtype, (1, 4, 21, 16), (1, 2, 37, 16), (1, 2, 37, 16))
    # Whole numbers make the scores exact. In float16 the large ones survive being added to the mask.
    q, k, hidden = (4 * q).round(), (2 * k).round(), torch.rand(1, 1, 21, 37, generator=torch.Generator()) < 0.5
    hidden[:, :, ::3] = True
    mask, module = additive(hidden, dtype), SimpleNamespace(num_key_value_groups=2, training=False)
    pairs = [(attention.attention(q, k, value, mask, 0.25, False, eager=True),
              eager_attention_forward(module, q, k, value, mask, 0.25)[0])]  # fmt: skip
    for given in (mask, ~hidden):
        theirs = F.scaled_dot_product_attention(q, k, value, given, scale=0.25, enable_gqa=True)
        pairs.append((attention.attention(q, k, value, given, 0.25, False), theirs.transpose(1, 2)))
    for ours, theirs in pairs:
        torch.testing.assert_close(ours[:, ::3], theirs[:, ::3], atol=0.02, rtol=0.02)


@pytest.mark.parametrize(("name", "implementation"), [
    ("llama", "eager"), ("llama", "sdpa"), ("gemma2", "eager"), ("gpt_oss", "eager"), ("gpt2", "eager"),
])  # fmt: skip
def test_an_empty_prompt_in_a_batch_gets_plains_tokens(name, implementation):
    model = zoo.build(name, attn_implementation=implementation, pad_token_id=None)
    inputs = zoo.prompt((24, 0, 9))
    inputs["input_ids"][1] = inputs["input_ids"][0]  # What a mask hides need not be padding.
    zoo.compare_on_kernels(model, inputs, **LOGITS)


@pytest.mark.parametrize("dtype", list(KINDS)[1:], ids=str)
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_an_empty_prompt_gets_plains_first_logits_in_half_precision(dtype, implementation):
    model, options = zoo.build("llama", dtype, attn_implementation=implementation), zoo.prompt((24, 0)) | LOGITS
    options["input_ids"][1] = options["input_ids"][0]
    ours, plain = (model.generate(**options, assistant=a).logits[0][1] for a in (NGramAssistant(), None))
    assert (ours - plain).norm() < 0.05 * plain.norm()
