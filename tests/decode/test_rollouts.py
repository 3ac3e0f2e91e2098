"""Several answers to one prompt: sampled rows at their own pace, a shared prefill, and a training loop."""

import sys
import types

import accelerate
import pytest
import torch
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st

import anpd
from anpd import Memory, NGramAssistant
from anpd.decode import noise
from anpd.model.prefill.equal_rows import EqualRows
from anpd.ngram.knowledge import Knowledge
from anpd.ngram.tree import NgramTable

SAMPLED = {"do_sample": True, "temperature": 0.6, "max_new_tokens": 40}


class Callbacks:
    """A processor, a criterion and a streamer, which note what they are shown. One of them may draw numbers."""

    def __init__(self, kind):
        self.kind, self.seen = kind, []

    def process(self, ids, scores):
        self.seen.append(ids.tolist())
        if self.kind == "drawing processor":
            return scores + torch.rand(scores.shape)
        return scores + scores.mean(0) if self.kind == "processor across rows" else scores

    def stop(self, ids, scores, **_):
        return torch.rand(len(ids)) < 0.02 if self.kind == "drawing criterion" else ids[:, -1] == 9

    def put(self, ids):
        self.seen.append(ids.tolist())
        if self.kind == "drawing streamer" and len(self.seen) == 7:
            torch.rand(1)

    def end(self):
        self.seen.append("end")

    @property
    def options(self):
        own = {"logits_processor": [self.process]} if "processor" in self.kind else {}
        return own | ({"stopping_criteria": [self.stop]} if "criterion" in self.kind else {}) | {"streamer": self}


KINDS = "streamer", "processor", "criterion", "drawing processor", "drawing criterion", "drawing streamer"


@settings(max_examples=40)
@given(
    st.sampled_from(["llama", "mistral", "t5"]), st.lists(st.integers(2, 20), min_size=1, max_size=2),
    st.integers(2, 4), st.integers(0, 2**16), st.sampled_from([*KINDS, "processor across rows"]),
    st.sampled_from([None, 5, [5, 6, 7]]),
    st.sampled_from([{}, {"top_p": 0.8, "repetition_penalty": 1.2}, {"top_k": 0, "min_new_tokens": 6}]), st.booleans(),
)  # fmt: skip
def test_sampled_rows_give_plains_tokens_and_random_state(name, lengths, copies, seed, kind, ends, more, whole):
    def run(assistant):
        torch.manual_seed(seed)
        result = model.generate(**inputs, **options, **(own := Callbacks(kind)).options, assistant=assistant)
        return result, own.seen, torch.get_rng_state()

    model, inputs = zoo.shared(name, torch.float64), zoo.prompt(lengths, seed)
    options = SAMPLED | more | {"num_return_sequences": copies, "eos_token_id": ends}
    options |= {"return_dict_in_generate": True, "output_scores": True} if whole else {}
    (plain, seen, state), (ours, our_seen, our_state) = run(None), run(NGramAssistant(draft_tokens=9))
    zoo.assert_same(ours, plain)
    assert our_seen == seen and torch.equal(our_state, state)


def sample(model, assistant, copies=4, **options):
    torch.manual_seed(3)
    return model.generate(**zoo.prompt(), **SAMPLED, num_return_sequences=copies, **options, assistant=assistant)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_each_sampled_row_accepts_its_own_tokens(name):
    if zoo.ZOO[name][0] != "tree":
        pytest.skip("with this transformers the model takes no trees")
    model, assistant = zoo.shared(name), NGramAssistant(draft_tokens=15)
    assert torch.equal(sample(model, assistant, 8), sample(model, None, 8))
    zoo.assert_speculated(assistant.stats)
    zoo.assert_backend(model, assistant.stats)
    assert assistant.stats.tokens_per_row_pass > 1.5  # In step, eight rows would seldom all be right.


def test_rows_advance_together_if_torch_draws_in_another_way(monkeypatch):
    sample(zoo.shared(), assistant := NGramAssistant(draft_tokens=15), 8)
    apart = assistant.stats.passes
    monkeypatch.setattr(noise, "_draws_by_noise", lambda _: False)
    assert torch.equal(sample(zoo.shared(), assistant, 8), sample(zoo.shared(), None, 8))
    assert assistant.stats.passes > 1.2 * apart


def test_chances_that_are_not_numbers_raise_torchs_own_error():
    model = zoo.build()
    model.get_input_embeddings().weight.data[int(sample(model, None)[1, 30])] = torch.nan
    for assistant in (None, NGramAssistant()):
        with pytest.raises(RuntimeError, match="probability tensor"):
            sample(model, assistant)


def test_tables_of_one_prompt_draft_from_one_another_and_count_it_once():
    known, prompt, text = Knowledge(), [1, 2, 3], list(range(10, 30))
    ahead, behind, apart = NgramTable(prompt, known=known), NgramTable(prompt, known=known), NgramTable(prompt)
    ahead.extend(text)
    for table in (behind, apart):
        table.extend(text[:4])
    assert behind.grow(3, False).tokens.tolist() == text[3:7] != apart.grow(3, False).tokens.tolist()
    assert behind.followers([1, 2]) == ({3: 1}, 1)


