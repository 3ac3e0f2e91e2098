"""The parts of transformers' server that we build on. They are not its public API, so they are checked here.

Importing this raises ImportError if the installed version lacks one, or has changed its arguments.
"""

import inspect
from typing import Any

from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.model_manager import EngineClient, ModelLoader, ModelManager
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import BaseHandler, CancelOnDisconnect, Detokenizer, GenerationState

__all__ = [
    "BaseHandler",
    "ChatCompletionHandler",
    "CompletionHandler",
    "GenerationState",
    "ModelLoader",
    "ModelManager",
    "ResponseHandler",
    "build_server",
]

_HANDLERS = "chat_handler completion_handler response_handler transcription_handler systemone_handler"
# owner, method, and the arguments that we give it
_CALLS: list[tuple[Any, str, str]] = [
    (build_server, "", f"model_manager {_HANDLERS}"),
    (CancelOnDisconnect, "", "app"),  # Without it, a client that hangs up would keep the model busy.
    (ModelLoader, "", "device dtype trust_remote_code"),
    (ModelLoader, "load_model_and_processor", "self model_id on_progress"),
    (ModelManager, "", "loader generation_state force_model"),
    (ModelManager, "get_engine", "self model"),
    (GenerationState, "context_length", "self config"),
    (EngineClient, "submit", "self function"),
    (EngineClient, "generate_non_streaming", "self inputs generation_kwargs"),
    (EngineClient, "generate_streaming", "self inputs generation_kwargs"),
    (Detokenizer, "put_token", "self token_id"),
    (ChatCompletionHandler, "", "model_manager generation_state"),
    (ChatCompletionHandler, "handle_request", "self body request_id"),
    (BaseHandler, "render_messages", "self engine messages body"),
    (BaseHandler, "run_in_thread", "self function"),
]

for _owner, _method, _arguments in _CALLS:
    try:
        inspect.signature(getattr(_owner, _method) if _method else _owner).bind(**dict.fromkeys(_arguments.split()))
    except (AttributeError, TypeError) as error:
        raise ImportError(f"{_owner.__name__}{_method and '.' + _method} has changed: {error}") from error
