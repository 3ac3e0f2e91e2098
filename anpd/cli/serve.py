"""`anpd serve`: check what can be checked quickly, then start transformers' server with drafts."""

import errno
import importlib.util
import ipaddress
import socket
from argparse import Namespace

import torch
import transformers

from anpd.cli import memories, models
from anpd.cli.terminal import UserError, say

_EXTRA = ("accelerate", "fastapi", "openai", "uvicorn")


def serve(args: Namespace) -> None:
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise UserError(f'Serving needs {", ".join(missing)}. In anpd\'s folder, run: pip install ".[serve]"')
    try:
        from anpd.serving import server, worker
    except ImportError as error:
        raise UserError(
            f"Cannot hook into the server of transformers {transformers.__version__} ({str(error).split(' (/')[0]}). "
            "Run: pip install transformers==5.27.1. anpd's other commands are not affected."
        ) from error

    with _listen(args.host, args.port) as listener:
        tokenizer = models.load_tokenizer(args.model)
        if models.fetch(transformers.AutoConfig, args.model).is_encoder_decoder:
            raise UserError(f"{args.model} is an encoder-decoder, which cannot be served. Use `anpd generate`.")
        if args.memory:
            memories.open_to_update(args.memory, tokenizer)  # to fail before the weights load
        device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
        dtype = "float32" if args.dtype == "auto" and device == "cpu" else args.dtype
        settings = worker.Settings(args.model, device, dtype, args.draft_tokens, args.memory, args.draft_bits)
        try:
            server.run(settings, listener, lambda: _announce(args.model, listener))
        except server.CannotLoad as error:
            raise UserError(
                f"Cannot run {args.model!r} on {device!r}: {models.gist(error)}. "
                "Check that the model is whole and generates text, and check --device and --dtype."
            ) from error
        except server.Failed as error:
            raise UserError(str(error)) from error


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: a name that cannot be encoded
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UserError(f"Port {port} is in use. Stop what is using it, or choose another with --port.") from error
        raise UserError(
            f"Cannot listen on {host}, port {port}: {models.gist(error)}. "
            "Give --host an address of this machine, and --port a number above 1023."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Tokens go out as they come.
    return listener


def _announce(model: str, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    if not ipaddress.ip_address(host).is_loopback:
        say("There is no password or encryption: whoever can reach this port can use it.", "yellow", stderr=True)
    say(f"Serving {model} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", stderr=True)
