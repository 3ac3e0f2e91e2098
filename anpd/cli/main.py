"""Parse the command line, run the command, and show any error that the user can fix as one message."""

import argparse
import functools
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from anpd import __version__, machine
from anpd.assistants import BITS, MOST_DRAFT_TOKENS
from anpd.batching.scheduler import PARALLEL
from anpd.cli import (
    batch,
    bench,
    chat,
    check_gpu,
    conversation,
    generate,
    learn,
    llama_server,
    random_models,
    serve,
    train_heads,
)
from anpd.cli.contenders import NAMES, NO_CACHE
from anpd.cli.terminal import harmless, say
from anpd.decode import sharing
from anpd.errors import UserError
from anpd.kernels.lowbit import formats
from anpd.model.prefill.prompt_cache import MEGABYTES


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
    if (bits := {str(bits): bits for bits in BITS}.get(text)) is None:
        raise argparse.ArgumentTypeError(f"give auto, 4, 6 or 8, not '{harmless(text)}'")
    return bits


_COUNT, _DRAFT_TOKENS, _MEGABYTES = _number(int, 1), _number(int, 0, MOST_DRAFT_TOKENS, "auto"), _number(int, 1, 2**20)
_THREADS, _ANSWERS = _number(int, 1, 1024), _number(int, 1, sharing.MOST)
_DTYPES = ("auto", "float32", "bfloat16", "float16")
_Run = Callable[[argparse.Namespace], None]


def _add(parser: argparse.ArgumentParser, *names: str, help: str = "", **options: Any) -> None:
    """Add an argument. Its help ends with its default, and shows a path as FILE and a number as N."""
    if "type" in options:
        options.setdefault("metavar", "FILE" if options["type"] is Path else "N")
    if "default" in options:
        help = f"{help}; default: %(default)s".removeprefix("; ")
    parser.add_argument(*names, help=help, **options)


def _command(commands: Any, run: _Run, summary: str) -> Callable[..., None]:
    """Add a command that is named after `run`. Return the function that adds its arguments."""
    parser = commands.add_parser(run.__name__.replace("_", "-"), help=summary, description=summary)
    parser.set_defaults(run=run)
    return functools.partial(_add, parser)


