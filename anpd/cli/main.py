"""Parse the command line, run the command, and show any error that the user can fix as one message."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Sequence

from anpd.cli.arguments import parse
from anpd.cli.terminal import say
from anpd.errors import UserError


def _set_threads(asked: int | None) -> None:
    """Use the threads that the user chose, or else no more than can run. Threads that start later inherit this."""
    import torch

    from anpd import machine

    is_chosen = any(re.match(r"\s*[1-9]", os.environ.get(name, "")) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"))
    if asked:
        torch.set_num_threads(asked)
    elif not is_chosen and (limit := machine.thread_limit()) < torch.get_num_threads():
        torch.set_num_threads(int(limit))


def _run(args: argparse.Namespace) -> None:
    """Import the command's module, which takes seconds, and call the function that is named after the command."""
    name = args.command.replace("-", "_")
    command = getattr(importlib.import_module(f"anpd.cli.{name}"), name)
    _set_threads(getattr(args, "threads", None))
    command(args)


def main(argv: Sequence[str] | None = None) -> int:
    if (args := parse(argv)) is None:
        return 0
    # A model may write characters that the terminal cannot encode, and the input may hold bytes that cannot be decoded.
    # Neither should end the command.
    for stream, errors in ((sys.stdout, "backslashreplace"), (sys.stdin, "replace")):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors=errors)
    try:
        _run(args)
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
