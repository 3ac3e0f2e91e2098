"""The files that are found in a folder are those that git sees."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from anpd.cli.folders import files_in

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")

RULES = {
    ".gitignore": b"# caf\xe9\r\nvenv/\r\n*.log\r\n!keep.log\r\n/top.txt\r\nlib/\r\n!lib/no.py\r\nruns/*\r\n!.env\r\n",
    "src/.gitignore": b"!debug.log\n/made\n",
    "src/only/.gitignore": b"*\n!*.py\n",
    ".git/info/exclude": b"mine.txt\n",
}
KEPT = "a.py keep.log lib/added.py src/b.py src/debug.log src/deep/made src/only/c.py src/top.txt"
IGNORED = (
    "a.log top.txt mine.txt a.swp lib/no.py runs/one src/a.log src/made src/only/c.txt src/venv/x venv/x.log venv/y"
)


def git(*words):
    return subprocess.run(["git", *words], capture_output=True, text=True, check=True).stdout


def write(name, data=b""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data)


def found(*names):
    return " ".join(sorted(path.as_posix() for path in files_in([Path(name) for name in names])))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    write(tmp_path / "git" / "ignore", b"*.swp\n")
    write(tmp_path / ".gitignore", b"*\n")  # This lies above the repository, so it does not apply.
    write(tmp_path / "project" / ".env")
    monkeypatch.chdir(tmp_path / "project")
    git("init")
    for name in (*RULES, *KEPT.split(), *IGNORED.split()):
        write(name, RULES.get(name, b""))
    git("add", "--force", "lib/added.py")


def test_the_files_are_those_that_git_lists(capsys):
    listed = git("ls-files", "--cached", "--others", "--exclude-standard").split()
    assert found(".") == KEPT == " ".join(sorted(name for name in listed if not Path(name).name.startswith(".")))
    assert "Left out 11 file(s) or folder(s) that git ignores" in capsys.readouterr().err


def test_the_rules_of_a_parent_folder_apply_also_through_a_link():
    expected = " ".join(name for name in KEPT.split() if name.startswith("src/"))
    Path("../link").symlink_to("project/src")
    assert found("src") == expected and found("../link") == expected.replace("src/", "../link/")


@pytest.mark.parametrize(
    ("named", "expected"),
    [("a.log", "a.log"), (".env", ".env"), ("venv", "venv/x.log venv/y"), ("runs", "runs/one")],
)
def test_a_named_path_is_read(named, expected):
    assert found(named) == expected


def test_a_repository_within_another_follows_its_own_rules():
    git("init", "src/inner")
    for name in ("a.log", "b.tmp"):
        write(f"src/inner/{name}")
    write("src/inner/.gitignore", b"*.tmp\n")
    assert [name for name in found(".").split() if "inner" in name] == ["src/inner/a.log"]


@pytest.mark.parametrize("broken", [False, True])
def test_gitignore_files_apply_without_a_readable_repository(capsys, broken):
    if broken:
        write(".git/index", b"damaged")
    else:
        shutil.rmtree(".git")
    assert set(found(".").split()) - {"mine.txt", "a.swp"} == set(KEPT.split()) - {"lib/added.py"}
    assert ("Cannot read the git repository" in capsys.readouterr().err) == broken


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf_8_is_found():
    name = os.fsdecode(b"src/caf\xe9.py")
    write(name)
    assert name in found(".").split()
