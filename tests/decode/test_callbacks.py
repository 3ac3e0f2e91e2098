"""A processor, a criterion or a streamer may change the model in mid-answer, as it may without anpd."""

import dataclasses
import queue
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
import zoo
from transformers.models.llama import modeling_llama as llama
from zoo import build, prompt

from anpd import NGramAssistant, QuantizedAssistant
from anpd.model.watch import Watch


def with_lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(build(), config).eval()


def step_an_optimiser(model, _):
    weight = model.lm_head.weight
    weight.grad = torch.linspace(-1, 1, weight.numel()).view_as(weight).sin().mul(99).cos()
    torch.optim.AdamW([weight], lr=0.3, fused=True).step()


def write_in_a_thread(model, _):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model.lm_head.weight.detach()[:32].neg_).result()


CHANGES = {
    "an adapter is switched off": lambda model, _: model.base_model.disable_adapter_layers(),
    "an adapter is scaled": lambda model, _: model.get_decoder().layers[0].mlp.up_proj.scaling.update(default=-4.0),
    "an attribute": lambda model, _: setattr(model.get_decoder().layers[0].self_attn, "scaling", 3.0),
    "a write through data": lambda model, _: model.lm_head.weight.data[:32].neg_(),
    "a write through numpy": lambda model, _: model.lm_head.weight.detach().numpy()[:32].fill(0),
    "new data": lambda model, _: setattr(model.lm_head.weight, "data", model.lm_head.weight.flip(0)),
    "an activation in place": lambda model, _: torch.nn.functional.relu(model.lm_head.weight.data, inplace=True),
    "a write from a thread": write_in_a_thread,
    "swapped tensors": lambda model, _: torch.utils.swap_tensors(
        model.get_decoder().norm.weight, torch.nn.Parameter(torch.linspace(-1, 1, 32))
    ),
    "a new class": lambda model, _: setattr(model.get_decoder().layers[1].mlp.act_fn, "__class__", torch.nn.Tanh),
    "patched attention": lambda _, patch: patch.setitem(
        transformers.AttentionInterface._global_mapping, "sdpa", lambda _, q, *a, **k: (q.transpose(1, 2), None)
    ),
    "a fused optimiser": step_an_optimiser,
    "a new hook": lambda model, _: model.get_decoder().norm.register_forward_hook(lambda _, x, out: out.flip(-1)),
    "a patched class": lambda _, patch: patch.setattr(llama.LlamaMLP, "forward", lambda self, x: x),
}


def changing(role, change, when):
    """The arguments for a callback that calls `change` after each number of new tokens in `when`."""
    counts = iter(range(-(role == "streamer"), 999))  # A streamer is given the prompt first.

    def call(ids, scores=None):
        if next(counts) in when:
            change()
        return scores if role == "logits_processor" else torch.zeros(len(ids), dtype=torch.bool)

    class Streamer:
        put, end = staticmethod(call), staticmethod(lambda: None)

    return {role: Streamer() if role == "streamer" else [call]}


def run(change, role, lengths, when=(20,), assistant=None):
    model, inputs = with_lora(), prompt(lengths)
    with pytest.MonkeyPatch.context() as patch:
        options = changing(role, lambda: change(model, patch), when)
        return model.generate(**inputs, max_new_tokens=60, **options, assistant=assistant)


@pytest.mark.parametrize("name", CHANGES)
def test_the_rest_of_a_pass_is_dropped_after_any_change(name):
    plain, unchanged = (run(CHANGES[name], "logits_processor", (24,), when) for when in ((20,), ()))
    # The draft is what the unchanged model would write, so a pass that was not dropped would accept it.
    assistant = NGramAssistant(draft_tokens=15, prediction=unchanged[0, 24:])
    zoo.assert_same(run(CHANGES[name], "logits_processor", (24,), assistant=assistant), plain)
    zoo.assert_speculated(assistant.stats)
    assert not torch.equal(plain, unchanged)
    if "hook" in name or "patched" in name:
        assert "trust_hooks=True" in assistant.stats.reason
    else:
        assert (assistant.stats.backend, assistant.stats.reason) == ("replay", None)


@pytest.mark.parametrize("make", [NGramAssistant, QuantizedAssistant])
@pytest.mark.parametrize("lengths", [(24,), (24, 11, 17)], ids=["one", "batch"])
@pytest.mark.parametrize("role", ["logits_processor", "stopping_criteria", "streamer"])
def test_any_callback_may_make_the_change_at_any_token(role, lengths, make):
    change = CHANGES["a write through data"]
    plain = run(change, role, lengths, (0, 21))
    assistant = make(draft_tokens=15, prediction=list(plain[:, 24:].index_fill(1, torch.tensor([40]), 1)))
    zoo.assert_same(run(change, role, lengths, (0, 21), assistant), plain)
    zoo.assert_speculated(assistant.stats)
    assert assistant.stats.backend == "replay"


def test_a_model_that_keeps_changing_decodes_plainly_and_says_so():
    change, assistant = CHANGES["a write through data"], NGramAssistant(draft_tokens=7)
    plain = run(change, "logits_processor", (24,), range(10, 60))
    zoo.assert_same(run(change, "logits_processor", (24,), range(10, 60), assistant), plain)
    assert "keeps changing the model" in assistant.stats.reason


