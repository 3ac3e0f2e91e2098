"""`QuantizedAssistant`, and models that the user quantised."""

import copy
import gc
import pickle
import threading
import weakref

import psutil
import pytest
import torch
import transformers
import zoo
from zoo import check, compare, prompt

from anpd import Memory, NGramAssistant, QuantizedAssistant
from anpd.decode.lookahead import Lookahead
from anpd.kernels.lowbit.matrix import LowBit
from anpd.model.runner import ModelRunner

WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
BATCHES = pytest.mark.parametrize("lengths", [(24,), (24, 9, 17)], ids=["one", "batch"])


def build(name="llama", dtype=torch.float32, **changes):
    return zoo.build(name, dtype, **WIDE | changes)


def fixed(bits=4, **settings):
    """On a tiny model a step of the copy costs as much as a pass, so "auto" would rightly take few."""
    return QuantizedAssistant(bits, draft_tokens=12, **settings)


def copy_of(model):
    return ModelRunner.of(model).drafts["low-bit copies"][4]


def assert_the_copy_drafted(stats, rows=1):
    assert stats.reason is None and stats.tokens_per_pass > 2.2 * rows, stats


@BATCHES
@pytest.mark.parametrize(
    ("name", "bits"), [("llama", 4), ("llama", 6), ("llama", 8), ("mistral", 6), ("gemma3_text", 4)]
)
def test_greedy_output_and_cache_are_the_models(name, bits, lengths):
    model, options = build(name), prompt(lengths) | {"max_new_tokens": 60, "return_dict_in_generate": True}
    plain, assistant = model.generate(**options), fixed(bits)
    ours = model.generate(**options, assistant=assistant)
    zoo.assert_same(ours, plain)
    zoo.assert_same_cache(zoo.cache_of(ours), zoo.cache_of(plain), 2e-3)
    zoo.assert_speculated(assistant.stats)
    assert_the_copy_drafted(assistant.stats, len(lengths))


