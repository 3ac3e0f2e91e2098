"""`PromptCache` and `prompt_cache=`: the settings, the size, and what outlives what."""

import copy
import gc
import math
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
import zoo
from commands import save_model
from interrupting import Interrupter, moments
from prompting import DOCUMENT, Asker, padded, refusal, words

import anpd
from anpd.cli.main import main
from anpd.model.prefill.prompt_cache import view_of
from anpd.model.snapshot import parts_of
from anpd.model.verify import reuse


def held_bytes(cache):
    """The memory of the tensors that the cache refers to, counted from outside."""
    runs = [node.run for tree in cache._trees.values() for node in tree._nodes.values()]
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in parts_of(runs, 8)[1]}.values())


def fill(model, cache, prompt, tokens=2):
    assistant = anpd.NGramAssistant(draft_tokens=0, prompt_cache=cache)
    model.generate(**padded(prompt), max_new_tokens=tokens, assistant=assistant)
    return assistant.stats


def test_it_is_off_unless_asked_for_and_can_be_set_later():
    model, assistant = zoo.build(), anpd.NGramAssistant()
    assert assistant.prompt_cache is None and anpd.enable(model, assistant).prompt_cache is None
    cache = anpd.enable(model, assistant, prompt_cache=True).prompt_cache
    assistant.prompt_cache = True
    assert assistant.prompt_cache is cache and cache.megabytes == 2048
    for cached in (0, 59):
        model.generate(**padded(DOCUMENT), max_new_tokens=3)
        assert assistant.stats.cached_tokens == cached
    cache.clear()
    assert cache.used_megabytes == 0 == fill(model, cache, DOCUMENT).cached_tokens
    assistant.prompt_cache = False
    assert assistant.prompt_cache is None


@pytest.mark.parametrize(
    ("value", "error"), [(0, ValueError), (math.nan, ValueError), ("2G", TypeError), (True, TypeError)]
)
def test_a_wrong_setting_is_refused_with_its_cure(value, error):
    with pytest.raises(error, match="Give a number above 0"):
        anpd.PromptCache(value)
    with pytest.raises(TypeError, match="PromptCache"):
        anpd.enable(zoo.shared(), prompt_cache=512)


def test_a_copy_holds_no_text():
    assistant = anpd.NGramAssistant(prompt_cache=anpd.PromptCache(3))
    fill(zoo.shared(), assistant.prompt_cache, DOCUMENT)
    for other in (copy.deepcopy(assistant), pickle.loads(pickle.dumps(assistant))):
        assert (other.prompt_cache.megabytes, other.prompt_cache.used_megabytes) == (3, 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda model, _: anpd.QuantizedAssistant(4, draft_tokens=5, prompt_cache=True),
        lambda model, _: anpd.LayerSkipAssistant([1], draft_tokens=3, prompt_cache=True),
        lambda model, _: anpd.DraftModelAssistant(zoo.blurred(model), draft_tokens=3, prompt_cache=True),
        lambda model, heads: anpd.MedusaAssistant(heads(), draft_tokens=5, prompt_cache=True),
    ],
    ids=["low-bit copy", "layer skipping", "draft model", "heads"],
)
def test_every_drafter_goes_on_from_the_cache(make, tmp_path):
    def heads():
        assert main(["train-heads", save_model(tmp_path), "-o", str(tmp_path / "heads"), "--tokens", "300"]) == 0
        return tmp_path / "heads"

    model = zoo.shared()
    assistant = make(model, heads)
    zoo.check(model, assistant, padded(DOCUMENT))
    stats = zoo.check(model, assistant, padded([*DOCUMENT[:50], 61], [*DOCUMENT[:50], 62, 63]))
    assert stats.cached_tokens >= 98 and stats.backend == "replay"
    assert len(assistant.prompt_cache._trees) == 1 + isinstance(assistant, anpd.DraftModelAssistant)


def test_it_works_through_a_pipeline():
    pipe = transformers.pipeline("text-generation", zoo.build(), tokenizer=zoo.tokenizer())
    assistant, options = anpd.NGramAssistant(prompt_cache=True), {"max_new_tokens": 9, "do_sample": False}
    for question, cached in (("who", 0), ("why", 32)):
        assert pipe("a long text " * 2 + "about " + question, **options, assistant=assistant) == pipe(
            "a long text " * 2 + "about " + question, **options
        )
        assert assistant.stats.cached_tokens == cached


@pytest.mark.parametrize("name", ["gemma3_text", "lfm2"])
def test_threads_share_one_small_cache(name):
    model, assistant = zoo.shared(name), anpd.NGramAssistant(draft_tokens=4, prompt_cache=anpd.PromptCache(0.1))
    prompts = [padded(DOCUMENT[: 30 + 10 * (number % 3)] + words(9, number)) for number in range(16)]

    def ask(inputs):
        return model.generate(**inputs, max_new_tokens=8, assistant=assistant).tolist(), assistant.stats.cached_tokens

    with ThreadPoolExecutor(4) as pool:
        answers, cached = zip(*pool.map(ask, prompts))
    assert list(answers) == [model.generate(**inputs, max_new_tokens=8).tolist() for inputs in prompts]
    assert max(cached) >= 30 and 0 < assistant.prompt_cache.used_megabytes <= 0.1


