"""Put transformers' request handlers between our checks and the prediction's counts."""

import contextlib
import json
from collections.abc import AsyncGenerator
from types import SimpleNamespace
from typing import Any

from starlette.responses import JSONResponse, Response, StreamingResponse

from anpd.ngram.text import Texts
from anpd.serving import checks, prediction
from anpd.serving.gate import refusal
from anpd.serving.stock import BaseHandler, ChatCompletionHandler, CompletionHandler, ResponseHandler

_ERROR = 'data: {"error": "'
_NEEDED = {ChatCompletionHandler: "messages", CompletionHandler: "prompt", ResponseHandler: "input"}


class _TextOnly(BaseHandler):
    def render_messages(self, engine: Any, messages: Any, body: dict[str, Any]) -> Any:
        checks.check_messages(messages)  # Here the Responses API's many forms have become messages too.
        return super().render_messages(engine, messages, body)


class Handler:
    """Answers each request with a new handler of this `kind`, which sees the model through a new `_Call`."""

    def __init__(self, kind: type, manager: Any, state: Any) -> None:
        self._kind, self._manager, self._state = type(kind.__name__, (_TextOnly, kind), {}), manager, state
        self._needed, self._predicts = _NEEDED[kind], kind is ChatCompletionHandler

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Response:
        engine = self._manager.get_engine(None)
        call = _Call(engine, self._state.context_length(engine.model_config))
        stock = self._kind(model_manager=SimpleNamespace(get_engine=lambda _: call), generation_state=self._state)
        try:
            checks.check(body)
            checks.tidy(body)
            if body.get("model") not in (None, served := self._manager.force_model):
                return refusal(404, f"This server has one model, {served!r}. Name that one, or none.")
            if body.get(self._needed) is None:
                raise ValueError(f"The request has no {self._needed}. Add that field.")
            if self._predicts and (field := body.pop("prediction", None)) is not None:
                await stock.run_in_thread(call.predict, prediction.predicted_text(field))
            response = await stock.handle_request(body, request_id)
        except ValueError as error:
            # transformers' advice names a flag that we do not have.
            return refusal(400, str(error).replace(" (`--max-model-len`).", ". Shorten the prompt."))
        except Exception as error:  # A chat template raises what it likes.
            if call.began:
                return refusal(500, f"Generating failed: {error}")
            cause = getattr(error, "detail", None) or f"{type(error).__name__}: {error}"
            return refusal(400, f"The request is malformed ({cause}). Compare it with OpenAI's API.")
        if isinstance(response, StreamingResponse):
            response.body_iterator = _events(response.body_iterator, call, stock)
            return response
        if call.prediction is None:
            return response
        return JSONResponse(await _counted(json.loads(response.body), call, stock))


class _Call:
    """The model as one request sees it: takes that request's prediction along, and notes the answer's tokens."""

    def __init__(self, engine: Any, positions: int | None) -> None:
        self._engine, self._positions = engine, positions
        self.prediction: list[int] | None = None
        self.answer: list[int] = []
        self.began = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def predict(self, text: str) -> None:
        ids = Texts("prediction", text).ids(0, self._engine.processor, "the server")
        if self._positions is not None and len(ids) > self._positions:
            raise ValueError(
                f"The prediction has {len(ids)} tokens, but the model takes at most {self._positions}. Shorten it."
            )
        self.prediction = ids.tolist()

    async def generate_non_streaming(self, inputs: Any, generation_kwargs: dict[str, Any]) -> tuple[str, int, Any]:
        options = self._begin(inputs, generation_kwargs)
        text, length, self.answer = await self._engine.generate_non_streaming(inputs, options)
        return text, length, self.answer

    def generate_streaming(self, inputs: Any, generation_kwargs: dict[str, Any], **parser: Any) -> tuple[Any, Any]:
        queue, streamer = self._engine.generate_streaming(inputs, self._begin(inputs, generation_kwargs), **parser)
        put_token = streamer.put_token

        def note(token: int) -> None:
            self.answer.append(token)
            put_token(token)

        streamer.put_token = note
        return queue, streamer

    def _begin(self, inputs: Any, options: dict[str, Any]) -> dict[str, Any]:
        length = inputs["input_ids"].shape[-1]
        if not length:
            raise ValueError("The prompt has no tokens that this model knows. Give another.")
        if self._positions is not None:  # In place, for the handler to see that the answer ended by its length.
            room = self._positions - length
            options["max_new_tokens"] = min(options["max_new_tokens"] or room, room)
        self.began = True
        return options | {"prediction": self.prediction}


async def _counted(message: dict[str, Any], call: _Call, stock: Any) -> dict[str, Any]:
    counts = await stock.run_in_thread(prediction.counts, call.prediction, call.answer)
    message["usage"].setdefault("completion_tokens_details", {}).update(counts)
    return message


async def _events(events: Any, call: _Call, stock: Any) -> AsyncGenerator[str, None]:
    async with contextlib.aclosing(events):  # Closing them is what stops the model when the client has left.
        async for event in events:
            if event.startswith(_ERROR):  # OpenAI's client shows a cause only if it is in an object.
                cause = json.loads(event.removeprefix("data: "))["error"]
                event = f"data: {json.dumps({'error': {'message': cause}})}\n\n"
            elif (
                call.prediction is not None and '"usage":{' in event
            ):  # Within the answer's text, the quotes would be escaped.
                message = await _counted(json.loads(event.removeprefix("data: ")), call, stock)
                event = f"data: {json.dumps(message)}\n\n"
            yield event
