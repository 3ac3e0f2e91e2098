"""What stops `anpd serve` from starting."""

import re
import shutil
import socket
import subprocess
import sys

from served_process import hookable, save_model, turn

from anpd.cli import serve
from anpd.cli.main import main


def failure(capfd, *arguments):
    capfd.readouterr()
    assert main(["serve", "--port", "0", *map(str, arguments)]) == 2
    printed = capfd.readouterr().err
    assert "Traceback" not in printed
    return printed


@hookable
def test_what_cannot_start_says_why(folder, tmp_path, capfd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in failure(capfd, folder, "--port", taken.getsockname()[1])
    assert "Add --prompt-cache" in failure(capfd, folder, "--prompt-cache-megabytes", 5)
    assert "API key is empty" in failure(capfd, folder, "--api-key", "")
    assert "no scheme or port" in failure(capfd, folder, "--allow-host", "https://a.example")
    assert "no model at" in failure(capfd, tmp_path / "nothing")
    assert "encoder-decoder" in failure(capfd, save_model(tmp_path / "bart", "bart"))
    (tmp_path / "notes").write_text("not a memory")
    assert str(tmp_path / "notes") in failure(capfd, folder, "--memory", tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "not a memory"
    (shutil.copytree(folder, tmp_path / "cut") / "model.safetensors").write_bytes(b"cut short")
    assert "Check that the model is whole" in failure(capfd, tmp_path / "cut")


def test_a_transformers_that_is_too_old_is_named(folder, capfd, monkeypatch):
    monkeypatch.setattr(serve.transformers, "__version__", "5.24.1")
    assert re.search(r"5\.25 or later, and 5\.24\.1 .* pip install", failure(capfd, folder))


def test_a_wrong_name_origin_or_template_is_refused_before_the_weights_are_loaded(folder, tmp_path, capfd, monkeypatch):
    monkeypatch.delattr("anpd.frontend.models.load")
    assert "--alias is empty" in failure(capfd, folder, "--alias", " ")
    for origin in ("localhost:3000", "http://a.example/page"):
        assert "is not an origin" in failure(capfd, folder, "--allow-origin", origin)
    for text, words in {"a=1": "not JSON", "[]": "not a JSON object", '{"tools": 1}': "Leave out tools"}.items():
        assert words in failure(capfd, folder, "--chat-template-kwargs", text)
    path = tmp_path / "template"
    assert "Cannot read" in failure(capfd, folder, "--chat-template", path)
    for text in ("{% for m in messages %}", "Only words.", ""):
        path.write_text(text)
        assert "not a usable chat template" in failure(capfd, folder, "--chat-template", path)


def test_the_flags_reach_the_server(start, folder, tmp_path):
    (path := tmp_path / "template").write_text("{{ start }}{{ messages[0].content }}", "utf-8-sig")
    flags = "--chat-template", path, "--chat-template-kwargs", '{"start": "abc", "typo": 1}', "--alias", "short"
    server = start(folder, *flags, "--allow-origin", "HTTPS://a.example:443/").up()
    options = {"model": "short", "messages": turn("de"), "max_tokens": 1}
    reply = server.client.chat.completions.with_raw_response.create(
        **options, extra_headers={"Origin": "https://a.example"}
    )
    assert (reply.parse().usage.prompt_tokens, reply.headers["Access-Control-Allow-Origin"]) == (5, "https://a.example")
    assert "no variable 'typo'" in server.log.read_text()


def test_only_serving_needs_the_extra(folder):
    hide = "import sys; sys.modules.update(dict.fromkeys(['fastapi', 'openai', 'starlette', 'uvicorn']))"
    code = f"{hide}; from anpd.cli.main import main; sys.exit(main(sys.argv[1:]))"
    done = subprocess.run([sys.executable, "-c", code, "serve", folder, "--port", "0"], capture_output=True, text=True)
    assert done.returncode == 2 and 'pip install ".[serve]"' in done.stderr
