"""The public classes, and what they say to bad input."""

import copy
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
import zoo
from zoo import assert_same, prompt

import anpd
from anpd import Assistant, DraftTree, NGramAssistant, NGramCandidateGenerator, hook


@pytest.fixture
def model():
    return zoo.shared()


def run(model, assistant=None, lengths=(24,), **options):
    return model.generate(**prompt(lengths), **{"max_new_tokens": 120} | options, assistant=assistant)


@pytest.mark.parametrize(
    ("assistant", "mode"),
    [(NGramAssistant(), "tree"), (NGramAssistant(draft_tokens=5), "tree"), (NGramAssistant.paper(), "chain")],
    ids=repr,
)
def test_each_setting_speculates_and_counts_its_passes(assistant, mode):
    model, widths = zoo.build(dtype=torch.float64), []  # Without kernels, no pass is padded to a wider size.
    plain, assistant.trust_hooks = run(model, repetition_penalty=0.5), True
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    assert_same(run(model, assistant, repetition_penalty=0.5), plain)
    stats = assistant.stats
    zoo.assert_speculated(stats)
    assert (stats.mode, stats.tokens, stats.passes) == (mode, 120, len(widths))
    assert stats.tokens_per_pass == 120 / len(widths)
    assert str(stats).startswith(f"120 tokens in {len(widths)} passes") and "\n" not in str(stats)
    if assistant.draft_tokens != "auto":
        assert max(widths[1:]) == assistant.draft_tokens + 1
        assert stats.drafted == sum(widths[1:]) - len(widths[1:])


def test_no_draft_tokens_is_one_token_a_pass(model):
    assistant = NGramAssistant(draft_tokens=0)
    assert_same(run(model, assistant), run(model))
    assert assistant.stats == anpd.Stats(120, 120, 0, 0, "plain", "draft_tokens=0")


def test_no_text_outlives_a_call_and_copies_work(model):
    assistant = NGramAssistant(draft_tokens=8)
    assert assistant.stats.tokens_per_pass == 0
    run(model, assistant)
    first = assistant.stats
    for other in (assistant, copy.deepcopy(assistant), pickle.loads(pickle.dumps(assistant))):
        run(model, other)
        assert other.stats == first


@pytest.mark.parametrize("form", ["list", "tensor", "row", "array", "text", "text, tokenizer later"])
def test_a_prediction_in_any_form(model, form):
    tokenizer, options = zoo.tokenizer(), {"suppress_tokens": [0, 1]}
    plain = run(model, **options)
    ids = plain[0, 24:].clone()
    ids[50:53] = 5
    text = tokenizer.decode(ids)
    value = {"list": ids.tolist(), "tensor": ids, "row": ids[None], "array": ids.numpy()}.get(form, text)
    assistant = NGramAssistant(draft_tokens=15, prediction=value, tokenizer=tokenizer if form == "text" else None)
    assert_same(run(model, assistant, tokenizer=tokenizer if "later" in form else None, **options), plain)
    zoo.assert_speculated(assistant.stats)
    assert assistant.stats.passes <= 16


def test_settings_can_be_changed_between_calls(model):
    assistant = NGramAssistant(draft_tokens=15)
    assistant.prediction, assistant.memory = run(model)[0, 24:], anpd.Memory()
    run(model, assistant)
    assert assistant.stats.passes <= 12 and "144 tokens" in repr(assistant.memory)


def test_a_prediction_for_each_row(model):
    plain = run(model, lengths=(24, 11))
    assistant = NGramAssistant(draft_tokens=15, prediction=[plain[0, 24:], plain[1, 24:].tolist()])
    assert_same(run(model, assistant, (24, 11)), plain)
    assert assistant.stats.passes <= 11
    with pytest.raises(ValueError, match="2 answers, but the batch has 3"):
        run(model, assistant, (24, 11, 5))


def test_a_prediction_from_another_vocabulary_is_harmless(model):
    assert_same(run(model, NGramAssistant(prediction=[5, 70_000, 6, 64] * 9)), run(model))


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"draft_tokens": -1}, ValueError, "draft_tokens is -1"),
        ({"draft_tokens": 10**9}, ValueError, "from 0 to 1024"),
        ({"draft_tokens": "fast"}, ValueError, '"auto"'),
        ({"draft_tokens": 2.5}, TypeError, "whole number"),
        ({"draft_tokens": True}, TypeError, "whole number"),
        ({"draft_tokens": None}, TypeError, "whole number"),
        ({"prediction": 7}, TypeError, "text or a list of token ids"),
        ({"prediction": b"text"}, TypeError, "bytes is neither"),
        ({"prediction": [1.5]}, TypeError, "float is neither"),
        ({"prediction": [[[1]]]}, TypeError, "list is neither"),
        ({"prediction": [3, -100]}, ValueError, "-100, which is not a token id"),
        ({"tokenizer": "gpt2"}, TypeError, "AutoTokenizer"),
    ],
)
def test_a_wrong_setting(settings, error, words):
    with pytest.raises(error, match=words):
        NGramAssistant(**settings)


