"""A save leaves no copy of its content behind, and does not disturb another save."""

import contextlib
import errno
import subprocess
import sys

import pytest

from anpd import atomic
from anpd.atomic import write_atomically

# This writer stops when its partial file is complete, and goes on when its input ends.
WRITER = """
import os, pathlib, runpy, sys
os.fsync = lambda _: (print("written", flush=True), sys.stdin.read())
runpy.run_path(sys.argv[1])["write_atomically"](pathlib.Path(sys.argv[2]), b"theirs")
"""


@contextlib.contextmanager
def half_way_through_saving(path):
    command = [sys.executable, "-c", WRITER, atomic.__file__, str(path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
        assert writer.stdout.readline() == "written\n"
        yield writer


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["work.memory", "[a] *", "long" * 60])
def test_a_save_removes_what_a_killed_save_left(tmp_path, name):
    with half_way_through_saving(tmp_path / name) as writer:
        writer.kill()
    assert b"theirs" in contents(tmp_path).values()
    write_atomically(tmp_path / name, b"ours")
    assert contents(tmp_path) == {name: b"ours"}


def test_a_save_that_is_under_way_is_not_disturbed(tmp_path):
    with half_way_through_saving(tmp_path / "memory") as writer:
        for _ in range(2):
            write_atomically(tmp_path / "memory", b"ours")
    assert writer.returncode == 0 and contents(tmp_path) == {"memory": b"theirs"}


def test_only_our_own_partial_files_are_removed_also_if_they_have_no_lock(tmp_path):
    others = {".memory.download.partial": b"", "memory.0123abcd.partial": b"", ".notes.0123abcd.partial": b""}
    for name in (*others, ".memory.0123abcd.partial"):
        (tmp_path / name).touch()
    write_atomically(tmp_path / "memory", b"ours")
    assert contents(tmp_path) == others | {"memory": b"ours"}


def test_a_file_system_without_locks_is_saved_to_and_no_partial_file_is_removed(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    (tmp_path / ".memory.0123abcd.partial").write_bytes(b"theirs")
    write_atomically(tmp_path / "memory", b"ours")
    assert {b"ours", b"theirs"} <= set(contents(tmp_path).values())


def test_a_missing_folder_is_not_created(tmp_path):
    with pytest.raises(FileNotFoundError, match="memory"):
        write_atomically(tmp_path / "missing" / "memory", b"ours")
    assert not contents(tmp_path)
