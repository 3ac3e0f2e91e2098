"""Everything that `generate` takes gives the result that it gives without us."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
import zoo
from hypothesis import given
from hypothesis import strategies as st
from zoo import CACHE, assert_same, assert_same_cache, cache_of, oracle, prompt
from zoo import compare_on_kernels as compare

from anpd import NGramAssistant

BATCHES = pytest.mark.parametrize("lengths", [(24,), (24, 9, 17)], ids=["one", "batch"])
RETURNED = {"return_dict_in_generate": True}


@pytest.fixture
def model():
    return zoo.shared()


class Recorder:
    """A processor, a criterion and a streamer that log every call, and can stop or fail at one."""

    def __init__(self, stop_at=None, fail_at=None):
        self.log, self.stop_at, self.fail_at, self.judged = [], stop_at, fail_at, 0

    def note(self, *event):
        self.log.append(event)
        if len(self.log) == self.fail_at:
            raise KeyboardInterrupt

    def process(self, ids, scores):
        self.note("process", ids.tolist())
        return scores

    def judge(self, ids, scores):
        self.note("judge", ids.tolist(), scores and len(scores))
        self.judged += 1
        return torch.full((len(ids),), self.judged == self.stop_at)

    def put(self, ids):
        self.note("put", ids.tolist(), ids.dtype)

    def end(self):
        self.note("end")

    def options(self):
        return {"logits_processor": [self.process], "stopping_criteria": [self.judge], "streamer": self}


@BATCHES
@pytest.mark.parametrize("stop_at", [29, 30, 31, None])
def test_processors_criteria_and_streamers_get_the_same_calls_in_the_same_order(model, lengths, stop_at):
    recorders = [Recorder(stop_at), Recorder(stop_at)]
    each = iter(recorders)
    ours, *_ = compare(model, prompt(lengths), lambda: next(each).options(), output_scores=True, **RETURNED)
    assert recorders[0].log == recorders[1].log
    assert ours.sequences.shape[1] == 24 + (stop_at or 48)


@BATCHES
def test_a_streamer_alone(model, lengths):
    recorders = [Recorder(), Recorder()]
    each = iter(recorders)
    compare(model, prompt(lengths), lambda: {"streamer": next(each)}, eos_token_id=ending(model, lengths))
    assert recorders[0].log == recorders[1].log


def ending(model, lengths):
    """The token that the first row is latest to say for the first time."""
    row = model.generate(**prompt(lengths), max_new_tokens=36)[0, 24:].tolist()
    return max(row, key=row.index)


@BATCHES
def test_stop_strings_and_criteria_that_read_the_text(model, lengths):
    tokenizer, said = zoo.tokenizer(), model.generate(**prompt(lengths), max_new_tokens=48)[0, 24:]
    ours, *_ = compare(model, prompt(lengths), stop_strings=[tokenizer.decode(said[20:23])], tokenizer=tokenizer)
    assert len(lengths) > 1 or ours.shape[1] <= 24 + 23
    compare(model, prompt(lengths), stopping_criteria=[lambda ids, _: (ids[:, -3:] == said[20:23]).all(-1)])


@BATCHES
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.6, "top_k": 5},
        {"do_sample": True, "top_p": 0.8, "min_p": 0.05, "typical_p": 0.9},
        {"repetition_penalty": 1.4, "no_repeat_ngram_size": 3},
        {"bad_words_ids": [[5], [7, 9]], "sequence_bias": [[[11], 2.0]], "suppress_tokens": [12]},
        {"min_new_tokens": 30, "eos_token_id": list(range(20, 30)), "forced_eos_token_id": 20},
        {"prefix_allowed_tokens_fn": lambda row, ids: list(range(2 + (len(ids) + row) % 3, 64, 3))},
        {"renormalize_logits": True, "encoder_repetition_penalty": 1.2},
        {"max_length": 60},
        {"max_time": 600.0},
        {"prefill_chunk_size": 7},
        {"guidance_scale": 1.5},
        {"watermarking_config": transformers.WatermarkingConfig()},
    ],
    ids=lambda options: "-".join(options),
)
def test_options(model, lengths, options):
    compare(model, prompt(lengths), output_scores=True, output_logits=True, **RETURNED, **options)


@BATCHES
@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"repetition_penalty": 1.4}])
def test_options_on_the_eager_path(lengths, options):
    compare(zoo.shared("llama", torch.float64), prompt(lengths), output_logits=True, **RETURNED, **options)


def test_several_samples(model):
    ours, *_ = compare(model, do_sample=True, top_k=2, temperature=0.1, num_return_sequences=3)
    assert len(ours) == 3


@pytest.mark.parametrize("tokens", [1, 2, 3])
def test_the_shortest_answers(model, tokens):
    *_, stats = compare(model, speculates=False, max_new_tokens=tokens)
    assert stats.tokens == tokens


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "bloom"])
@pytest.mark.parametrize("extra", [{}, RETURNED, RETURNED | {"output_logits": True}], ids=["ids", "cache", "logits"])
def test_rows_that_end_at_different_times(name, extra):
    model, lengths = zoo.shared(name, torch.float32), (24, 9, 17, 24)
    ours, plain, stats = compare(model, prompt(lengths), eos_token_id=ending(model, lengths), **extra)
    padding = (zoo.sequences(ours)[:, 24:] == 0).sum(-1)
    assert len(set(padding.tolist())) > 1 and stats.tokens < 4 * 48
    if extra:  # What a model makes of leading padding is of no use, and differs between kernels.
        for cache in (cache_of(ours), cache_of(plain)):
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys[:, :, -20:], layer.values[:, :, -20:]
        assert_same_cache(cache_of(ours), cache_of(plain), 2e-3)


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3}])
def test_rows_do_not_wait_for_each_other(model, options):
    """Each row's drafts fail at other places, so rows in step would accept next to nothing."""
    inputs = prompt((24, 9, 17, 20, 24, 12))
    plain = model.generate(**inputs, max_new_tokens=48, **options)
    assistant = oracle(plain[:, 24:])
    assert_same(model.generate(**inputs, max_new_tokens=48, **options, assistant=assistant), plain)
    assert assistant.stats.passes <= 22 and assistant.stats.backend == "replay"


