"""Captured passes give what eager passes give, or are not replayed."""

import numpy as np
import pytest
import torch
import transformers
import zoo
from zoo import build, compare, prompt

from anpd import NGramAssistant
from anpd.decode import turn
from anpd.kernels.selection import Kernels
from anpd.model.replay.backend import Pass, Report
from anpd.model.replay.capture import Capture
from anpd.model.replay.capturing import Uncapturable
from anpd.model.replay.cpu import Replay
from anpd.model.replay.plan import Plan, PlanSet

EVERYTHING = {"return_dict_in_generate": True, "output_logits": True}


@pytest.fixture
def replays(monkeypatch):
    monkeypatch.setenv("ANPD_KERNELS", "lanes")
    calls, replay = [], Plan.replay
    monkeypatch.setattr(Plan, "replay", lambda *args: calls.append(None) or replay(*args))
    return calls


def capture(function, x, moving=()):
    step = Pass(lambda forward, x: forward(x), [x], list(moving), lambda: np.zeros((0, 5)), None)
    return Capture({}, Kernels(torch.device("cpu"), torch.float32), PlanSet().allocator(1, 1)).run(function, step)


def captured_every_time(backend, step):
    return Capture({}, backend.work.kernels, PlanSet().allocator(1, 1)).run(backend.forward, step).result, Report(
        "replay"
    )


@pytest.mark.parametrize(("dtype", "lengths"), [(torch.float32, (24,)), (torch.bfloat16, (24, 7))])
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text", "gpt2", "phi3"])
def test_a_replay_has_the_bits_of_a_capture_and_the_logits_of_the_users_model(
    name, dtype, lengths, replays, monkeypatch
):
    model, assistant = (
        build(name, dtype, max_position_embeddings=512, n_positions=512),
        NGramAssistant(draft_tokens=7),
    )
    options = prompt(lengths) | EVERYTHING | {"max_new_tokens": 330, "assistant": assistant}  # The buffers grow.
    with monkeypatch.context() as patch:
        patch.setattr(Replay, "run", captured_every_time)
        real = model.generate(**options)
    assert not replays
    zoo.assert_same(model.generate(**options), real, tolerance=0)
    zoo.assert_speculated(assistant.stats)
    assert len(replays) > assistant.stats.passes / 2 and assistant.stats.slowed_by == ()
    # Both sides above ran our kernels, so a wrong lowering would be wrong in both. This side runs none.
    with torch.no_grad():
        exact = model.double()(real.sequences[:1, :-1]).logits[0, 23:]
    errors = (torch.stack(real.logits)[:, 0] - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert errors.max() < 1e-4 if dtype is torch.float32 else errors.median() < 0.05


def test_the_first_replay_of_every_width_is_compared_with_the_models_python(monkeypatch):
    model, replay = build(), Plan.replay
    plain = model.generate(**prompt(), max_new_tokens=48)

    def wrong_at_width_1(plan, inputs, descriptors):
        return replay(plan, inputs, descriptors).roll(int(inputs[0].shape[1] == 1), -1)

    monkeypatch.setattr(Plan, "replay", wrong_at_width_1)
    for assistant, backend in (
        (NGramAssistant(draft_tokens=7, prediction=plain[0, 24:]), "replay"),
        (NGramAssistant(draft_tokens=0), "eager"),
    ):
        zoo.assert_same(model.generate(**prompt(), max_new_tokens=41, assistant=assistant), plain[:, :65])
        assert assistant.stats.backend == backend
    assert "a replay gave other logits" in assistant.stats.slowed_by[0]


def test_under_inference_mode(replays):
    with torch.inference_mode():
        compare(build(dtype=torch.float32), max_new_tokens=200, **EVERYTHING)
    assert len(replays) > 5


def test_a_hook_added_in_mid_call_fires_from_then_on(replays):
    model, fired, assistant = build(dtype=torch.float32), [], NGramAssistant(draft_tokens=0)

    def attach(ids, scores):
        if ids.shape[1] == 24 + 30:
            model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: fired.append(None))
        return scores

    model.generate(**prompt(), max_new_tokens=5, assistant=assistant)  # This probes, and captures the pass.
    replays.clear()
    model.generate(**prompt(), max_new_tokens=48, logits_processor=[attach], assistant=assistant)
    assert len(replays) == 30 and len(fired) == 17


