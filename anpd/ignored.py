"""Warn when a setting has no effect."""

from collections.abc import Callable, Iterable
from typing import Any

from anpd.decode.request import Request
from anpd.decode.stats import Stats
from anpd.warn import warn_once

IN_CONFIG = (
    "an assistant in a generation config is not used; call anpd.enable(model, assistant) once, "
    "or pass it to each call, as generate(assistant=...)"
)
IN_BATCH = "generate_batch runs transformers' own loop, as {}; pass assistant= to run it on anpd's"

# Settings of transformers' own assisted decoding, each with the advice that its warning gives.
_STOCK_SIZES = "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"
_STOCK_SETTINGS = {
    **dict.fromkeys(_STOCK_SIZES, "give the assistant draft_tokens= instead"),
    "assistant_tokenizer": "give both tokenizers to DraftModelAssistant instead",
    **dict.fromkeys(("assistant_ensemble_weight", "assistant_lookbehind", "target_lookbehind"), "leave it out"),
    **dict.fromkeys(("max_matching_ngram_size", "speculation_type"), "leave it out"),
}


def misplaced(request_for: Callable[[object], Request], values: Iterable[object], reason: str) -> None:
    """For each of `values` that is an assistant, log `reason` and record it in that assistant's stats."""
    for value in values:
        if value is not None:
            try:
                request = request_for(value)
            except (TypeError, ValueError):  # A config may use the name "assistant" for something else.
                continue
            request.report(Stats(reason=reason))
            warn_once(reason)


def stock_settings(kwargs: dict[str, Any]) -> None:
    """Warn of keywords that only transformers' own assisted decoding reads.

    The generation config is not checked, since a checkpoint may come with these settings without the user's knowledge.
    """
    for name, cure in _STOCK_SETTINGS.items():
        if kwargs.get(name) is not None:
            warn_once(f"{name}= does nothing with assistant=; {cure}")
