"""`anpd chat`."""

import io
import re
import sys

import pytest
from commands import learnt, plain_answer, save_model

from anpd.cli.main import main


def test_chat_reuses_its_cache_and_says_what_plain_decoding_says(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("one two\n\nthree\n/new\none two\n"))
    assert main(["chat", folder, "--max-new-tokens", "40", "--memory", str(tmp_path / "memory")]) == 0
    printed, turns = capsys.readouterr(), []
    for message in ("one two", "three"):
        turns.append({"role": "user", "content": message})
        turns.append({"role": "assistant", "content": plain_answer(turns, 40)})
    assert printed.out.splitlines() == [turns[i]["content"].replace("\x1b", "\\x1b") for i in (1, 3, 1)]
    cached = [int(count) for count in re.findall(r"(\d+) cached", printed.err)]
    assert cached[0] == cached[2] == 0 and cached[1] >= len("user.one two.assistant.")
    assert learnt(tmp_path / "memory")


@pytest.mark.parametrize(("name", "drafts"), [("qwen3_next", "auto"), ("qwen3_5_text", "auto"), ("qwen3_5_text", "0")])
def test_chat_goes_on_from_a_recurrent_state(name, drafts, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("one two\nthree\n"))
    assert main(["chat", save_model(tmp_path, name), "--max-new-tokens", "5", "--draft-tokens", drafts]) == 0
    printed, turns = capsys.readouterr(), []
    for message in ("one two", "three"):
        turns.append({"role": "user", "content": message})
        turns.append({"role": "assistant", "content": plain_answer(turns, 5, name)})
    assert printed.out.splitlines() == [turns[i]["content"].replace("\x1b", "\\x1b") for i in (1, 3)]
    assert re.findall(r"(\d+) cached", printed.err) == ["0", str(len("user.one two.assistant.") + 4)]


def test_chat_reuses_no_cache_past_a_rope_switch(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("one two\nthree\n"))
    assert main(["chat", save_model(tmp_path, original_max_position_embeddings=40), "--max-new-tokens", "8"]) == 0
    assert re.findall(r"(\d+) cached", capsys.readouterr().err) == ["0", "0"]


def test_a_long_prompt_shows_its_progress(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("one two " * 40 + "\nthree\n"))
    assert main(["chat", save_model(tmp_path, max_position_embeddings=400), "--max-new-tokens", "4"]) == 0
    assert re.findall(r"(\d+) of (\d+) prompt tokens read", capsys.readouterr().err) == [("0", "335"), ("335", "335")]