def test_the_users_own_forward_runs_in_every_pass(replays, monkeypatch):
    calls, in_each = [], []

    class Counting(transformers.activations.SiLUActivation):
        def forward(self, x):
            calls.append(None)
            return super().forward(x)

    model = build(dtype=torch.float32)
    model.model.layers[0].mlp.act_fn = Counting()
    _, plain, _ = compare(model, trust_hooks=True)
    calls.clear()
    assistant, step = zoo.oracle(plain[:, 24:], trust_hooks=True), turn.step
    monkeypatch.setattr(turn, "step", lambda *args: (calls.clear(), step(*args), in_each.append(len(calls))))
    model.generate(**prompt(), max_new_tokens=48, assistant=assistant)
    assert not replays and in_each == [1] * (assistant.stats.passes - 1)


@pytest.mark.parametrize(
    "read", [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.nonzero, None]
)
def test_a_pass_that_reads_a_value_or_a_mask_is_uncapturable(read):
    mask = torch.ones(1, 1, 1, 3)
    with pytest.raises(Uncapturable, match="the mask" if read is None else "a tensor's values"):
        capture(lambda x: x + mask if read is None else (read(x.sum()), x)[1], torch.ones(3), [mask])


def test_a_plan_follows_its_inputs_through_views_and_reused_buffers():
    def work(x):
        for _ in range(3):
            low, high = (x * 2).chunk(2)
            x = torch.cat((high.flip(0), low)).add_(x) + x.max(0).values + torch.tensor([1.0] * 6).mul_(2)
            x = (x + x) + (x + x * 3)
        return x

    plan = capture(work, torch.zeros(6))
    assert plan.outlives_call
    for x in torch.randn(3, 6, generator=torch.Generator().manual_seed(0)):
        assert torch.equal(plan.replay([x], np.zeros((0, 5))), work(x))


def test_a_llama_pass_leaves_compiled_code_only_at_its_start(monkeypatch):
    plans, replay = set(), Plan.replay
    monkeypatch.setattr(Plan, "replay", lambda plan, *args: plans.add(plan) or replay(plan, *args))
    *_, stats = compare(build(dtype=torch.float32), max_new_tokens=100)
    assert (stats.backend, stats.slowed_by) == ("replay", ()) and "slowed" not in str(stats)
    for plan in plans:
        assert [step.args[0].__name__ for step in plan.steps if not isinstance(step, bytes)] == [
            "embedding.default", "_to_copy.default", "cos.default", "sin.default",
        ]  # fmt: skip
        assert not any(buffer.any() for buffer in plan.buffers), "a plan keeps nothing of a call that has ended"


@pytest.mark.parametrize("method", ["launched", "_hold"])
def test_an_unexpected_error_in_a_capture_costs_only_the_replay(method, monkeypatch):
    model = build()
    compare(model, prompt((24, 24)))  # With the verdict in place, the error comes in the answer and not in the probe.
    monkeypatch.setattr(Capture, method, lambda *_: {}["gone"])
    stats = compare(model, prompt((24, 24, 24)))[2]
    assert stats.backend == "eager" and "capturing failed (KeyError" in stats.slowed_by[0]


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_a_private_name_of_torch_that_is_gone_is_named(name, monkeypatch):
    model = build(name)
    monkeypatch.delattr(torch._C, "_DisableTorchDispatch")
    stats = compare(model)[2]
    assert stats.backend == "eager" and "has no torch._C._DisableTorchDispatch" in stats.slowed_by[0]
    monkeypatch.delattr(torch.utils._python_dispatch, "_push_mode")
    assert "has no torch.utils._python_dispatch._push_mode" in compare(model, speculates=False)[2].reason
