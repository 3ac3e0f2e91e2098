"""The commands and their arguments. This module imports neither torch nor transformers, so that help is quick."""

import argparse
import functools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from anpd import __version__, defaults
from anpd.cli.model_sizes import MODELS
from anpd.cli.terminal import harmless


def _number(cls: type, least: int, most: float = math.inf, word: str = "") -> Callable[[str], object]:
    """Make a parser for numbers of class `cls` from `least` to `most`. It also takes `word`, such as "auto"."""

    def parse(text: str) -> object:
        if word and text == word:
            return word
        try:
            if least <= (value := cls(text)) <= most and math.isfinite(value):
                return value
        except (ValueError, OverflowError):
            pass
        span = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        wanted = f"{word + ' or ' if word else ''}a {'whole ' if cls is int else ''}number {span}"
        raise argparse.ArgumentTypeError(f"give {wanted}, not '{harmless(text)}'")

    return parse


def _bits(text: str) -> object:
    if (bits := {str(bits): bits for bits in defaults.DRAFT_BITS}.get(text)) is None:
        raise argparse.ArgumentTypeError(f"give auto, 4, 6 or 8, not '{harmless(text)}'")
    return bits


_COUNT, _DRAFT_TOKENS, _MEGABYTES = (
    _number(int, 1),
    _number(int, 0, defaults.MOST_DRAFT_TOKENS, "auto"),
    _number(int, 1, 2**20),
)
_THREADS, _ANSWERS = _number(int, 1, 1024), _number(int, 1, defaults.MOST_PARALLEL)
_DTYPES = ("auto", "float32", "bfloat16", "float16")


def _add(parser: argparse.ArgumentParser, *names: str, help: str = "", **options: Any) -> None:
    """Add an argument. Its help ends with its default, and shows a path as FILE and a number as N."""
    if "type" in options:
        options.setdefault("metavar", "FILE" if options["type"] is Path else "N")
    if options.get("default", []) != []:
        help = f"{help}; default: %(default)s".removeprefix("; ")
    parser.add_argument(*names, help=help, **options)


def _command(commands: Any, name: str, summary: str) -> Callable[..., None]:
    """Add a command, and return the function that adds its arguments."""
    parser = commands.add_parser(name, help=summary, description=summary)
    return functools.partial(_add, parser)


