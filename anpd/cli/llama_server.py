"""llama.cpp's server as a contender, run on the loopback address for the length of a benchmark."""

import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from anpd.cli.contenders import Answer, Contender
from anpd.cli.terminal import harmless
from anpd.errors import UserError, explained

_TIMEOUT = 600  # seconds allowed for loading the model, and for one answer
_without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def commands(server: Path | None, ggufs: list[Path], extra: str) -> dict[str, list[str]]:
    """Check the flags. For each GGUF file, return the contender's name and the start of the server's command line."""
    if server is None and not ggufs:
        return {}
    if server is None or not ggufs:
        raise UserError("--llama-server and --gguf go together, unless MODEL is a GGUF file. Give both.")
    program = shutil.which(server.absolute()) or shutil.which(server)
    if program is None:
        raise UserError(f"{server} is not a program. Give the path of llama.cpp's llama-server.")
    if missing := [gguf for gguf in ggufs if not gguf.is_file()]:
        raise UserError(f"There is no file {missing[0]}. Make one with llama.cpp's convert_hf_to_gguf.py.")
    names = [f"llama.cpp {harmless(gguf.stem)}" for gguf in ggufs] if len(ggufs) > 1 else ["llama.cpp"]
    if len(set(names)) < len(names):
        raise UserError("Two --gguf files have the same name, so their results would be confused. Rename one.")
    with explained("--llama-args cannot be split into arguments", "Check its quotes.", ValueError):
        return {name: [str(program), "--model", str(gguf), *shlex.split(extra)] for name, gguf in zip(names, ggufs)}


def without_drafts(command: list[str]) -> list[str]:
    """The command line without its `--spec-` flags and their values."""
    drafting = [word.startswith("--spec-") for word in command]
    values = [after_flag and word[:1] != "-" for after_flag, word in zip([False, *drafting], command)]
    return [word for word, is_flag, is_value in zip(command, drafting, values) if not (is_flag or is_value)]


@contextlib.contextmanager
def serve(
    start: list[str], context: int, top_k: int, keeps_prompts: bool = False, slots: int = 1
) -> Iterator[Contender]:
    """Start the server, wait until it answers, and yield a contender that calls it. Kill the server afterwards."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    settings = f"--host 127.0.0.1 --port {port} --ctx-size {context * slots} --parallel {slots}"
    if not ({"-t", "--threads"} & set(start) or os.environ.get("LLAMA_ARG_THREADS")):
        settings += f" --threads {torch.get_num_threads()}"

    def run(call: dict[str, Any], seed: int) -> Answer:
        request = {
            "prompt": call["input_ids"][0].tolist(),
            "n_predict": call["max_new_tokens"],
            "temperature": call.get("temperature", 0),
            "samplers": ["top_k", "temperature"],
            "top_k": top_k if call["do_sample"] else 1,
            "seed": seed,
            "cache_prompt": keeps_prompts,
            "return_tokens": True,
        }
        began = time.perf_counter()
        with explained("llama.cpp gave no answer", "Check that the GGUF file holds the same model."):
            reply = _ask(f"{url}/completion", request)
            seconds, tokens = time.perf_counter() - began, reply["tokens"]
            timings = reply["timings"]
            passes = max(1, len(tokens) - timings.get("draft_n_accepted", 0))
            first_token = seconds - timings.get("predicted_ms", 0) / 1000
            return Answer([tokens], seconds, passes, first_token, cached_tokens=timings.get("cache_n", 0))

    with tempfile.TemporaryFile() as log:
        with explained(f"Cannot run {start[0]}", "Give a llama-server built for this machine.", OSError):
            process = subprocess.Popen([*start, *settings.split()], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _TIMEOUT
            while not _is_up(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    last = "\n".join(log.read().decode(errors="replace").splitlines()[-4:])
                    raise UserError(f"llama-server did not start. Check --gguf and --llama-args. It said:\n{last}")
                time.sleep(0.1)
            yield run
        finally:
            process.kill()
            process.wait()


def _ask(url: str, body: Any = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with _without_proxy.open(request, timeout=_TIMEOUT) as reply:
        return json.load(reply)


def _is_up(url: str) -> bool:
    try:
        return bool(_ask(f"{url}/health"))
    except (OSError, ValueError):
        return False