def test_only_the_rows_of_one_prompt_in_one_call_are_siblings():
    class Noting(zoo.Oracle):
        def start(self, context):
            shared.append(context.siblings)
            super().start(context)

    shared, assistant = [], anpd.Assistant(lambda: Noting([[]] * 2, {}))
    for _ in range(2):
        zoo.shared().generate(**zoo.prompt((9, 7)), **SAMPLED, num_return_sequences=2, assistant=assistant)
    assert [list(map(id, shared)).index(id(own)) for own in shared] == [0, 0, 2, 2, 4, 4, 6, 6]
    whisper = zoo.shared("whisper")
    whisper.generate(**zoo.inputs_for(whisper, (1, 1)), max_new_tokens=3, assistant=assistant)
    assert shared[-1] is not shared[-2]  # Two clips have the same first tokens.


def test_a_memory_learns_every_sampled_answer():
    model, memory = zoo.shared(), Memory()
    passes = []
    for _ in range(2):
        sample(model, assistant := NGramAssistant(draft_tokens=15, memory=memory))
        passes.append(assistant.stats.passes)
    assert passes[1] < 0.7 * passes[0]


@pytest.fixture
def read(monkeypatch):
    """How many rows each shared prefill has read."""
    counts, spread = [], EqualRows.spread
    monkeypatch.setattr(EqualRows, "spread", lambda own, *args: counts.append(len(own.ids)) or spread(own, *args))
    return counts


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text", "bloom", "t5", "whisper"])
@pytest.mark.parametrize("caches", [False, True])
def test_equal_prompts_are_read_once(name, caches, read):
    model, assistant = zoo.shared(name), NGramAssistant(prompt_cache=caches)
    inputs = {key: x[[0, 1, 0, 0, 1]] for key, x in zoo.inputs_for(model, (20, 9)).items()}
    for _ in range(2):
        zoo.check(model, assistant, inputs, speculates=False, max_new_tokens=9, do_sample=name != "whisper")
    assert read == [2, 2]


def test_rows_that_differ_in_any_input_or_that_a_hook_sees_are_all_read(read):
    model, ids = zoo.build(), zoo.prompt()["input_ids"].repeat(2, 1)
    mask = torch.ones_like(ids).index_fill(1, torch.tensor(0), 0) | torch.tensor([[0], [1]])
    zoo.check(model, NGramAssistant(), {"input_ids": ids, "attention_mask": mask}, speculates=False)
    model.model.norm.register_forward_hook(lambda *_: None)
    zoo.check(model, NGramAssistant(trust_hooks=True), {"input_ids": ids}, speculates=False)
    assert not read


def test_the_stats_print_what_a_row_gains():
    sample(zoo.shared(), assistant := NGramAssistant(draft_tokens=0), 8)
    assert assistant.stats.tokens_per_pass == 8 and "(1.00 a pass for a row)" in str(assistant.stats)


_TRAINER = """
import functools, types

def wrap(model):
    original = model.forward

    @functools.wraps(type(model).forward)
    def forward(self, *args, training_only=False, **kwargs):
        output = original(*args, **kwargs)
        output.logits = output.logits * 1.25
        return output

    model.forward = types.MethodType(forward, model)
"""


@pytest.mark.parametrize("autocast", [False, True])
def test_a_trainers_wrapped_model_is_replayed_while_its_weights_change(autocast, monkeypatch):
    """The wrapper has the form of TRL's, but changes the logits, to show that it still runs."""
    monkeypatch.setitem(sys.modules, "trl.trainer.utils", trl := types.ModuleType("trl.trainer.utils"))
    exec(_TRAINER, vars(trl))
    model, twin = zoo.build().train(), zoo.build().train()
    for each in (model, twin):
        trl.wrap(each)
    if autocast:  # accelerate does this. The rollouts are then those of the weights' own precision.
        inner = torch.autocast("cpu", torch.bfloat16)(model.forward.__func__)
        model.forward = types.MethodType(accelerate.utils.convert_outputs_to_fp32(inner), model)
    assistant, runner, kept = NGramAssistant(draft_tokens=7), anpd.model.runner.ModelRunner.of(model), []
    for _ in range(3):
        model.enable_input_require_grads()
        assert torch.equal(sample(model, assistant), sample(twin, None))
        zoo.assert_speculated(assistant.stats)
        assert (assistant.stats.backend, assistant.stats.slowed_by) == ("replay", ())
        kept.append((len(runner.verdicts), runner._plans))
        for each in (model, twin):
            each.lm_head.weight.data = each.lm_head.weight.data.copy_(each.lm_head.weight.data.roll(1, 0))
    assert kept[1] == kept[2]
