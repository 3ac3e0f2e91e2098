import io
import json
import re
import shutil
import sys
import textwrap

import pytest
import torch
import zoo

from anpd import Memory
from anpd.cli import contenders
from anpd.cli.documents import read_all
from anpd.cli.files import read_text
from anpd.cli.generate import Printer
from anpd.cli.main import main
from anpd.cli.prompts import BUILT_IN, read_prompts
from anpd.errors import UserError
from anpd.ngram.memory import corpus_of

PROMPTS = [
    {"category": "café", "prompt": "one two\u2028one two"},
    {"category": "[red]\x1b[2J", "prompt": "three"},
]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}.{{ m.content }}.{% endfor %}"
    "{% if add_generation_prompt %}assistant.{% endif %}"
)
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in PROMPTS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    zoo.build(dtype=torch.float32, max_position_embeddings=2048).save_pretrained(path)
    tokenizer = zoo.tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(path)
    return str(path)


def plain_answer(turns, tokens):
    tokenizer = zoo.tokenizer()
    inputs = tokenizer.apply_chat_template(
        turns, chat_template=TEMPLATE, add_generation_prompt=True, return_tensors="pt"
    )
    ids = zoo.build(dtype=torch.float32).generate(**inputs, max_new_tokens=tokens)
    return tokenizer.decode(ids[0, -tokens:], skip_special_tokens=True)


def bench(folder, prompts, tmp_path, *flags):
    saved = tmp_path / "out.json"
    assert main(["bench", folder, "--prompts", prompts, "--only", "anpd", "--json", str(saved), *flags]) == 0
    return json.loads(saved.read_text())["summary"]


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text(LINES, encoding="utf-8")
    return str(path)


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


def test_a_models_own_generation_config_does_not_trouble_the_commands(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "model")
    settings = {"num_beams": 2, "num_return_sequences": 2, "return_dict_in_generate": True, "stop_strings": ["zzz"]}
    (tmp_path / "model" / "generation_config.json").write_text(json.dumps(settings))
    assert main(["demo", str(tmp_path / "model"), "--temperature", "1e-45"]) == 0


def test_the_built_in_prompts_cover_eight_categories():
    assert (len(read_prompts(BUILT_IN)), len(read_prompts(BUILT_IN, 1))) == (16, 8)


@pytest.mark.parametrize("extra", [[], ["--temperature", "0.3", "--only", "anpd"], ["--batch-size", "2"]])
def test_bench(folder, prompts, tmp_path, capsys, extra):
    saved = tmp_path / "out.json"
    assert main(["bench", folder, "--prompts", prompts, "--json", str(saved), "--draft-tokens", "9", *extra]) == 0
    summary, printed = json.loads(saved.read_text())["summary"], capsys.readouterr().out
    if not extra:
        assert list(summary) == ["plain", *contenders.NAMES, "anpd-9"]
        assert list(summary["anpd"]["categories"]) == [record["category"] for record in PROMPTS]
        assert summary["no-draft"]["tokens_per_pass"] == summary["plain"]["tokens_per_pass"] == 1
    assert all(figures["same"] == figures["runs"] for name, figures in summary.items() if name != "lookup")
    assert summary["anpd-9"]["tokens_per_pass"] > summary["plain"]["tokens_per_pass"]
    assert "Tokens a pass" in printed and "\x1b" not in printed and "[red]" in printed


def test_bench_with_a_llama_server_reports_where_it_differs(folder, prompts, tmp_path, capsys):
    server, saved = tmp_path / "llama-server", tmp_path / "out.json"
    server.write_text(
        f"#!{sys.executable}\n"
        + textwrap.dedent("""
        import json, sys
        from http.server import BaseHTTPRequestHandler, HTTPServer

        class Handler(BaseHTTPRequestHandler):
            def reply(self, body):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

            def do_GET(self):
                self.reply({"status": "ok"})

            def do_POST(self):
                asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                self.reply({"tokens": [1] * asked["n_predict"], "timings": {"draft_n_accepted": 6}})

        HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
        """)
    )
    server.chmod(0o755)
    flags = "--llama-server", str(server), "--gguf", prompts
    assert bench(folder, prompts, tmp_path, "--max-new-tokens", "8", *flags)["llama.cpp"]["runs"] == 2
    run = json.loads(saved.read_text())["runs"][2]
    assert (run["contender"], run["tokens"], run["passes"], run["first_difference"]) == ("llama.cpp", 8, 2, 0)
    assert run["logit_gap"] > 0
    server.write_text("#!/bin/sh\necho unknown flag; exit 1\n")
    assert main(["bench", folder, *flags]) == 2
    assert "unknown flag" in capsys.readouterr().err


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


def test_a_character_is_held_back_until_it_is_whole(capsys):
    class Bytes:
        def decode(self, ids, **_):
            return bytes(ids).decode(errors="replace")

    printer = Printer(Bytes())
    for byte in "\0é\x1b]0;€".encode():  # The first stands for the prompt.
        printer.put(torch.tensor([byte]))
    printer.end()
    assert capsys.readouterr().out == "é\\x1b]0;€\n"


