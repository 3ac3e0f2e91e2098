"""The HTTP routes. A request is checked here, queued for the generating thread, and answered as its deltas arrive."""

import asyncio
import contextlib
import functools
import queue
import time
from collections.abc import AsyncIterator, Callable, Iterable
from threading import Event
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import Response, StreamingResponse

from anpd.errors import summary
from anpd.serving import completions, responses, wire
from anpd.serving.gate import GONE
from anpd.serving.job import Delta, Job
from anpd.serving.planner import Planner
from anpd.serving.wire import refusal
from anpd.serving.worker import Abandoned, Worker, log

Tasks = queue.SimpleQueue[Callable[[], None]]  # the work that waits for the generating thread
_Endpoint = completions.Chat | completions.Completion | responses.Response
_Item = Delta | HTTPException | None  # what the generating thread sends; None ends the answer
_NOT_JSON = (
    f"The body is not a JSON object of at most {wire.MOST_NESTING} levels. "
    "Send one, in UTF-8, with the header Content-Type: application/json."
)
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
        except ChildProcessError as error:
            raise _failure(error) from error
        except BaseException as error:  # A chat template may raise any error.
            _raise_unless_fault(error)
            return refusal(400, f"The request is malformed ({summary(error)}). Compare it with OpenAI's API.")
        deltas = _deltas(endpoint.job, worker, tasks, request.scope[GONE], streamed=bool(body.get("stream")))
        if body.get("stream"):
            return StreamingResponse(_stream(endpoint, deltas), media_type="text/event-stream")
        # A large reply takes seconds to build, and other clients must not wait for that.
        return await asyncio.to_thread(_whole, endpoint, [delta async for delta in deltas])

    for path in endpoints:
        app.post(path)(generate)

    @app.get("/v1/models")
    async def models() -> Response:
        model = {"id": name, "object": "model", "created": started, "owned_by": "anpd"}
        return wire.reply({"object": "list", "data": [model]})

    @app.get("/health")
    async def health() -> Response:
        return wire.reply({"status": "ok"})

    app.add_exception_handler(Exception, lambda _, error: refusal(500, _failure(error).detail))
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
    waiting = [job]  # A hang-up empties this, so that the queue does not keep the jobs of clients who have left.

    def send(item: _Item) -> None:
        with contextlib.suppress(RuntimeError):  # The server may have stopped.
            loop.call_soon_threadsafe(arrived.put_nowait, item)

    def task() -> None:
        try:
            for own in waiting[:]:
                worker.run(own, send if streamed else held.append, gone)
            send(None)
        except Abandoned:
            pass
        except ValueError as error:
            send(HTTPException(400, str(error)))
        except BaseException as error:  # The next request may still succeed.
            _raise_unless_fault(error)
            send(_failure(error))

    tasks.put(task)
    try:
        while (item := await arrived.get()) is not None:
            if isinstance(item, HTTPException):
                raise item
            yield item
    finally:
        waiting.clear()
    for delta in held:
        yield delta


def _raise_unless_fault(error: BaseException) -> None:
    """Let a cancellation or an exit through. A panic in llguidance's or the tokenizer's Rust is no `Exception`."""
    if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
        raise error


def _failure(error: BaseException) -> HTTPException:
    log(f"a request failed with {type(error).__name__}")
    return HTTPException(500, f"Generating failed: {summary(error)}")


def _whole(endpoint: _Endpoint, deltas: list[Delta]) -> Response:
    for delta in deltas:
        # The endpoint collects the answer as a side effect. Its events are only needed for a stream.
        list(endpoint.add(delta))
    return wire.reply(endpoint.whole())


async def _stream(endpoint: _Endpoint, deltas: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
    try:
        yield _events(endpoint.begin())
        async for delta in deltas:
            yield _events(endpoint.add(delta))
        yield await asyncio.to_thread(_events, endpoint.end())
    except Exception as error:
        failure = error if isinstance(error, HTTPException) else _failure(error)
        yield b"data: %s\n\n" % refusal(failure.status_code, failure.detail).body


def _events(events: Iterable[dict[str, Any] | str]) -> bytes:
    """Encode events as server-sent events. Those of the Responses API have a type, which also names the event."""
    lines = []
    for event in events:
        if isinstance(event, dict) and "type" in event:
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {event if isinstance(event, str) else wire.dumps(event)}\n\n")
    return "".join(lines).encode()
