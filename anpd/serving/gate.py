"""What a request passes before transformers' app sees it: a list of paths, and a limit on its size."""

import asyncio
import json

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MOST_BYTES = 4 << 20  # about a million tokens; tokenising takes over 100 times the text's size
_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/health")


def refusal(status: int, message: str) -> Response:
    """In OpenAI's form, and in ASCII, since the message may quote what cannot be encoded."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    return Response(json.dumps({"error": {"message": message, "type": kind}}), status, media_type="application/json")


class Gate:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in _PATHS:
            return await refusal(404, f"There is no such path. Use {', '.join(_PATHS)}.")(scope, receive, send)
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
        unread = [{"type": "http.request", "body": bytes(body)}]
        begun = streaming = False

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def answer(message: Message) -> None:
            nonlocal begun, streaming
            begun, streaming = True, message.get("more_body", False)
            await send(message)

        try:
            await self._app(scope, replay, answer)
        except asyncio.CancelledError:  # uvicorn would print a traceback for each request that it cuts short.
            stopping = refusal(503, "The server is stopping. Ask again once it is back.")
            if not begun:
                await stopping(scope, receive, send)
            elif streaming:
                await send({"type": "http.response.body", "body": b"data: %s\n\n" % stopping.body})