def test_a_wrong_call_is_refused_before_the_cache_is_touched(model, monkeypatch):
    cache = transformers.DynamicCache()
    for assistant, options, error, words in [
        (NGramAssistant, {}, TypeError, r"Call it: assistant=NGramAssistant\(\)"),
        ("ngram", {}, TypeError, "not a str"),
        (model, {}, TypeError, "DraftModelAssistant"),
        (zoo.Oracle([], {}), {}, TypeError, r"anpd.Assistant\("),
        (Assistant(object), {}, TypeError, "needs a method `start`"),
        (NGramAssistant(prediction="text"), {}, ValueError, "Pass tokenizer="),
        (NGramAssistant(), {"assistant_model": model}, ValueError, "`assistant=` and `assistant_model=`"),
        (NGramAssistant(), {"prompt_lookup_num_tokens": 3}, ValueError, "`prompt_lookup_num_tokens=`"),
    ]:
        with pytest.raises(error, match=words):
            run(model, assistant, **options, **{zoo.CACHE: cache})
    monkeypatch.setenv("ANPD_KERNELS", "fast")
    with pytest.raises(ValueError, match="auto, lanes or torch"):
        run(model, NGramAssistant(), **{zoo.CACHE: cache})
    assert cache.get_seq_length() == 0


@pytest.mark.parametrize(
    ("draft", "error", "words"),
    [
        ([1, 2], TypeError, "Return a DraftTree"),
        (DraftTree.chain(99, [1]), ValueError, "drafted from token 99"),
    ],
)
def test_a_drafter_that_breaks_the_protocol(model, draft, error, words):
    class Broken:
        def start(self, context): ...
        def observe(self, result): ...
        def draft(self, budget):
            return draft

    with pytest.raises(error, match=words):
        run(model, Assistant(Broken))


def test_a_drafter_is_shown_each_token_once_and_the_models_guesses(model):
    shown, inputs = [], prompt((24, 11))
    plain = model.generate(**inputs, max_new_tokens=30)

    class Watching(zoo.Oracle):
        def start(self, context):
            super().start(context)
            self.text = context.prompt.tolist()
            shown.append(self.text)

        def observe(self, result):
            super().observe(result)
            assert result.top_ids.shape == result.top_chances.shape == (len(result.tree), 2)
            self.text += result.tokens.tolist()
            expected = model(torch.tensor([self.text[:-1]])).logits[0, -1].softmax(-1).topk(2)
            assert result.top_ids[result.path[-1]].tolist() == expected.indices.tolist()
            np.testing.assert_allclose(result.top_chances[result.path[-1]], expected.values, rtol=1e-3)

    assistant = Assistant(lambda: Watching(plain[:, 24:].tolist(), {}), draft_tokens=9)
    model.generate(**inputs, max_new_tokens=30, assistant=assistant)
    zoo.assert_speculated(assistant.stats)
    assert shown == [plain[0].tolist(), plain[1, 13:].tolist()]


def test_the_candidate_generator_in_transformers_own_loop():
    model, matches = zoo.build(), []
    plain = run(model, repetition_penalty=0.5)

    class Counting(NGramCandidateGenerator):
        def update_candidate_strategy(self, input_ids, scores, num_matches):
            matches.append((int(num_matches), scores.shape[1] - 1))
            super().update_candidate_strategy(input_ids, scores, num_matches)

    generator = Counting(6, max_length=144)
    model._get_candidate_generator = lambda **_: generator
    for _ in range(2):  # It notices that the second call is a new text.
        assert_same(run(model, repetition_penalty=0.5, prompt_lookup_num_tokens=6), plain)
    accepted, drafted = map(sum, zip(*matches))
    assert 0 < accepted < drafted


def test_installing_twice_wraps_once_and_keeps_the_signature():
    def depth(function):
        return 1 + depth(function.__wrapped__) if hasattr(function, "__wrapped__") else 0

    before = depth(transformers.GenerationMixin.generate)
    hook.install(transformers.GenerationMixin, anpd.assistants.request_for)
    assert depth(transformers.GenerationMixin.generate) == before
    assert "streamer" in inspect.signature(transformers.GenerationMixin.generate).parameters


@pytest.mark.parametrize("change", ["4.57.0", "5.16.2", "6.0.0.dev0", "no private name"])
def test_an_unsupported_transformers_troubles_only_those_who_pass_an_assistant(model, monkeypatch, change):
    plain = run(model)
    if change[0].isdigit():
        monkeypatch.setattr(hook.transformers, "__version__", change)
    else:
        monkeypatch.setattr(hook, "_NEEDED", ("_gone",))
    with pytest.raises(RuntimeError, match=r"cannot work with transformers .*transformers>=5.17,<6"):
        run(model, NGramAssistant())
    assert_same(run(model), plain)


def test_a_thread_that_ends_leaves_its_stats(model):
    assistant = NGramAssistant()
    run(model, assistant, max_new_tokens=3)
    for work, tokens in (
        (lambda: run(model, assistant, max_new_tokens=9), 9),
        (lambda: (run(model, assistant, max_new_tokens=5), assistant.stats), 5),
    ):
        worker = threading.Thread(target=work)
        worker.start()
        worker.join()
        assert assistant.stats.tokens == tokens
    run(model, assistant, max_new_tokens=4)
    assert assistant.stats.tokens == 4


def test_a_worker_is_not_shown_what_a_later_worker_has_read(model):
    assistant = NGramAssistant()

    def first():
        run(model, assistant, max_new_tokens=3)
        later = threading.Thread(target=lambda: (run(model, assistant, max_new_tokens=5), assistant.stats))
        later.start()
        later.join()
        return assistant.stats.tokens

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(first).result() == 3
