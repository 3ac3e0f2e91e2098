"""Gather the rows' drafts for one pass, let drafters that cost time work while it pays, and choose the width."""

import contextlib
import time
from collections.abc import Sequence as Many
from typing import NamedTuple

import numpy as np
import torch

from anpd.decode import sizer
from anpd.decode.accept import admit
from anpd.decode.lookahead import Lookahead
from anpd.decode.request import Request
from anpd.decode.sampler import Sampler
from anpd.decode.scores import Score
from anpd.decode.sequence import Sequence
from anpd.decode.sizer import Sizer
from anpd.draft import DraftTree
from anpd.kernels.tiles import TOKENS
from anpd.model.call import ModelCall, Segment
from anpd.model.verifiers import FIXED_WIDTHS


class Wanted(NamedTuple):
    """What the next pass needs."""

    drafted: dict[int, int]  # the rows that draft, and how deep they may
    known: dict[int, DraftTree]  # what the others feed
    ahead: list[list[int]]  # each row's tokens past the last column that was emitted
    used: int  # slots of the segment that the longest row has taken
    context: int  # the length of the text


class Drafting:
    def __init__(
        self, request: Request, call: ModelCall, segment: Segment, sampler: Sampler, sequences: list[Sequence],
        score: Score, together: bool,
    ) -> None:  # fmt: skip
        """`together` says that a drafted token counts only if every row's is right."""
        self._call, self._segment, self._sampler, self._sequences = call, segment, sampler, sequences
        self._score, verifier = score, segment.verifier
        self.branching = verifier.mode == "tree" and not request.chains_only
        self._fixed = 0 if verifier.mode == "plain" else request.draft_tokens
        self._fixed_shapes = verifier.fixed
        self._on_lanes = "linear" in call.kernels and call.reads_all_weights and not self._fixed_shapes
        self._sizer = self._new_sizer(request, together) if self._fixed is None else None

    def draft(self, wanted: Wanted) -> tuple[list[DraftTree], int]:
        """A tree for every row, and the width of the pass, which the smaller ones do not fill."""
        slots = self._segment.slots - wanted.used
        widest = max(1, min(self._sizer.ceiling(wanted.context) if self._sizer else 1 + (self._fixed or 0), slots))
        drafts = {row: self._draft(row, depth, widest) for row, depth in wanted.drafted.items()}
        if costly := [row for row in drafts if self._sequences[row].costly]:
            widest = min(sizer.WIDEST_WITH_STEPS, slots) if self._sizer and widest < sizer.WIDEST_WITH_STEPS else widest
            self._take_steps(drafts, {row: wanted.drafted[row] for row in costly}, wanted.ahead, widest, slots)
        trees = [drafts.get(row) or wanted.known[row].first(widest) for row in range(len(self._sequences))]
        if self._sizer:
            # To cut a chain that was drawn would let its later tokens decide whether its earlier ones count.
            drawn = 1 + max((len(self._sequences[row].proposals) for row in drafts), default=0)
            width = self._sizer.choose(list(drafts.values()) or trees, drawn, widest)
            return [tree.first(width) for tree in trees], width
        return trees, widest if self._fixed_shapes else min(
            self._segment.verifier.rounded(max(map(len, trees))), widest
        )

    def record(self, width: int, seconds: float | None, accepted: list[int]) -> None:
        if self._sizer and accepted:
            self._sizer.record(width, seconds, sum(accepted) / len(accepted))

    def _draft(self, row: int, depth: int, widest: int) -> DraftTree:
        tree = self._sequences[row].draft(widest - 1 if depth else 0)
        if depth and widest > 1 and self._sampler.grammar.is_read:
            tree = self._sequences[row].steer(tree, self._sampler, row, widest - 1, depth, self.branching)
        if (last := self._segment.last_token) is not None:
            tree = tree.without(np.flatnonzero(tree.tokens[tree.parents] == last).tolist())
        return admit(tree, widest, depth, self._call.may_draft, self.branching)

    def _take_steps(
        self, drafts: dict[int, DraftTree], depths: dict[int, int], ahead: list[list[int]], widest: int, slots: int
    ) -> None:
        drafters = {row: drafter for row in depths if (drafter := self._sequences[row].costly)}
        lookahead = Lookahead(self._call, self._segment.verifier, self._sampler, self._score, depths, ahead, slots)
        with contextlib.closing(lookahead):
            for _ in range(widest - 1):
                outlooks = {row: d.outlook(widest - 1)[: max(0, depths[row] - d.depth)] for row, d in drafters.items()}
                working = {row: drafter for row, drafter in drafters.items() if outlooks[row]}
                if not working:
                    break
                first = next(iter(working.values()))
                guess = first.step_cost * (1 if first.steps_together else len(working))
                if self._sizer and not self._sizer.wants_step([*drafts.values()], [*outlooks.values()], guess, widest):
                    break
                began = time.perf_counter()
                first.step_all(working, lookahead)
                drafts |= {row: self._draft(row, depths[row], widest) for row in working}
                if self._sizer:
                    self._sizer.record_step((time.perf_counter() - began) / guess if lookahead.steady else None, guess)
        if len(self._sequences) > 1 and any(drafter.proposals for drafter in drafters.values()):
            # How far a row gets must not hang on what another has drawn for later, as it would through the width.
            drafts |= {row: drafts[row].first(1 + len(drafter.proposals)) for row, drafter in drafters.items()}

    def _new_sizer(self, request: Request, together: bool) -> Sizer:
        model, rows = request.model, len(self._sequences)
        widths: Many[int] = FIXED_WIDTHS if self._fixed_shapes else sizer.WIDTHS
        # By the clock, ranks would disagree and hang, and a seed would not give the same sampled drafts twice.
        ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        if ranks or any(sequence.costly and sequence.costly.samples for sequence in self._sequences):
            return Sizer(widths, None, together=together)
        knee = None
        if self._on_lanes:  # Lanes cost the same whether they are used or not.
            widths = [width for width in widths if width * rows % TOKENS == 0 or (width == 1 and rows > 2)]
            knee = sizer.KNEE / rows
        machine = model.device, model.dtype, torch.get_num_threads(), self._call.kernels.key
        kind = (
            machine,
            tuple(widths),
            rows,
            self._segment.verifier.mode,
            self._fixed_shapes,
            self._segment.verifier.backend,
        )
        table, drafter = self._call.runner.costs.setdefault(kind, {}), self._sequences[0].costly
        return Sizer(
            widths,
            table,
            self._fixed_shapes,
            knee,
            together,
            not (drafter and drafter.calibrated),
            self._sequences[0].context.temperature,
        )
