"""What a call allocates beyond plain decoding stays small."""

import weakref

import pytest
import torch
import zoo
from zoo import build, compare, prompt

from anpd import NGramAssistant
from anpd.model.cache.layers import FullLayer
from anpd.model.replay import pool
from anpd.model.replay.capture import Capture
from anpd.model.runner import ModelRunner
from anpd.model.verify import logits, tree


def test_the_probe_holds_no_second_copy_of_the_cache(monkeypatch):
    model, run, opened, originals, alive = build(), tree.TreeVerifier.run, FullLayer.open, [], []

    def noting(layer, *args):
        originals.append(weakref.ref(layer.real.keys.untyped_storage()))
        opened(layer, *args)

    monkeypatch.setattr(FullLayer, "open", noting)
    monkeypatch.setattr(
        tree.TreeVerifier, "run", lambda *a: alive.extend(x() is not None for x in originals) or run(*a)
    )
    assert compare(model)[2].backend == "replay"
    assert len(originals) == 4 and not any(alive)  # There are two layers, in the probe and in the segment.


def test_plans_share_their_logits_and_are_captured_once_however_small_the_pool(monkeypatch):
    model, captured, run = build(vocab_size=20_000), [], Capture.run
    monkeypatch.setattr(pool, "POOL_BYTES", 1)
    monkeypatch.setattr(Capture, "run", lambda *args: captured.append(args[2].inputs[0].shape[1]) or run(*args))
    for _ in range(2):
        assert compare(model, max_new_tokens=120)[2].backend == "replay"
    assert len(captured) == len(set(captured)) > 2
    (idle,) = ModelRunner.of(model)._plans._idle
    assert idle.size < 1.2 * max(captured) * 20_000 * 4


def test_a_large_batch_keeps_its_logits_small_and_says_so(monkeypatch):
    model, inputs, run, sizes = build(), prompt((24, 9, 17, 20) * 2), tree.TreeVerifier.run, []
    monkeypatch.setattr(logits, "_LEAST", 24 * zoo.VOCABULARY * 4)
    monkeypatch.setattr(tree.TreeVerifier, "run", lambda *args: sizes.append(len(args[1]) * args[2]) or run(*args))
    answers = model.generate(**inputs, max_new_tokens=48)[:, 24:].index_fill(1, torch.tensor([9, 30]), 1)
    stats = zoo.check(model, NGramAssistant(prediction=list(answers)), inputs)
    assert max(sizes) <= 24 and stats.backend == "replay" and "a size of at most 2" in stats.slowed_by[-1]
    zoo.check(model, NGramAssistant(prediction=list(answers), draft_tokens=9), inputs)
    assert max(sizes) == 80


@pytest.mark.parametrize(
    "name", [n for n in ("gemma3_text", "qwen3_5_text", "bloom", "bart") if zoo.ZOO[n][0] != "plain"]
)
def test_a_probe_of_two_rows_serves_any_family(name, monkeypatch):
    monkeypatch.setattr(logits, "_LEAST", 1)
    monkeypatch.setattr(logits, "_SHARE", 0)
    assert zoo.compare_on_kernels(build(name), prompt((24, 9, 17, 20)))[2].mode == zoo.ZOO[name][0]
