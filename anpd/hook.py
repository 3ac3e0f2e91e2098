"""Teach `generate` the argument `assistant=`, which for an enabled model has a default.

`generate` prepares inputs, cache, processors and criteria as ever, and chooses a decoding method. Only if
that is `_sample`, the loop for greedy decoding and sampling, do we take over; `_beam_search` is given our passes. So
every other method, and every call without an assistant, runs transformers' own code.

This module is first imported in the middle of transformers' import of `generate`. So it must not import any part of
transformers but the top, not even through another module of ours.
"""

import contextlib
import dataclasses
import functools
import time
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import transformers

from anpd import ignored
from anpd.decode.request import Request
from anpd.decode.stats import Stats, count_tokens, length_of, plain_stats, total
from anpd.locks import IMPORTING
from anpd.model.code import copy_of, home_of
from anpd.signals import uninterrupted

_SUPPORTED = "transformers>=5.17,<6"
_NEEDED = ("_sample", "_prefill", "_update_model_kwargs_for_generation", "_valid_auto_compile_criteria")
_RIVALS = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")
_ASSISTANT_MODEL_INDEX = 6  # This is where `assistant_model` stands among the positional arguments of `generate`.
_SEGMENT = "anpd_segment"  # Whisper passes this keyword on to each inner `generate`, with a request to copy.
_FAILED = Stats(reason="the call failed before decoding began")

_waiting: ContextVar[Request | None] = ContextVar("anpd_request", default=None)
_running: ContextVar[tuple[Any, ...]] = ContextVar("anpd_running", default=())  # enabled models now in `generate`

# Each enabled model's assistant. It is kept here, so that the model is saved and copied without it.
ENABLED: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()


def install(mixin: type, request_for: Callable[[object], Request]) -> None:
    """Wrap the methods of `GenerationMixin`. Installing again replaces our wrappers and does not stack them."""
    wraps = {
        "generate": _wrap_generate,
        "generate_batch": _wrap_batch,
        "_sample": _wrap_sample,
        "_beam_search": _wrap_beam_search,
        "_validate_model_kwargs": _wrap_validation,
    }
    _wrap_methods(mixin, wraps, request_for)


def install_whisper(mixin: type, request_for: Callable[[object], Request]) -> None:
    _wrap_methods(mixin, {"generate": _wrap_segments}, request_for)


def _wrap_methods(owner: type, wraps: dict[str, Any], request_for: Callable[[object], Request]) -> None:
    for name, wrap in wraps.items():
        if method := getattr(owner, name, None):
            ours = getattr(method, "anpd_wrapper", None) is method  # `wraps` copies it to others' wrappers.
            wrapper = _under_deprecations(functools.partial(wrap, request_for), method.__wrapped__ if ours else method)
            wrapper.anpd_wrapper = wrapper
            setattr(owner, name, wrapper)


def _under_deprecations(wrap: Callable[[Any], Any], method: Any) -> Any:
    """Wrap `method` within transformers' decorators for deprecated keywords, so that they blame the real caller."""
    if home_of(method) != "transformers.utils.deprecation":
        return wrap(method)
    return functools.wraps(method)(copy_of(method, method.__globals__, _under_deprecations(wrap, method.__wrapped__)))


