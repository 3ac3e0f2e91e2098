"""A benchmark's prompt files."""

import json

import pytest
from commands import LINES, PROMPTS

from anpd.cli.prompts import BUILT_IN, read_prompts
from anpd.errors import UserError


@pytest.mark.parametrize(
    "data",
    [
        *(LINES.encode(code) for code in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32")),
        LINES.replace("\n", "\r\n\r\n").encode(),
        LINES.replace("\n", "\r").encode(),
        LINES.replace("\n", "\n\ufeff").encode(),
        LINES.replace("\u2028", "\\u2028").encode("cp1252"),
        LINES.replace('"prompt"', '"Prompt"').rstrip().encode(),
        json.dumps(PROMPTS, indent=2).encode(),
    ],
    ids=range(12),
)
def test_prompt_files_as_people_save_them(tmp_path, data):
    (tmp_path / "p.jsonl").write_bytes(data)
    assert [{"category": p.category, "prompt": p.text} for p in read_prompts(tmp_path / "p.jsonl")] == PROMPTS


def test_plain_text_is_a_prompt_a_line(tmp_path):
    (tmp_path / "p.txt").write_bytes(b"\xef\xbb\xbf[1] Why?\r\n\r\n{braces} too\r\n")
    assert [prompt.text for prompt in read_prompts(tmp_path / "p.txt")] == ["[1] Why?", "{braces} too"]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\n\n", "no prompts"),
        (b"\x89PNG\0\0\0\x01\xff\x81", "not a text file"),
        (b'{"prompt": "a"}\n\n{"prompt": \n', "line 3, is not valid JSON"),
        (b'{"prompt": "a"}\n{"text": "b"}', 'line 2, has no text under "prompt"'),
    ],
)
def test_a_bad_prompt_file_names_the_cause(tmp_path, data, words):
    (tmp_path / "p.jsonl").write_bytes(data)
    with pytest.raises(UserError, match=words):
        read_prompts(tmp_path / "p.jsonl")


def test_the_built_in_prompts_cover_eight_categories():
    assert (len(read_prompts(BUILT_IN)), len(read_prompts(BUILT_IN, 1))) == (16, 8)
