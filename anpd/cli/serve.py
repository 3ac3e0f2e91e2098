"""`anpd serve`: check what can be checked quickly, then load the model and serve it."""

import errno
import gc
import importlib.util
import ipaddress
import os
import re
import socket
from argparse import Namespace

import transformers

from anpd.cli import memories
from anpd.cli.terminal import say
from anpd.defaults import PROMPT_CACHE_MEGABYTES
from anpd.errors import UserError, explained, first_line
from anpd.frontend import models

_EXTRA = ("accelerate", "fastapi", "llguidance", "openai", "prometheus_client", "uvicorn")


def check_extra() -> None:
    """Refuse to go on unless the server's modules can be imported."""
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise UserError(f'This command needs {", ".join(missing)}. In anpd\'s folder, run: pip install ".[serve]"')
    try:
        importlib.import_module("anpd.serving.server")
    except ImportError as error:
        # An ImportError's message ends with a file's path in brackets, which is left out.
        cause = str(error).split(" (/")[0]
        raise UserError(
            f"Cannot hook into the tool-call parser of transformers {transformers.__version__} ({cause}). "
            "Run: pip install transformers==5.27.1. anpd's other commands are not affected."
        ) from error


def serve(args: Namespace) -> None:
    check_extra()
    from anpd.serving import server, worker

    if args.prompt_cache_megabytes and not args.prompt_cache:
        raise UserError("--prompt-cache-megabytes sizes a cache that is off. Add --prompt-cache.")
    megabytes = (args.prompt_cache_megabytes or PROMPT_CACHE_MEGABYTES) if args.prompt_cache else 0
    settings = worker.Settings(args.draft_tokens, args.draft_bits, megabytes, args.parallel)
    key = os.environ.get("ANPD_API_KEY") if args.api_key is None else args.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise UserError(
            "The API key is empty, or cannot be sent in a header. "
            "Give --api-key or ANPD_API_KEY printable ASCII with no spaces."
        )

    for name in args.allow_host:
        if not re.fullmatch(r"\*|(\*\.)?[\w.-]+", name, re.ASCII):
            raise UserError(
                f"--allow-host {name!r} is not a host name. "
                "Give a name with no scheme or port, such as llm.example.com or '*.example.com', or '*' for any."
            )

    with _listen(args.host, args.port) as listener:
        source = models.source_of(args.model, args.bits, args.gguf_file)
        tokenizer = models.load_tokenizer(source)
        if models.config_of(source).is_encoder_decoder:
            raise UserError(f"{args.model} is an encoder-decoder, which cannot be served. Use `anpd generate`.")
        file = memories.open_to_update(args.memory, tokenizer) if args.memory else None
        loaded = models.load(source, args.dtype, args.device, tokenizer)
        with explained(f"Cannot run {args.model!r}", "Check that it generates text, and check --device and --dtype."):
            service = server.Server(args.model, loaded, settings, file, key, [args.host, *args.allow_host])
        # Later garbage collections then skip torch's and transformers' many objects, which would delay clients.
        gc.freeze()
        with memories.saving(file):
            service.run(listener, lambda: _announce(args.model, listener, key is not None))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # A host name that cannot be encoded raises TypeError.
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UserError(f"Port {port} is in use. Stop what is using it, or choose another with --port.") from error
        raise UserError(
            f"Cannot listen on {host}, port {port}: {first_line(error)}. "
            "Give --host an address of this machine, and --port a number above 1023."
        ) from error
    # Send each token at once, without waiting to fill a packet.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _announce(model: str, listener: socket.socket, has_key: bool) -> None:
    host, port = listener.getsockname()[:2]
    if not ipaddress.ip_address(host).is_loopback:
        risk = "the key and all text can be read on the way" if has_key else "anyone can use it without --api-key"
        say(f"This port is open to a network with no encryption, and {risk}.", "yellow", stderr=True)
    say(f"Serving {model} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", stderr=True)
