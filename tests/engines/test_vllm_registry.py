"""The method "anpd" among vLLM 0.35's own classes, with no model. `scripts/engine.sh vllm-registry` runs these."""

import importlib.metadata
import importlib.util
import inspect
import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from anpd.ngram.chain import Chains

pytestmark = [pytest.mark.engine, pytest.mark.weights]
if importlib.util.find_spec("vllm") is None or importlib.metadata.version("vllm") < "0.35":
    pytest.skip("needs vLLM 0.35: run scripts/engine.sh vllm-registry", allow_module_level=True)

runs = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "engine_runs.py")))
ROWS, LENGTH, WIDTH, CPU = 3, 256, 4, torch.device("cpu")


@pytest.fixture(scope="module")
def configure():
    os.environ.update({name: value for name, value in runs.VLLM_SETTINGS.items() if "RUNNER" not in name})
    from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    model = ModelConfig(runs.MODEL, dtype="float32", max_model_len=LENGTH)

    def configure(**options):
        targets = {"target_model_config": model, "target_parallel_config": ParallelConfig()}
        return SimpleNamespace(
            speculative_config=SpeculativeConfig(method="anpd", **targets, **options),
            model_config=model,
            scheduler_config=SimpleNamespace(max_num_seqs=ROWS),
        )

    return configure


def test_the_method_asks_for_a_draft_length(configure):
    with pytest.raises(ValueError, match="needs a draft length"):
        configure()


def test_the_speculator_drafts_each_request_from_its_own_text(configure, monkeypatch):
    from vllm.v1.worker.gpu.spec_decode import init_speculator
    from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
    from vllm.v1.worker.gpu.states import RequestState

    monkeypatch.setattr("vllm.v1.worker.gpu.buffer_utils.is_uva_available", lambda: False)  # It needs a GPU.
    states = RequestState(ROWS, LENGTH, 64, WIDTH, 100, CPU)
    speculator = init_speculator(configure(num_speculative_tokens=WIDTH), CPU, states)
    required = [p.name for p in inspect.signature(BaseSpeculator.propose).parameters.values() if p.default is p.empty]

    def propose(slots, sampled, **options):
        batch = SimpleNamespace(num_reqs=len(slots), idx_mapping=torch.tensor(slots), idx_mapping_np=np.array(slots))
        named = dict.fromkeys(required[1:]) | {"input_batch": batch, "num_sampled": torch.tensor(sampled)}
        drafts = speculator.propose(*named.values(), **options)
        assert torch.equal(drafts, speculator.propose(**named, **options))
        assert drafts.shape == (len(slots), WIDTH) and drafts.dtype == states.draft_tokens.dtype
        return drafts.tolist()

    propose([0, 1], [1, 1], dummy_run=True)
    random, texts, outcomes = np.random.default_rng(0), {}, set()
    for step in range(40):
        if step % 3 == 0:
            if len(texts) == ROWS:
                states.remove_request(next(iter(texts)))
                del texts[next(iter(texts))]
            texts[str(step)] = random.integers(0, 4, random.integers(1, 40)).tolist()
            states.add_request(str(step), len(texts[str(step)]), texts[str(step)], 0, 100)
            speculator.add_request(states.req_id_to_index[str(step)], None)
        names = random.permutation(list(texts))[: random.integers(1, ROWS + 1)].tolist()
        slots, sampled = [states.req_id_to_index[name] for name in names], random.integers(0, WIDTH + 2, len(names))
        for name, slot, count in zip(names, slots, sampled):
            texts[name] = text = texts[name] + random.integers(0, 4, count).tolist()
            # The runner does this with Triton kernels.
            states.all_token_ids.gpu[slot, : len(text)], states.total_len.gpu[slot] = torch.tensor(text), len(text)
        for name, count, draft in zip(names, sampled, propose(slots, sampled, num_speculative_tokens=WIDTH)):
            if count:
                chain = Chains(1, LENGTH, WIDTH, 0).draft(np.array([texts[name]]), [len(texts[name])])[0]
                assert draft == chain + texts[name][-1:] * (WIDTH - len(chain))
                outcomes.add(len(chain) == WIDTH)
    assert outcomes == {True, False}
