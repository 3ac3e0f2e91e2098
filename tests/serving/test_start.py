"""What stops `anpd serve` from starting."""

import re
import shutil
import socket
import subprocess
import sys

from served_process import hookable, save_model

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


def test_a_transformers_that_cannot_be_hooked_is_named(folder, capfd, monkeypatch):
    import anpd.serving

    for name in ("reading", "worker", "app", "server"):
        monkeypatch.delitem(sys.modules, f"anpd.serving.{name}", raising=False)
        monkeypatch.delattr(anpd.serving, name, raising=False)
    monkeypatch.delattr("transformers.cli.serving.utils.build_response_parser", raising=False)
    assert re.search(r"Cannot hook .* transformers 5\.\d+.* pip install", failure(capfd, folder))


def test_only_serving_needs_the_extra(folder):
    hide = "import sys; sys.modules.update(dict.fromkeys(['fastapi', 'openai', 'starlette', 'uvicorn']))"
    code = f"{hide}; from anpd.cli.main import main; sys.exit(main(sys.argv[1:]))"
    done = subprocess.run([sys.executable, "-c", code, "serve", folder, "--port", "0"], capture_output=True, text=True)
    assert done.returncode == 2 and 'pip install ".[serve]"' in done.stderr