def test_forty_prompts_hold_their_common_prefix_once():
    model, cache, system = zoo.shared(max_position_embeddings=2048), anpd.PromptCache(), words(1000, 99)
    sizes = [fill(model, cache, system + words(30, n), 1) and held_bytes(cache) for n in range(40)]
    assert sizes[0] == 1030 * 256 and sizes[-1] <= 2200 * 256 <= cache.used_megabytes * 2**20


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2"])
def test_it_stays_within_its_size_and_drops_the_least_recently_used(name):
    model, cache = zoo.shared(name), anpd.PromptCache(0.1)
    fill(model, cache, DOCUMENT)
    for number in range(6):
        fill(model, cache, [61, *words(59, number)][number > 0 :])
        assert fill(model, cache, DOCUMENT).cached_tokens == 59
        assert held_bytes(cache) <= cache.used_megabytes * 2**20 <= 0.1 * 2**20
    assert fill(model, cache, [61, *words(59, 0)]).cached_tokens == 0


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_a_text_that_is_too_long_keeps_its_beginning_and_says_so(name, monkeypatch):
    monkeypatch.setattr(reuse, "CPU", reuse.CPU._replace(least=256, most=256))
    ask = Asker(zoo.shared(name), anpd.PromptCache(0.015))
    assert ask(DOCUMENT) == 0 and 50 <= ask(DOCUMENT) < 59 and "more megabytes" in refusal(ask.stats)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2"])
def test_texts_that_are_too_long_never_make_it_grow(name):
    model, cache = zoo.shared(name), anpd.PromptCache(0.02)
    for shared in range(60, 0, -5):
        fill(model, cache, DOCUMENT[:shared] + words(120, shared), 1)
        assert 0 < held_bytes(cache) <= cache.used_megabytes * 2**20 <= 0.02 * 2**20


def test_a_deleted_model_is_freed_with_its_texts():
    model, cache = zoo.build("lfm2"), anpd.PromptCache()
    fill(model, cache, DOCUMENT, 9)
    alive = weakref.ref(model), weakref.ref(model.lm_head.weight)
    assert cache.used_megabytes
    del model
    gc.collect()
    assert [ref() for ref in alive] == [None, None] and cache.used_megabytes == 0


def test_clients_share_the_size_and_no_text():
    model, cache = zoo.shared(), anpd.PromptCache()
    found = [
        fill(model, view_of(cache, client, keeps), DOCUMENT).cached_tokens
        for client, keeps in (("a", True), ("b", False), ("b", True), ("a", False), (None, True))
    ]
    assert found == [0, 0, 0, 59, 0] and held_bytes(cache) == 3 * 61 * 256


@pytest.mark.parametrize("name", ["gemma3_text", "lfm2"])
def test_ctrl_c_in_any_function_of_the_cache_leaves_it_right(name):
    model, batch = zoo.shared(name), (DOCUMENT[:41] + words(20, 0), [*DOCUMENT[:41], 61])

    def start():
        fill(model, cache := anpd.PromptCache(0.06), DOCUMENT)
        assistant = anpd.NGramAssistant(draft_tokens=3, prompt_cache=cache)
        return cache, lambda: model.generate(**padded(*batch), max_new_tokens=6, assistant=assistant)

    start()[1]()
    (counter := Interrupter(within="prefill")).run(start()[1])
    for n in moments(counter.calls, 16, seed=0):
        cache, call = start()
        assert Interrupter(n, within="prefill").run(call)
        Asker(model, cache, same_bits=False)(*batch, max_new_tokens=2)
        assert held_bytes(cache) <= cache.used_megabytes * 2**20 <= 0.06 * 2**20


def test_stats_give_the_prompt_and_the_times():
    model, assistant, inputs = zoo.shared(), anpd.NGramAssistant(prompt_cache=True), padded(DOCUMENT, DOCUMENT[:9])
    for options in ({}, {"use_cache": False}):
        model.generate(**inputs, max_new_tokens=5, assistant=assistant, **options)
        stats = assistant.stats
        assert stats.prompt_tokens == 69 and stats.prefill_seconds > 0 and stats.decode_seconds > 0
        assert f"69 prompt tokens ({stats.cached_tokens} cached), prefill {stats.prefill_seconds:.2f} s" in str(stats)
    model.generate(**inputs, max_new_tokens=5, assistant=assistant, num_beams=2)
    assert "69 prompt tokens (67 cached)" in str(assistant.stats)  # Each prompt counts once, however many beams it has.
    model.generate(**inputs, max_new_tokens=5, assistant=assistant, num_beams=2, use_cache=False)
    assert "69 prompt tokens (0 cached)" in str(assistant.stats) and "s in all" in str(assistant.stats)
    model.generate(inputs["input_ids"], max_new_tokens=1, eos_token_id=1, assistant=assistant)
    assert assistant.stats.prompt_tokens == 69  # `generate` infers the mask.
    with torch.inference_mode():
        assert fill(model, assistant.prompt_cache, [61, *DOCUMENT]).cached_tokens == 0
    assert fill(model, assistant.prompt_cache, [61, *DOCUMENT]).cached_tokens == 60
