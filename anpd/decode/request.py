"""One `generate` call that was given an assistant."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from anpd.decode.stats import Stats
from anpd.draft import Drafter


@dataclass
class Request:
    make_drafter: Callable[[], Drafter]
    draft_tokens: int | None  # With None, the sizer chooses.
    chains_only: bool
    trust_hooks: bool
    report: Callable[[Stats], None]
    # The hook fills in the rest.
    model: Any = None
    tokenizer: Any = None
    source: Any = None  # what the caller gave as the model's main input
    stats: Stats | None = None
