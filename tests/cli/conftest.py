"""A tiny saved model, and a file of prompts."""

import pytest
from commands import LINES, save_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text(LINES, encoding="utf-8")
    return str(path)
