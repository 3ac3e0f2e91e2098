"""What takes the place of `GenerationMixin._sample` in a call with an assistant."""

import functools
import itertools
import traceback
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList

from anpd.decode import arguments, fallback, loop
from anpd.decode.request import Request
from anpd.decode.stats import Stats, count_tokens, length_of, plain_stats
from anpd.decode.turn import Turns, run_alone
from anpd.model import compat
from anpd.model.cache.checkpoint import Checkpoint
from anpd.model.ranks import Ranks
from anpd.model.users_code import inspect_model

_STEPS_A_CHECKPOINT = 16  # A checkpoint copies any recurrent states, which is too slow for every step.
_PASSES = ("_call_impl", "forward")  # An error that came through a function of such a name came from within a pass.


def sample(request: Request, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run our loop if that is safe, and otherwise `stock`, which is transformers' own."""
    turns = begin(request, args, kwargs)
    return plainly(request, stock, args, kwargs, turns) if isinstance(turns, str) else run_alone(turns)


def begin(request: Request, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Turns | str:
    """Our loop for the arguments of `_sample`, or why it cannot be used."""
    model = request.model
    if model.config.is_encoder_decoder:
        request.prompt_tokens *= int(kwargs["generation_config"].num_return_sequences or 1)
    elif args:  # `generate` has now repeated the rows, and inferred any missing mask.
        request.prompt_tokens = count_tokens(args[0], kwargs.get("inputs_embeds"), kwargs.get("attention_mask"))
    if reason := fallback.why_plain(model, args, kwargs):
        return reason
    ranks, findings = Ranks(model), inspect_model(model, compat.cache_in(kwargs))
    request.draft_tokens, request.chains_only = ranks.first((request.draft_tokens, request.chains_only))
    ours = arguments.with_python_numbers(kwargs)
    reason = (
        fallback.why_untrusted(request, findings, ranks)
        or fallback.why_cache_is_used(request, ours, ranks)
        or fallback.why_too_short(request, findings, args[0], ours["generation_config"])
    )
    ours.pop("synced_gpus", None)
    return reason or loop.decode(request, findings, ranks, *args, **ours)


def plainly(
    request: Request, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], reason: str
) -> Any:
    """Run transformers' loop. If it stops within a pass, only some layers have taken the new tokens, so undo that."""
    request.note_plain(Stats(reason=reason))
    cache, keeper = compat.cache_in(kwargs), None
    if type(request.model)._sample is GenerationMixin._sample:
        keeper = _CheckpointKeeper(cache) if cache is not None and compat.is_users(cache) else None
        ours = filter(None, (keeper, functools.partial(_note_a_token, request)))
        kwargs = kwargs | {"logits_processor": LogitsProcessorList([*ours, *kwargs["logits_processor"]])}
    try:
        result = stock(*args, **kwargs)
    except BaseException as error:
        if keeper and any(frame.f_code.co_name in _PASSES for frame, _ in traceback.walk_tb(error.__traceback__)):
            keeper.checkpoint.restore()
        raise
    request.note_plain(plain_stats(result, length_of(args[0] if args else None), reason))
    return result


def _note_a_token(request: Request, ids: Tensor, scores: Tensor) -> Tensor:
    """A logits processor that changes no score."""
    request.note_a_token()
    return scores


class _CheckpointKeeper:
    """A logits processor that changes no score. It runs between passes, where it renews a checkpoint of the cache."""

    def __init__(self, cache: Any) -> None:
        self._cache, self._steps, self.checkpoint = cache, itertools.count(), Checkpoint(cache)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if next(self._steps) % _STEPS_A_CHECKPOINT == 0:
            self.checkpoint = Checkpoint(self._cache)
        return scores
