import runpy
from pathlib import Path

import pytest
import transformers

EXAMPLES = Path(__file__).parent.parent / "examples"
CHECKS = {
    "quickstart": lambda names: names["assistant"].stats.accepted > 0,
    "chat": lambda names: names["assistant"].stats.cached_tokens > 38 and names["assistant"].stats.accepted > 0,
    "document_questions": lambda names: names["assistant"].stats.cached_tokens > 150,
    "code_edit": lambda names: names["assistant"].stats.tokens_per_pass > 3,
    "tool_loop": lambda names: names["passes"][-1] < names["passes"][0] and "unknown" not in names["results"],
    "own_drafter": lambda names: names["assistant"].stats.tokens_per_pass > 3,
    "grpo": lambda names: names["assistant"].stats.backend == "replay" and names["assistant"].stats.accepted > 0,
    "pipeline_batch": lambda names: len(names["answers"]) == 3 and names["assistant"].stats.accepted > 0,
}


@pytest.fixture
def logged(caplog, monkeypatch):
    """The warnings that anpd and transformers log, except the notice that a first run compiles."""
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    transformers.logging.warning_once.cache_clear()
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name.startswith(("anpd", "transformers")) and "anpd is compiling" not in record.getMessage()
    ]


@pytest.mark.weights
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_works_and_gives_no_warning(path, tmp_path, monkeypatch, recwarn, logged):
    monkeypatch.chdir(tmp_path)
    if path.stem == "grpo":  # The trainer has warnings of its own.
        pytest.importorskip("trl")
        assert CHECKS[path.stem](runpy.run_path(str(path)))
        return
    assert CHECKS[path.stem](runpy.run_path(str(path)))
    assert not [str(warning.message) for warning in recwarn] + logged()
