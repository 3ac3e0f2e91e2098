"""`anpd generate` and `anpd demo`."""

import json
import re
import shutil
import types

import pytest
import torch
import zoo
from commands import plain_answer

from anpd import NGramAssistant
from anpd.chat.reply import Reply
from anpd.cli import demo
from anpd.cli.main import main
from anpd.cli.printer import Printer
from anpd.frontend.text_stream import TextStream


def test_generate_prints_the_plain_answer_as_harmless_text(folder, capsys):
    expected = plain_answer([{"role": "user", "content": "one two"}], 128)
    assert main(["generate", folder, "one two"]) == 0
    printed = capsys.readouterr()
    assert printed.out == expected.replace("\x1b", "\\x1b") + "\n"
    assert "128 tokens in" in printed.err


def test_drafted_tokens_are_in_colour(folder, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert main(["generate", folder, "one two", "--draft-tokens", "15"]) == 0
    assert 0 < capsys.readouterr().out.count("\x1b[32m") < 128


def test_a_streamer_is_told_exactly_the_accepted_tokens():
    model, events = zoo.shared(), []
    streamer = types.SimpleNamespace(
        put=lambda ids: events.append((ids.tolist(), False)),
        put_drafted=lambda ids: events.append((ids.tolist(), True)),
        end=lambda: None,
    )
    answer = model.generate(**zoo.prompt(), max_new_tokens=40)[:, -40:]
    assistant = NGramAssistant(draft_tokens=3, prediction=answer[0].tolist())
    model.generate(**zoo.prompt(), max_new_tokens=40, assistant=assistant, streamer=streamer)
    assert [token for (token,), _ in events[1:]] == answer[0].tolist()
    drafted = [was_drafted for _, was_drafted in events[1:]]
    assert drafted[:9] == [False, *[True, True, True, False] * 2]
    assert sum(drafted) == assistant.stats.accepted


def test_generate_takes_a_prediction_and_a_low_bit_copy(folder, tmp_path, capsys):
    expected = plain_answer([{"role": "user", "content": "one two"}], 32)
    (tmp_path / "guess").write_text(expected.replace("\x1b", ""))
    flags = "--max-new-tokens", "32", "--prediction", str(tmp_path / "guess"), "--draft-bits", "8"
    assert main(["generate", folder, "one two", *flags]) == 0
    assert capsys.readouterr().out == expected.replace("\x1b", "\\x1b") + "\n"


def test_a_character_is_held_back_until_it_is_whole(capsys):
    class Bytes:
        def decode(self, ids, **_):
            return bytes(ids).decode(errors="replace")

    printer = Printer(Reply(TextStream(Bytes())))
    printer.put(torch.tensor([[0]]))  # the prompt
    for byte in "é\x1b]0;€\r\n\r".encode():
        printer.put(torch.tensor([byte]))
    printer.end()
    assert capsys.readouterr().out == "é\\x1b]0;€\n\\r\n"


def test_demo(folder, capsys):
    assert main(["demo", folder]) == 0
    assert "as fast, with the same tokens" in capsys.readouterr().out


def test_demo_measures_a_difference(folder, capsys, monkeypatch):
    stock, seen = demo._answer, {}

    def with_a_wrong_token(loaded, call, seed, assistant):
        result, seconds = stock(loaded, call, seed, assistant)
        if assistant:
            at = call["input_ids"].shape[1] + 3
            logits = loaded.model(result[:, :at]).logits[0, -1].detach()
            result[0, at], seen["gap"] = logits.argmin(), float(logits.max() - logits.min())
        return result, seconds

    monkeypatch.setattr(demo, "_answer", with_a_wrong_token)
    assert main(["demo", folder, "--max-new-tokens", "8"]) == 0
    verdict = capsys.readouterr().out.splitlines()[-1]
    assert "near-tie" not in verdict
    assert float(re.search(r"differ at token 3, by (\S+) in", verdict)[1]) == pytest.approx(seen["gap"], abs=0.002)


def test_a_models_own_generation_config_does_not_trouble_the_commands(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "model")
    settings = {"num_beams": 2, "num_return_sequences": 2, "return_dict_in_generate": True, "stop_strings": ["zzz"]}
    (tmp_path / "model" / "generation_config.json").write_text(json.dumps(settings))
    assert main(["demo", str(tmp_path / "model"), "--temperature", "1e-45"]) == 0
