"""The HTTP routes. A request is checked here, queued for the generating thread, and answered as its deltas arrive."""

import asyncio
import contextlib
import queue
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from threading import Event
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request
from fastapi.responses import Response, StreamingResponse

from anpd.serving import endpoints, responses, wire
from anpd.serving.endpoints import Endpoint, Failure
from anpd.serving.gate import FAIL, GONE
from anpd.serving.job import Delta, Job
from anpd.serving.metrics import Metrics
from anpd.serving.planner import Planner
from anpd.serving.wire import refusal
from anpd.serving.worker import Order

Orders = queue.SimpleQueue[Order]  # those that the generating thread has not seen yet
_Item = Delta | Failure | None  # what the generating thread sends; None ends the answer
_QUIET_SECONDS = 5.0  # A stream that has sent nothing for this long sends a comment, so that no proxy closes it.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # The second is for nginx.
_NOT_JSON = (
    f"The body is not a JSON object of at most {wire.MOST_NESTING} levels. "
    "Send one, in UTF-8, with the header Content-Type: application/json."
)
_NO_PATH = f"There is no such path. Use {', '.join(endpoints.PATHS)}, /v1/models, /metrics or /health."


def build(
    names: Sequence[str], planner: Planner, orders: Orders, history: responses.History, metrics: Metrics
) -> FastAPI:
    """`names` are the model's aliases and, last, its own name. That one is listed only if there is no alias."""
    app, started = FastAPI(openapi_url=None, redirect_slashes=False), int(time.time())

    def described(name: str) -> dict[str, Any]:
        if name not in names:
            wrong = f"This server has one model, {names[0]!r}. Name that one, or start the server with --alias."
            raise Failure(404, wrong, "model_not_found")
        return {"id": name, "object": "model", "created": started, "owned_by": "anpd"}

    async def generate(request: Request) -> Response:
        if (body := await _json_object(request)) is None:
            return refusal(400, _NOT_JSON)
        name = described(body["model"])["id"] if isinstance(body.get("model"), str) else names[0]
        endpoint = await asyncio.to_thread(endpoints.plan, request.scope["path"], body, planner, name, history)
        deltas = _deltas(endpoint.job, orders, request.scope[GONE], streamed=bool(body.get("stream")))
        if body.get("stream"):
            request.scope[FAIL] = lambda error: _events(endpoint.fail(error))
            return StreamingResponse(_stream(endpoint, deltas), headers=_STREAM_HEADERS, media_type="text/event-stream")
        # A large reply takes seconds to build, and other clients must not wait for that.
        return await asyncio.to_thread(_whole, endpoint, [delta async for delta in deltas])

    for path in endpoints.PATHS:
        app.post(path)(generate)

    @app.get("/v1/models")
    async def models() -> Response:
        return wire.reply({"object": "list", "data": list(map(described, names[:-1] or names))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return wire.reply(described(name))

    @app.get("/health")
    async def health() -> Response:
        return wire.reply({"status": "ok"})

    @app.get("/metrics")
    async def figures() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    app.add_exception_handler(Exception, lambda _, error: refusal(500, str(Failure.unforeseen(error))))
    app.add_exception_handler(404, lambda *_: refusal(404, _NO_PATH))
    app.add_exception_handler(405, lambda *_: refusal(405, "This path takes another method. Ask for text with POST."))
    app.exception_handler(Failure)(lambda _, failure: refusal(failure.status, str(failure), failure.code))
    return app


async def _json_object(request: Request) -> dict[str, Any] | None:
    # A browser asks a server's permission before it sends JSON to another site. If other content types were accepted,
    # any web page could make the user's browser send requests here.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower().endswith(("/json", "+json")):
        with contextlib.suppress(ValueError, RecursionError):
            return body if isinstance(body := await request.json(), dict) else None
    return None


async def _deltas(job: Job, orders: Orders, gone: Event, streamed: bool) -> AsyncIterator[Delta]:
    """Queue `job`, and yield its deltas. Raise `Failure` if it fails.

    Unless the answer is `streamed`, the deltas are held until the end, so that the web thread takes no processor time
    from the model. If it is streamed, an empty delta says that nothing has come for a while.
    """
    loop, arrived, held = asyncio.get_running_loop(), asyncio.Queue[_Item](), list[Delta]()

    def send(item: _Item) -> None:
        with contextlib.suppress(RuntimeError):  # The server may have stopped.
            loop.call_soon_threadsafe(arrived.put_nowait, item)

    def finish(error: BaseException | None) -> None:
        send(None if error is None else Failure.of(error))

    orders.put(Order(job, send if streamed else held.append, finish, gone))
    while (item := await _next(arrived, _QUIET_SECONDS if streamed else None)) is not None:
        if isinstance(item, Failure):
            raise item
        yield item
    for delta in held:
        yield delta


async def _next(arrived: asyncio.Queue[_Item], seconds: float | None) -> _Item:
    try:
        async with asyncio.timeout(seconds):
            return await arrived.get()
    except TimeoutError:
        return Delta()


def _whole(endpoint: Endpoint, deltas: list[Delta]) -> Response:
    return wire.reply(endpoints.whole(endpoint, deltas))


async def _stream(endpoint: Endpoint, deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
    try:
        yield _events(endpoint.begin())
        async for delta in deltas:
            yield _events(endpoint.add(delta)) if delta else b": waiting\n\n"
        yield await asyncio.to_thread(_events, endpoint.end())
    except Exception as error:
        failure = error if isinstance(error, Failure) else Failure.unforeseen(error)
        yield _events(endpoint.fail(failure.body))


def _events(events: Iterable[dict[str, Any] | str]) -> bytes:
    """Encode events as server-sent events. Those of the Responses API have a type, which also names the event."""
    lines = []
    for event in events:
        if isinstance(event, dict) and "type" in event:
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {event if isinstance(event, str) else wire.dumps(event)}\n\n")
    return "".join(lines).encode()