def _model_command(commands: Any, run: _Run, summary: str, new_tokens: int | None = None) -> Callable[..., None]:
    """Add a command that loads a model, with the arguments that several of these commands share."""
    add = _command(commands, run, summary)
    optional = {"nargs": "?", "default": generate.DEMO_MODEL} if run is generate.demo else {}
    add("model", metavar="MODEL", help="a model's folder or GGUF file, or its name on the Hugging Face Hub", **optional)
    add("--gguf-file", metavar="NAME", help="the GGUF file to take from that folder or repository")
    add("--bits", type=int, choices=formats.BITS, help="round the weights while they load; the answers then differ")
    in_float32 = run in (generate.demo, bench.bench, train_heads.train_heads)
    auto = "float32 for an unquantised checkpoint on a CPU, else the model's own" if in_float32 else "the model's own"
    add("--dtype", choices=_DTYPES, default="auto", help=f"auto is {auto}")
    add("--device", help="default: cuda if there is a GPU, but cpu for a GGUF file or with --bits")
    add("--threads", type=_THREADS, help="default: $OMP_NUM_THREADS, or the cores that this process may use")
    if run is not serve.serve:
        add("--seed", type=_number(int, 0, 2**31 - 1), default=0, help="the seed for sampling")
    if new_tokens:
        add("--max-new-tokens", type=_COUNT, default=new_tokens)
        add("--temperature", type=_number(float, 0), default=0.0, metavar="T", help="0 is greedy")
    if run in (learn.learn, train_heads.train_heads):
        add("files", nargs="*", type=Path, help="text, code, chat logs, or folders of them")
    else:
        what = "also time drafting" if run is bench.bench else "on a CPU, draft"
        add("--draft-bits", type=_bits, metavar="BITS", help=f"{what} with a copy of the model: auto, 4, 6 or 8")
    if run in (generate.generate, chat.chat, serve.serve, batch.batch):
        add("--draft-tokens", type=_DRAFT_TOKENS, default="auto", help="the most drafted tokens in one pass")
    if run in (serve.serve, batch.batch):
        add("--parallel", type=_ANSWERS, default=PARALLEL, help="the most answers under way at once")
    if run in (generate.generate, chat.chat, serve.serve):
        add("--memory", type=Path, help="a memory to start from, if it exists, and to update")
    return add


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "anpd", description="Faster generation for Hugging Face models, with the same output up to rounding."
    )
    parser.add_argument("--version", action="version", version=f"anpd {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    _model_command(commands, generate.demo, "answer one prompt plainly, then with anpd", 128)

    add = _model_command(commands, generate.generate, "stream an answer, with drafted tokens in colour", 128)
    add("prompt", metavar="PROMPT")
    add("--prediction", type=Path, help="what the answer will probably look like")

    _model_command(commands, chat.chat, "chat with a model", 512)

    add = _model_command(commands, serve.serve, "serve a model through OpenAI's API")
    add("--host", default="127.0.0.1", help="the default admits only clients on this machine")
    add("--port", type=_number(int, 0, 65535), default=8000, help="0 picks a free port")
    add("--allow-host", metavar="NAME", action="append", default=[], help="also answer to this name; may be repeated")
    add("--api-key", metavar="KEY", help="the key that clients must send; default: $ANPD_API_KEY, or none")
    add("--prompt-cache", action="store_true", help="keep conversations in RAM, so that a later turn starts sooner")
    add("--prompt-cache-megabytes", type=_MEGABYTES, help=f"the prompt cache's limit; default: {MEGABYTES}")

    add = _model_command(commands, batch.batch, "answer a file of requests together; run it again to go on")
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

    add = _model_command(commands, learn.learn, "fill a memory from files, or else from the model's answers")
    add("-o", "--output", type=Path, required=True, help="the memory; an existing one is added to")
    add("--tokens", type=_COUNT, default=learn.TOKENS, help="how many to generate if there are no files")
    add("--max-megabytes", type=_MEGABYTES, help="the memory's limit; default: 256")

    add = _model_command(commands, train_heads.train_heads, "train Medusa heads on files or on the model's answers")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder for the heads")
    add("--tokens", type=_COUNT, default=train_heads.TOKENS, help="how many to train on")
    add("--heads", type=_number(int, 1, 16), default=train_heads.HEADS)

    add = _model_command(commands, bench.bench, "time anpd against plain decoding and others", 128)
    add("--prompts", type=Path, help='JSON Lines with "prompt" and "category", or one prompt on each line')
    add("--per-category", type=_COUNT, help="use the first N prompts of each category")
    add(
        "--conversation", type=_COUNT, nargs="?", const=conversation.TOKENS,
        help=f"instead, time five turns about a document of N tokens; with no N, {conversation.TOKENS}",
    )  # fmt: skip
    add("--clients", type=_ANSWERS, help="instead, time N clients at once")
    add("--only", nargs="+", choices=(*NAMES, NO_CACHE), help="the contenders to run beside plain")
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
    add("--llama-args", default=llama_server.NGRAM_DRAFTS, metavar="'ARGS'")

    add = _command(commands, check_gpu.check_gpu, "check and time anpd on a GPU, with random weights and no download")
    add("--size", choices=random_models.MODELS, default="llama-8b", help="the default needs 20 GB")
    add("--dtype", choices=_DTYPES[1:], default="bfloat16")
    add("--device", default="cuda")
    add("--context", type=_number(int, 1, 100_000), default=1000, help="tokens in the prompt")
    return parser


def _set_threads(asked: int | None) -> None:
    """Use the threads that the user chose, or else no more than can run. Threads that start later inherit this."""
    is_chosen = any(re.match(r"\s*[1-9]", os.environ.get(name, "")) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"))
    if asked:
        torch.set_num_threads(asked)
    elif not is_chosen and (limit := machine.thread_limit()) < torch.get_num_threads():
        torch.set_num_threads(int(limit))


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    # argparse misses files that are named after a flag, as in `learn MODEL -o OUT FILE`.
    if "files" in args and not any(word.startswith("-") for word in rest):
        args.files = [*args.files, *map(Path, rest)]
    elif rest:
        parser.error(f"unrecognized arguments: {harmless(' '.join(rest))}")
    if "run" not in args:
        parser.print_help()
        return 0
    # A model may write characters that the terminal cannot encode, and the input may hold bytes that cannot be decoded.
    # Neither should end the command.
    for stream, errors in ((sys.stdout, "backslashreplace"), (sys.stdin, "replace")):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors=errors)
    _set_threads(getattr(args, "threads", None))
    try:
        args.run(args)
    except UserError as error:
        say(f"anpd: {error}", style="red", stderr=True)
        return 2
    except KeyboardInterrupt:
        say("\nanpd: interrupted", stderr=True)
        return 130
    except BrokenPipeError:  # The reader has closed the pipe, as `| head` does.
        # Python flushes standard output when it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        say(f"anpd: {error}. Check the path, and that there is space.", style="red", stderr=True)
        return 2
    return 0
