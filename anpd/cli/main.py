"""Parse the command line, and turn what the user can fix into one message."""

import argparse
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from anpd import __version__
from anpd.assistants import BITS, MOST_DRAFT_TOKENS
from anpd.cli import (
    bench,
    chat,
    check_gpu,
    contenders,
    generate,
    learn,
    llama_server,
    random_models,
    serve,
    train_heads,
)
from anpd.cli.terminal import harmless, say
from anpd.errors import UserError


def _number(kind: type, least: int, most: float = math.inf, word: str = "") -> Callable[[str], object]:
    def parse(text: str) -> object:
        if word and text == word:
            return word
        try:
            if least <= (value := kind(text)) <= most and math.isfinite(value):
                return value
        except (ValueError, OverflowError):
            pass
        span = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        wanted = f"{word + ' or ' if word else ''}a {'whole ' if kind is int else ''}number {span}"
        raise argparse.ArgumentTypeError(f"give {wanted}, not '{harmless(text)}'")

    return parse


def _bits(text: str) -> object:
    if (bits := {str(bits): bits for bits in BITS}.get(text)) is None:
        raise argparse.ArgumentTypeError(f"give auto, 4, 6 or 8, not '{harmless(text)}'")
    return bits


_COUNT, _DRAFT_TOKENS = _number(int, 1), _number(int, 0, MOST_DRAFT_TOKENS, "auto")
_DTYPES = ("auto", "float32", "bfloat16", "float16")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "anpd", description="Faster generation for Hugging Face models, with the same output."
    )
    parser.add_argument("--version", action="version", version=f"anpd {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], None], summary: str, tokens: int = 128) -> Any:
        own = commands.add_parser(run.__name__.replace("_", "-"), help=summary, description=summary)
        own.set_defaults(run=run)
        add = own.add_argument
        if run is generate.demo:
            add("model", nargs="?", default=generate.DEMO_MODEL, metavar="MODEL", help="default: %(default)s")
        else:
            add("model", metavar="MODEL", help="a model's folder, or its name on the Hugging Face Hub")
        add("--dtype", choices=_DTYPES, default="auto", help="default: float32 on a CPU, else the model's")
        add("--device", help="default: cuda if there is one, else cpu")
        if run is not serve.serve:
            add("--seed", type=_number(int, 0, 2**31 - 1), default=0, metavar="N", help="for sampling; default: 0")
        if tokens:
            add("--max-new-tokens", type=_COUNT, default=tokens, metavar="N", help="default: %(default)s")
            add("--temperature", type=_number(float, 0), default=0.0, metavar="T", help="default: 0, greedy")
        if run not in (learn.learn, train_heads.train_heads):
            what = "also time drafting" if run is bench.bench else "on a CPU, draft"
            add("--draft-bits", type=_bits, metavar="BITS", help=f"{what} with a copy of the model: auto, 4, 6 or 8")
        if run in (generate.generate, chat.chat, serve.serve):
            add("--draft-tokens", type=_DRAFT_TOKENS, default="auto", metavar="N", help="default: auto")
            add(
                "--memory",
                type=Path,
                metavar="FILE",
                help="a memory to start from, if it exists, and to update",
            )
        return add

    command(generate.demo, "answer one prompt plainly, then with anpd")

    add = command(generate.generate, "stream an answer, with drafted tokens in colour")
    add("prompt", metavar="PROMPT")
    add("--prediction", type=Path, metavar="FILE", help="what the answer will probably look like")

    command(chat.chat, "chat with a model", tokens=512)

    add = command(serve.serve, "serve a model through OpenAI's API", tokens=0)
    add("--host", default="127.0.0.1", help="default: %(default)s, this machine only")
    add("--port", type=_number(int, 0, 65535), default=8000, metavar="N", help="default: 8000; 0 picks a free one")
    add("--api-key", metavar="KEY", help="the key that clients must send; default: $ANPD_API_KEY, or none")
    add("--prompt-cache", action="store_true", help="keep conversations in RAM, so that a later turn starts sooner")
    add(
        "--prompt-cache-megabytes",
        type=_number(int, 1, 2**20),
        metavar="N",
        help=f"that cache's limit; default: {serve.CACHE_MEGABYTES}",
    )

    add = command(learn.learn, "fill a memory from files, or else from what the model says", tokens=0)
    add("files", nargs="*", type=Path, metavar="FILE", help="text, code, chat logs, or folders of them")
    add(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="the memory; it is added to if it exists",
    )
    add("--tokens", type=_COUNT, default=learn.TOKENS, metavar="N", help="to generate; default: %(default)s")
    add("--max-megabytes", type=_number(int, 1, 2**20), metavar="N", help="the memory's limit; default: 256")

    add = command(train_heads.train_heads, "train Medusa heads on files, or else on what the model says", tokens=0)
    add("files", nargs="*", type=Path, metavar="FILE", help="text, code, chat logs, or folders of them")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder for the heads")
    add("--tokens", type=_COUNT, default=train_heads.TOKENS, metavar="N", help="to train on; default: %(default)s")
    add("--heads", type=_number(int, 1, 16), default=train_heads.HEADS, metavar="N", help="default: %(default)s")

    add = command(bench.bench, "time anpd against plain decoding and others")
    add(
        "--prompts",
        type=Path,
        metavar="FILE",
        help='JSON Lines with "prompt" and "category", or a prompt a line',
    )
    add("--per-category", type=_COUNT, metavar="N", help="use the first N prompts of each category")
    add("--only", nargs="+", choices=contenders.NAMES, help="the contenders to run beside plain")
    add("--draft-tokens", type=_DRAFT_TOKENS, action="append", metavar="N", help="also time drafts of this size")
    add(
        "--memory", type=Path, nargs="?", const=True, metavar="FILE",
        help="also time anpd with this memory, which is left as it is; with no FILE, one carried across the prompts",
    )  # fmt: skip
    add(
        "--draft-model", metavar="MODEL", help="also time drafting with this smaller model, by anpd and by transformers"
    )
    add(
        "--layer-skip",
        type=_number(int, 0),
        nargs="*",
        metavar="N",
        help="also time skipping these layers; default: chosen",
    )
    add("--heads", metavar="DIR", help="also time these Medusa heads")
    add("--batch-size", type=_COUNT, default=1, metavar="N", help="prompts in one call; default: 1")
    add("--json", type=Path, metavar="FILE", help="save every measurement")
    add("--llama-server", type=Path, metavar="PATH", help="also time this llama.cpp server; needs --gguf")
    add("--gguf", type=Path, action="append", metavar="FILE", help="the same weights for llama.cpp; may be repeated")
    add("--llama-args", default=llama_server.NGRAM_DRAFTS, metavar="'ARGS'", help="default: %(default)s")

    summary = "check and time anpd on a GPU, with random weights and no download"
    own = commands.add_parser("check-gpu", help=summary, description=summary)
    own.set_defaults(run=check_gpu.check_gpu)
    add = own.add_argument
    add("--size", choices=random_models.MODELS, default="llama-8b", help="default: %(default)s, which needs 20 GB")
    add("--dtype", choices=_DTYPES[1:], default="bfloat16", help="default: %(default)s")
    add("--device", help="default: cuda")
    add("--context", type=_number(int, 1, 100_000), default=1000, metavar="N", help="tokens; default: %(default)s")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    if "files" in args and not any(word.startswith("-") for word in rest):  # files that follow a flag
        args.files = [*args.files, *map(Path, rest)]
    elif rest:
        parser.error(f"unrecognized arguments: {harmless(' '.join(rest))}")
    if "run" not in args:
        parser.print_help()
        return 0
    # A model writes more than some terminals can encode, and not all that is typed can be decoded.
    for stream, errors in ((sys.stdout, "backslashreplace"), (sys.stdin, "replace")):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors=errors)
    try:
        args.run(args)
    except UserError as error:
        say(f"anpd: {error}", style="red", stderr=True)
        return 2
    except KeyboardInterrupt:
        say("\nanpd: interrupted", stderr=True)
        return 130
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        say(f"anpd: {error}. Check the path, and that there is space.", style="red", stderr=True)
        return 2
    return 0
