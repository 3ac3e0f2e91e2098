"""How the server saves its memory, and how it stops."""

import os
import re
import signal
import time

import openai
import pytest
from served import build, byte_tokenizer, serving
from served_process import POSITIONS, QUESTIONS, hookable, predicted, save_model, turn

from anpd import Memory
from anpd.ngram.shared_file import SharedFile


@pytest.fixture(scope="module")
def short(start, tmp_path_factory):
    """A model of 256 positions, and its memory's folder. Asked for a test early, it starts up meanwhile."""
    kept = tmp_path_factory.mktemp("kept")
    flags = "--memory", kept / "memory", "--prompt-cache", "--api-key=-"
    return start(save_model(tmp_path_factory.mktemp("gpt2"), "gpt2"), *flags), kept


@hookable
@pytest.mark.usefixtures("short")
def test_the_memory_outlives_every_polite_signal_and_keeps_what_others_add(start, folder, tmp_path):
    flags = "--memory", tmp_path / "memory", "--draft-tokens", 8
    first = start(folder, *flags).up()
    answer = first.text()
    first.text(QUESTIONS[1], prediction=predicted("a secret"))
    with first.ask(max_tokens=POSITIONS, stream=True) as chunks:
        assert any(chunk.choices[0].delta.content for chunk in chunks)
        os.killpg(first.process.pid, signal.SIGINT)  # A terminal signals the whole group.
        with pytest.raises(openai.APIError, match="The server is stopping"):
            list(chunks)
    assert first.process.wait(120) == 0
    learnt = len(f"user.{QUESTIONS[0]}.assistant.{answer}")  # Neither of the other two requests adds to it.
    assert f"of {learnt} tokens" in repr(Memory.load(tmp_path / "memory"))

    second, third = start(folder, *flags), start(folder, *flags)
    assert second.up().text() == answer
    assert second.stats()[0][1] < first.stats()[0][1] / 2
    assert third.up().text() == answer
    added = Memory.load(tmp_path / "memory")
    added.add(range(7))
    added.save(tmp_path / "memory")
    for times, server, number in ((2, second, signal.SIGTERM), (3, third, signal.SIGHUP)):
        os.killpg(server.process.pid, number)
        assert server.process.wait(120) == 0
        assert f"of {times * learnt + 7} tokens" in repr(Memory.load(tmp_path / "memory"))
    left = [path.name for path in tmp_path.iterdir() if path.name != ".memory.lock"]  # Some filelocks keep theirs.
    assert left == ["memory"]
    assert not re.search("Traceback|Warning", first.log.read_text() + second.log.read_text() + third.log.read_text())


@hookable
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of the older completions
def test_the_memory_is_saved_now_and_then(tmp_path, monkeypatch):
    monkeypatch.setattr("anpd.serving.server._SAVE_EVERY", 0.05)
    file = SharedFile(tmp_path / "memory", byte_tokenizer())
    with serving(build(), file=file) as client:
        client.completions.create(model="m", prompt="a" * 24, max_tokens=10)
        assert any(time.sleep(0.05) or file.path.exists() for _ in range(2000))
        assert "of 34 tokens" in repr(Memory.load(file.path))


@hookable
def test_an_answer_ends_at_the_last_position_and_a_failed_save_is_reported(short):
    server, kept = short
    answer = server.up().ask(max_tokens=1000)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (256, "length")
    again = server.ask(max_tokens=1000)
    assert again.choices == answer.choices and again.usage.prompt_tokens_details.cached_tokens > 0
    assert server.post({"messages": turn("a")})[0] == 401
    kept.rmdir()
    server.process.terminate()
    assert server.process.wait(120) == 2
    assert "Cannot write" in server.log.read_text()
