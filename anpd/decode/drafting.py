"""Gather the rows' drafts for one pass, letting costly drafters work for as long as it pays."""

import functools
import time

import numpy as np
from torch import Tensor

from anpd.decode.accept import admit
from anpd.decode.sequence import Row
from anpd.decode.sizer import Sizer
from anpd.draft import DraftTree
from anpd.model.call import Session, Stretch
from anpd.model.verifiers import StandIn


class Drafting:
    def __init__(
        self, session: Session, stretch: Stretch, rows: list[Row], sizer: Sizer | None, branching: bool
    ) -> None:
        self._session, self._stretch, self._rows = session, stretch, rows
        self._sizer, self._branching = sizer, branching

    def gather(self, depths: dict[int, int], widest: int, slots: int) -> dict[int, DraftTree]:
        """Row r drafts at most depths[r] deep. The pass has `slots` to spare, and takes `widest` at most."""
        drafts = {row: self._draft(row, depth, widest) for row, depth in depths.items()}
        costly = {row: drafter for row in depths if (drafter := self._rows[row].costly)}
        if not costly:
            return drafts
        for step in range(widest - 1):
            outlooks = {row: costly[row].outlook(widest - 1)[: max(0, depths[row] - step)] for row in costly}
            working = [row for row in costly if outlooks[row]]
            if not working:
                break
            guess = sum(costly[row].step_cost for row in working)
            if self._sizer and not self._sizer.wants_step([*drafts.values()], [*outlooks.values()], guess, widest):
                break
            began = time.perf_counter()
            for row in working:
                costly[row].step(functools.partial(self._peek, row, min(slots, depths[row] + 1)))
                drafts[row] = self._draft(row, depths[row], widest)
            if self._sizer:
                self._sizer.record_step((time.perf_counter() - began) / guess, guess)
        if len(self._rows) > 1 and any(drafter.proposals for drafter in costly.values()):
            # How far a row gets must not hang on what another has drawn for later, as it would through the width.
            return {row: drafts[row].first(1 + len(drafter.proposals)) for row, drafter in costly.items()}
        return drafts

    def _draft(self, row: int, depth: int, widest: int) -> DraftTree:
        tree = self._rows[row].draft(widest - 1 if depth else 0)
        if (last := self._stretch.last_token) is not None:
            tree = tree.without(np.flatnonzero(tree.tokens[tree.parents] == last).tolist())
        return admit(tree, widest, depth, self._session.may_draft, self._branching)

    def _peek(self, row: int, room: int, stand_in: StandIn, tokens: list[int]) -> Tensor | None:
        if len(tokens) > room or not all(map(self._session.may_draft, tokens)):
            return None
        trees = [DraftTree.chain(tokens[0], tokens[1:])] * len(self._rows)
        return self._stretch.runner.peek(stand_in, trees, len(tokens))[row]
