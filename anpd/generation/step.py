"""One pass: draft, choose a width, run the model, and fetch its top guesses."""

import time
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anpd.draft import DraftTree
from anpd.generation.request import Request
from anpd.generation.rows import Row
from anpd.kernels import linear, rowwise
from anpd.runtime.session import Session, Stretch
from anpd.verify import sizing
from anpd.verify.acceptance import admit
from anpd.verify.costs import Costs

_costs: weakref.WeakKeyDictionary[Any, dict[Hashable, dict[int, Costs]]] = weakref.WeakKeyDictionary()


def top_guesses(logits: Tensor, rows: Sequence[Row], native: bool) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """The likeliest ids after each node, led by the greedy pick, and their chances: one transfer to the host."""
    count = min(max(1, *(row.top_guesses for row in rows)), logits.shape[-1])
    temperature = rows[0].context.temperature or 1.0
    found = rowwise.top(logits.contiguous(), count, temperature) if native else None
    ids, chances = found or rowwise.top_reference(logits, count, temperature)
    if found:
        return ids.numpy(), chances.numpy()
    packed = torch.stack((ids.int(), chances.nan_to_num().view(torch.int32))).cpu().numpy()
    return packed[0].astype(np.int64), packed[1].view(np.float32)


@dataclass(frozen=True, slots=True)
class Scored:
    trees: list[DraftTree]
    logits: Tensor  # [rows, width, vocabulary]
    ids: NDArray[np.int64]  # [rows, width, guesses]
    chances: NDArray[np.float32]
    seconds: float | None  # None if the pass did work that later ones will not


class Stepper:
    """Runs the passes of one stretch."""

    def __init__(self, request: Request, session: Session, stretch: Stretch, rows: list[Row], together: bool) -> None:
        self._session, self._stretch, self._rows, self._together = session, stretch, rows, together
        self.branching = stretch.runner.mode == "tree" and not request.chains_only
        self._fixed = 0 if stretch.runner.mode == "plain" else request.draft_tokens
        self._sizer = _sizer(request.model, session, stretch, len(rows)) if self._fixed is None else None

    def run(self, depths: Sequence[int], known: dict[int, DraftTree], used: int, context: int) -> Scored:
        """Row r drafts at most depths[r] deep, or feeds known[r]. The longest row has `used` slots already."""
        widest = self._sizer.ceiling() if self._sizer else 1 + (self._fixed or 0)
        widest = max(1, min(widest, self._stretch.slots - used))
        trees, drafts = [], []
        for index, (row, depth) in enumerate(zip(self._rows, depths)):
            if index in known:
                trees.append(known[index].first(min(widest, depth + 1)))
            else:
                tree = row.draft(widest - 1 if depth else 0)
                if (last := self._stretch.last_token) is not None:
                    tree = tree.without(np.flatnonzero(tree.tokens[tree.parents] == last).tolist())
                trees.append(admit(tree, widest, depth, self._session.may_draft, self.branching))
                drafts.append(trees[-1])
        if self._sizer:
            width = self._sizer.choose(drafts or trees, self._together, context, widest)
            trees = [tree.first(width) for tree in trees]
        else:
            width = widest if self._stretch.compiled else max(map(len, trees))
        began = time.perf_counter()
        logits = self._stretch.runner.run(trees, width)
        ids, chances = top_guesses(logits, self._rows, self._session.chooser.native)
        seconds = time.perf_counter() - began if self._stretch.runner.steady else None
        return Scored(trees, logits, ids, chances, seconds)

    def learn(self, scored: Scored, outcomes: dict[int, tuple[list[int], list[int]]]) -> None:
        """Show each row's drafter its (path, tokens)."""
        for row, (path, tokens) in outcomes.items():
            guesses = scored.ids[row], scored.chances[row]
            self._rows[row].observe(tokens, scored.trees[row], path, *guesses, self.branching)
        if self._sizer and outcomes:
            accepted = sum(len(path) - 1 for path, _ in outcomes.values()) / len(outcomes)
            self._sizer.record(scored.logits.shape[1], scored.seconds, accepted)


def _sizer(model: Any, session: Session, stretch: Stretch, rows: int) -> sizing.Sizer:
    widths: Sequence[int] = sizing.COMPILED_WIDTHS if stretch.compiled else sizing.WIDTHS
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return sizing.Sizer(widths, None)  # Ranks that sized by their own clocks would disagree, and hang.
    knee = None
    if session.chooser.on_lanes and not stretch.compiled:  # Lanes cost the same whether they are used or not.
        widths = [width for width in widths if width == 1 or width * rows % linear.TOKENS == 0]
        knee = linear.KNEE / rows
    machine = model.device, model.dtype, torch.get_num_threads(), tuple(widths), session.chooser.setting
    table = _costs.setdefault(model, {}).setdefault((machine, rows, stretch.runner.mode, stretch.compiled), {})
    return sizing.Sizer(widths, table, warm_up=stretch.compiled, knee=knee)
