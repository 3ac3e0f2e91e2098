"""Answers that share passes are those that each request gets alone."""

import dataclasses
import functools
import gc
import weakref

import gguf_files
import pytest
import torch
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st

from anpd import Assistant, DraftModelAssistant, NGramAssistant, PromptCache, QuantizedAssistant
from anpd.assistants import request_for
from anpd.batching import room, scheduler
from anpd.batching.room import Room
from anpd.batching.scheduler import Scheduler
from anpd.batching.task import Task
from anpd.model.replay import shared

SAMPLED = {"do_sample": True, "temperature": 0.5, "top_k": 9}
CPU = torch.device("cpu")


@functools.cache
def model_of(name, dtype=torch.bfloat16):
    if name == "quantised":
        return gguf_files.shared("qwen3")
    return zoo.build(name, dtype, **{"max_position_embeddings": 2048} if name in ("llama", "lfm2") else {})


@dataclasses.dataclass
class Client:
    """One request, which notes the scores of every token. It may hang up or fail after some tokens."""

    length: int = 12
    tokens: int = 30
    seed: int = 0
    options: dict = dataclasses.field(default_factory=dict)
    hangs_up: int | None = None
    fails: int | None = None

    def __post_init__(self):
        self.prompt = zoo.prompt((self.length,), self.seed % 3)["input_ids"][0].tolist()
        self.scores, self.results = [], []

    def __call__(self, ids, scores):
        if len(self.scores) == self.fails:
            raise ZeroDivisionError
        self.scores.append(scores.clone())
        return scores

    def is_gone(self):
        return self.hangs_up is not None and len(self.scores) >= self.hangs_up

    def join(self, scheduler, assistant):
        self.assistant, options = assistant, self.options | {"logits_processor": [self]}
        task = Task(request_for(assistant), self.prompt, self.tokens, options, self.seed, self.results.append)
        scheduler.add(iter([task]), self.is_gone)
        return self

    def alone(self, model):
        """The tokens and the scores of `generate` with no drafts."""
        torch.manual_seed(self.seed)
        twin, ids = dataclasses.replace(self, fails=None), torch.tensor([self.prompt])
        options = self.options | {"logits_processor": [twin], "assistant": NGramAssistant(draft_tokens=0)}
        ids = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=self.tokens, **options)
        return ids[0, self.length :].tolist(), twin.scores

    def check(self, model, tolerance=0):
        tokens, scores = self.alone(model)
        torch.testing.assert_close(self.scores, scores[: len(self.scores)], atol=tolerance, rtol=0)
        if self.fails is not None and self.fails == len(self.scores) < len(tokens) and self.results:
            assert isinstance(self.results[0], ZeroDivisionError)
        else:
            assert self.results == [tokens] or (self.is_gone() and not self.results)


def finish(scheduler):
    """Return the most answers that ran at once."""
    most = 0
    while scheduler.is_busy:
        scheduler.advance()
        most = max(most, scheduler.running)
    return most


def run(model, clients, make=NGramAssistant, **options):
    own = Scheduler(model, **options)
    for client in clients:
        client.join(own, make())
    own.most = finish(own)
    return own


def assert_shared(scheduler, clients):
    stats = [client.assistant.stats for client in clients]
    assert scheduler.why_apart is None and scheduler.passes < 0.8 * sum(x.passes for x in stats)
    assert 0 < sum(x.accepted for x in stats) < sum(x.drafted for x in stats)
    assert {x.backend for x in stats} == {"replay"}


def some_clients():
    return [Client(5 + 9 * i, 40 - 3 * i, i, SAMPLED if i % 2 else {}) for i in range(5)]


FAMILIES = "llama", "gpt2", "gemma2", "mistral", "gpt_oss", "qwen3_moe", "lfm2", "qwen3_5_text", "quantised"


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_shares_passes_and_keeps_its_bits(name):
    if zoo.ZOO.get(name, ["tree"])[0] != "tree":
        pytest.skip("with this transformers the model takes no trees")
    model, clients = model_of(name), some_clients()
    assert_shared(run(model, clients), clients)
    for client in clients:
        client.check(model)


sometimes = st.none() | st.none() | st.integers(0, 20)
clients = st.builds(
    Client, st.integers(1, 40) | st.integers(300, 600), st.integers(1, 30), st.integers(0, 99),
    st.sampled_from([{}, SAMPLED, {"repetition_penalty": 1.3, "eos_token_id": [7, 8]}]), sometimes, sometimes,
)  # fmt: skip


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@settings(max_examples=15)
@given(
    st.lists(st.tuples(clients, st.integers(0, 6)), min_size=2, max_size=7), st.integers(2, 6),
    st.sampled_from(["auto", 0, 5]), st.booleans(),
)  # fmt: skip
def test_no_arrival_length_hang_up_or_failure_changes_another_answer(name, arrivals, parallel, size, caches):
    if zoo.ZOO[name][0] != "tree":
        pytest.skip("with this transformers the model takes no trees")
    model, cache = model_of(name), caches and PromptCache()
    own = Scheduler(model, parallel)
    for client, wait in arrivals:
        client.join(own, NGramAssistant(draft_tokens=size, prompt_cache=cache))
        for _ in range(wait):
            own.advance()
    assert finish(own) <= parallel and own.why_apart is None
    for client, _ in arrivals:
        client.check(model)


@pytest.mark.parametrize(("name", "words"), [("bloom", "chain mode"), ("llama4_text", "no replay"), ("mamba", "mode")])
def test_a_model_that_cannot_share_takes_turns_and_says_why(name, words):
    model, clients = model_of(name, torch.float32), some_clients()
    own = run(model, clients)
    assert words in own.why_apart and own.most == len(clients)
    for client in clients:
        client.check(model, 1e-3)


