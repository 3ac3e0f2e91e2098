"""One client's connection: uvicorn's, with a limit on how long the client may keep the server waiting."""

from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from anpd.serving.wire import refusal

_PATIENCE = 60.0  # seconds
_NOT_HTTP = "The request is not valid HTTP/1.1, or its headers are too large. Send it with an HTTP client, without TLS."


class Connection(H11Protocol):
    """Drops a client that neither finishes its request nor reads its answer. uvicorn would wait for ever."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watch(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def send_400_response(self, msg: str) -> None:
        body = refusal(400, _NOT_HTTP).body
        head = b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
        self.transport.write(b"%scontent-length: %d\r\n\r\n%s" % (head, len(body), body))
        self.transport.close()

    def _watch(self, before: tuple[Any, int] | None) -> None:
        """Drop the client if the server waits for it as it did `before`: in the same request, with as much unsent."""
        request, unsent = self.cycle, self.transport.get_write_buffer_size()
        is_clients_turn = request is None or request.more_body or request.response_complete or unsent
        now = (request, unsent) if is_clients_turn else None
        if now is not None and now == before:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(_PATIENCE, self._watch, now)