@BATCHES
@pytest.mark.parametrize("warpers", [{"top_k": 0}, {"top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}])
def test_sampling_keeps_the_seeds_tokens_and_the_copy_foresees_them(warpers, lengths):
    model, states = build(), []
    for assistant in (None, quantized := fixed(6)):
        torch.manual_seed(1)
        ids = model.generate(**prompt(lengths), max_new_tokens=60, do_sample=True, **warpers, assistant=assistant)
        states.append((ids.tolist(), torch.get_rng_state().tolist()))
    assert states[0] == states[1]
    zoo.assert_speculated(quantized.stats)
    assert_the_copy_drafted(quantized.stats, len(lengths))


@BATCHES
def test_the_copy_applies_pure_processors_and_rows_end_apart(lengths):
    stats = check(build(), fixed(8), prompt(lengths), no_repeat_ngram_size=2, min_new_tokens=20, eos_token_id=[5, 6])
    assert_the_copy_drafted(stats, 0.8 * len(lengths))


@BATCHES
def test_a_recurrent_state_is_restored_after_the_copys_steps(lengths):
    if zoo.ZOO["jamba"][0] == "plain":
        pytest.skip("this transformers cannot roll a recurrent state back")
    stats = check(build("jamba"), fixed(4), prompt(lengths))
    assert stats.mode == "chain" and stats.tokens_per_pass > 1.3 * len(lengths)


def test_auto_and_an_encoder_decoder():
    check(build(), QuantizedAssistant(), speculates=False)
    assert check(zoo.build("bart", torch.float32), fixed(8), speculates=False).tokens_per_pass > 2


def test_the_users_code_never_sees_a_guess():
    model, processed, streamed, passes = build(), [], [], []

    class Streamer:
        put, end = streamed.append, staticmethod(lambda: None)

    def processor(ids, scores):
        processed.append(ids.shape[1])
        return scores

    model.model.layers[0].register_forward_hook(lambda *_: passes.append(None))
    assistant, processors = fixed(), transformers.LogitsProcessorList([processor])
    assistant.trust_hooks = True
    ids = model.generate(
        **prompt(), max_new_tokens=40, logits_processor=processors, streamer=Streamer(), assistant=assistant
    )
    assert processed == list(range(24, 64)) and torch.cat(streamed[1:]).tolist() == ids[0, 24:].tolist()
    assert len(passes) == assistant.stats.passes < 20


def test_lora():
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    assert_the_copy_drafted(check(peft.get_peft_model(build(), config).eval(), fixed(6)))


def test_it_gives_way_where_ngrams_are_sure(monkeypatch):
    model, steps, run = build(), [], Lookahead.step
    answer = model.generate(**prompt(), max_new_tokens=90)[0, 24:]
    monkeypatch.setattr(Lookahead, "step", lambda *args: steps.append(None) or run(*args))
    stats = check(model, fixed(prediction=answer), max_new_tokens=90, speculates=False)
    assert stats.tokens_per_pass > 8 and len(steps) < 5


def test_a_memory_learns_the_answer():
    model, memory = build(), Memory()
    check(model, fixed(memory=memory))
    assert check(model, NGramAssistant(draft_tokens=12, memory=memory), speculates=False).tokens_per_pass > 3


def test_the_copy_is_made_once_for_all_threads_and_freed_with_the_model():
    model, made = build(), []

    def call():
        model.generate(**prompt(), max_new_tokens=20, assistant=fixed())
        made.append(weakref.ref(copy_of(model)))

    threads = [threading.Thread(target=call) for _ in range(3)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert len(made) == 3 and made[0]() is made[1]() is made[2]() is not None
    assert pickle.loads(pickle.dumps(fixed(6))).bits == 6
    gc.disable()
    try:
        model = None
        assert made[0]() is None
    finally:
        gc.enable()


def train(model):
    optimiser, ids = torch.optim.AdamW(model.parameters(), lr=0.03, fused=True), prompt()["input_ids"]
    for _ in range(3):
        model(ids, labels=ids).loss.backward()
        optimiser.step()


@pytest.mark.parametrize("change", ["none", "in place", "through data", "one row", "one column", "a fused optimiser"])
def test_the_copy_is_made_again_when_the_weights_change(change):
    model = build()
    check(model, fixed())
    before, weight = copy_of(model), model.model.layers[0].mlp.down_proj.weight
    parts = {"in place": weight.detach(), "through data": weight.data}
    parts |= {"one row": weight.data[37], "one column": weight.data[:, 50]}
    if change in parts:
        parts[change].neg_()
    elif change != "none":
        train(model)
    assert_the_copy_drafted(check(model, fixed(), prompt((24, 9))), rows=2)
    assert (copy_of(model) is before) == (change == "none")


def test_a_change_to_one_expert_is_noticed():
    model = build("mixtral")
    check(model, fixed())
    before = copy_of(model)
    model.model.layers[1].mlp.experts.down_proj.data[2].neg_()
    check(model, fixed())
    assert copy_of(model) is not before


@pytest.mark.parametrize("method", ["__init__", "job"], ids=["packing", "drafting"])
def test_ctrl_c_leaves_the_model_usable(method, monkeypatch):
    model, calls, original = build(), iter(range(8)), getattr(LowBit, method)
    check(build(), fixed())  # The kernel's own check uses these methods too.

    def interrupted(*args, **kwargs):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return original(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LowBit, method, interrupted)
        model.generate(**prompt(), max_new_tokens=30, assistant=fixed())
    assert_the_copy_drafted(check(model, fixed()))


@pytest.mark.parametrize("bits", [5, "4", 4.0, True, None, [4]])
def test_wrong_bits_name_the_right_ones(bits):
    with pytest.raises(ValueError, match="Give 4, 6 or 8"):
        QuantizedAssistant(bits=bits)


def quantised(model, kind):
    from torchao import quantization as q

    config = {
        "int8": q.Int8WeightOnlyConfig,
        "int4": lambda: q.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=q.PerGroup(32)),
        "activations": q.Int8DynamicActivationInt8WeightConfig,
    }
    q.quantize_(model, config[kind](), lambda module, name: type(module) is torch.nn.Linear and name != "lm_head")
    return model


@pytest.mark.parametrize("words", ["another library", "GB are free", "ANPD_KERNELS", "global hook"])
def test_where_a_copy_cannot_help_ngrams_draft_and_it_says_why(words, monkeypatch, request):
    model = build()
    if words == "another library":
        quantised(model, "int8")
    elif words == "GB are free":
        little = psutil.virtual_memory()._replace(available=1 << 20)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: little)
    elif words == "ANPD_KERNELS":
        monkeypatch.setenv("ANPD_KERNELS", "torch")
    else:
        request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(lambda *_: None).remove)
    answer = model.generate(**prompt(), max_new_tokens=30)[0, 24:]
    stats = check(model, fixed(prediction=answer, trust_hooks=True))
    assert stats.mode == "tree" and "only the n-gram table drafts" in stats.reason and words in stats.reason


@BATCHES
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_torchaos_weights_run_on_our_kernels_and_are_replayed(kind, lengths):
    model = quantised(build(), kind)
    stats = compare(model, prompt(lengths), max_new_tokens=120, return_dict_in_generate=True, output_logits=True)[2]
    assert (stats.backend, stats.slowed_by) == ("replay", ())
    before = compare(model)[0]
    model.model.layers[0].mlp.down_proj.weight.qdata.neg_()  # They are read in place.
    assert not torch.equal(compare(model)[0], before)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_torchaos_weights_in_half_precision(kind):
    model = quantised(build(dtype=torch.bfloat16), kind)
    options = prompt() | {"max_new_tokens": 40, "return_dict_in_generate": True, "output_logits": True}
    ours = model.generate(**options, assistant=NGramAssistant(draft_tokens=0))
    exact = copy.deepcopy(model)(ours.sequences[:, :-1]).logits[0, 23:].float()
    assert (torch.cat(ours.logits) - exact).norm() < 0.05 * exact.norm()
    zoo.assert_same(model.generate(**options, assistant=(oracle := zoo.oracle(ours.sequences[:, 24:]))), ours, 0)
    zoo.assert_speculated(oracle.stats)


def test_quantised_activations_give_plains_logits_bit_for_bit():
    options = {"return_dict_in_generate": True, "output_logits": True}
    ours, plain, stats = compare(quantised(build(), "activations"), speculates=False, **options)
    zoo.assert_same(ours, plain, tolerance=0)
    assert stats.mode == "plain" and "quantise only the weights" in stats.reason
