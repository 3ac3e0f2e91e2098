"""Gather the rows' drafts for one pass, let drafters that cost time work while it pays, and choose the width."""

import contextlib
import time
from typing import NamedTuple

import numpy as np
import torch

from anpd.decode import sizer
from anpd.decode.accept import admit
from anpd.decode.lookahead import Lookahead
from anpd.decode.request import Request
from anpd.decode.sampler import Sampler
from anpd.decode.scores import Score, Scores
from anpd.decode.sequence import Sequence
from anpd.decode.sizer import Sizer
from anpd.decode.step import Outcome, Wanted
from anpd.draft import DraftTree
from anpd.kernels.selection import KernelsKey
from anpd.model.ranks import Ranks, is_distributed
from anpd.model.verify.call import ModelCall
from anpd.model.verify.choice import Segment


class RowDrafting:
    """The `Drafting` of the model's own passes, in which each row has a drafter."""

    def __init__(
        self, request: Request, call: ModelCall, segment: Segment, sampler: Sampler, sequences: list[Sequence],
        score: Score, ranks: Ranks, together: bool,
    ) -> None:  # fmt: skip
        """`together` says that a drafted token counts only if every row's is right."""
        self._call, self._segment, self._sampler, self._sequences = call, segment, sampler, sequences
        self._score, self._backend, mode = score, segment.verifier.backend, segment.verifier.mode
        self._ranks, self._branching = ranks, mode == "tree" and not request.chains_only
        self._draft_tokens = 0 if mode == "plain" else request.draft_tokens  # With None, the sizer chooses.
        self._sizer = self._new_sizer(request, together) if self._draft_tokens is None else None
        self._suspects: set[int] = set()  # Tokens from a pass that gave NaN are not drafted until they are emitted.
        self.drafted = 0  # nodes so far, without the roots

    def draft(self, wanted: Wanted) -> tuple[list[DraftTree], int]:
        slots, rows = self._backend.work.slots - wanted.used, len(self._sequences)
        most = min(slots, self._backend.work.widest)
        widest = self._sizer.ceiling(wanted.context) if self._sizer else 1 + (self._draft_tokens or 0)
        widest = max(1, min(widest, most))
        drafts = {row: self._draft(row, depth, widest) for row, depth in wanted.depths.items()}
        if costly := {row: depth for row, depth in wanted.depths.items() if self._sequences[row].costly}:
            widest = min(sizer.WIDEST_WITH_STEPS, most) if self._sizer and widest < sizer.WIDEST_WITH_STEPS else widest
            self._take_steps(drafts, costly, wanted.ahead, widest, slots)
        trees = [drafts.get(row) or wanted.known[row].first(widest) for row in range(rows)]
        if self._sizer:
            # A sampled chain is never cut. Its later tokens would then decide whether its earlier ones count.
            sampled = 1 + max((len(self._sequences[row].proposals) for row in drafts), default=0)
            width = self._sizer.choose(list(drafts.values()) or trees, sampled, widest)
            trees = [tree.first(width) for tree in trees]
        elif self._backend.static_widths:
            width = widest
        else:
            width = min(self._backend.rounded(max(map(len, trees)), rows), widest)
        trees, width = self._ranks.first((trees, width))  # Drafts can differ between ranks, as their memories can.
        self.drafted += sum(len(trees[row]) - 1 for row in drafts)
        return trees, width

    @property
    def is_sized(self) -> bool:
        """Whether the widths follow the costs, and not a number that the user gave."""
        return self._sizer is not None

    def offer(self, wanted: Wanted, widest: int) -> DraftTree:
        """The one row's draft for a pass that other calls share. A costly drafter takes no steps for it."""
        work = self._backend.work
        return self._draft(0, wanted.depths[0], max(1, min(widest, work.widest, work.slots - wanted.used)))

    def observe(self, row: int, tree: DraftTree, scores: Scores, path: list[int], tokens: list[int]) -> None:
        self._sequences[row].observe(tokens, tree, path, scores.rows[row], scores.logits[row], self._branching)

    def learn(self, outcome: Outcome) -> None:
        wanted, trees, width, scores, seconds, paths, tokens, discarded = outcome
        if discarded or self._suspects:
            self._suspects.update(token for tree in discarded or () for token in tree.tokens[1:].tolist())
            self._suspects.difference_update(*tokens)
        for row in wanted.depths:
            self.observe(row, trees[row], scores, paths[row], tokens[row])
        if self._sizer and wanted.depths:
            accepted = sum(len(paths[row]) - 1 for row in wanted.depths) / len(wanted.depths)
            # A pass that also captured or compiled says nothing about what its width costs.
            self._sizer.record(width, seconds if scores.report.steady else None, accepted)

    def _draft(self, row: int, depth: int, widest: int) -> DraftTree:
        tree = self._sequences[row].draft(widest - 1 if depth else 0)
        if depth and widest > 1 and self._sampler.grammar.is_read:
            tree = self._sequences[row].steer(tree, self._sampler, row, widest - 1, depth, self._branching)
        if (last := self._segment.last_token) is not None:
            tree = tree.without(np.flatnonzero(tree.tokens[tree.parents] == last).tolist())
        return admit(tree, widest, depth, self._may_draft, self._branching)

    def _may_draft(self, token: int) -> bool:
        return self._call.may_draft(token) and token not in self._suspects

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
            # Keep only the sampled chains. The rows share one width, so extra nodes would let one row's random draws
            # change how many tokens another row can accept, which would bias that row's distribution.
            drafts |= {row: drafts[row].first(1 + len(drafter.proposals)) for row, drafter in drafters.items()}

    def _new_sizer(self, request: Request, together: bool) -> Sizer:
        model, rows, backend = request.model, len(self._sequences), self._backend
        widths, knee = backend.static_widths or sizer.WIDTHS, None
        # If they followed timings, a costly drafter's steps would differ by rank, and a seed's sampled drafts by run.
        if is_distributed() or any(sequence.costly and sequence.costly.samples for sequence in self._sequences):
            return Sizer(widths, None, together=together)
        if self._call.reads_all_weights and not backend.static_widths:  # Unused lanes cost as much as used ones.
            costs = self._call.kernels.costs
            widths, knee = sizer.widths_for(rows, costs.free, costs.fewest), costs.knee / rows
        machine = model.device, model.dtype, torch.get_num_threads(), self._call.kernels.key
        key = _CostsKey(*machine, tuple(widths), rows, self._segment.verifier.mode, backend.name)
        first, table = self._sequences[0], self._call.runner.costs.setdefault(key, {})
        calibrates = not (first.costly and first.costly.calibrated)
        return Sizer(widths, table, bool(backend.static_widths), knee, together, calibrates, first.context.temperature)


class _CostsKey(NamedTuple):
    """Calls with an equal key share what they learn about the cost of a pass."""

    device: torch.device
    dtype: torch.dtype
    threads: int
    kernels: KernelsKey
    widths: tuple[int, ...]
    rows: int
    mode: str
    backend: str
