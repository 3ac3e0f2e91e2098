"""What takes the place of `GenerationMixin._sample` in a call with an assistant."""

from collections.abc import Callable
from typing import Any

from anpd.decode import arguments, fallback, loop
from anpd.decode.request import Request
from anpd.decode.stats import length_of, plain_stats
from anpd.model import compat, modes
from anpd.model.cache.checkpoint import Checkpoint
from anpd.model.ranks import Ranks
from anpd.model.users_code import inspect_model


def sample(request: Request, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run our loop if that is safe, and otherwise `stock`, which is transformers' own."""
    model, cache = request.model, compat.cache_in(kwargs)
    if not (reason := fallback.why_plain(model, args, kwargs)):
        ranks, findings, ours = Ranks(model), inspect_model(model, cache), arguments.with_python_numbers(kwargs)
        request.draft_tokens, request.chains_only = ranks.first((request.draft_tokens, request.chains_only))
        reason = fallback.why_untrusted(request, findings, ranks) or fallback.why_cache_is_used(request, ours, ranks)
        if not (reason := reason or fallback.why_too_short(request, findings, args[0], ours["generation_config"])):
            ours.pop("synced_gpus", None)
            with modes.restored():
                return loop.decode(request, findings, ranks, *args, **ours)

    checkpoint = Checkpoint(cache) if cache is not None and compat.is_users(cache) else None
    try:
        result = stock(*args, **kwargs)
    except KeyboardInterrupt:
        if checkpoint:  # In mid-pass, only some layers have taken the new tokens.
            checkpoint.restore()
        raise
    request.stats = plain_stats(result, length_of(args[0] if args else None), reason)
    return result
