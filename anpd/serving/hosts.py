"""Decide which Host headers the server answers.

A web page can point its own domain at this machine (DNS rebinding), and the browser then lets the page read our
replies. Such a request still names that domain as its Host.
"""

import ipaddress
import socket
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import Message, Receive, Scope, Send

_LOCAL = "localhost", "*.localhost", "host.docker.internal"  # Nobody can register these names.
_TRUSTED = "anpd.trusted_host"


class Hosts:
    """Admits IP addresses, this machine's own names, and `names`, which may hold "*" or "*.example.com"."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        own = socket.gethostname()
        allowed = [name.lower() for name in (*_LOCAL, own, f"{own}.local", *names)]
        self._middleware = TrustedHostMiddleware(_mark_trusted, allowed, www_redirect=False)

    async def why_refused(self, scope: Scope, receive: Receive) -> str | None:
        host = Headers(scope=scope).get("host", "")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        # A browser always sends a Host, and a page cannot rebind an address.
        if not host or _is_address(name):
            return None
        # The middleware's own refusal is plain text that names no cure, so only its verdict is used.
        await self._middleware(scope, receive, _discard)
        if scope.get(_TRUSTED):
            return None
        return (
            f"This server does not answer to the host name {name[:255]!r}. "
            "If that name is yours, as behind a proxy, start the server with --allow-host and that name."
        )


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


async def _mark_trusted(scope: Scope, receive: Receive, send: Send) -> None:
    scope[_TRUSTED] = True


async def _discard(message: Message) -> None:
    pass
