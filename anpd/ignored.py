"""Say so when a setting does nothing. A logged warning cannot raise, so such a program keeps running."""

import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any

from anpd.decode.request import Request
from anpd.decode.stats import Stats

IN_CONFIG = (
    "an assistant in a generation config is not used; call anpd.enable(model, assistant) once, "
    "or pass it to each call, as generate(assistant=...)"
)
IN_BATCH = "generate_batch has a decoding loop of its own; call generate(assistant=...) on a padded batch"

_USE_DRAFT_TOKENS = "give the assistant draft_tokens= instead"
# Settings of transformers' own assisted loop, and what takes their place.
_STOCK_SETTINGS = {
    "num_assistant_tokens": _USE_DRAFT_TOKENS,
    "num_assistant_tokens_schedule": _USE_DRAFT_TOKENS,
    "assistant_confidence_threshold": _USE_DRAFT_TOKENS,
    "assistant_tokenizer": "give both tokenizers to DraftModelAssistant instead",
    "assistant_ensemble_weight": "leave it out",
    "assistant_lookbehind": "leave it out",
    "target_lookbehind": "leave it out",
    "max_matching_ngram_size": "leave it out",
    "speculation_type": "leave it out",
}


def misplaced(request_for: Callable[[object], Request], values: Iterable[object], reason: str) -> None:
    """Warn of each value that is an assistant, and put `reason` in its stats."""
    for value in values:
        if value is not None:
            try:
                request = request_for(value)
            except (TypeError, ValueError):  # A config may use the name for something else.
                continue
            request.report(Stats(reason=reason))
            warn_once(reason)


def stock_settings(kwargs: dict[str, Any]) -> None:
    """Only keywords count, because a checkpoint's generation config may hold these through no wish of the user."""
    for name, cure in _STOCK_SETTINGS.items():
        if kwargs.get(name) is not None:
            warn_once(f"{name}= does nothing with assistant=; {cure}")


@functools.cache
def warn_once(message: str) -> None:
    logging.getLogger("anpd").warning("anpd: %s.", message)