@pytest.mark.parametrize("whole_prompt", [True, False])
def test_a_prefilled_cache(model, whole_prompt):
    inputs, caches = prompt(), []

    def prefilled():
        caches.append(transformers.DynamicCache(config=model.config))
        with torch.no_grad():
            model(inputs["input_ids"][:, :16], **{CACHE: caches[-1]})
        return {CACHE: caches[-1]}

    compare(model, inputs if whole_prompt else inputs | {"input_ids": inputs["input_ids"][:, 16:]}, prefilled)
    assert caches[1].get_seq_length() == 24 + 47
    assert_same_cache(caches[1], caches[0])


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "bloom", "lfm2"])
def test_a_second_chat_turn(name):
    model = zoo.shared(name)
    ours, plain, _ = compare(model, **RETURNED)
    history = torch.cat((plain.sequences, prompt((7,), seed=1)["input_ids"]), dim=1)
    caches = iter([cache_of(plain), cache_of(ours)])
    compare(
        model,
        {"input_ids": history, "attention_mask": torch.ones_like(history)},
        lambda: {CACHE: next(caches)},
    )
    assert_same_cache(cache_of(ours), cache_of(plain))


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "mistral", "bart"])
def test_a_static_cache(name):
    ours, plain, _ = compare(zoo.build(name), cache_implementation="static", **RETURNED)
    assert_same_cache(cache_of(ours), cache_of(plain))


def test_a_static_cache_that_is_only_just_long_enough(model):
    end = ending(model, (24,))
    length = model.generate(**prompt(), max_new_tokens=48, eos_token_id=end).shape[1]
    compare(model, make=lambda: {CACHE: transformers.StaticCache(model.config, length - 1)}, eos_token_id=end)


@pytest.mark.parametrize("with_ids", [True, False])
def test_embeddings_as_the_prompt(model, with_ids):
    inputs = prompt()
    inputs["inputs_embeds"] = model.get_input_embeddings()(prompt(seed=5)["input_ids"]).detach()
    if not with_ids:
        del inputs["input_ids"]
    _, plain, _ = compare(model, inputs)
    assert_same(model.generate(**inputs, max_new_tokens=48, assistant=NGramAssistant()), plain)


def test_positions_and_a_mask_with_holes_from_the_caller(model):
    inputs = prompt() | {"position_ids": torch.arange(24)[None] * 2 + 5}
    inputs["attention_mask"][0, 5:8] = 0
    compare(model, inputs)


def test_token_types():
    compare(zoo.shared("gpt2"), prompt() | {"token_type_ids": torch.arange(24)[None] // 10})


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"use_cache": False}, "use_cache"),
        ({"num_beams": 3, "cache_implementation": "static"}, "beam search"),
        (RETURNED | {"output_hidden_states": True}, "hidden states"),
    ],
)
def test_what_cannot_be_drafted_for_decodes_plainly_and_says_why(model, options, word):
    *_, stats = compare(model, speculates=False, **options)
    assert (stats.mode, stats.tokens, stats.passes, stats.drafted) == ("plain", 48, 48, 0)
    assert word in stats.reason


def test_mpt_has_no_cache_by_default():
    *_, stats = compare(zoo.build("mpt", use_cache=False), speculates=False)
    assert "use_cache=True" in stats.reason


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_pipeline(batch_size):
    pipe = transformers.pipeline("text-generation", zoo.build(), tokenizer=zoo.tokenizer())
    texts, assistant = ["one two one two", "three", "four five four"], NGramAssistant(draft_tokens=8)
    options = {"max_new_tokens": 120, "do_sample": False, "batch_size": batch_size}
    assert pipe(texts, **options, assistant=assistant) == pipe(texts, **options)
    zoo.assert_speculated(assistant.stats)
    zoo.assert_backend(pipe.model, assistant.stats)