def test_a_callback_that_puts_the_model_back_costs_no_pass():
    def consult_the_base_model(model, _):
        with model.disable_adapter():
            model(torch.tensor([[1, 2]])).logits.add_(1)

    plain = run(consult_the_base_model, "logits_processor", (24,), ())
    busy, idle = zoo.oracle(plain[:, 24:]), zoo.oracle(plain[:, 24:])
    zoo.assert_same(run(consult_the_base_model, "logits_processor", (24,), range(60), busy), plain)
    run(consult_the_base_model, "logits_processor", (24,), (), idle)
    zoo.assert_speculated(busy.stats)
    assert busy.stats == idle.stats and busy.stats.backend == "replay"


class Chat:
    def __init__(self):
        self.cache = transformers.DynamicCache()

    @property
    def used(self):
        return self.cache.get_seq_length()

    def is_full(self, ids, scores):
        return torch.tensor([self.used >= 50])

    def is_long(self, ids, scores):
        return torch.tensor([ids.shape[1] > 50])


@pytest.mark.parametrize("criterion", ["is_full", "is_long"])
def test_only_a_callback_that_refers_to_the_cache_rules_drafts_out(criterion):
    def make():
        chat = Chat()
        return {zoo.CACHE: chat.cache, "stopping_criteria": [getattr(chat, criterion)]}

    ours, _, stats = zoo.compare(build(), make=make, speculates=criterion == "is_long")
    assert ours.shape[1] == 51
    assert stats.backend == "replay" if criterion == "is_long" else "refers to the cache" in stats.reason


@pytest.mark.parametrize("held", ["the cache", "a layer"])
def test_the_cache_is_found_in_a_slot_and_by_a_layer(held):
    @dataclasses.dataclass(slots=True)
    class IsFull:
        part: object

        def __call__(self, ids, scores):
            return torch.tensor([self.part.get_seq_length() >= 50])

    def make():
        cache = transformers.DynamicCache(config=zoo.shared().config)
        return {zoo.CACHE: cache, "stopping_criteria": [IsFull(cache if held == "the cache" else cache.layers[0])]}

    assert "refers to the cache" in zoo.compare(zoo.shared(), make=make, speculates=False)[2].reason


@pytest.mark.parametrize("state", ["a dictionary", "a tensor"])
def test_a_processor_may_switch_a_trusted_hook_on(state):
    model, strength = build(), {0: 0.0} if state == "a dictionary" else torch.zeros(1)
    model.model.norm.register_forward_hook(lambda _, x, out: out + strength[0] * torch.linspace(-2, 2, 32))

    def generate(when, assistant=None):
        strength[0] = 0.0
        options = changing("logits_processor", lambda: strength.__setitem__(0, 1.0), when)
        return model.generate(**prompt(), max_new_tokens=60, **options, assistant=assistant)

    plain, unchanged = generate((20,)), generate(())
    assistant = NGramAssistant(draft_tokens=15, prediction=unchanged[0, 24:], trust_hooks=True)
    zoo.assert_same(generate((20,), assistant), plain)
    zoo.assert_speculated(assistant.stats)
    assert not torch.equal(plain, unchanged) and (assistant.stats.backend, assistant.stats.reason) == ("eager", None)


def test_a_processor_may_work_in_place_under_vmap():
    zoo.compare_on_kernels(zoo.shared(), logits_processor=[lambda _, x: torch.vmap(lambda row: (row * 1).add_(1))(x)])


def test_a_callback_that_holds_a_numpy_view_of_a_weight_is_taken_to_write():
    def generate(assistant=None):
        model = build()
        view = model.lm_head.weight.detach().numpy()[:32]
        options = changing("logits_processor", lambda: view.fill(0), (20,))
        return model.generate(**prompt(), max_new_tokens=60, **options, assistant=assistant)

    assistant = NGramAssistant(draft_tokens=15, prediction=build().generate(**prompt(), max_new_tokens=60)[0, 24:])
    zoo.assert_same(generate(assistant), generate())
    assert "keeps changing the model" in assistant.stats.reason


@pytest.mark.parametrize("held", ["a table", "an alias", "a context manager", "a weak reference", "a queue", "nothing"])
def test_the_modules_are_checked_only_for_a_callback_that_has_a_way_to_them(held, monkeypatch):
    def generate(assistant=None):
        model, waiting = with_lora(), queue.Queue()
        waiting.put(model if held == "a queue" else None)
        table, alias = model.get_decoder().layers[0].mlp.up_proj.scaling, model.lm_head.weight.data
        switch, weak = model.disable_adapter(), weakref.ref(model)
        change = {
            "a table": lambda: table.update(default=-4.0),
            "an alias": alias.neg_,
            "a context manager": switch.__enter__,
            "a weak reference": lambda: weak().base_model.disable_adapter_layers(),
            "a queue": lambda: waiting.get().base_model.disable_adapter_layers(),
            "nothing": lambda: waiting.put(torch.ones(3).add_(1)),
        }[held]
        options = changing("logits_processor", change, (20,))
        return model.generate(**prompt(), max_new_tokens=60, **options, assistant=assistant)

    answers, may_hold = [], Watch._may_hold
    monkeypatch.setattr(Watch, "_may_hold", lambda *args: answers.append(may_hold(*args)) or answers[-1])
    unchanged = with_lora().generate(**prompt(), max_new_tokens=60)
    assistant = NGramAssistant(draft_tokens=15, prediction=unchanged[0, 24:].index_fill(0, torch.tensor([9]), 1))
    zoo.assert_same(generate(assistant), plain := generate())
    zoo.assert_speculated(assistant.stats)
    assert answers[0] == (held != "nothing") != torch.equal(plain, unchanged) and assistant.stats.backend == "replay"
