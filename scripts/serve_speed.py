"""Time `anpd serve` against plain `transformers serve`, as a client sees them, on the benchmark's prompts.

Both servers stay up on the loopback address and take turns. A time is that of a whole greedy request.

python scripts/serve_speed.py --per-category 1 --max-new-tokens 64
"""

import argparse
import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import openai

from anpd.cli.prompts import BUILT_IN, read_prompts
from anpd.cli.terminal import harmless

# transformers' `main` would first ask the network about updates.
COMMANDS = {"plain": ["-c", "from transformers.cli.transformers import app; app()"], "anpd": ["-m", "anpd"]}


@contextlib.contextmanager
def serving(name, args):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", str(port), "--dtype", args.dtype, "--device", args.device]
    with tempfile.TemporaryDirectory() as folder, (path := Path(folder) / "log").open("wb") as log:
        command = [sys.executable, *COMMANDS[name], "serve", args.model, *flags]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while f"127.0.0.1:{port}".encode() not in path.read_bytes():
                if process.poll() is not None:
                    sys.exit(f"The {name} server did not start:\n{harmless(path.read_text(errors='replace'))}")
                time.sleep(0.2)
            http = openai.DefaultHttpxClient(trust_env=False)
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0, http_client=http)
        finally:
            process.terminate()
            process.wait()


def ask(client, args, text, tokens):
    """The answer, and its tokens a second."""
    request = {"model": args.model, "messages": [{"role": "user", "content": text}], "max_tokens": tokens}
    start = time.perf_counter()
    if args.stream:
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = client.chat.completions.create(**request, temperature=0, **options)
        answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    else:
        last = client.chat.completions.create(**request, temperature=0)
        answer = last.choices[0].message.content
    return answer, last.usage.completion_tokens / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--per-category", type=int, help="default: all 16 prompts")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--stream", action="store_true")
    args = parser.parse_args()
    prompts = read_prompts(BUILT_IN, args.per_category)

    with contextlib.ExitStack() as stack:
        clients = {name: stack.enter_context(serving(name, args)) for name in COMMANDS}
        for client in clients.values():
            ask(client, args, "Count from one to twenty, in words. " * 12, min(32, args.max_new_tokens))
        print(f"{'prompt':24} {'plain':>7} {'anpd':>7}  (tokens a second)")
        speed_ups, same = {}, 0
        for turn, prompt in enumerate(prompts):
            order = list(clients)[:: -1 if turn % 2 else 1]
            found = {name: ask(clients[name], args, prompt.text, args.max_new_tokens) for name in order}
            (expected, plain), (answer, ours) = found["plain"], found["anpd"]
            speed_ups.setdefault(prompt.category, []).append(ours / plain)
            same += answer == expected
            note = "" if answer == expected else "  the text differs"
            print(f"{prompt.id:24} {plain:7.1f} {ours:7.1f} {ours / plain:6.2f}x{note}", flush=True)

    print(", ".join(f"{category} {geometric_mean(values):.2f}x" for category, values in speed_ups.items()))
    overall = geometric_mean(value for values in speed_ups.values() for value in values)
    print(f"Geometric mean {overall:.2f}x; the same text for {same} of {len(prompts)} prompts")


if __name__ == "__main__":
    main()
