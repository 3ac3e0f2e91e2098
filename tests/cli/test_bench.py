"""`anpd bench`."""

import json
import sys
import textwrap

import gguf_files
import pytest
from commands import PROMPTS, bench, save_model

from anpd.cli.main import main
from anpd.defaults import CONTENDERS


@pytest.mark.parametrize(
    "extra",
    [[], ["--temperature", "0.3", "--only", "anpd"], ["--batch-size", "2"], ["--samples", "3", "--temperature", "0.3"]],
)
def test_bench(folder, prompts, tmp_path, capsys, extra):
    saved = tmp_path / "out.json"
    assert main(["bench", folder, "--prompts", prompts, "--json", str(saved), "--draft-tokens", "9", *extra]) == 0
    summary, printed = json.loads(saved.read_text())["summary"], capsys.readouterr().out
    if not extra:
        assert list(summary) == ["plain", *CONTENDERS, "anpd-9"]
        assert list(summary["anpd"]["categories"]) == [record["category"] for record in PROMPTS]
        assert summary["no-draft"]["tokens_per_pass"] == summary["plain"]["tokens_per_pass"] == 1
    assert all(figures["same"] == figures["runs"] for name, figures in summary.items() if name != "lookup")
    assert summary["anpd-9"]["tokens_per_pass"] > summary["plain"]["tokens_per_pass"]
    assert "Tokens a pass" in printed and "\x1b" not in printed and "[red]" in printed


def test_a_conversation_is_timed_with_the_prompt_cache_and_without(tmp_path, capsys):
    saved, folder = tmp_path / "out.json", save_model(tmp_path, max_position_embeddings=800)
    assert main(["bench", folder, "--conversation", "200", "--max-new-tokens", "6", "--json", str(saved)]) == 0
    document, printed = json.loads(saved.read_text()), capsys.readouterr().out
    assert {name: figures["same"] for name, figures in document["summary"].items()} == dict.fromkeys(
        ("plain", "no-cache", "anpd"), 5
    )
    assert all(0 < run["first_token_seconds"] < run["seconds"] for run in document["runs"])
    assert [run["cached_tokens"] > 200 for run in document["runs"][-3:]] == [True, False, True]
    assert "later turns" in printed and "slowed" not in printed
    for flags, cure in ((["--conversation"], "smaller number"), (["--conversation", "--batch-size", "2"], "Leave out")):
        assert main(["bench", folder, *flags]) == 2 and cure in capsys.readouterr().err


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
    summary = bench(str(gguf_files.path("llama")), prompts, tmp_path, "--max-new-tokens", "8", *flags[:2])
    assert [summary[name]["same"] for name in ("no-draft", "anpd", "llama.cpp")] == [2, 2, 0]
    assert (
        main(
            [
                "bench",
                folder,
                "--prompts",
                prompts,
                "--clients",
                "3",
                "--max-new-tokens",
                "9",
                "--json",
                str(saved),
                *flags,
            ]
        )
        == 0
    )
    same = {name: (x["same"], x["runs"]) for name, x in json.loads(saved.read_text())["summary"].items()}
    ours, theirs = ("anpd, one client", "anpd", "anpd, no drafts"), ("llama.cpp", "llama.cpp, no drafts")
    assert same == dict.fromkeys(ours, (28, 28)) | dict.fromkeys(theirs, (0, 28))
    server.write_text("#!/bin/sh\necho unknown flag; exit 1\n")
    assert main(["bench", folder, *flags]) == 2
    assert "unknown flag" in capsys.readouterr().err