def test_demo(folder, capsys):
    assert main(["demo", folder]) == 0
    assert "as fast, with the same tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["generate", "./nowhere", "hi"], "no model folder"),
        (["generate", "word " * 99, "hi"], "Cannot load"),
        (["generate", "{empty}", "hi"], "Cannot load"),
        (["generate", "{model}", " "], "prompt is empty"),
        (["generate", "{model}", "hi", "--prediction", "nowhere.txt"], "Cannot read nowhere.txt"),
        (["generate", "{model}", "hi", "--device", "abacus"], "--device cpu"),
        (["generate", "{model}", "hi", "--max-new-tokens", "9999"], "2048 positions"),
        (["bench", "{model}", "--prompts", "nowhere.jsonl"], "Cannot read nowhere.jsonl"),
        (["bench", "{model}", "--json", "nowhere/out.json"], "Cannot write"),
        (["bench", "{model}", "--prompts", "{prompts}", "--json", "{prompts}"], "would overwrite"),
        (["bench", "{model}", "--memory", "nowhere"], "Cannot read nowhere"),
        (["chat", "{model}", "--memory", "{prompts}"], "not an anpd memory"),
        (["learn", "{model}", "-o", "{prompts}"], "not an anpd memory"),
        (["learn", "{model}", "nowhere", "-o", "{empty}/m"], "no file or folder nowhere"),
        (["learn", "{model}", "{model}/model.safetensors", "-o", "{empty}/m"], "no text to learn from"),
        (["bench", "{model}", "--gguf", "x.gguf"], "go together"),
    ],
)
def test_bad_input_gets_one_message(folder, prompts, tmp_path, capsys, command, words):
    assert main([part.format(model=folder, empty=tmp_path, prompts=prompts) for part in command]) == 2
    (message,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("anpd: ")]
    assert words in message


@pytest.mark.parametrize("flag", [["--draft-tokens", "-1"], ["--temperature", "nan"], ["--max-new-tokens", "0"]])
def test_a_wrong_flag(capsys, flag):
    with pytest.raises(SystemExit):
        main(["generate", "model", "hi", *flag])
    assert f"not '{flag[1]}'" in capsys.readouterr().err


def learnt(path):
    return sorted(entry.tobytes() for entry in corpus_of(Memory.load(path)).table.entries if entry["key"])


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


def test_a_memory_learnt_from_the_model_helps_on_new_prompts(folder, prompts, tmp_path):
    memory = str(tmp_path / "memory")
    assert main(["learn", folder, "-o", memory, "--tokens", "1000"]) == 0
    before = learnt(memory)
    summary = bench(folder, prompts, tmp_path, "--draft-tokens", "7", "--memory", memory)
    assert summary["memory"]["tokens_per_pass"] > summary["anpd-7"]["tokens_per_pass"]
    assert summary["memory"]["same"] == 2 and learnt(memory) == before


def test_chat_reuses_its_cache_and_says_what_plain_decoding_says(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("one two\n\nthree\n/new\none two\n"))
    assert main(["chat", folder, "--max-new-tokens", "40", "--memory", str(tmp_path / "memory")]) == 0
    printed, turns = capsys.readouterr(), []
    for message in ("one two", "three"):
        turns.append({"role": "user", "content": message})
        turns.append({"role": "assistant", "content": plain_answer(turns, 40)})
    assert printed.out.splitlines() == [turns[i]["content"].replace("\x1b", "\\x1b") for i in (1, 3, 1)]
    cached = [int(count) for count in re.findall(r"(\d+) prompt tokens were cached", printed.err)]
    assert cached[0] == cached[2] == 0 and cached[1] >= len("user.one two.assistant.")
    assert learnt(tmp_path / "memory")


def test_heads_trained_on_the_models_own_output_and_the_other_drafters_can_be_timed(folder, prompts, tmp_path):
    heads = str(tmp_path / "new" / "heads")
    assert main(["train-heads", folder, "-o", heads, "--tokens", "2000"]) == 0
    drafters = "--heads", heads, "--draft-model", folder, "--layer-skip", "1"
    summary = bench(folder, prompts, tmp_path, *drafters, "--draft-tokens", "7", "--max-new-tokens", "40")
    for name in ("medusa", "medusa+ngrams", "draft", "draft+ngrams", "stock-draft", "skip", "skip+ngrams"):
        assert summary[name]["same"] == 2 and summary[name]["tokens_per_pass"] > 1.1


def test_heads_train_on_files_and_overwrite_only_heads(folder, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("one two three four " * 20, encoding="utf-16")
    (tmp_path / "empty.txt").touch()
    for _ in range(2):
        assert main(["train-heads", folder, str(tmp_path / "text.txt"), "-o", str(tmp_path / "heads")]) == 0
    first, last = re.findall(r"378 tokens; the loss went from ([\d.]+) to ([\d.]+)\.", capsys.readouterr().out)[0]
    assert float(last) < 0.7 * float(first)
    for flags, words in (
        (["-o", folder], "would be overwritten"),
        (["-o", str(tmp_path / "text.txt")], "is a file"),
        ([str(tmp_path / "empty.txt"), "-o", str(tmp_path / "none")], "no text"),
    ):
        assert main(["train-heads", folder, *flags]) == 2
        assert words in capsys.readouterr().err
