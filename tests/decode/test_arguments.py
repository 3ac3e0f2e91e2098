"""Whatever numbers `generate` takes without an assistant, it takes with one, however they reach it."""

import copy
import random

import numpy as np
import pytest
import torch
import transformers
import zoo
from zoo import assert_same, compare, prompt

WHOLE = [float, np.int64, np.int32, np.float32, np.array, torch.tensor, lambda n: torch.tensor(float(n))]
LENGTH = [*WHOLE, lambda n: n - 0.5, lambda n: np.float64(n - 0.5)]
REAL = [np.float64, np.float64, np.float32, torch.tensor, lambda x: torch.tensor([x])]
FLAG = [int, np.bool_, torch.tensor]
IDS = [tuple, np.array, torch.tensor, lambda ids: [np.int64(i) for i in ids], lambda ids: [float(i) for i in ids]]
# name: some values, and the other types that they may come in
OPTIONS = [
    ("min_length", [0, 15], LENGTH),
    ("min_new_tokens", [0, 6], LENGTH),
    ("eos_token_id", range(2, 64), WHOLE),
    ("eos_token_id", [[5, 9, 23], [40], list(range(20, 28))], IDS),
    ("pad_token_id", [0, 3, None], [*WHOLE, lambda n: torch.tensor([n])]),
    ("bos_token_id", [1], WHOLE),
    ("forced_eos_token_id", [7], WHOLE),
    ("forced_bos_token_id", [7], WHOLE),
    ("decoder_start_token_id", [1, 4], WHOLE),
    ("suppress_tokens", [[12, 13], [30]], IDS),
    ("begin_suppress_tokens", [[12, 13]], IDS),
    ("bad_words_ids", [[[5], [7, 9]]], [lambda words: [list(np.array(word)) for word in words]]),
    ("temperature", [0.3, 1.0, 2.0], [*REAL, int]),
    ("top_k", [0, 1, 4], WHOLE),
    ("top_p", [0.5, 1.0], REAL),
    ("min_p", [0.0, 0.2], REAL),
    ("typical_p", [0.8], REAL),
    ("repetition_penalty", [1.0, 1.4], REAL),
    ("no_repeat_ngram_size", [0, 3], WHOLE),
    ("exponential_decay_length_penalty", [(5, 1.2)], [list, np.array]),
    ("guidance_scale", [1.0, 1.5], REAL),
    ("num_beams", [1], WHOLE),
    ("num_return_sequences", [1, 2], [np.int64, np.array, torch.tensor, float]),
    ("prefill_chunk_size", [5], [np.int64, torch.tensor]),
    ("max_time", [600], WHOLE),
    ("cache_implementation", ["static", "dynamic"], [np.str_]),
    *[(name, [True, True, False], FLAG) for name in ("use_cache", "renormalize_logits", "remove_invalid_values")],
    *[(name, [True], FLAG) for name in ("output_scores", "output_logits")],
]


def draw_call(seed):
    """A model, inputs, and a function that calls `generate` with drawn options, in drawn types and places."""
    rng = random.Random(seed)

    def typed(value, types):
        return rng.choice(types)(value) if value is not None and rng.random() < 0.6 else value

    model = zoo.shared(rng.choice(["llama", "llama", "gemma3_text", "gpt2", "lfm2", "bart"]))
    inputs = prompt([rng.randint(1, 12) for _ in range(rng.randint(1, 3))], seed)
    inputs["input_ids"] = typed(inputs["input_ids"], [torch.Tensor.long, torch.Tensor.int])
    inputs["attention_mask"] = typed(
        inputs["attention_mask"], [torch.Tensor.bool, torch.Tensor.int, torch.Tensor.float]
    )
    options = {name: typed(rng.choice(values), types) for name, values, types in rng.sample(OPTIONS, rng.randint(0, 5))}
    options |= {name: typed(rng.random() < 0.4, FLAG) for name in ("do_sample", "return_dict_in_generate")}
    options[rng.choice(["max_new_tokens", "max_length"])] = typed(rng.randint(14, 28), LENGTH)
    places = {name: rng.choice(["keyword", "keyword", "config", "model"]) for name in options}
    keywords, config, own = (
        {name: value for name, value in options.items() if places[name] == place}
        for place in ("keyword", "config", "model")
    )
    if rng.random() < 0.25:
        limit = transformers.MaxLengthCriteria(typed(rng.randint(14, 28), LENGTH))
        keywords["stopping_criteria"] = rng.choice([list, transformers.StoppingCriteriaList])([limit])

    def generate(**extra):
        stock, model.generation_config = model.generation_config, copy.copy(model.generation_config)
        try:
            vars(model.generation_config).update(own)
            torch.manual_seed(seed)
            given = {"generation_config": transformers.GenerationConfig(**config)} if config else {}
            return model.generate(**inputs, **keywords, **given, **extra)
        finally:
            model.generation_config = stock

    return model, inputs, generate, (model.config.model_type, keywords, config, own)


def check_call(seed):
    """The assisted call's stats, or None where plain `generate` refuses the options too."""
    model, inputs, generate, drawn = draw_call(seed)
    try:
        plain = generate()
    except Exception:
        return None
    state, answers = torch.get_rng_state(), zoo.new_tokens(model, inputs, plain)
    assistant = zoo.oracle(answers[:: len(answers) // len(inputs["input_ids"])], 6)
    try:
        assert_same(generate(assistant=assistant), plain)
        assert torch.equal(torch.get_rng_state(), state)
    except Exception as error:
        error.add_note(f"seed {seed}: {drawn}")
        raise
    return assistant.stats


def test_any_options_in_any_types_and_places():
    found = [check_call(seed) for seed in range(60)]
    assert sum(0 < stats.accepted < stats.drafted for stats in found if stats) >= 20


@pytest.mark.parametrize("length", [20.0, 20.5, np.int32(20), np.float32(20), torch.tensor(20)], ids=repr)
def test_a_length_in_any_type(length):
    compare(zoo.shared(), max_new_tokens=length)


@pytest.mark.parametrize("length", [float("inf"), 1e30])
def test_a_length_without_end(length):
    model = zoo.shared()
    said = model.generate(**prompt(), max_new_tokens=36)[0, 24:].tolist()
    compare(model, max_new_tokens=length, eos_token_id=max(said, key=said.index))


def test_the_callers_objects_keep_their_numbers():
    config, limit = transformers.GenerationConfig(max_new_tokens=30.5), transformers.MaxLengthCriteria(44.5)
    criteria = transformers.StoppingCriteriaList([limit])
    ours, *_ = compare(zoo.shared(), generation_config=config, stopping_criteria=criteria)
    assert ours.shape[1] == 45
    assert (config.max_new_tokens, limit.max_length) == (30.5, 44.5) and criteria[0] is limit


def test_padding_that_differs_between_rows_decodes_plainly():
    *_, stats = compare(zoo.shared(), prompt((9, 9)), speculates=False, eos_token_id=[[5, 9]], pad_token_id=None)
    assert "pad_token_id" in stats.reason
