"""Parse the command line, and turn what the user can fix into one message."""

import argparse
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from anpd import __version__
from anpd.assistants import MOST_DRAFT_TOKENS
from anpd.cli import bench, contenders, generate, llama_server
from anpd.cli.terminal import UserError, harmless, say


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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "anpd", description="Faster generation for Hugging Face models, with the same output."
    )
    parser.add_argument("--version", action="version", version=f"anpd {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    shared = argparse.ArgumentParser(add_help=False)
    add = shared.add_argument
    add("--max-new-tokens", type=_number(int, 1), default=128, metavar="N", help="default: 128")
    add(
        "--temperature",
        type=_number(float, 0),
        default=0.0,
        metavar="T",
        help="sample at this temperature; default: greedy",
    )
    add("--seed", type=_number(int, 0, 2**31 - 1), default=0, metavar="N", help="for sampling; default: 0")
    add(
        "--dtype",
        choices=("auto", "float32", "bfloat16", "float16"),
        default="auto",
        help="default: float32 on a CPU, else the model's own",
    )
    add("--device", help="default: cuda if there is one, else cpu")
    model_help = "a model's folder, or its name on the Hugging Face Hub"
    draft_tokens = _number(int, 0, MOST_DRAFT_TOKENS, "auto")

    demo = commands.add_parser("demo", parents=[shared], help="answer one prompt plainly, then with anpd")
    demo.add_argument(
        "model",
        nargs="?",
        default=generate.DEMO_MODEL,
        metavar="MODEL",
        help=f"default: {generate.DEMO_MODEL}",
    )
    demo.set_defaults(run=generate.demo)

    one = commands.add_parser(
        "generate", parents=[shared], help="stream an answer, with drafted tokens in colour"
    )
    one.add_argument("model", metavar="MODEL", help=model_help)
    one.add_argument("prompt", metavar="PROMPT")
    one.add_argument("--draft-tokens", type=draft_tokens, default="auto", metavar="N", help="default: auto")
    one.add_argument(
        "--prediction", type=Path, metavar="FILE", help="a file with what the answer will probably look like"
    )
    one.set_defaults(run=generate.generate)

    timing = commands.add_parser(
        "bench", parents=[shared], help="time anpd against plain decoding and others"
    )
    add = timing.add_argument
    add("model", metavar="MODEL", help=model_help)
    add(
        "--prompts",
        type=Path,
        metavar="FILE",
        help='JSON Lines with "prompt" and "category", or a prompt a line',
    )
    add("--per-category", type=_number(int, 1), metavar="N", help="use the first N prompts of each category")
    add(
        "--only",
        nargs="+",
        choices=contenders.NAMES,
        metavar="NAME",
        help=f"of {', '.join(contenders.NAMES)}; plain always runs",
    )
    add("--draft-tokens", type=draft_tokens, metavar="N", help="also time anpd with drafts of this size")
    add("--batch-size", type=_number(int, 1), default=1, metavar="N", help="prompts in one call; default: 1")
    add("--json", type=Path, metavar="FILE", help="save every measurement")
    add("--llama-server", type=Path, metavar="PATH", help="also time this llama.cpp server; needs --gguf")
    add("--gguf", type=Path, metavar="FILE", help="the same weights for llama.cpp")
    add("--llama-args", default=llama_server.NGRAM_DRAFTS, metavar="'ARGS'", help="default: %(default)s")
    timing.set_defaults(run=bench.bench)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if "run" not in args:
        parser.print_help()
        return 0
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")  # A model writes more than some terminals can encode.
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
    return 0
