"""One `generate` call that was given an assistant."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import torch

from anpd.decode.stats import Stats
from anpd.draft import Drafter
from anpd.model.prefill.prompt_cache import UNUSED, PromptCache


@dataclasses.dataclass(frozen=True)
class Scheduled:
    """What differs for a call that a scheduler runs among others."""

    generator: torch.Generator  # Its tokens are drawn from this, so no other call's draws change them.
    row: int  # its place among `rows` prompts, for a drafter that has a prediction for each
    rows: int
    digests: dict[str, Any]  # The model does not change, so its checksum for the prompt cache is kept here.
    siblings: dict[Any, Any]  # as in `Context`


@dataclasses.dataclass
class Request:
    make_drafter: Callable[[], Drafter]
    draft_tokens: int | None  # With None, the sizer chooses.
    chains_only: bool
    trust_hooks: bool
    prompt_cache: PromptCache | None
    report: Callable[[Stats], None]
    # The hook fills in the rest.
    model: Any = None
    tokenizer: Any = None
    source: Any = None  # what the caller gave as the model's main input
    prompt_tokens: int = 0
    began: float = 0.0  # This and `first_token` are by `time.perf_counter`.
    first_token: float | None = None
    stats: Stats | None = None
    scheduled: Scheduled | None = None

    def note_a_token(self) -> None:
        self.first_token = self.first_token or time.perf_counter()

    def note_plain(self, stats: Stats, *slowed_by: str) -> None:
        """Record the stats of a call that runs transformers' own loop."""
        unused = (UNUSED.format("this call runs transformers' own loop"),) if self.prompt_cache else ()
        self.stats = dataclasses.replace(stats, slowed_by=(*unused, *slowed_by))

    def completed(self, stats: Stats) -> Stats:
        """`stats` with the prompt's length and the call's times, now that it ends."""
        first = self.first_token or self.began
        prefill, decode = first - self.began, time.perf_counter() - first
        return dataclasses.replace(
            stats, prompt_tokens=self.prompt_tokens, prefill_seconds=prefill, decode_seconds=decode
        )
