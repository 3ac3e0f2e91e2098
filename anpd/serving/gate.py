"""Middleware for every request: check the host and the API key, limit sizes, and notice a client that hangs up."""

import asyncio
import hmac
import threading
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from anpd.serving.hosts import Hosts
from anpd.serving.wire import error, refusal

MOST_BYTES = 4 << 20  # about a million tokens
_MOST_OPEN_BYTES = 64 << 20  # for the bodies of all requests that are not answered yet
_LEAST_BYTES = 32 << 10  # A smaller body counts as this much, which limits the number of open requests to 2,048.
# A request's scope has a `threading.Event` under this key. It is set once nobody waits for the answer.
GONE = "anpd.gone"
# A streamed request's scope has a function under this key. It turns an error into the bytes that end the stream.
FAIL = "anpd.fail"
_STOPPING = 503, "The server is stopping. Ask again once it is back."


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None, hosts: Hosts) -> None:
        self._app, self._key, self._hosts = app, api_key, hosts
        self._open_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if reason := await self._hosts.why_refused(scope, receive):
            return await refusal(400, reason)(scope, receive, send)
        if scope["path"] != "/health" and not self._admits(Headers(scope=scope).get("authorization", "")):
            wrong = "The API key is missing or wrong. Send this server's key as Authorization: Bearer KEY."
            return await refusal(401, wrong, "invalid_api_key")(scope, receive, send)
        # Only a POST has a body that matters. A full server still answers the others, such as /health.
        body, more, counted = bytearray(), True, 0
        try:
            while more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    return None
                more = message.get("more_body", False)
                if scope["method"] != "POST":
                    continue
                body += message.get("body", b"")
                if len(body) > MOST_BYTES:
                    large = f"The request is larger than {MOST_BYTES >> 20} MiB. Shorten the prompt or the prediction."
                    return await refusal(413, large)(scope, receive, send)
                added = max(len(body), _LEAST_BYTES) - counted
                self._open_bytes, counted = self._open_bytes + added, counted + added
                if self._open_bytes > _MOST_OPEN_BYTES:
                    full = "Too many requests are waiting for this server. Ask again later, with fewer at once."
                    return await refusal(429, full)(scope, receive, send)
            await self._answer(scope, bytes(body), receive, send)
        finally:
            self._open_bytes -= counted

    async def _answer(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        # The app reads the body from this queue. That leaves `receive` free to watch for a hang-up.
        unread = asyncio.Queue[Message]()
        unread.put_nowait({"type": "http.request", "body": body})
        begun = streaming = False

        async def answer(message: Message) -> None:
            nonlocal begun, streaming
            if not begun:
                MutableHeaders(scope=message)["x-request-id"] = headers.get("x-request-id") or uuid.uuid4().hex
            begun, streaming = True, message.get("more_body", not begun)
            await send(message)

        gone = scope[GONE] = threading.Event()
        work, hang_up = asyncio.ensure_future(self._app(scope, unread.get, answer)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait((work, hang_up), return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        # The server is stopping. If this error escaped, uvicorn would print a traceback for each request.
        except asyncio.CancelledError:
            work.cancel()
            if not begun:
                await refusal(*_STOPPING)(scope, receive, send)
            elif streaming:
                await send({"type": "http.response.body", "body": scope[FAIL](error(*_STOPPING))})
        finally:
            gone.set()
            work.cancel()
            hang_up.cancel()

    def _admits(self, authorization: str) -> bool:
        if self._key is None:
            return True
        scheme, _, key = authorization.partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), self._key.encode())
