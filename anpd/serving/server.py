"""Run the server and stop it. The calling thread runs the model, and a second thread handles HTTP."""

import contextlib
import dataclasses
import queue
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from anpd import signals
from anpd.frontend.models import Loaded
from anpd.ngram.shared_file import CannotSave, SharedFile
from anpd.serving import app
from anpd.serving.connection import Connection
from anpd.serving.gate import Gate
from anpd.serving.hosts import Hosts
from anpd.serving.planner import Planner
from anpd.serving.responses import History
from anpd.serving.worker import Settings, Worker, log

_GRACE = 3  # seconds that running answers get to finish, after the server is told to stop
_SAVE_EVERY = 300  # seconds
_HISTORY_BYTES = 64 << 20
_FOR_PAGES: dict[str, Any] = {
    "allow_methods": ["GET", "POST"],
    "allow_headers": ["*"],
    "expose_headers": ["Retry-After", "X-Request-Id"],
    "allow_private_network": True,
}


@dataclasses.dataclass(frozen=True)
class Access:
    """Who may use the server."""

    key: str | None = None  # the API key that clients must send
    hosts: Sequence[str] = ()  # the names that they may use besides this machine's own
    origins: Sequence[str] = ()  # the sites whose pages a browser may let in


class Server:
    """The constructor warms the model up, which can take a while.

    `names` are the model's aliases and then its own name.
    `variables` are the defaults for a request's `chat_template_kwargs`.
    """

    def __init__(
        self,
        names: Sequence[str],
        loaded: Loaded,
        settings: Settings,
        file: SharedFile | None,
        access: Access,
        variables: dict[str, Any] | None = None,
    ) -> None:
        self._file, self._orders = file, app.Orders()
        self._worker = worker = Worker(loaded, settings, None if file is None else file.memory)
        history = History(_HISTORY_BYTES if settings.prompt_cache_megabytes else 0)
        planner = Planner(loaded, worker.positions, variables)
        self.template = planner.template
        routes = app.build(names, planner, self._orders, history, worker.metrics)
        # A web page does not know the key, so a server that has one answers to any name.
        gate: ASGIApp = Gate(routes, access.key, Hosts(access.hosts if access.key is None else ["*"]))
        if access.origins:  # This comes before the gate, as a browser sends no key when it asks for permission.
            gate = CORSMiddleware(gate, access.origins, **_FOR_PAGES)
        options: dict[str, Any] = {"http": Connection, "lifespan": "off", "ws": "none", "log_level": "warning"}
        self._web = uvicorn.Server(uvicorn.Config(gate, timeout_graceful_shutdown=_GRACE, **options))

    def stop(self, *_: object) -> None:
        self._web.should_exit = True

    def run(self, listener: socket.socket, ready: Callable[[], None]) -> None:
        """Serve until `stop`, Ctrl-C, SIGTERM or SIGHUP. The caller then saves the memory a last time."""
        thread = threading.Thread(target=self._web.run, args=([listener],), daemon=True)
        with signals.handling(self.stop):
            thread.start()
            while thread.is_alive() and not self._web.started:
                thread.join(0.01)
            if not self._web.started:
                raise OSError("The web server did not start")
            if self._file is not None:
                threading.Thread(target=_save_periodically, args=(self._file, thread), daemon=True).start()
            ready()
            with contextlib.closing(self._worker):
                while thread.is_alive():
                    self._work()

    def _work(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._worker.submit(self._orders.get(block=not self._worker.is_busy, timeout=0.1))
        self._worker.advance()


def _save_periodically(file: SharedFile, web_thread: threading.Thread) -> None:
    web_thread.join(_SAVE_EVERY)
    while web_thread.is_alive():
        try:
            file.save()
        except CannotSave as error:
            log(error)
        web_thread.join(_SAVE_EVERY)
