"""`anpd serve`: check what can be checked quickly, then load the model and serve it."""

import errno
import gc
import importlib.util
import ipaddress
import json
import os
import re
import socket
from argparse import Namespace
from pathlib import Path
from typing import Any

import transformers

from anpd.chat.template import RESERVED, Template
from anpd.cli import memories
from anpd.cli.files import read_text
from anpd.cli.terminal import say
from anpd.defaults import PROMPT_CACHE_MEGABYTES
from anpd.errors import UserError, explained, first_line
from anpd.frontend import models

_EXTRA = ("accelerate", "fastapi", "llguidance", "openai", "prometheus_client", "uvicorn")


def check_extra() -> None:
    """Refuse to go on unless the server's modules can be imported."""
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise UserError(f'This command needs {", ".join(missing)}. In anpd\'s folder, run: pip install ".[serve]"')
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 25):
        raise UserError(
            f"This command needs the tool-call parser of transformers 5.25 or later, and {transformers.__version__} is "
            "installed. In anpd's folder, run: pip install \".[serve]\". anpd's other commands are not affected."
        )


def serve(args: Namespace) -> None:
    check_extra()
    from anpd.serving import server, worker

    if args.prompt_cache_megabytes and not args.prompt_cache:
        raise UserError("--prompt-cache-megabytes sizes a cache that is off. Add --prompt-cache.")
    megabytes = (args.prompt_cache_megabytes or PROMPT_CACHE_MEGABYTES) if args.prompt_cache else 0
    settings = worker.Settings(args.draft_tokens, args.draft_bits, megabytes, args.parallel)
    access = server.Access(_key(args), _hosts(args), list(map(_origin, args.allow_origin)))
    if not all(name.strip() and name.isprintable() for name in args.alias):
        raise UserError("--alias is empty, or has a character that cannot be printed. Give a name such as my-model.")
    names, variables = [*dict.fromkeys(args.alias), args.model], _variables(args.chat_template_kwargs)
    template = read_text(args.chat_template) if args.chat_template else None

    with _listen(args.host, args.port) as listener:
        source = models.source_of(args.model, args.bits, args.gguf_file)
        tokenizer = models.load_tokenizer(source)
        if template is not None:
            _use_template(tokenizer, template, args.chat_template, variables)
        if models.config_of(source).is_encoder_decoder:
            raise UserError(f"{args.model} is an encoder-decoder, which cannot be served. Use `anpd generate`.")
        file = memories.open_to_update(args.memory, tokenizer) if args.memory else None
        loaded = models.load(source, args.dtype, args.device, tokenizer)
        with explained(f"Cannot run {args.model!r}", "Check that it generates text, and check --device and --dtype."):
            service = server.Server(names, loaded, settings, file, access, variables)
        if tokenizer.chat_template:
            _describe(service.template, variables)
        if "*" in access.origins and access.key is None:
            say("Every web page that a browser here opens can use this server. Add --api-key.", "yellow", stderr=True)
        # Later garbage collections then skip torch's and transformers' many objects, which would delay clients.
        gc.freeze()
        with memories.saving(file):
            service.run(listener, lambda: _announce(names[0], listener, access.key is not None))


def _key(args: Namespace) -> str | None:
    key = os.environ.get("ANPD_API_KEY") if args.api_key is None else args.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise UserError(
            "The API key is empty, or cannot be sent in a header. "
            "Give --api-key or ANPD_API_KEY printable ASCII with no spaces."
        )
    return key


def _hosts(args: Namespace) -> list[str]:
    for name in args.allow_host:
        if not re.fullmatch(r"\*|(\*\.)?[\w.-]+", name, re.ASCII):
            raise UserError(
                f"--allow-host {name!r} is not a host name. "
                "Give a name with no scheme or port, such as llm.example.com or '*.example.com', or '*' for any."
            )
    return [args.host, *args.allow_host]


def _origin(given: str) -> str:
    """An origin as a browser sends it: in lower case, with no final slash and no default port."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", given.lower().removesuffix("/"))
    if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://([\w.-]+|\[[\da-f:]+\])(:\d+)?", origin, re.ASCII):
        raise UserError(
            f"--allow-origin {given!r} is not an origin. "
            "Give a scheme and a host with no path, such as http://localhost:3000, or '*' for any."
        )
    return origin


def _variables(text: str) -> dict[str, Any]:
    cure = """Give an object in quotes, such as '{"enable_thinking": false}'."""
    with explained("--chat-template-kwargs is not JSON", cure):
        variables = json.loads(text)
    if not isinstance(variables, dict):
        raise UserError(f"--chat-template-kwargs is not a JSON object. {cure}")
    if taken := sorted(RESERVED & variables.keys()):
        raise UserError(f"--chat-template-kwargs may hold the template's variables only. Leave out {taken[0]}.")
    return variables


def _use_template(tokenizer: Any, template: str, path: Path, variables: dict[str, Any]) -> None:
    """Replace the tokenizer's chat template, once the new one has printed a question."""
    tokenizer.chat_template = template
    with explained(f"{path} is not a usable chat template", "Take it from a model's chat_template.jinja."):
        Template(tokenizer, variables).render([{"role": "user", "content": "Hello."}])


def _describe(template: Template, variables: dict[str, Any]) -> None:
    reasoning = f"after {template.reasoning.opening.strip()}" if template.reasoning else "has no markers"
    say(f"Tool calls are read as {template.calls.name}, and reasoning {reasoning}.", "dim", stderr=True)
    for name in variables:
        if not (template.mentions(name) or (template.reasoning and name == "enable_thinking")):
            say(f"The chat template has no variable {name!r}, so that has no effect.", "yellow", stderr=True)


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
