"""A long prompt needs no more scratch memory than a short one, apart from attention, and none of it is kept."""

import pytest
import torch
import zoo

from anpd import NGramAssistant
from anpd.kernels import experts, launch
from anpd.kernels.linear import Dense
from anpd.model.patch import experts as fusion


def test_the_experts_scratch_does_not_grow_with_the_prompt():
    torch.manual_seed(0)
    jobs, matrices, x, ids = [], torch.randn(3, 24, 40), torch.randn(2000, 40), torch.randint(3, (2000, 2))
    routed = experts.Experts(Dense(matrices[0]), 3, matrices[0].nbytes)
    with launch.recorded_by(type("Recorder", (), {"launched": staticmethod(jobs.append)})()):
        long, short = routed.linear(x, ids), routed.linear(x[-200:], ids[-200:])
    assert jobs[0].scratch == jobs[1].scratch and torch.equal(long[-400:], short)
    torch.testing.assert_close(long, experts.reference(x, ids, matrices), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_a_prompt_that_is_mixed_in_parts_has_the_same_bits(name, monkeypatch):
    model, sizes, linear = zoo.build(name, torch.bfloat16), [], experts.Experts.linear
    options = zoo.prompt((50,)) | {"max_new_tokens": 20, "return_dict_in_generate": True, "output_logits": True}
    whole = model.generate(**options, assistant=NGramAssistant(draft_tokens=0))
    monkeypatch.setattr(fusion, "_TOKENS", 7)  # The captured passes are then cut too.
    monkeypatch.setattr(experts.Experts, "linear", lambda *args: sizes.append(len(args[2])) or linear(*args))
    assistant = zoo.oracle(whole.sequences[:, 50:])
    zoo.assert_same(model.generate(**options, assistant=assistant), whole, tolerance=0)
    zoo.assert_speculated(assistant.stats)
    zoo.assert_backend(model, assistant.stats)
    assert max(sizes) == 7


def test_a_call_frees_large_scratch_memory(monkeypatch):
    monkeypatch.setattr(launch, "_KEPT_SCRATCH", 1000)
    zoo.compare_on_kernels(zoo.shared())
    assert len(launch.local.scratch[0]) == 0
