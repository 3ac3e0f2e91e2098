"""The proposer in a real vLLM. `scripts/engine.sh vllm` installs that and runs these."""

import importlib.util
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from anpd import Memory

pytestmark = [pytest.mark.engine, pytest.mark.weights]
if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM: run scripts/engine.sh vllm", allow_module_level=True)

runs = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "engine_runs.py")))
SPECULATIVE = runs.PROPOSER | {"num_speculative_tokens": 4}
ROWS = 3


@pytest.fixture(scope="module")
def work():
    """More requests than rows, which end at different times; one comes twice. Then the plain answers."""
    prompts = runs.chat_ids(runs.built_in_prompts(1))
    prompts.append(prompts[-1])
    limits = [12 + 7 * index % 20 for index in range(len(prompts))]
    return prompts, limits, runs.Vllm(None, ROWS).answer(prompts, limits)


def test_answers_are_those_of_plain_decoding_through_reused_rows_and_chunked_prefills(work):
    prompts, limits, plain = work
    engine = runs.Vllm(dict(SPECULATIVE), ROWS, max_num_batched_tokens=64)
    assert engine.answer(prompts, limits) == plain
    assert 0 < engine.counts["accepted"] < engine.counts["drafted"]


def test_a_memory_that_the_operator_names_is_drafted_from(work, tmp_path):
    prompts, limits, plain = (part[:2] for part in work)  # chat and translation, which copy little of their prompts
    memory, path = Memory(), str(tmp_path / "work.memory")
    memory.add([prompts[0] + plain[0][:-4] + [1000, 1001, 1002], prompts[1] + plain[1]])  # The first ends wrongly.
    memory.save(path)
    engine = runs.Vllm(dict(SPECULATIVE), ROWS, additional_config={"anpd": {"memory": path}})
    assert engine.answer(prompts, limits) == plain
    assert sum(map(len, plain)) / 2 < engine.counts["accepted"] < engine.counts["drafted"]