def _wrap_generate(request_for: Callable[[object], Request], stock: Any) -> Any:
    def unassisted(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _waiting.get() is None:
            ignored.misplaced(request_for, _in_configs(self, args, kwargs), ignored.IN_CONFIG)
            return stock(self, *args, **kwargs)
        token = _waiting.set(None)  # A nested call, as in token healing, must not take the outer call's assistant.
        try:
            return stock(self, *args, **kwargs)
        finally:
            _waiting.reset(token)

    @functools.wraps(stock)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and kwargs.get("assistant") is None and _SEGMENT not in kwargs:
            kwargs.pop("assistant", None)
            return stock(self, *args, **kwargs)
        with _chosen(request_for, self, args, kwargs) as assistant:
            segment = kwargs.pop(_SEGMENT, None)
            if assistant is None and segment is None:
                return unassisted(self, *args, **kwargs)
            return assisted(self, assistant, segment, args, kwargs)

    def assisted(self: Any, assistant: object, segment: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        request = dataclasses.replace(segment) if segment else request_for(assistant)
        request.began = time.perf_counter()
        check_version()
        settings = _configs(self, args, kwargs)
        _check_rivals(args, kwargs, settings)
        ignored.stock_settings(kwargs)
        request.model, request.tokenizer = self, kwargs.get("tokenizer")
        inputs = (*args[:1], kwargs.get("inputs"), kwargs.get("input_ids"))
        request.source = next((value for value in inputs if value is not None), None)
        request.prompt_tokens = count_tokens(request.source, kwargs.get("inputs_embeds"), kwargs.get("attention_mask"))
        outer = _waiting.get()
        try:
            _waiting.set(request)
            result = stock(self, *args, **kwargs)
            if request.stats is None:
                skipped = 1 if self.config.is_encoder_decoder else length_of(request.source)
                request.note_plain(plain_stats(result, skipped, _other_method(kwargs, settings)))
            return result
        finally:
            _waiting.set(outer)
            request.report(request.completed(request.stats) if request.stats else _FAILED)

    return generate


def _wrap_segments(request_for: Callable[[object], Request], stock: Any) -> Any:
    """Whisper calls the stock `generate` for each piece of audio, and again for each fallback temperature."""

    @functools.wraps(stock)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Only its first two positional arguments are those of the stock `generate`.
        with _chosen(request_for, self, args[:2], kwargs) as assistant:
            if assistant is None:
                return stock(self, *args, **kwargs)
            request = request_for(assistant)
            parts: list[Stats] = []
            try:
                return stock(self, *args, **kwargs, **{_SEGMENT: dataclasses.replace(request, report=parts.append)})
            finally:
                request.report(total(parts) if parts else _FAILED)

    return generate


@contextlib.contextmanager
def _chosen(
    request_for: Callable[[object], Request], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[object]:
    """Yield the call's assistant or None, and remove the keyword. Nested calls do not get the model's default."""
    given, assistant = "assistant" in kwargs, kwargs.pop("assistant", None)
    if (default := _default(model)) is None:
        yield assistant
        return
    running, settings = (*_running.get(), model), _configs(model, args, kwargs)
    # transformers calls its own draft models for a few tokens at a time, and marks those calls `is_assistant`.
    if not given and not _setting("is_assistant", kwargs, settings):
        if rival := _rival(args, kwargs, settings):
            request_for(default).report(Stats(reason=f"this call asked for transformers' own drafting, with {rival}="))
        elif kwargs.get("custom_generate") is not None:  # It may call `generate`, which then drafts.
            request_for(default).report(Stats(reason=_other_method(kwargs, settings)))
            running = running[:-1]
        else:
            assistant = default
            others = [value for value in _in_configs(model, args, kwargs) if value is not default]
            ignored.misplaced(request_for, others, ignored.IN_CONFIG)
    outer = _running.get()
    try:
        _running.set(running)
        yield assistant
    finally:
        _running.set(outer)


def _default(model: Any) -> object:
    return ENABLED.get(model) if ENABLED and not any(model is outer for outer in _running.get()) else None


def _wrap_batch(request_for: Callable[[object], Request], stock: Any) -> Any:
    @functools.wraps(stock)
    def generate_batch(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_default, assistant = "assistant" not in kwargs, kwargs.pop("assistant", _default(self))
        others = [value for value in _in_configs(self, args, kwargs) if value is not assistant]
        ignored.misplaced(request_for, others, ignored.IN_CONFIG)
        if assistant is None:
            return stock(self, *args, **kwargs)
        request = request_for(assistant)
        check_version()
        with IMPORTING, uninterrupted():
            from anpd.batching import generate_batch as ours

        call = ours.Call.of(args, kwargs)
        if not (cause := is_default and ours.why_not_alike(self, call)):
            return ours.generate_batch(request, self, call, is_default)
        ignored.misplaced(request_for, [assistant], ignored.IN_BATCH.format(cause))
        return stock(self, *args, **kwargs)

    return generate_batch


def _wrap_validation(request_for: Callable[[object], Request], stock: Any) -> Any:
    """A few models replace `generate` altogether, and would take `assistant=` for a typing mistake."""

    @functools.wraps(stock)
    def _validate_model_kwargs(self: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if (assistant := model_kwargs.pop("assistant", _default(self))) is not None:
            request_for(assistant).report(Stats(reason=f"{type(self).__name__} has a generate of its own"))
        return stock(self, model_kwargs, *args, **kwargs)

    return _validate_model_kwargs


def _take_request(model: Any) -> Request | None:
    """The request that waits for this model's decoding method, which only one method gets."""
    request = None if torch.compiler.is_compiling() else _waiting.get()
    if request is None or request.model is not model:
        return None
    _waiting.set(None)
    return request


def _wrap_sample(_: object, stock: Any) -> Any:
    @functools.wraps(stock)
    def _sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (request := _take_request(self)) is None:
            return stock(self, *args, **kwargs)
        return _load_sample()(request, functools.partial(stock, self), args, kwargs)

    return _sample


def _wrap_beam_search(_: object, stock: Any) -> Any:
    @functools.wraps(stock)
    def _beam_search(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (request := _take_request(self)) is None:
            return stock(self, *args, **kwargs)
        with IMPORTING, uninterrupted():
            from anpd.decode import beams

        return beams.search(request, stock, args, kwargs)

    return _beam_search


def _other_method(kwargs: dict[str, Any], settings: list[Any]) -> str:
    if kwargs.get("custom_generate") is not None:
        return "custom_generate replaces the decoding loop; leave it out, or pass assistant= to a generate within it"
    if (_setting("num_beams", kwargs, settings) or 1) > 1:
        return "beam search cannot be drafted for; pass num_beams=1"
    if kwargs.get("cache_implementation") == "paged":
        return "the paged cache has a decoding loop of its own; leave out cache_implementation"
    if _setting("use_mtp", kwargs, settings):
        return "use_mtp=True drafts in transformers' own loop instead; pass use_mtp=False, or leave out assistant="
    return "this call used a decoding method other than greedy search and sampling"


def _configs(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The call's generation config and the model's, either of which may be None."""
    return [args[1] if len(args) > 1 else kwargs.get("generation_config"), getattr(model, "generation_config", None)]


def _in_configs(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[object]:
    return [getattr(config, "assistant", None) for config in _configs(model, args, kwargs)]


def _setting(name: str, kwargs: dict[str, Any], settings: list[Any]) -> Any:
    if name in kwargs:
        return kwargs[name]
    return next((value for config in settings if (value := getattr(config, name, None)) is not None), None)


def _rival(args: tuple[Any, ...], kwargs: dict[str, Any], settings: list[Any]) -> str | None:
    if len(args) > _ASSISTANT_MODEL_INDEX:
        kwargs = {**kwargs, "assistant_model": args[_ASSISTANT_MODEL_INDEX]}
    return next((name for name in _RIVALS if _setting(name, kwargs, settings) is not None), None)


def _check_rivals(args: tuple[Any, ...], kwargs: dict[str, Any], settings: list[Any]) -> None:
    if name := _rival(args, kwargs, settings):
        raise ValueError(
            f"`assistant=` and `{name}=` are two ways to draft tokens, and a call can use one. "
            f"Leave one out; `{name}=None` overrides a generation config."
        )


def _unsupported(cause: str) -> RuntimeError:
    return RuntimeError(
        f"anpd cannot work with transformers {transformers.__version__}: {cause}. "
        f"Upgrade anpd, install '{_SUPPORTED}' (5.27.1 is tested), or leave out `assistant=`."
    )


def check_version() -> None:
    major, minor = (int(part) for part in transformers.__version__.split(".")[:2])
    if major != 5 or minor < 17:
        raise _unsupported("that version is outside the supported range")
    if missing := [name for name in _NEEDED if not hasattr(transformers.GenerationMixin, name)]:
        raise _unsupported(f"it has no GenerationMixin.{missing[0]}")
    _load_sample()


def _load_sample() -> Callable[..., Any]:
    """The loop is imported late, so that a name missing from transformers fails only calls with an assistant."""
    try:
        with IMPORTING, uninterrupted():
            from anpd.decode.sample import sample
    except (ImportError, AttributeError) as error:
        raise _unsupported(str(error)) from error
    return sample
