"""`model.generate_batch(..., assistant=...)`."""

import pytest
import torch
import zoo
from transformers import ContinuousBatchingConfig, GenerationConfig

import anpd
from anpd import NGramAssistant

PROMPTS = [zoo.prompt((length,), length)["input_ids"][0].tolist() for length in (5, 30, 17, 9)]
CONFIG = {"max_new_tokens": 30, "eos_token_id": 7}
SMALL = {"num_blocks": 16, "max_batch_tokens": 64}  # transformers would otherwise take most of the memory.


def alone(model, **options):
    return [model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in PROMPTS]


def answers(results):
    return [result.generated_tokens for result in results.values()]


def test_the_results_are_those_of_transformers_own_method():
    model, assistant = zoo.build(), NGramAssistant()
    arguments = PROMPTS, GenerationConfig(**CONFIG), ContinuousBatchingConfig(**SMALL, return_logprobs=True), True
    ours, theirs = model.generate_batch(*arguments, assistant=assistant), zoo.build().generate_batch(*arguments)
    assert list(ours) == list(theirs) and answers(ours) == alone(model, **CONFIG)
    for one, other in zip(ours.values(), theirs.values()):
        assert type(one) is type(other) and len(one.timestamps) == len(other.timestamps)
        for name in ("request_id", "prompt_ids", "generated_tokens", "status", "error"):
            assert getattr(one, name) == getattr(other, name)
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-3)
        assert one.created_time <= one.lifespan[0] < one.timestamps[0] < one.lifespan[1]
    stats = assistant.stats
    zoo.assert_speculated(stats)
    assert (stats.backend, stats.slowed_by) == ("replay", ()) and stats.passes <= 30 + len(PROMPTS)
    assert (stats.tokens, stats.prompt_tokens) == (sum(map(len, answers(ours))), sum(map(len, PROMPTS)))


def test_keywords_and_a_prediction_for_each_prompt_are_followed():
    model, options = zoo.shared(), {"max_new_tokens": 30, "repetition_penalty": 1.5}
    assistant = NGramAssistant(prediction=(wanted := alone(model, **options)), draft_tokens=9)
    assert answers(model.generate_batch(PROMPTS, **options, assistant=assistant)) == wanted
    assert assistant.stats.accepted > 90


def test_samples_have_transformers_keys_read_their_prompt_once_and_follow_the_seed():
    def sample(seed):
        torch.manual_seed(seed)
        return zoo.shared().generate_batch(PROMPTS[:2], config, assistant=assistant)

    config, assistant = GenerationConfig(max_new_tokens=20, do_sample=True, num_return_sequences=3), NGramAssistant()
    results = sample(0)
    assert list(results)[:4] == ["req_0__child#0", "req_0__child#1", "req_0", "req_1__child#0"]
    assert len(set(map(tuple, answers(results)))) == 6 and assistant.stats.cached_tokens == 2 * (4 + 29)
    assert answers(sample(0)) == answers(results) != answers(sample(1))


def test_a_bad_prompt_fails_alone(warned):
    results = zoo.shared().generate_batch([[], PROMPTS[0], [64]], max_new_tokens=5, assistant=NGramAssistant())
    assert [result.status.name for result in results.values()] == ["FAILED", "FINISHED", "FAILED"]
    assert "from 0 to 63" in results["req_2"].error and len(results["req_1"].generated_tokens) == 5
    assert "failed" in warned()[0]
    assert zoo.shared().generate_batch([], assistant=NGramAssistant()) == {}


@pytest.mark.parametrize(("inputs", "options", "words"), [
    (["text"], {}, "lists of token ids"), ([1, 2], {}, "lists of token ids"), (PROMPTS, {"num_beams": 2}, "no beam"),
    (PROMPTS, {"streamer": print}, "share one streamer"), (PROMPTS, {"max_new_token": 3}, "max_new_token"),
    (PROMPTS, {"continuous_batching_config": ContinuousBatchingConfig(max_requests_per_batch=-1)}, "1 or more"),
])  # fmt: skip
def test_a_wrong_argument_is_refused(inputs, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        zoo.shared().generate_batch(inputs, **options, assistant=NGramAssistant())


def test_a_model_that_takes_turns_says_so():
    model, assistant = zoo.shared("bloom"), NGramAssistant()
    assert answers(model.generate_batch(PROMPTS, **CONFIG, assistant=assistant)) == alone(model, **CONFIG)
    assert "take turns" in assistant.stats.slowed_by[0]


def test_an_enabled_model_runs_it_only_where_the_results_are_the_same(warned):
    model = zoo.build()
    wanted, assistant = alone(model, max_new_tokens=30), anpd.enable(model)
    model.generation_config.eos_token_id = wanted[0][2]  # transformers' method reads only the config that it is given.
    assert answers(model.generate_batch(PROMPTS, GenerationConfig(max_new_tokens=30))) == wanted
    assert assistant.stats.accepted and not warned()
    for words, config in (("samples", {"do_sample": True}), ("repetition_penalty", {"repetition_penalty": 1.2})):
        assert model.generate_batch([], GenerationConfig(max_new_tokens=3, **config)) == {}
        assert words in assistant.stats.reason and assistant.stats.reason in warned()[-1]