def test_threads_share_a_model_and_an_assistant(monkeypatch):
    monkeypatch.setenv("ANPD_KERNELS", "lanes")
    model, assistant = zoo.build(dtype=torch.float32), NGramAssistant(draft_tokens=8)

    def run(seed, assistant=assistant):
        ids = model.generate(**prompt(seed=seed), max_new_tokens=100 + seed, assistant=assistant)
        return ids.tolist(), assistant and assistant.stats

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, range(8)))
    for seed, (ids, stats) in enumerate(results):
        assert ids == run(seed, None)[0] and stats.tokens == 100 + seed
        zoo.assert_speculated(stats)
        zoo.assert_backend(model, stats)
    assert assistant.stats in [stats for _, stats in results]  # This thread made no call of its own.


def test_a_processor_may_call_generate_itself(model):
    def nested(ids, scores):
        assert model.generate(ids[:, -3:], max_new_tokens=1).shape == (1, 4)
        return scores

    assert compare(model, logits_processor=[nested])[2].tokens == 48


@BATCHES
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "lfm2"])
@pytest.mark.parametrize("fail_at", [50, 51, 52, 56])
def test_an_interruption_leaves_the_cache_as_plain_decoding_would(name, lengths, fail_at):
    model, inputs = zoo.shared(name), prompt(lengths)
    caches = [transformers.DynamicCache(config=model.config) for _ in range(2)]
    assistant = oracle(model.generate(**inputs, max_new_tokens=48)[:, 24:])
    for cache, who in zip(caches, (None, assistant)):
        with pytest.raises(KeyboardInterrupt):
            model.generate(
                **inputs,
                max_new_tokens=48,
                **Recorder(fail_at=fail_at).options(),
                **{CACHE: cache},
                assistant=who,
            )
    zoo.assert_speculated(assistant.stats)
    zoo.assert_backend(model, assistant.stats)
    assert_same_cache(caches[1], caches[0])
    compare(model, inputs)


@pytest.mark.parametrize("name", [n for n in ("llama", "lfm2", "qwen3_5_text", "jamba") if zoo.ZOO[n][0] != "plain"])
def test_an_interruption_inside_a_pass_leaves_a_cache_to_go_on_from(name):
    model, calls = zoo.build(name), []
    plain = model.generate(**prompt(), max_new_tokens=48)

    def interrupt(*_):
        calls.append(None)
        if len(calls) == 6:
            raise KeyboardInterrupt

    cache, streamer = transformers.DynamicCache(config=model.config), Recorder()
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model.generate(
            **prompt(),
            max_new_tokens=48,
            streamer=streamer,
            **{CACHE: cache},
            assistant=oracle(plain[:, 24:], trust_hooks=True),
        )
    so_far = plain[:, : 23 + len(streamer.log)]
    assert cache.get_seq_length(1) == so_far.shape[1] - 1
    resumed = model.generate(so_far, attention_mask=torch.ones_like(so_far), max_length=72, **{CACHE: cache})
    assert_same(resumed, plain)
    whole = model.generate(**prompt(), max_new_tokens=48, return_dict_in_generate=True)
    assert_same_cache(cache, zoo.cache_of(whole))


@given(
    name=st.sampled_from(["llama", "gemma3_text", "gpt2", "mpt", "lfm2", "bart"]),
    lengths=st.lists(st.integers(1, 20), min_size=1, max_size=3),
    tokens=st.integers(1, 30),
    options=st.fixed_dictionaries(
        {},
        optional={
            "do_sample": st.booleans(),
            "eos_token_id": st.lists(st.integers(2, 63), min_size=1, max_size=6, unique=True),
            "repetition_penalty": st.just(1.5),
            "no_repeat_ngram_size": st.just(2),
            "return_dict_in_generate": st.just(True),
            "prefix_allowed_tokens_fn": st.just(lambda row, ids: list(range(1 + len(ids) % 2, 64, 2))),
        },
    ),
    draft_tokens=st.sampled_from([0, 1, 3, 20, "auto"]),
    seed=st.integers(0, 99),
)
def test_any_prompt_any_options_and_a_hostile_drafter(name, lengths, tokens, options, draft_tokens, seed):
    model, inputs = zoo.shared(name), prompt(lengths, seed)
    options = copy.copy(options) | {"max_new_tokens": tokens}
    torch.manual_seed(seed)
    plain = model.generate(**inputs, **options)
    junk = [*range(8), -1, zoo.VOCABULARY, 2**40]
    assistant = oracle(zoo.new_tokens(model, inputs, plain), draft_tokens, seed=seed, junk=junk)
    torch.manual_seed(seed)
    assert_same(model.generate(**inputs, **options, assistant=assistant), plain)
    if assistant.stats.drafted:
        zoo.assert_backend(model, assistant.stats)
