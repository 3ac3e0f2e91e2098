"""Assemble transformers' server around our loader and handlers, run it, and stop it."""

import asyncio
import gc
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from fastapi.exceptions import RequestValidationError

from anpd import signals
from anpd.serving import stock, worker
from anpd.serving.gate import Gate, refusal
from anpd.serving.handlers import Handler

_GRACE = 3  # seconds that answers under way get to finish, once the server is told to stop
_NOT_JSON = "The body is not a JSON object. Send one, in UTF-8, with the header Content-Type: application/json."


class CannotLoad(Exception):
    """The model did not load, or does not generate."""


class Failed(Exception):
    """The server ended badly. The message names the cause and the cure."""


def run(settings: worker.Settings, listener: socket.socket, ready: Callable[[], None]) -> None:
    """Serve until Ctrl-C, SIGTERM or SIGHUP, then save the memory."""
    state = stock.GenerationState()
    try:
        manager = stock.ModelManager(loader=worker.Loader(settings), generation_state=state, force_model=settings.model)
    except Exception as error:  # The hub, JSON, safetensors and torch each raise their own kinds.
        raise CannotLoad(str(error)) from error
    engine = manager.get_engine(None)
    process = engine.managed_process
    try:
        asyncio.run(_serve(_app(manager, state), engine, settings, listener, ready))
    finally:
        engine.shutdown()
        process.kill()  # It ignores SIGTERM.
        process.join()


def _app(manager: Any, state: Any) -> Gate:
    app = stock.build_server(
        model_manager=manager,
        chat_handler=Handler(stock.ChatCompletionHandler, manager, state),
        completion_handler=Handler(stock.CompletionHandler, manager, state),
        response_handler=Handler(stock.ResponseHandler, manager, state),
        transcription_handler=None,  # The gate does not let their paths through.
        systemone_handler=None,
    )
    for cause in (RequestValidationError, 400):  # FastAPI raises the second for a body that it cannot decode.
        app.add_exception_handler(cause, lambda *_: refusal(400, _NOT_JSON))
    app.add_exception_handler(
        405, lambda *_: refusal(405, "That method does not fit this path. Ask for text with POST.")
    )
    return Gate(app)


async def _serve(
    app: Gate, engine: Any, settings: worker.Settings, listener: socket.socket, ready: Callable[[], None]
) -> None:
    try:
        await engine.submit(worker.warm_up)
    except (ValueError, RuntimeError) as error:
        raise CannotLoad(str(error)) from error

    async def watch() -> None:
        server.should_exit |= engine.is_dead

    def stop(*_: object) -> None:
        server.should_exit = True

    # With its lifespan on, the app would end the model's process before we have saved.
    options: dict[str, Any] = {"lifespan": "off", "ws": "none", "log_level": "warning"}
    server = uvicorn.Server(
        uvicorn.Config(app, callback_notify=watch, timeout_notify=1, timeout_graceful_shutdown=_GRACE, **options)
    )
    # uvicorn passes a signal on when it has stopped, and that must not end us yet.
    with signals.handling(stop):
        gc.freeze()  # Collections need not walk through torch and transformers while clients wait.
        ready()
        await server.serve([listener])
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()  # The model drops these requests, so that saving need not wait for them.
        if engine.is_dead:
            raise Failed(f"{engine.fatal_error} If the system ran out of memory, try a smaller model or --dtype.")
        if settings.memory is not None:
            await _save(engine)


async def _save(engine: Any) -> None:
    try:
        failure = await engine.submit(worker.save_memory)
    except RuntimeError as error:  # Saving takes memory, for which the system may end the process.
        failure = f"The memory was not saved, and its file is as it was. {error}"
    if failure:
        raise Failed(failure)
