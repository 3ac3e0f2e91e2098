"""Text files in any encoding."""

import pytest

from anpd.cli.files import read_text
from anpd.cli.prompts import read_prompts


def test_a_file_cut_inside_a_character_is_still_utf_8(tmp_path):
    (tmp_path / "p.txt").write_bytes("café 你好".encode()[:-1])
    assert read_prompts(tmp_path / "p.txt")[0].text == "café 你\ufffd"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("It\u2019s a naïve “quote” for €5.\n", "cp1252"),
        ("Why is the sky blue? Ask José.\n", "cp1252"),
        ("Привет, как дела? Почему небо голубое?\n", "cp1251"),
        ("こんにちは、空はなぜ青いのですか。\n", "shift_jis"),
        ("天空为什么是蓝色的\n", "gbk"),
        ("one two\n" * 40_000 + "Grüße aus München\n", "cp1252"),
        ("one two\n" * 40_000 + "Grüße, 你好\n", "utf-8"),
        ("", "utf-8"),
    ],
    ids=range(8),
)
def test_other_encodings_are_read_and_named(tmp_path, capsys, text, encoding):
    (tmp_path / "p.txt").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "p.txt") == text
    assert ("Reading" in capsys.readouterr().err) == (encoding != "utf-8")
