"""One pass: draft, choose a width, run the model, and fetch its top guesses."""

import time
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anpd.decode import sizer as sizing
from anpd.decode.costs import Costs
from anpd.decode.drafting import Drafting
from anpd.decode.request import Request
from anpd.decode.sequence import Row, Seen
from anpd.draft import DraftTree
from anpd.kernels import linear, rowwise
from anpd.model.call import Session, Stretch

_costs: weakref.WeakKeyDictionary[Any, dict[Hashable, dict[int, Costs]]] = weakref.WeakKeyDictionary()


def look(session: Session, logits: Tensor, rows: Sequence[Row]) -> list[Seen]:
    """The likeliest ids after each node, led by the greedy pick, and their chances: one transfer to the host."""
    count = min(max(1, *(row.top_guesses for row in rows)), logits.shape[-1])
    temperature = rows[0].context.temperature or 1.0
    if found := rowwise.top(logits.contiguous(), count, temperature) if session.chooser.native else None:
        ids, chances = found[0].numpy(), found[1].numpy()
    else:
        best, shares = rowwise.top_reference(logits, count, temperature)
        packed = torch.stack((best.int(), shares.nan_to_num().view(torch.int32))).cpu().numpy()
        ids, chances = packed[0].astype(np.int64), packed[1].view(np.float32)
    hidden = session.hidden_states(logits.shape[1])
    return [Seen(ids[row], chances[row], None if hidden is None else hidden[row]) for row in range(len(rows))]


@dataclass(frozen=True, slots=True)
class Scored:
    trees: list[DraftTree]
    logits: Tensor  # [rows, width, vocabulary]
    seen: list[Seen]
    seconds: float | None  # None if the pass did work that later ones will not

    def best(self, row: int, node: int) -> int:
        return self.seen[row].ids.item(node, 0)


@dataclass
class Tally:
    passes: int = 0
    drafted: int = 0
    accepted: int = 0


class Stepper:
    """Runs the passes of one stretch."""

    def __init__(
        self, request: Request, session: Session, stretch: Stretch, rows: list[Row], tally: Tally, together: bool
    ) -> None:
        self.stretch, self.rows, self.tally, self._session = stretch, rows, tally, session
        self._branching = stretch.runner.mode == "tree" and not request.chains_only
        self._fixed = 0 if stretch.runner.mode == "plain" else request.draft_tokens
        self._sizer = _sizer(request.model, session, stretch, rows, together) if self._fixed is None else None
        self._drafting = Drafting(session, stretch, rows, self._sizer, self._branching)

    def run(self, depths: Sequence[int], known: dict[int, DraftTree], used: int, context: int) -> Scored:
        """Row r drafts at most depths[r] deep, or feeds known[r]. The longest row has `used` slots already."""
        stretch, slots = self.stretch, self.stretch.slots - used
        widest = max(1, min(self._sizer.ceiling(context) if self._sizer else 1 + (self._fixed or 0), slots))
        drafts = self._drafting.gather({r: d for r, d in enumerate(depths) if r not in known}, widest, slots)
        trees = [drafts.get(row) or known[row].first(min(widest, depth + 1)) for row, depth in enumerate(depths)]
        if self._sizer:
            # To cut a chain that was drawn would let its later tokens decide whether its earlier ones count.
            drawn = 1 + max((len(self.rows[row].proposals) for row in drafts), default=0)
            width = self._sizer.choose(list(drafts.values()) or trees, drawn, widest)
            trees = [tree.first(width) for tree in trees]
        else:
            width = widest if stretch.compiled else max(map(len, trees))
        self.tally.passes += 1
        began = time.perf_counter()
        logits = stretch.runner.run(trees, width)
        seen = look(self._session, logits, self.rows)
        seconds = time.perf_counter() - began if stretch.runner.steady else None
        self.tally.drafted += sum(len(trees[row]) - 1 for row in drafts)
        return Scored(trees, logits, seen, seconds)

    def learn(self, scored: Scored, outcomes: dict[int, tuple[list[int], list[int]]]) -> None:
        """Show each row's drafter its (path, tokens)."""
        for row, (path, tokens) in outcomes.items():
            self.rows[row].observe(tokens, scored.trees[row], path, scored.seen[row], self._branching)
        if self._sizer and outcomes:
            accepted = sum(len(path) - 1 for path, _ in outcomes.values()) / len(outcomes)
            self._sizer.record(scored.logits.shape[1], scored.seconds, accepted)


def _sizer(model: Any, session: Session, stretch: Stretch, rows: list[Row], together: bool) -> sizing.Sizer:
    widths: Sequence[int] = sizing.COMPILED_WIDTHS if stretch.compiled else sizing.WIDTHS
    # By the clock, ranks would disagree and hang, and a seed would not give the same sampled drafts twice.
    ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    if ranks or any(row.costly and row.costly.samples for row in rows):
        return sizing.Sizer(widths, None, together=together)
    knee = None
    if session.chooser.on_lanes and not stretch.compiled:  # Lanes cost the same whether they are used or not.
        widths = [width for width in widths if width * len(rows) % linear.TOKENS == 0]
        widths = sorted({*widths, 1}) if len(rows) > 2 else widths
        knee = linear.KNEE / len(rows)
    machine = model.device, model.dtype, torch.get_num_threads(), tuple(widths), session.chooser.setting
    table = _costs.setdefault(model, {}).setdefault((machine, len(rows), stretch.runner.mode, stretch.compiled), {})
    return sizing.Sizer(widths, table, stretch.compiled, knee, together)
