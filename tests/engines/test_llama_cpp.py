"""The draft model in a real llama-cpp-python. `scripts/engine.sh llama-cpp` installs that and runs these."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from anpd.engines.llama_cpp import DraftModel

pytestmark = [pytest.mark.engine, pytest.mark.weights]
pytest.importorskip("llama_cpp", reason="needs llama-cpp-python: run scripts/engine.sh llama-cpp")
pytest.importorskip("gguf", reason="needs gguf: run scripts/engine.sh llama-cpp")

runs = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "engine_runs.py")))


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    runs.write_gguf(path)
    yield runs.LlamaCpp(path, None, threads=1), runs.LlamaCpp(path, DraftModel(), threads=1)
    path.unlink()


def same_answers(engines, prompts, new_tokens):
    plain, drafted = engines
    drafted.counts.clear()
    answers = [plain.answer(prompt, new_tokens) for prompt in prompts]
    assert [drafted.answer(prompt, new_tokens) for prompt in prompts] == answers
    assert 0 < drafted.counts["accepted"] < drafted.counts["drafted"]
    return answers


def test_answers_are_those_of_plain_decoding_across_requests(engines):
    first, second = runs.chat_ids(runs.built_in_prompts(1)[-2:])
    answer = same_answers(engines, [first, second, second], 32)[0]
    same_answers(engines, [first + answer[:10], first], 32)


def test_answers_are_those_of_plain_decoding_past_512_tokens(engines):
    lines = "".join(f"Shelf {shelf} holds {shelf * 37 % 90} jars.\n" for shelf in range(100))
    (prompt,) = runs.chat_ids([f"Go on with this list:\n{lines}"])
    answers = same_answers(engines, [prompt[:500], prompt[:600]], 32)
    assert len(answers[0]) > 12


def test_a_completion_has_the_same_text(engines):
    plain, drafted = (
        engine.llm("The capital of France is Paris. The capital of Italy is", max_tokens=24, temperature=0)
        for engine in engines
    )
    assert "Rome" in plain["choices"][0]["text"]
    assert drafted["choices"] == plain["choices"]
