"""`anpd learn`, and the documents that it reads."""

import json
import random

import pytest
import zoo
from commands import TEMPLATE, bench, learnt

from anpd import Memory
from anpd.cli.documents import read_all
from anpd.cli.main import main
from anpd.ngram.memory import corpus_of


@pytest.mark.parametrize("name", ["log.jsonl", "log.json"])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("bare", [False, True])
def test_an_array_of_chats_is_learnt_as_chats(tmp_path, name, indent, bare):
    chats = [[{"role": "User", "content": ask}, {"role": "assistant", "content": "tell"}] for ask in ("one", "two")]
    (tmp_path / name).write_text(json.dumps(chats if bare else [{"messages": c} for c in chats], indent=indent))
    tokenizer = zoo.tokenizer()
    tokenizer.chat_template = TEMPLATE
    assert list(read_all([tmp_path / name], tokenizer)) == [["user.one.assistant.tell.", "user.two.assistant.tell."]]


def test_learn_keeps_the_sound_lines_of_a_log_named_after_a_flag(folder, tmp_path, capsys):
    (tmp_path / "log.jsonl").write_text('{"text": "one"}\n{"text": "two"}\n{"text": "th')
    assert main(["learn", folder, "-o", str(tmp_path / "memory"), str(tmp_path / "log.jsonl")]) == 0
    printed = capsys.readouterr()
    assert "Learnt 6 tokens" in printed.out and "Skipped 1 bad line" in printed.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_learn_reads_files_as_saved_and_counts_what_it_skips(folder, tmp_path, capsys, encoding):
    turns = [
        {"role": "user", "content": "ask"},
        {"role": "assistant", "content": [{"type": "text", "text": "tell"}]},
    ]
    files = {
        "a.txt": "one two\n\nthree\n",
        "sub/b.jsonl": f'{json.dumps({"messages": turns})}\n\n{{"id": "x", "text": "four"}}\n',
    }
    (tmp_path / "in" / "sub").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "in" / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    (tmp_path / "in" / "c.png").write_bytes(b"\x89PNG\0\0\0\x01")
    (tmp_path / "in" / ".env").write_text("secret")
    output = tmp_path / "in" / "memory"
    assert main(["learn", folder, str(tmp_path / "in"), "-o", str(output)]) == 0
    assert "Read 2 of 3 files; skipped 1 binary" in capsys.readouterr().out
    expected = Memory(tokenizer=zoo.tokenizer())
    expected.add(
        [
            files["a.txt"],
            zoo.tokenizer().apply_chat_template(
                [turns[0], {"role": "assistant", "content": "tell"}], chat_template=TEMPLATE, tokenize=False
            ),
            "four",
        ]
    )
    expected.save(tmp_path / "expected")
    assert learnt(output) == learnt(tmp_path / "expected")
    assert main(["learn", folder, str(tmp_path / "in"), "-o", str(output)]) == 0
    assert f"now holds {2 * corpus_of(expected).tokens}." in capsys.readouterr().out


def test_learn_skips_what_git_ignores_and_says_when_the_memory_is_full(folder, tmp_path, capsys):
    project = tmp_path / "project"
    (project / "venv").mkdir(parents=True)
    (project / ".gitignore").write_text("venv/\n")
    (project / "own.py").write_text("one two three")
    (project / "venv" / "large.py").write_text("".join(random.Random(0).choices("abcdefghijklmnop", k=5000)))
    command = ["learn", folder, "-o", str(tmp_path / "memory"), "--max-megabytes", "1", str(project)]
    assert main(command) == 0
    printed = capsys.readouterr()
    assert "Read 1 of 1 files" in printed.out and "git ignores" in printed.err and "is full" not in printed.err
    assert main([*command, str(project / "venv")]) == 0
    printed = capsys.readouterr()
    assert "is full at 1 MiB" in printed.err and "--max-megabytes" in printed.err and "git ignores" not in printed.err


def test_a_memory_learnt_from_the_model_helps_on_new_prompts(folder, prompts, tmp_path):
    memory = str(tmp_path / "memory")
    assert main(["learn", folder, "-o", memory, "--tokens", "1000"]) == 0
    before = learnt(memory)
    summary = bench(folder, prompts, tmp_path, "--draft-tokens", "7", "--memory", memory)
    assert summary["memory"]["tokens_per_pass"] > summary["anpd-7"]["tokens_per_pass"]
    assert summary["memory"]["same"] == 2 and learnt(memory) == before
