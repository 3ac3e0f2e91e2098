"""Middleware for every request: check the API key, limit the body's size, and notice a client that hangs up."""

import asyncio
import hmac
import json
import threading
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MOST_BYTES = 4 << 20  # about a million tokens
# A request's scope has a `threading.Event` under this key. It is set once nobody waits for the answer.
GONE = "anpd.gone"


def refusal(status: int, message: str) -> Response:
    """An error response in OpenAI's form. The JSON is ASCII, since the message may quote text that UTF-8 refuses."""
    category = "invalid_request_error" if status < 500 else "server_error"
    error = {"message": message, "type": category, "param": None, "code": "invalid_api_key" if status == 401 else None}
    return Response(json.dumps({"error": error}), status, media_type="application/json")


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if scope["path"] != "/health" and not self._admits(headers.get("authorization", "")):
            wrong = "The API key is missing or wrong. Send this server's key as Authorization: Bearer KEY."
            return await refusal(401, wrong)(scope, receive, send)
        body, more = bytearray(), True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > MOST_BYTES:
                too_large = f"The request is larger than {MOST_BYTES >> 20} MiB. Shorten the prompt or the prediction."
                return await refusal(413, too_large)(scope, receive, send)
        # The app reads the body from this queue. That leaves `receive` free to watch for a hang-up.
        unread = asyncio.Queue[Message]()
        unread.put_nowait({"type": "http.request", "body": bytes(body)})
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
            stopping = refusal(503, "The server is stopping. Ask again once it is back.")
            if not begun:
                await stopping(scope, receive, send)
            elif streaming:
                await send({"type": "http.response.body", "body": b"data: %s\n\n" % stopping.body})
        finally:
            gone.set()
            work.cancel()
            hang_up.cancel()

    def _admits(self, authorization: str) -> bool:
        if self._key is None:
            return True
        scheme, _, key = authorization.partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), self._key.encode())