def test_a_model_with_a_state_of_its_own_answers_one_request_at_a_time():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, clients = zoo.build(rope_parameters=rope, max_position_embeddings=32), some_clients()
    own = run(model, clients)
    assert own.most == 1 and "its own modules" in own.why_apart


def test_a_model_with_a_hook_runs_transformers_loop_with_each_seed():
    model, clients = zoo.build(), some_clients()
    model.lm_head.register_forward_hook(lambda *_: None)
    state = torch.get_rng_state()
    assert "hook" in run(model, clients).why_apart and torch.equal(torch.get_rng_state(), state)
    for client in clients:
        client.check(model)


def test_texts_on_either_side_of_a_rope_switch_keep_their_bits():
    model, clients = gguf_files.shared("phi3"), [Client(length, 12, length) for length in (3, 5, 25, 40, 50)]
    run(model, clients)
    for client in clients:
        client.check(model)


@pytest.mark.parametrize("kind", ["copy", "draft model"])
def test_costly_drafters_rest_in_a_shared_pass_and_work_alone(kind):
    model = zoo.build(hidden_size=64, intermediate_size=96)
    draft, clients = zoo.blurred(model), [Client(9, tokens, tokens, SAMPLED) for tokens in (20, 21, 70)]
    make = QuantizedAssistant if kind == "copy" else functools.partial(DraftModelAssistant, draft)
    assert_shared(run(model, clients, lambda: make(draft_tokens=6)), clients)
    assert clients[-1].assistant.stats.accepted > 30
    for client in clients:
        client.check(model)


def test_a_shared_pass_that_gives_other_logits_is_not_used(monkeypatch):
    monkeypatch.setattr(shared, "are_equal", lambda *_: False)
    model, clients = zoo.build(), some_clients()
    assert "other logits" in run(model, clients).why_apart
    for client in clients:
        client.check(model)


def test_a_drafter_that_fails_and_a_text_of_nan_harm_no_other_answer():
    class Broken(zoo.Oracle):
        def draft(self, budget):
            raise ZeroDivisionError

    model = zoo.build()
    model.get_input_embeddings().weight.data[1] = torch.nan
    model.generation_config.suppress_tokens = [1]
    own, clients, spoilt = Scheduler(model), some_clients(), Client()
    spoilt.prompt[3] = 1
    for client in (clients[0], spoilt, *clients[1:]):
        client.join(own, NGramAssistant())
    broken = Client().join(own, Assistant(lambda: Broken([[]], {})))
    finish(own)
    assert isinstance(broken.results[0], ZeroDivisionError) and spoilt.scores[-1].isnan().any()
    assert_shared(own, clients)
    for client in clients:
        client.check(model)


def test_the_likeliest_drafts_get_the_lanes_and_fade_under_load():
    def drafted_per_pass(count):
        clients = [Client(9, 40, seed, {"do_sample": True, "temperature": 9.0}) for seed in range(count)]
        own, sure = Scheduler(model, 64), Client(9, 120)
        sure.join(own, NGramAssistant(prediction=sure.alone(model)[0]))
        for client in clients:
            client.join(own, NGramAssistant())
        finish(own)
        assert sure.assistant.stats.tokens_per_pass > 2.5
        return sum(x.assistant.stats.drafted for x in clients) / sum(x.assistant.stats.passes for x in clients)

    model = model_of("llama")
    assert drafted_per_pass(31) < drafted_per_pass(2)


def test_a_short_question_overtakes_a_long_prompt_and_answers_go_on_meanwhile():
    model = model_of("llama")
    own = Scheduler(model)
    talker, long = Client(9, 400).join(own, NGramAssistant()), Client(1500, 2, 1).join(own, NGramAssistant())
    own.advance()
    own.advance()
    said, short = len(talker.scores), Client(9, 5, 2).join(own, NGramAssistant())
    own.advance()
    assert short.scores and len(talker.scores) > said and not long.scores
    finish(own)
    long.check(model)


def test_a_large_request_does_not_hold_up_a_later_one():
    own, many, late = Scheduler(model_of("llama"), 3), [Client(9, 40 + i) for i in range(12)], Client(9, 2)
    own.add(Task(request_for(NGramAssistant()), x.prompt, x.tokens, {}, 0, x.results.append) for x in many)
    own.advance()
    late.join(own, NGramAssistant())
    own.advance()
    assert late.scores and not any(client.results for client in many)
    own.close()


def test_requests_wait_and_pause_for_memory(monkeypatch):
    for module in (room, scheduler):
        monkeypatch.setattr(module, "AHEAD", 20)
    model, clients = model_of("llama"), [Client(20, 70, seed) for seed in range(5)]
    token = 2 * 2 * 2 * 8 * 2  # layers, keys and values, heads, their size, and bfloat16
    own, most, longest = Scheduler(model, room=Room(CPU, 130 * token)), 0, 0
    for client in clients:
        client.join(own, NGramAssistant(draft_tokens=0))
    while own.is_busy:
        own.advance()
        lengths = [20 + len(client.scores) for client in clients if client.scores and not client.results]
        most, longest = max(most, own.running), max(longest, sum(lengths[1:]))
    assert most == 3 and longest <= 90
    for client in clients:
        client.check(model)
    assert run(model, some_clients(), room=Room(CPU, 1)).most == 1


def test_nothing_of_a_request_or_of_the_model_is_kept():
    model, clients = zoo.build(), [*some_clients(), Client(hangs_up=3), Client(fails=3)]
    own, references = run(model, clients), [*map(weakref.ref, clients)]
    del clients
    gc.collect()
    assert not any(reference() for reference in references)
    reference = weakref.ref(model)
    del model, own
    gc.collect()
    assert reference() is None