def _model_command(commands: Any, name: str, summary: str, new_tokens: int | None = None) -> Callable[..., None]:
    """Add a command that loads a model, with the arguments that several of these commands share."""
    add = _command(commands, name, summary)
    optional = {"nargs": "?", "default": defaults.DEMO_MODEL} if name == "demo" else {}
    add("model", metavar="MODEL", help="a model's folder or GGUF file, or its name on the Hugging Face Hub", **optional)
    add("--gguf-file", metavar="NAME", help="the GGUF file to take from that folder or repository")
    add("--bits", type=int, choices=defaults.BITS, help="round the weights while they load; the answers then differ")
    in_float32 = name in ("demo", "bench", "train-heads")
    auto = "float32 for an unquantised checkpoint on a CPU, else the model's own" if in_float32 else "the model's own"
    add("--dtype", choices=_DTYPES, default="auto", help=f"auto is {auto}")
    add("--device", help="default: cuda if there is a GPU, but cpu for a GGUF file or with --bits")
    add("--threads", type=_THREADS, help="default: $OMP_NUM_THREADS, or the cores that this process may use")
    if name != "serve":
        add("--seed", type=_number(int, 0, 2**31 - 1), default=0, help="the seed for sampling")
    if new_tokens:
        add("--max-new-tokens", type=_COUNT, default=new_tokens)
        add("--temperature", type=_number(float, 0), default=0.0, metavar="T", help="0 is greedy")
    if name in ("learn", "train-heads"):
        add("files", nargs="*", type=Path, help="text, code, chat logs, or folders of them")
    else:
        what = "also time drafting" if name == "bench" else "on a CPU, draft"
        add("--draft-bits", type=_bits, metavar="BITS", help=f"{what} with a copy of the model: auto, 4, 6 or 8")
    if name in ("generate", "chat", "serve", "batch"):
        add("--draft-tokens", type=_DRAFT_TOKENS, default="auto", help="the most drafted tokens in one pass")
    if name in ("generate", "chat"):
        add("--system", metavar="TEXT", help="a system message")
        add(
            "--file",
            type=Path,
            action="append",
            default=[],
            help="text to put before the first message; - is standard input; may be repeated",
        )
        add("--no-think", action="store_true", help="have a reasoning model answer at once")
    if name in ("serve", "batch"):
        add("--parallel", type=_ANSWERS, default=defaults.PARALLEL, help="the most answers under way at once")
    if name in ("generate", "chat", "serve"):
        add("--memory", type=Path, help="a memory to start from, if it exists, and to update")
    return add


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "anpd", description="Faster generation for Hugging Face models, with the same output up to rounding."
    )
    parser.add_argument("--version", action="version", version=f"anpd {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")

    _model_command(commands, "demo", "answer one prompt plainly, then with anpd", 128)

    add = _model_command(commands, "generate", "stream an answer, with drafted tokens in colour", 128)
    add("prompt", metavar="PROMPT", nargs="?", help="- reads it from standard input; with --file it may be left out")
    add("--prediction", type=Path, help="what the answer will probably look like")

    _model_command(commands, "chat", "chat with a model", 512)

    add = _model_command(commands, "serve", "serve a model through OpenAI's API")
    add("--host", default="127.0.0.1", help="the default admits only clients on this machine")
    add("--port", type=_number(int, 0, 65535), default=8000, help="0 picks a free port")
    add("--allow-host", metavar="NAME", action="append", default=[], help="also answer to this name; may be repeated")
    add(
        "--allow-origin",
        metavar="URL",
        action="append",
        help="let this site's pages use the server; may be repeated",
        default=[],
    )
    add("--alias", metavar="NAME", action="append", default=[], help="another name for the model; may be repeated")
    add("--chat-template", type=Path, help="a Jinja template to use in place of the model's own")
    add(
        "--chat-template-kwargs", metavar="JSON", default="{}",
        help="""the template's variables, such as '{"enable_thinking": false}'""",
    )  # fmt: skip
    add("--api-key", metavar="KEY", help="the key that clients must send; default: $ANPD_API_KEY, or none")
    add("--prompt-cache", action="store_true", help="keep conversations in RAM, so that a later turn starts sooner")
    add(
        "--prompt-cache-megabytes",
        type=_MEGABYTES,
        help=f"the prompt cache's limit; default: {defaults.PROMPT_CACHE_MEGABYTES}",
    )

    add = _model_command(commands, "batch", "answer a file of requests together; run it again to go on")
    add("requests", type=Path, help="OpenAI's batch format, or one prompt on each line")
    add("-o", "--output", type=Path, required=True, help="the results, in OpenAI's batch format")
    add("--system", metavar="TEXT", help="a system message for each prompt")
    add("--schema", type=Path, help="a JSON schema that the answer to each prompt must fit")
    add("--max-new-tokens", type=_COUNT, help="for a request that sets no limit; default: to the model's last position")
    add(
        "--temperature",
        type=_number(float, 0, 2),
        metavar="T",
        help="for a request that has none; default: the model's",
    )

    add = _model_command(commands, "learn", "fill a memory from files, or else from the model's answers")
    add("-o", "--output", type=Path, required=True, help="the memory; an existing one is added to")
    add("--tokens", type=_COUNT, default=defaults.LEARN_TOKENS, help="how many to generate if there are no files")
    add("--max-megabytes", type=_MEGABYTES, help="the memory's limit; default: 256")

    add = _model_command(commands, "train-heads", "train Medusa heads on files or on the model's answers")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder for the heads")
    add("--tokens", type=_COUNT, default=defaults.TRAINING_TOKENS, help="how many to train on")
    add("--heads", type=_number(int, 1, 16), default=defaults.HEADS)

    add = _model_command(commands, "bench", "time anpd against plain decoding and others", 128)
    add("--prompts", type=Path, help='JSON Lines with "prompt" and "category", or one prompt on each line')
    add("--per-category", type=_COUNT, help="use the first N prompts of each category")
    add(
        "--conversation", type=_COUNT, nargs="?", const=defaults.CONVERSATION_TOKENS,
        help=f"instead, time five turns about a document of N tokens; with no N, {defaults.CONVERSATION_TOKENS}",
    )  # fmt: skip
    add("--clients", type=_ANSWERS, help="instead, time N clients at once")
    add(
        "--only",
        nargs="+",
        choices=(*defaults.CONTENDERS, defaults.NO_CACHE),
        help="the contenders to run beside plain",
    )
    add("--draft-tokens", type=_DRAFT_TOKENS, action="append", help="also time drafts of this size")
    add(
        "--memory", type=Path, nargs="?", const=True,
        help="also time anpd with this memory, which is not changed; with no FILE, all prompts share a new memory",
    )  # fmt: skip
    add("--draft-model", metavar="MODEL", help="also time drafting with this model, in anpd and in transformers")
    add("--layer-skip", type=_number(int, 0), nargs="*", help="also time skipping these layers; with no N, anpd picks")
    add("--heads", metavar="DIR", help="also time these Medusa heads")
    add("--batch-size", type=_COUNT, default=1, help="prompts in one call")
    add("--samples", type=_COUNT, default=1, help="answers to each prompt in one call; needs --temperature")
    add("--json", type=Path, help="save every measurement")
    add("--llama-server", type=Path, metavar="PATH", help="also time this llama.cpp server")
    add("--gguf", type=Path, action="append", help="llama.cpp's weights, if not MODEL's file; may be repeated")
    add("--llama-args", default=defaults.LLAMA_DRAFTS, metavar="'ARGS'")

    add = _command(commands, "check-gpu", "check and time anpd on a GPU, with random weights and no download")
    add("--size", choices=MODELS, default="llama-8b", help="the default needs 20 GB")
    add("--dtype", choices=_DTYPES[1:], default="bfloat16")
    add("--device", default="cuda")
    add("--context", type=_number(int, 1, 100_000), default=1000, help="tokens in the prompt")
    return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace | None:
    """The command's arguments. If no command is named, print the help and return None."""
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    # argparse misses an optional positional argument that follows a flag, as in `learn MODEL -o OUT FILE`.
    words = rest[1:] if rest[:1] == ["--"] else rest
    has_flag = words is rest and any(re.fullmatch(r"-\S+", word) for word in rest)
    if "files" in args and not has_flag:
        args.files = [*args.files, *map(Path, words)]
    elif args.command == "generate" and args.prompt is None and len(words) == 1 and not has_flag:
        args.prompt = words[0]
    elif rest:
        parser.error(f"unrecognized arguments: {harmless(' '.join(rest))}")
    if args.command is None:
        parser.print_help()
        return None
    return args
