"""A long prompt is read in chunks: a hang-up stops it, and no answer changes."""

import functools
import random
import threading

import pytest
from served import build, byte_tokenizer

from anpd.frontend.models import Loaded
from anpd.model.verify import reuse
from anpd.serving import worker as workers
from anpd.serving.job import Job
from anpd.serving.worker import Order, Settings, Worker

CHUNK = reuse.CPU.least
PROMPT = random.Random(0).choices(range(32, 127), k=3 * CHUNK + 40)
FAMILIES = "llama", "gemma3_text", "lfm2", "qwen3_next"


def worker_of(model, megabytes=8):
    return Worker(Loaded(model, byte_tokenizer()), Settings(8, None, megabytes))


def answer(worker, gone=None, **changes):
    """A seeded sample with its exact log-probabilities, and the number of cached tokens."""
    job, deltas = Job([PROMPT], 1, 12, {"do_sample": True}, 7, [], {}, 0, 0, None, top_logprobs=2, **changes), []
    worker.submit(
        Order(job, deltas.append, lambda error: error and pytest.fail(repr(error)), gone or threading.Event())
    )
    while worker.is_busy:
        worker.advance()
    return (job.answers, [score for delta in deltas for score in delta.scores]), job.cached_tokens


def hang_up(worker, monkeypatch, after, **changes):
    """Hang up once `after` tokens are read. Return how many had been read when the work stopped."""
    gone, seen, put_progress = threading.Event(), [], workers._PrefillLog.put_progress

    def watch(self, read, total):
        seen.append(read)
        put_progress(self, read, total)
        if read >= after:
            gone.set()

    with monkeypatch.context() as patch:
        patch.setattr(workers._PrefillLog, "put_progress", watch)
        answer(worker, gone, **changes)
    return min(seen[-1] + CHUNK, len(PROMPT))


@functools.cache
def read_whole(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reuse, "CPU", reuse.CPU._replace(least=len(PROMPT), most=len(PROMPT)))
        return answer(worker_of(build(name), 0))[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_hang_up_stops_within_a_chunk_and_the_retry_goes_on_to_the_same_bits(name, monkeypatch):
    expected, worker = read_whole(name), worker_of(build(name))
    assert hang_up(worker, monkeypatch, after=CHUNK) == 2 * CHUNK
    assert answer(worker) == (expected, 2 * CHUNK)


def test_a_hang_up_in_the_answer_keeps_the_whole_prompt(monkeypatch):
    expected, worker = read_whole("llama"), worker_of(build())
    assert hang_up(worker, monkeypatch, after=len(PROMPT)) == len(PROMPT)
    assert answer(worker) == (expected, len(PROMPT) - 1)


@pytest.mark.parametrize(("megabytes", "may_cache"), [(0, True), (8, False)])
def test_nothing_is_kept_without_a_cache_or_under_store_false(monkeypatch, megabytes, may_cache):
    expected, worker = read_whole("llama"), worker_of(build(), megabytes)
    assert hang_up(worker, monkeypatch, after=0, may_cache=may_cache) == CHUNK
    assert answer(worker) == (expected, 0)


def test_a_long_prefill_logs_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(workers, "_LOG_SECONDS", 0)
    answer(worker_of(build(), 0))
    assert f"anpd: {CHUNK} of {len(PROMPT)} prompt tokens read" in capsys.readouterr().err


def test_a_model_that_cannot_be_cached_is_named_at_the_start(warned):
    worker_of(build("jamba"))
    assert any("prompt cache is not used" in message for message in warned())
