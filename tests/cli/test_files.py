"""Text files in any encoding."""

import gzip
import random
import struct

import pytest

from anpd.cli.files import NotText, read_text
from anpd.cli.prompts import read_prompts


def test_a_file_cut_inside_a_character_is_not_misread_in_silence(tmp_path, capsys):
    (tmp_path / "p.txt").write_bytes("one café 你好".encode()[:-1])
    assert read_prompts(tmp_path / "p.txt")[0].text.startswith("one caf")
    assert "save it as UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("end", ["", "Grüße aus München\n"])
def test_a_coloured_log_is_text(tmp_path, encoding, end):
    log = "\x1b[32mINFO\x1b[0m \x1b[1;34mstep\x1b(B\x1b[m 10%\b\b\b20%\a\n" * 200 + end
    (tmp_path / "run.log").write_bytes(log.encode(encoding))
    assert read_text(tmp_path / "run.log") == log


@pytest.mark.parametrize(
    "data",
    [gzip.compress(b"one two " * 50, mtime=0), random.Random(0).randbytes(5000), struct.pack("99f", *range(99))],
    ids=["gzip", "random", "floats"],
)
def test_a_binary_is_refused_with_no_other_message(tmp_path, caplog, data):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(NotText, match="not a text file"):
        read_text(tmp_path / "file")
    assert not caplog.records


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("It\u2019s a naïve “quote” for €5.\n", "cp1252"),
        ("Why is the sky blue? Ask José.\n", "cp1252"),
        ("Zażółć gęślą jaźń, dlaczego niebo jest niebieskie?\n", "cp1250"),
        ("Привет, как дела? Почему небо голубое?\n", "cp1251"),
        ("こんにちは、空はなぜ青いのですか。\n", "shift_jis"),
        ("天空为什么是蓝色的\n", "gbk"),
        ("one two\n" * 40_000 + "Grüße aus München\n", "cp1252"),
        ("one two\n" * 40_000 + "Grüße, 你好\n", "utf-8"),
        ("", "utf-8"),
    ],
    ids=range(9),
)
def test_other_encodings_are_read_and_named(tmp_path, capsys, text, encoding):
    (tmp_path / "p.txt").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "p.txt") == text
    assert ("Reading" in capsys.readouterr().err) == (encoding != "utf-8")
