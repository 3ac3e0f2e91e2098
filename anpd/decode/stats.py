"""What a call did, and which call's stats a thread is shown."""

import itertools
import threading
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch


@dataclass(frozen=True)
class Stats:
    tokens: int = 0  # new tokens, summed over the rows; padding does not count
    passes: int = 0  # passes of the whole model, the prefill included
    drafted: int = 0  # tokens that a pass checked
    accepted: int = 0  # drafted tokens that were right
    mode: str = "plain"  # "tree", "chain" or "plain"
    reason: str | None = "the assistant has not been used yet"  # why the call used no better mode
    backend: str = field(default="eager", compare=False)  # of most passes: "replay", "cuda-graph", "compiled", "eager"
    slowed_by: tuple[str, ...] = field(default=(), compare=False)  # why they were not faster
    prompt_tokens: int = field(default=0, compare=False)  # summed over the rows; padding does not count
    cached_tokens: int = field(default=0, compare=False)  # those of them that the prompt cache saved reading
    prefill_seconds: float = field(default=0.0, compare=False)  # from the call's start to its first token
    decode_seconds: float = field(default=0.0, compare=False)  # from then to its end

    @property
    def tokens_per_pass(self) -> float:
        return self.tokens / self.passes if self.passes else 0.0

    @property
    def tokens_per_row_pass(self) -> float:
        """What a row gets from a pass that it takes part in. Without drafts that is 1, however many rows there are."""
        return self.tokens / max(self.tokens - self.accepted, 1)

    def __str__(self) -> str:
        is_batch = self.tokens - self.accepted > self.passes
        gain = f"{self.tokens_per_row_pass:.2f} a pass for a row" if is_batch else f"{self.tokens_per_pass:.2f} a pass"
        return (
            f"{self.tokens} tokens in {self.passes} passes ({gain}), "
            f"{self.accepted} of {self.drafted} drafted tokens accepted, {self.mode} mode"
            + (f": {self.reason}" if self.reason else "")
            + (f"; {self._timing()}" if self.passes else "")
            + (f"; slowed: {self.slowed_by[0]}" if self.slowed_by else "")
        )

    def _timing(self) -> str:
        prompt = f"{self.prompt_tokens} prompt tokens ({self.cached_tokens} cached)"
        if not self.prefill_seconds:  # A loop that is not ours may not show its first token.
            return f"{prompt}, {self.decode_seconds:.2f} s in all"
        return f"{prompt}, prefill {self.prefill_seconds:.2f} s, decoding {self.decode_seconds:.2f} s"


def total(parts: list[Stats]) -> Stats:
    """The stats of several calls as one. Numbers are summed, and the rest is from the call with the best mode."""
    best = max(parts, key=lambda part: (part.mode == "tree", part.mode == "chain", part.tokens))
    sums: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in _SUMMED}
    return replace(best, **sums)


_SUMMED = [each.name for each in fields(Stats) if each.type in (int, float)]


def length_of(ids: Any) -> int:
    return int(ids.shape[-1]) if isinstance(ids, torch.Tensor) and not ids.is_floating_point() else 0


def count_tokens(ids: Any, embeddings: Any, mask: Any) -> int:
    """The tokens in a call's prompts, without padding. Audio or an image as the main input counts for none."""
    given = ids if length_of(ids) else embeddings
    if not isinstance(given, torch.Tensor):
        return 0
    return int(mask.count_nonzero()) if isinstance(mask, torch.Tensor) else given.shape[:2].numel()


def plain_stats(result: Any, skipped: int, reason: str) -> Stats:
    """The stats of a call that transformers decoded. The first `skipped` tokens of its result are not new."""
    sequences = getattr(result, "sequences", result)
    steps = max(length_of(sequences) - skipped, 0)
    return Stats(tokens=steps and steps * len(sequences), passes=steps, reason=reason)


@dataclass(eq=False)
class _Report:
    stats: Stats
    number: int  # A later call has a higher number.
    thread: threading.Thread
    was_read: bool = False  # by its own thread


class Reports:
    """The stats of one assistant's calls on any number of threads.

    A thread is shown its own last call, or a later one by a thread that has ended, as one that streams an answer does.
    A worker among workers wants its own call, so only the main thread is shown stats that their own thread has read.
    """

    _numbers = itertools.count(1)

    def __init__(self, stats: Stats | None = None) -> None:
        self._latest, self._own = stats or Stats(), threading.local()
        self._by_thread: dict[threading.Thread, _Report] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Reports, (self._latest,)

    def add(self, stats: Stats) -> None:
        report = _Report(stats, next(self._numbers), threading.current_thread())
        self._latest, self._own.report, self._by_thread[report.thread] = stats, report, report
        for old in self._of_ended_threads()[:-1]:
            self._by_thread.pop(old.thread, None)

    def read(self) -> Stats:
        if (own := getattr(self._own, "report", None)) is None:
            return self._latest
        own.was_read, is_main = True, own.thread is threading.main_thread()
        return max([own, *(x for x in self._of_ended_threads() if is_main or not x.was_read)], key=_number).stats

    def _of_ended_threads(self) -> list[_Report]:
        """The latest comes last."""
        return sorted((x for x in self._by_thread.copy().values() if not x.thread.is_alive()), key=_number)


def _number(report: _Report) -> int:
    return report.number
