"""No command loses what it has learnt, or what another has added to the same memory file."""

import io
import os
import signal
import sys

import pytest
from commands import knows, tokens_in

from anpd import Memory
from anpd.cli import documents
from anpd.cli.main import main
from anpd.ngram import memory_file
from anpd.ngram.tree import NgramTable
from anpd.signals import POLITE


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
