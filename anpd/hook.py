"""Teach `generate` the argument `assistant=`.

`generate` prepares inputs, cache, processors and criteria as ever, and chooses a decoding method. Only if
that is `_sample`, the loop for greedy decoding and sampling, do we take over. So every other method, and
every call without an assistant, runs transformers' own code.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from transformers import GenerationMixin

from anpd.decode.request import Request
from anpd.decode.stats import Stats

_SUPPORTED = "transformers>=5.17,<6"
_NEEDED = ("_sample", "_prefill", "_update_model_kwargs_for_generation", "_valid_auto_compile_criteria")
_RIVALS = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")
_ASSISTANT_MODEL_INDEX = 6  # among the positional arguments

_waiting: ContextVar[Request | None] = ContextVar("anpd_request", default=None)


def install(request_for: Callable[[object], Request]) -> None:
    """Wrap the methods. Installing again replaces our wrappers and does not stack them."""
    wraps = {"generate": _wrap_generate, "_sample": _wrap_sample, "_validate_model_kwargs": _wrap_validation}
    for name, wrap in wraps.items():
        if method := getattr(GenerationMixin, name, None):
            ours = getattr(method, "anpd_wrapper", None) is method  # `wraps` copies attributes outwards.
            wrapper = wrap(request_for, method.__wrapped__ if ours else method)
            wrapper.anpd_wrapper = wrapper
            setattr(GenerationMixin, name, wrapper)


def _wrap_generate(request_for: Callable[[object], Request], stock: Any) -> Any:
    @functools.wraps(stock)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        assistant = kwargs.pop("assistant", None)
        if assistant is None:
            return stock(self, *args, **kwargs)
        request = request_for(assistant)
        _check_version()
        settings = [args[1] if len(args) > 1 else kwargs.get("generation_config"), self.generation_config]
        _check_rivals(args, kwargs, settings)
        request.model, request.tokenizer = self, kwargs.get("tokenizer")
        inputs = (*args[:1], kwargs.get("inputs"), kwargs.get("input_ids"))
        request.source = next((value for value in inputs if value is not None), None)
        token = _waiting.set(request)
        try:
            result = stock(self, *args, **kwargs)
            if request.stats is None:
                skipped = 1 if self.config.is_encoder_decoder else _length(request.source)
                request.stats = _plain_stats(result, skipped, _other_method(kwargs, settings))
            return result
        finally:
            _waiting.reset(token)
            request.report(request.stats or Stats(reason="the call failed before decoding began"))

    return generate


def _wrap_validation(request_for: Callable[[object], Request], stock: Any) -> Any:
    """A few models replace `generate` altogether, and would take `assistant=` for a typing mistake."""

    @functools.wraps(stock)
    def _validate_model_kwargs(self: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if (assistant := model_kwargs.pop("assistant", None)) is not None:
            request_for(assistant).report(Stats(reason=f"{type(self).__name__} has a generate of its own"))
        return stock(self, model_kwargs, *args, **kwargs)

    return _validate_model_kwargs


def _wrap_sample(_: object, stock: Any) -> Any:
    @functools.wraps(stock)
    def _sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        request = None if torch.compiler.is_compiling() else _waiting.get()
        if request is None or request.model is not self:
            return stock(self, *args, **kwargs)
        _waiting.set(None)  # A processor or a streamer may call `generate` itself.
        if reason := _why_plain(self, args, kwargs):
            result = stock(self, *args, **kwargs)
            request.stats = _plain_stats(result, _length(args[0] if args else None), reason)
            return result
        kwargs.pop("synced_gpus", None)
        return _load_loop()(request, *args, **kwargs)

    return _sample


def _why_plain(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if type(model)._sample is not GenerationMixin._sample or len(args) != 1 or args[0].dim() != 2:
        return f"{type(model).__name__} has a decoding loop of its own"
    config = kwargs["generation_config"]
    adapter = getattr(model.prepare_inputs_for_generation, "__self__", model)
    if adapter is not model and getattr(getattr(adapter, "active_peft_config", None), "is_prompt_learning", False):
        return "prompt tuning rewrites the inputs of every pass"
    if not kwargs.get("use_cache"):
        return "use_cache=False leaves no cache to draft on; pass use_cache=True"
    if kwargs.get("synced_gpus"):
        return "synced_gpus needs the same passes on every rank"
    if config.return_dict_in_generate and (config.output_attentions or config.output_hidden_states):
        return "attentions and hidden states are returned one pass a token"
    return None


def _other_method(kwargs: dict[str, Any], settings: list[Any]) -> str:
    if (_setting("num_beams", kwargs, settings) or 1) > 1:
        return "beam search cannot be drafted for"
    if kwargs.get("cache_implementation") == "paged":
        return "the paged cache has a decoding loop of its own"
    return "this call used a decoding method other than greedy search and sampling"


def _setting(name: str, kwargs: dict[str, Any], settings: list[Any]) -> Any:
    if name in kwargs:
        return kwargs[name]
    return next((value for config in settings if (value := getattr(config, name, None)) is not None), None)


def _check_rivals(args: tuple[Any, ...], kwargs: dict[str, Any], settings: list[Any]) -> None:
    if len(args) > _ASSISTANT_MODEL_INDEX:
        kwargs = {**kwargs, "assistant_model": args[_ASSISTANT_MODEL_INDEX]}
    for name in _RIVALS:
        if _setting(name, kwargs, settings) is not None:
            raise ValueError(
                f"`assistant=` and `{name}=` are two ways to draft tokens, and a call can use one. "
                f"Leave one out; `{name}=None` overrides a generation config."
            )


def _unsupported(cause: str) -> RuntimeError:
    return RuntimeError(
        f"anpd cannot work with transformers {transformers.__version__}: {cause}. "
        f"Upgrade anpd, install '{_SUPPORTED}' (5.27.1 is tested), or leave out `assistant=`."
    )


def _check_version() -> None:
    major, minor = (int(part) for part in transformers.__version__.split(".")[:2])
    if major != 5 or minor < 17:
        raise _unsupported("that version is outside the supported range")
    if missing := [name for name in _NEEDED if not hasattr(GenerationMixin, name)]:
        raise _unsupported(f"it has no GenerationMixin.{missing[0]}")
    _load_loop()


def _load_loop() -> Callable[..., Any]:
    """Imported late, so that a name missing from transformers troubles only those who pass an assistant."""
    try:
        from anpd.decode.loop import decode
    except (ImportError, AttributeError) as error:
        raise _unsupported(str(error)) from error
    return decode


def _length(ids: Any) -> int:
    return int(ids.shape[-1]) if isinstance(ids, torch.Tensor) and not ids.is_floating_point() else 0


def _plain_stats(result: Any, skipped: int, reason: str) -> Stats:
    sequences = getattr(result, "sequences", result)
    steps = max(_length(sequences) - skipped, 0)
    return Stats(tokens=steps and steps * len(sequences), passes=steps, reason=reason)
