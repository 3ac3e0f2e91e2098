"""The assistant reaches the call that it was given to, and one that reaches no call says so."""

import pytest
import torch
import transformers
import zoo
from zoo import assert_same, assert_speculated, compare, prompt

from anpd import NGramAssistant


@pytest.fixture
def model():
    return zoo.build()


def test_token_healing_leaves_the_assistant_to_the_real_call(model):
    from tokenizers import Tokenizer, decoders, models

    words = ["<pad>", "<s>", " ", *"abcdefgh", *(first + second for first in "abcdefgh" for second in "abcdefgh")]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words[: zoo.VOCABULARY])}, []))
    backend.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", bos_token="<s>")
    inputs = {"input_ids": tokenizer("bad cafe fed a", return_tensors="pt").input_ids}
    ours, _, stats = compare(model, inputs, token_healing=True, tokenizer=tokenizer)
    assert ours[0, 13] != inputs["input_ids"][0, 13], "the last token was healed"
    assert stats.tokens == 48


def test_a_streamer_may_call_generate_when_it_is_shown_the_prompt(model):
    class Curious:
        def put(self, ids):
            if ids.dim() == 2:
                model.generate(ids, max_new_tokens=2)

        def end(self):
            pass

    assert compare(model, streamer=Curious())[2].tokens == 48


def test_a_call_within_beam_search_does_not_take_the_assistant(model):
    def nested(ids, scores):
        model.generate(ids[:1], max_new_tokens=1)
        return scores

    *_, stats = compare(model, speculates=False, num_beams=2, max_new_tokens=4, logits_processor=[nested])
    assert stats.tokens == 4 and "num_beams=1" in stats.reason


def test_a_call_within_a_call_may_have_an_assistant_of_its_own(model):
    inner = []

    def nested(ids, scores):
        if ids.shape[1] == 30:
            with torch.random.fork_rng():
                inner.append(compare(model, prompt(seed=3), max_new_tokens=20)[2].tokens)
        return scores

    assert compare(model, logits_processor=[nested])[2].tokens == 48 and inner == [20, 20]


def test_stats_cover_every_stretch_of_long_audio():
    model, assistant, steps = zoo.build("whisper"), NGramAssistant(draft_tokens=6), []
    model.generation_config.update(no_timestamps_token_id=62, eos_token_id=61, allow_custom_entries=True)
    model.generation_config.update(
        is_multilingual=True, lang_to_id={"<|en|>": 2, "<|fr|>": 3}, allow_custom_entries=True
    )
    model.generation_config._from_model_config = False
    features = torch.randn((1, 8, 60), generator=torch.Generator().manual_seed(0)).to(model.dtype)

    def count(ids, scores):
        steps.append(ids.shape[1])
        return scores

    options = {"return_timestamps": True, "max_new_tokens": 40, "suppress_tokens": [61]}
    plain = model.generate(features, **options, logits_processor=[count])
    assert_same(model.generate(features, **options, assistant=assistant), plain)
    assert assistant.stats.tokens == len(steps) > 40
    assert_speculated(assistant.stats)


@pytest.mark.parametrize("place", ["model", "call"])
def test_an_assistant_in_a_generation_config_warns_once(model, warned, place):
    assistant, config = NGramAssistant(), transformers.GenerationConfig(max_new_tokens=5)
    plain = model.generate(**prompt(), generation_config=config)
    (config if place == "call" else model.generation_config).assistant = assistant
    for _ in range(2):
        assert_same(model.generate(**prompt(), generation_config=config), plain)
    assert len(warned()) == 1 and "generate(assistant=...)" in warned()[0]
    assert assistant.stats.reason in warned()[0]


@pytest.mark.parametrize("name", ["llama", "whisper"])
def test_the_keyword_works_whatever_the_config_holds(warned, name):
    model = zoo.build(name)
    model.generation_config.assistant = "a custom entry"
    compare(model, return_dict_in_generate=True)
    assert not [message for message in warned() if "assistant" in message]


def test_a_setting_of_the_stock_assisted_loop_warns(model, warned):
    compare(model, num_assistant_tokens=3)
    assert "num_assistant_tokens= does nothing" in warned()[-1] and "draft_tokens=" in warned()[-1]


@pytest.mark.skipif(not hasattr(transformers.GenerationConfig(), "use_mtp"), reason="this version has no use_mtp")
def test_use_mtp_is_named(model):
    lookup = transformers.generation.PromptLookupCandidateGenerator(torch.tensor([0]), max_length=32)
    model._get_candidate_generator = lambda **_: lookup  # The tiny model has no layers to predict several tokens.
    *_, stats = compare(model, speculates=False, use_mtp=True, max_new_tokens=8)
    assert stats.mode == "plain" and "use_mtp=False" in stats.reason


def test_custom_generate_is_named(model):
    def twice(model, input_ids, **_):
        return model.generate(model.generate(input_ids, max_new_tokens=2), max_new_tokens=3)

    *_, stats = compare(model, speculates=False, custom_generate=twice)
    assert stats.tokens == 5 and "custom_generate" in stats.reason


@pytest.mark.skipif(zoo.CACHE != "cache", reason="this transformers has not renamed the keyword")
@pytest.mark.parametrize("assistant", [None, NGramAssistant()])
def test_a_deprecated_keyword_is_blamed_on_the_caller(assistant):
    cache = transformers.DynamicCache()
    with pytest.warns(FutureWarning, match="past_key_values") as caught:
        zoo.shared().generate(**zoo.prompt(), max_new_tokens=3, past_key_values=cache, assistant=assistant)
    assert [warning.filename for warning in caught] == [__file__] and cache.get_seq_length() == 26
