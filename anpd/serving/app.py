"""The HTTP routes. A request is checked here, queued for the generating thread, and answered as its deltas arrive."""

import asyncio
import contextlib
import functools
import json
import queue
import time
from collections.abc import AsyncIterator, Callable, Iterable
from threading import Event
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import Response, StreamingResponse

from anpd.errors import summary
from anpd.serving import completions, responses
from anpd.serving.gate import GONE, refusal
from anpd.serving.job import Delta, Job
from anpd.serving.planner import Planner
from anpd.serving.worker import Abandoned, Worker, log

Tasks = queue.SimpleQueue[Callable[[], None]]  # the work that waits for the generating thread
_Endpoint = completions.Chat | completions.Completion | responses.Response
_Item = Delta | HTTPException | None  # what the generating thread sends; None ends the answer
_NOT_JSON = "The body is not a JSON object. Send one, in UTF-8, with the header Content-Type: application/json."
_NO_PATH = "There is no such path. Use /v1/chat/completions, /v1/completions, /v1/responses, /v1/models or /health."


def build(name: str, planner: Planner, worker: Worker, tasks: Tasks, history: responses.History) -> FastAPI:
    app, started = FastAPI(openapi_url=None, redirect_slashes=False), int(time.time())
    endpoints: dict[str, Callable[..., _Endpoint]] = {
        "/v1/chat/completions": completions.Chat,
        "/v1/completions": completions.Completion,
        "/v1/responses": functools.partial(responses.Response, history=history),
    }

    async def generate(request: Request) -> Response:
        if (body := await _json_object(request)) is None:
            return refusal(400, _NOT_JSON)
        if isinstance(body.get("model"), str) and body["model"] != name:
            return refusal(404, f"This server has one model, {name!r}. Name that one, or none.")
        try:
            endpoint = await asyncio.to_thread(endpoints[request.scope["path"]], body, planner, name)
        except ValueError as error:
            return refusal(400, str(error))
        except Exception as error:  # A chat template may raise any error.
            return refusal(400, f"The request is malformed ({summary(error)}). Compare it with OpenAI's API.")
        deltas = _deltas(endpoint.job, worker, tasks, request.scope[GONE], streamed=bool(body.get("stream")))
        if body.get("stream"):
            return StreamingResponse(_stream(endpoint, deltas), media_type="text/event-stream")
        async for delta in deltas:
            # The endpoint collects the answer as a side effect. Its events are only needed for a stream.
            list(endpoint.add(delta))
        return Response(json.dumps(endpoint.whole()), media_type="application/json")

    for path in endpoints:
        app.post(path)(generate)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [{"id": name, "object": "model", "created": started, "owned_by": "anpd"}]}

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    app.add_exception_handler(404, lambda *_: refusal(404, _NO_PATH))
    app.add_exception_handler(405, lambda *_: refusal(405, "This path takes another method. Ask for text with POST."))
    app.exception_handler(HTTPException)(lambda _, failure: refusal(failure.status_code, failure.detail))
    return app


async def _json_object(request: Request) -> dict[str, Any] | None:
    # A browser asks a server's permission before it sends JSON to another site. If other content types were accepted,
    # any web page could make the user's browser send requests here.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower().endswith(("/json", "+json")):
        with contextlib.suppress(ValueError, RecursionError):
            return body if isinstance(body := await request.json(), dict) else None
    return None


async def _deltas(job: Job, worker: Worker, tasks: Tasks, gone: Event, streamed: bool) -> AsyncIterator[Delta]:
    """Queue `job`, and yield its deltas. Raise HTTPException if it fails.

    Unless the answer is `streamed`, the deltas are held until the end, so that the web thread takes no processor time
    from the model.
    """
    loop, arrived, held = asyncio.get_running_loop(), asyncio.Queue[_Item](), list[Delta]()

    def send(item: _Item) -> None:
        with contextlib.suppress(RuntimeError):  # The server may have stopped.
            loop.call_soon_threadsafe(arrived.put_nowait, item)

    def task() -> None:
        try:
            worker.run(job, send if streamed else held.append, gone)
            send(None)
        except Abandoned:
            pass
        except ValueError as error:
            send(HTTPException(400, str(error)))
        except Exception as error:  # The next request may still succeed.
            log(f"a request failed with {type(error).__name__}")
            send(HTTPException(500, f"Generating failed: {summary(error)}"))

    tasks.put(task)
    while (item := await arrived.get()) is not None:
        if isinstance(item, HTTPException):
            raise item
        yield item
    for delta in held:
        yield delta


async def _stream(endpoint: _Endpoint, deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
    yield _events(endpoint.begin())
    try:
        async for delta in deltas:
            yield _events(endpoint.add(delta))
        yield _events(endpoint.end())
    except HTTPException as failure:
        yield b"data: %s\n\n" % refusal(failure.status_code, failure.detail).body


def _events(events: Iterable[dict[str, Any] | str]) -> bytes:
    """Encode events as server-sent events. Those of the Responses API have a type, which also names the event."""
    lines = []
    for event in events:
        if isinstance(event, dict) and "type" in event:
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n")
    return "".join(lines).encode()
