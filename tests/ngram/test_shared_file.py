"""No command loses what it has learnt, or what another has added to the same memory file."""

import io
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import zoo

from anpd import Memory
from anpd.cli import documents
from anpd.cli.main import main
from anpd.ngram import memory_file
from anpd.ngram.memory import corpus_of
from anpd.ngram.shared_file import CannotSave, SharedFile
from anpd.ngram.tree import NgramTable
from anpd.signals import POLITE


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    zoo.build(dtype=torch.float32).save_pretrained(path)
    tokenizer = zoo.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}.{% endfor %}"
    tokenizer.save_pretrained(path)
    return str(path)


@pytest.fixture
def run(folder, tmp_path, monkeypatch):
    """Run a command that learns something into tmp_path / "memory"."""
    (tmp_path / "text").write_text("one two three")
    monkeypatch.setattr(sys, "stdin", io.StringIO("one two\n"))
    answering = "--max-new-tokens", "8", "--memory"
    flags = {"learn": (str(tmp_path / "text"), "-o"), "generate": ("one two", *answering), "chat": answering}

    def run(command):
        try:
            return main([command, folder, *flags[command], str(tmp_path / "memory")])
        except SystemExit as end:
            return end.code

    return run


@pytest.fixture
def catching_signals():
    """So that a signal which a command fails to catch does not end the tests."""
    before = {number: signal.signal(number, lambda *_: pytest.fail("The signal was not caught.")) for number in POLITE}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def tokens_in(path):
    return corpus_of(Memory.load(path)).tokens


def knows(memory, start):
    return NgramTable(range(start, start + 20), memory=memory).grow(1).tokens[1] == start + 20


def before_each_call(monkeypatch, owner, name, act):
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: (act(), function(*args, **options))[1])


@pytest.mark.parametrize("command", ["learn", "generate", "chat"])
def test_a_command_keeps_what_another_adds_meanwhile(run, command, tmp_path, monkeypatch):
    other = Memory()
    other.add(range(1000, 1100))
    owner, name = (documents, "read_all") if command == "learn" else (NgramTable, "remember")
    before_each_call(monkeypatch, owner, name, lambda: other.save(tmp_path / "memory"))
    assert run(command) == 0
    assert knows(Memory.load(tmp_path / "memory"), 1000) and tokens_in(tmp_path / "memory") > 100
    assert set(os.listdir(tmp_path)) - {".memory.lock"} == {"memory", "text"}


@pytest.mark.usefixtures("catching_signals")
@pytest.mark.parametrize("number", POLITE)
@pytest.mark.parametrize("command", ["learn", "generate", "chat"])
def test_a_polite_signal_saves_and_a_second_does_not_stop_that(run, command, number, tmp_path, monkeypatch):
    owner, name = (Memory, "add") if command == "learn" else (NgramTable, "remember")
    learn = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (learn(*args), signal.raise_signal(number)))
    before_each_call(monkeypatch, memory_file, "write", lambda: signal.raise_signal(number))
    assert run(command) == 128 + number
    assert tokens_in(tmp_path / "memory") > 0


@pytest.mark.usefixtures("catching_signals")
def test_under_nohup_a_hang_up_ends_nothing(run, monkeypatch):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    before_each_call(monkeypatch, Memory, "add", lambda: signal.raise_signal(signal.SIGHUP))
    assert run("learn") == 0


def test_writers_that_save_at_once_and_often_count_everything_once(tmp_path):
    def work(writer):
        file = SharedFile(tmp_path / "memory", None)
        for start in range(300 * writer, 300 * writer + 300, 100):
            file.memory.add(range(start, start + 100))
            file.save()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert tokens_in(tmp_path / "memory") == 1200
    assert all(knows(Memory.load(tmp_path / "memory"), start) for start in range(0, 1200, 100))


def test_a_file_that_is_no_memory_any_more_is_left_alone_and_a_later_save_loses_nothing(tmp_path):
    path = tmp_path / "memory"
    file = SharedFile(path, None)
    file.memory.add(range(100))
    path.write_text("someone's notes")
    with pytest.raises(CannotSave, match="not an anpd memory"):
        file.save()
    assert path.read_text() == "someone's notes"
    path.unlink()
    file.save()
    assert knows(Memory.load(path), 0)
