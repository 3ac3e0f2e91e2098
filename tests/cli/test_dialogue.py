"""What `anpd generate` and `anpd chat` share, and typing into a chat."""

import io
import sys

import pytest
from chat_families import FAMILIES, overfitted, template_of, tokenizer_of
from commands import plain_answer
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from anpd.cli import keyboard
from anpd.cli.main import main


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8"))


def answer(*turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    return plain_answer(messages, 16).replace("\x1b", "\\x1b") + "\n"


def printed(capsys, *command):
    assert main([*map(str, command), "--max-new-tokens", "16"]) == 0
    return capsys.readouterr()


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder, template, question = (
        tmp_path_factory.mktemp("thinker"),
        template_of("tagged"),
        [{"role": "user", "content": "a"}],
    )
    exchanges = [(template.render(question), FAMILIES["tagged"].says("Hm, well.", "Yes."))]
    exchanges.append((template.render(question, (), {"enable_thinking": False}), "No."))
    overfitted("tagged", exchanges).save_pretrained(folder)
    tokenizer_of("tagged").save_pretrained(folder)
    return str(folder)


def test_generate_takes_a_system_message_files_and_standard_input(folder, tmp_path, capsys, monkeypatch):
    (path := tmp_path / "notes").write_text("one\r\ntwo\r\n", "utf-16")
    expected = answer(("system", "be brief"), ("user", "one\ntwo\n\nthree"))
    assert printed(capsys, "generate", folder, "--system", "be brief", "--file", path, "three").out == expected
    pipe(monkeypatch, b"three\n")
    assert printed(capsys, "generate", folder, "--system", "be brief", "--file", path, "-").out == expected
    for command in ("generate", "chat"):
        pipe(monkeypatch, b"one\ntwo\n")
        assert printed(capsys, command, folder, "--file", "-").out == answer(("user", "one\ntwo"))


def test_chat_begins_each_conversation_with_its_system_message_and_file(folder, tmp_path, capsys, monkeypatch):
    (path := tmp_path / "notes").write_text("one")
    pipe(monkeypatch, b"/help\ntwo\n/nwe\n/new\ntwo\n/exit\nthree\n")
    out, err = printed(capsys, "chat", folder, "--system", "be brief", "--file", path)
    assert out == answer(("system", "be brief"), ("user", "one\n\ntwo")) * 2
    assert "Forget the conversation" in err and "no command /nwe" in err
    assert err.count("The answer was cut off at the limit of 16 tokens") == 2


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_reasoning_is_shown_apart_and_can_be_switched_off(thinker, command, capsys, monkeypatch):
    def run(*flags):
        pipe(monkeypatch, b"a\n")
        assert main([command, thinker, *["a"] * (command == "generate"), *flags]) == 0
        return capsys.readouterr()

    out, err = run()
    assert out == "Yes.\n" and "Reasoning:\nHm, well.\n" in err and "cut off" not in err
    assert run("--no-think").out == "No.\n"
    out, err = run("--max-new-tokens", "12")
    assert out == "" and "The reasoning was cut off" in err and "--no-think" in err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-", "--file", "-"], "only once"),
        (["hi", "--file", "nowhere"], "Cannot read nowhere"),
        (["hi", "--file", "-"], "is empty"),
        ([], "prompt is empty"),
        (["a " * 50_000], "has over"),
    ],
    ids=range(5),
)
def test_bad_input_is_refused_before_the_weights_are_loaded(folder, flags, words, capsys, monkeypatch):
    pipe(monkeypatch, b"")
    monkeypatch.delattr("anpd.frontend.models.load")
    assert main(["generate", folder, *flags]) == 2 and words in capsys.readouterr().err


@pytest.mark.parametrize(
    "keys", ["\x1b[200~\ta\r\nb\x1b[201~\r", "\ta\rb\r", "\ta\x1b\rb\r"], ids=["marked", "unmarked", "typed"]
)
def test_several_lines_are_one_turn(keys, monkeypatch):
    with create_pipe_input() as terminal:
        monkeypatch.setattr(keyboard, "create_input", lambda **_: terminal)
        monkeypatch.setattr(keyboard, "create_output", lambda **_: DummyOutput())
        read = keyboard.reader()
        terminal.send_text(keys)
        assert read() == "\ta\nb"
        terminal.send_text("c\r")
        assert read() == "c"
