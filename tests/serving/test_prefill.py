"""A long prompt is read in chunks: a hang-up stops it, and no answer changes."""

import functools
import random
import threading

import pytest
import torch
import zoo
from served import END, build, byte_tokenizer

pytest.importorskip("anpd.serving.reading", exc_type=ImportError, reason="this transformers cannot serve")

from anpd.frontend.models import Loaded
from anpd.serving.job import Job
from anpd.serving.prefill import CHUNK, Prefill
from anpd.serving.worker import Abandoned, Settings, Worker

PROMPT = random.Random(0).choices(range(32, 127), k=3 * CHUNK + 40)
FAMILIES = "llama", "gemma3_text", "lfm2", "qwen3_next"


def worker_of(model, megabytes=8):
    return Worker(Loaded(model, byte_tokenizer()), Settings(8, None, megabytes << 20))


def answer(worker, gone=None, **changes):
    """A seeded sample with its exact log-probabilities, and the number of cached tokens."""
    job, deltas = Job([PROMPT], 1, 12, {"do_sample": True}, 7, [], {}, 0, 0, None, top_logprobs=2, **changes), []
    worker.run(job, deltas.append, gone or threading.Event())
    return (job.answers, [score for delta in deltas for score in delta.scores]), job.cached_tokens


def hang_up(worker, monkeypatch, during, **changes):
    """Hang up during that call of `generate`, counted from 1. Return the length of the prompt in each call."""
    gone, lengths, generate = threading.Event(), [], worker._model.generate

    def counted(ids, **options):
        lengths.append(ids.shape[1])
        if len(lengths) == during:
            gone.set()
        return generate(ids, **options)

    with monkeypatch.context() as patch, pytest.raises(Abandoned):
        patch.setitem(vars(worker._model), "generate", counted)
        answer(worker, gone, **changes)
    return lengths


@functools.cache
def read_whole(name):
    worker = worker_of(build(name), 0)
    if not worker._prefill.is_exact:
        pytest.skip("this model's passes are not replayed here")
    worker._prefill.is_exact = False
    return answer(worker)[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_hang_up_stops_within_a_chunk_and_the_retry_goes_on_to_the_same_bits(name, monkeypatch):
    expected, worker = read_whole(name), worker_of(build(name))
    assert hang_up(worker, monkeypatch, during=2) == [CHUNK, 2 * CHUNK]
    assert answer(worker) == (expected, 2 * CHUNK)


def test_a_hang_up_after_the_chunks_keeps_them_too(monkeypatch):
    expected, worker = read_whole("llama"), worker_of(build())
    assert hang_up(worker, monkeypatch, during=4)[-1] == len(PROMPT)
    assert answer(worker) == (expected, 3 * CHUNK)


@pytest.mark.parametrize(("megabytes", "may_cache"), [(0, True), (8, False)])
def test_nothing_is_kept_without_a_cache_or_under_store_false(monkeypatch, megabytes, may_cache):
    expected, worker = read_whole("llama"), worker_of(build(), megabytes)
    assert hang_up(worker, monkeypatch, during=1, may_cache=may_cache) == [CHUNK]
    assert answer(worker) == (expected, 0)


def test_a_prompt_past_a_rope_switch_is_read_whole():
    config = zoo.build(max_position_embeddings=2000).config
    config.original_max_position_embeddings = 2 * CHUNK
    prefill = Prefill(lambda ids, **_: {zoo.CACHE: None}, config)
    prefill.is_exact = True
    assert [len(list(prefill.chunks(PROMPT[:length], None, 0))) for length in (2 * CHUNK - 1, 2 * CHUNK)] == [1, 0]


def test_a_model_whose_bits_depend_on_the_chunks_is_read_whole():
    def generate(ids, assistant, **options):
        output = model.generate(torch.tensor([ids]), return_dict_in_generate=True, pad_token_id=END, **options)
        if "output_logits" in options and zoo.CACHE in options:
            output.logits[0].add_(1e-3)
        return output

    model = build()
    prefill = Prefill(generate, model.config)
    prefill.prove([40, 41, 42])
    assert list(prefill.chunks(PROMPT, None, 0)) == []
