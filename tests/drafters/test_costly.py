"""What the draft model, layer skipping and Medusa heads have in common."""

import copy
import functools
import pickle

import pytest
import torch
import zoo
from transformers import DynamicCache

from anpd import DraftModelAssistant, LayerSkipAssistant, MedusaAssistant, NGramAssistant
from anpd.drafters.stepwise import StepwiseDrafter
from anpd.medusa import checkpoint, training

KINDS = ("draft model", "layer skip", "medusa")


@functools.cache
def model_of(name="llama", dtype=torch.float64):
    """Its last layer does little, so that leaving it out often changes nothing."""
    model = zoo.build(name, dtype)
    stack = next(module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList))
    with torch.no_grad():
        for weight in stack[1].parameters():
            weight *= 0.6 if weight.dim() == 2 else 1
    return model


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    @functools.cache
    def heads_for(model):
        """Heads that have seen the usual answer."""
        seen, folder, inputs = [], tmp_path_factory.mktemp("heads"), zoo.inputs_for(model)
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0][0, -1])):
            ids = zoo.new_tokens(model, inputs, model.generate(**inputs, max_new_tokens=48))[0]
        weight = model.get_output_embeddings().weight.detach()
        heads, targets = training.untrained(2, weight, "tiny"), training.targets_of(torch.cat((ids[:1], ids)), 2)
        list(training.train(heads, torch.stack(seen[-len(ids) :]), targets[:-1], weight))
        checkpoint.save(heads, folder)
        return folder

    def assistant(kind, model, **options):
        options = {"draft_tokens": 6, "ngrams": False} | options
        if kind == "draft model":
            return DraftModelAssistant(zoo.blurred(model), **options)
        return LayerSkipAssistant(**options) if kind == "layer skip" else MedusaAssistant(heads_for(model), **options)

    return assistant


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3_text", "bloom", "lfm2", "t5", "whisper"])
def test_greedy_output_is_the_same(kind, name, make):
    model = model_of(name)
    assert zoo.check(model, make(kind, model)).mode in ("tree", zoo.ZOO[name][0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ngrams", [False, True])
@pytest.mark.parametrize("lengths", [(24,), (24, 9, 17)], ids=["one", "batch"])
def test_on_the_tuned_pass_with_processors(kind, ngrams, lengths, make, monkeypatch):
    monkeypatch.setenv("ANPD_KERNELS", "lanes")
    model = model_of(dtype=torch.float32)
    assistant, inputs = make(kind, model, ngrams=ngrams), zoo.prompt(lengths)
    zoo.check(model, assistant, inputs, max_new_tokens=70, repetition_penalty=1.05)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_drafts_that_are_not_drawn_keep_a_seeds_tokens(kind, make):
    zoo.check(model_of(), make(kind, model_of(), ngrams=True), do_sample=True, temperature=0.3)


@pytest.mark.parametrize("kind", KINDS)
def test_auto_gives_the_same_output(kind, make):
    zoo.check(model_of(), make(kind, model_of(), draft_tokens="auto", ngrams=True), speculates=False)


@pytest.mark.parametrize("kind", KINDS)
def test_the_users_cache_model_and_hooks_are_left_as_plain_decoding_leaves_them(kind, make):
    model, caches, calls = model_of(), [DynamicCache(), DynamicCache()], []
    assistant, names = make(kind, model, trust_hooks=True), [sorted(vars(module)) for module in model.modules()]
    model.generate(**zoo.prompt(), max_new_tokens=30, **{zoo.CACHE: caches[0]})
    with model.model.embed_tokens.register_forward_hook(lambda *_: calls.append(None)):
        model.generate(**zoo.prompt(), max_new_tokens=30, **{zoo.CACHE: caches[1]}, assistant=assistant)
    zoo.assert_speculated(assistant.stats)
    zoo.assert_same_cache(*caches)
    assert len(calls) == assistant.stats.passes
    assert [sorted(vars(module)) for module in model.modules()] == names


@pytest.mark.parametrize("kind", KINDS)
def test_no_draft_passes_the_last_position(kind, make):
    model = model_of("gpt2")
    zoo.check(model, make(kind, model, ngrams=True), zoo.prompt((220,)), max_new_tokens=36, speculates=False)


@pytest.mark.parametrize("kind", KINDS)
def test_an_assistant_can_be_copied(kind, make):
    assistant = make(kind, model_of())
    stats = zoo.check(model_of(), assistant)
    assert zoo.check(model_of(), pickle.loads(pickle.dumps(copy.deepcopy(assistant)))) == stats


def test_the_table_spares_the_costly_drafter_in_a_long_match(make, monkeypatch):
    steps, step = [], StepwiseDrafter.step
    monkeypatch.setattr(StepwiseDrafter, "step", lambda *args: (steps.append(None), step(*args)))
    model, counts = model_of(), []
    cycle = {"sequence_bias": [[[token, 2 + (token - 1) % 9], 50.0] for token in range(2, 11)]}
    inputs = {"input_ids": torch.arange(2, 11).repeat(4)[None]}
    for ngrams in (False, True):
        stats = zoo.check(model, make("draft model", model, ngrams=ngrams), inputs, False, max_new_tokens=90, **cycle)
        counts.append(len(steps) - sum(counts))
    alone = zoo.check(model, NGramAssistant(draft_tokens=6), inputs, False, max_new_tokens=90, **cycle)
    assert counts[1] < counts[0] / 5 and stats.passes <= alone.passes + 1


@pytest.mark.parametrize("skip", [[0], [1], (1, 2)])
def test_named_layers_are_the_ones_left_out(skip):
    model = zoo.build(num_hidden_layers=4)
    with torch.no_grad():
        for layer in (model.model.layers[index] for index in skip):
            layer.self_attn.o_proj.weight.zero_(), layer.mlp.down_proj.weight.zero_()
    right, wrong = (LayerSkipAssistant(layers, draft_tokens=8, ngrams=False) for layers in (skip, [3]))
    assert zoo.check(model, right).passes < zoo.check(model, wrong).passes


def test_the_default_finds_the_layers_that_do_nothing():
    model = zoo.build(num_hidden_layers=7)
    with torch.no_grad():
        for layer in (model.model.layers[index] for index in (2, 3, 5)):
            layer.self_attn.o_proj.weight.zero_(), layer.mlp.down_proj.weight.zero_()
    chosen, named = (LayerSkipAssistant(skip, draft_tokens=8, ngrams=False) for skip in (None, [2, 3, 5]))
    assert zoo.check(model, chosen) == zoo.check(model, named)


@pytest.mark.parametrize("skip", ["1", 1, [0.5], [], [-1], [2], [0, 1]])
def test_bad_layers_are_refused(skip):
    with pytest.raises((TypeError, ValueError), match="skip is"):
        model_of().generate(**zoo.prompt(), max_new_tokens=4, assistant=LayerSkipAssistant(skip))


def test_a_wrapped_model_says_why_no_layer_is_left_out_and_still_shows_its_hidden_states(make):
    model = copy.deepcopy(model_of())
    model.forward = functools.wraps(model.forward)(functools.partial(type(model).forward, model))
    stats = zoo.check(model, LayerSkipAssistant(draft_tokens=4, ngrams=False), speculates=False)
    assert stats.mode == "plain" and "wrapped" in stats.reason
    zoo.check(model, make("medusa", model_of()))
    assert not model.lm_head._forward_pre_hooks


@pytest.mark.skipif(not zoo.ROLLS_BACK_RECURRENCE, reason="an older Phi-3 decodes plainly past the switch")
def test_layer_skipping_goes_on_past_a_rope_switch():
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    model = zoo.build("phi3", torch.float32, rope_parameters=rope, original_max_position_embeddings=70)
    with torch.no_grad():
        model.model.layers[1].mlp.down_proj.weight *= 0.1
        model.model.layers[1].self_attn.o_proj.weight *= 0.1
    stats = zoo.check(model, LayerSkipAssistant([1], draft_tokens=6, ngrams=False), max_new_tokens=140)
    assert stats.reason is None and stats.tokens_per_pass > 2
