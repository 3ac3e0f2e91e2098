"""The two `Pacing`s of the model's own passes: all rows advance in step, or each runs ahead at its own pace."""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from anpd.decode.accept import walk
from anpd.decode.sampler import Sampler
from anpd.decode.scores import Scores
from anpd.decode.sequence import Sequence
from anpd.decode.sizer import WIDTHS
from anpd.decode.step import Wanted
from anpd.draft import DraftTree
from anpd.model.verify.verifier import Passes


class InStep:
    """Follows the sampler's picks down all rows' trees at once. A call with one row always uses this."""

    overruled = False

    def __init__(self, sampler: Sampler, sequences: list[Sequence], tokens: int) -> None:
        """The segment ends after `tokens`."""
        self._sampler, self._sequences, self._tokens = sampler, sequences, tokens
        self._start, self._rows = len(sampler.columns), range(len(sequences))
        self.accepted = 0  # drafted tokens that were emitted

    @property
    def emitted(self) -> int:
        return len(self._sampler.columns) - self._start

    @property
    def length(self) -> int:
        """The length of the text."""
        return self._sampler.length

    @property
    def done(self) -> bool:
        return self._sampler.done or self.emitted >= self._tokens or self.overruled or self._sampler.model_changed

    def wanted(self) -> Wanted:
        sampler, depth = self._sampler, self._tokens - self.emitted - 1
        known = {row: self._padding(sampler.columns[-1][row], depth) for row in self._rows if sampler.is_padding(row)}
        drafted = {row: depth for row in self._rows if row not in known}
        self._wanted = Wanted(drafted, known, [[] for _ in self._rows], self.emitted, sampler.length)
        return self._wanted

    def accept(self, trees: list[DraftTree], scores: Scores, paths: list[list[int]]) -> list[list[int]]:
        sampler, drafted, tokens = self._sampler, self._wanted.depths, [list[int]() for _ in self._rows]

        def pick(nodes: list[int]) -> list[int] | None:
            if nodes[0]:
                self.accepted += sum(not sampler.is_padding(row) for row in drafted)
            if sampler.needs_logits:
                drawn = [
                    self._sequences[row].proposal_after(tokens[row]) if row in drafted else None for row in self._rows
                ]
                picks = sampler.pick(torch.stack([scores.logits[row][nodes[row]] for row in self._rows]), drawn)
            else:
                picks = [scores.best(row, nodes[row]) for row in self._rows]
            column = sampler.emit(picks, drafted=None not in map(DraftTree.child, trees, nodes, picks))
            for own, token in zip(tokens, column):
                own.append(token)
            return None if sampler.done or sampler.model_changed else column

        walk(trees, pick, paths)
        return tokens

    def settle(self, verifier: Passes) -> None:
        verifier.settle(self.emitted)

    def _padding(self, root: int, count: int) -> DraftTree:
        """The draft of a row that has ended, which is certain to go on with pad tokens."""
        return DraftTree.chain(root, [self._sampler.pad or 0] * min(count, WIDTHS[-1]), 1)


class _Foreseen(NamedTuple):
    token: int
    logits: Tensor | None
    was_drafted: bool


class RunAhead(InStep):
    """Each row of a batch queues up to `lead` picks that it foresees. A column is emitted when all have one.

    If a processor makes the sampler pick another token than was foreseen, or changes the model, the segment ends as
    `overruled`. Unless `pads_matter`, a row that has ended is fed no more padding.
    """

    def __init__(self, sampler: Sampler, sequences: list[Sequence], tokens: int, lead: int, pads_matter: bool) -> None:
        super().__init__(sampler, sequences, tokens)
        self._lead, self._pads_matter = lead, pads_matter
        self._queues = [deque[_Foreseen]() for _ in sequences]
        self._ended: dict[int, int] = {}  # For each row that ran past its end, this has the tokens that it keeps.

    def wanted(self) -> Wanted:
        sampler, most = self._sampler, min(self._tokens - self.emitted, self._lead)
        self._room = {row: room for row in self._needed() if (room := most - len(self._queues[row])) > 0}
        drafted = {row: room - 1 for row, room in self._room.items() if not sampler.is_padding(row)}
        roots = [queue[-1].token if queue else last for queue, last in zip(self._queues, sampler.columns[-1])]
        known = {row: self._padding(roots[row], self._room.get(row, 1) - 1) for row in self._rows if row not in drafted}
        ahead = [[entry.token for entry in queue] for queue in self._queues]
        self._wanted = Wanted(drafted, known, ahead, self.emitted + max(map(len, ahead)), sampler.length)
        return self._wanted

    def accept(self, trees: list[DraftTree], scores: Scores, paths: list[list[int]]) -> list[list[int]]:
        tokens = [self._foresee(row, trees[row], scores, paths[row]) if row in self._room else [] for row in self._rows]
        while not self.done and all(self._queues[row] for row in self._needed()):
            self._emit_column()
        return tokens

    def settle(self, verifier: Passes) -> None:
        while self._ended:
            verifier.rewind(*self._ended.popitem())
        super().settle(verifier)

    def _needed(self) -> list[int]:
        return [row for row in self._rows if self._pads_matter or not self._sampler.is_padding(row)]

    def _foresee(self, row: int, tree: DraftTree, scores: Scores, path: list[int]) -> list[int]:
        sampler, queue, before = self._sampler, self._queues[row], len(self._queues[row])

        def pick(nodes: list[int]) -> list[int]:
            token, logits = scores.best(row, nodes[0]), None
            if sampler.needs_logits:
                logits = scores.logits[row][nodes[0]].clone()
                likely = sampler.foresee_pick(row, [entry.token for entry in queue], logits)
                token = token if likely is None else likely
            token = sampler.pad if sampler.pad is not None and sampler.is_padding(row) else token
            queue.append(_Foreseen(token, logits, nodes[0] > 0 and row in self._wanted.depths))
            return [token]

        walk([tree], pick, [path])
        return [entry.token for entry in queue][before:]

    def _emit_column(self) -> None:
        sampler = self._sampler
        entries = {row: self._queues[row].popleft() for row in self._needed()}
        live = [row for row in entries if not sampler.is_padding(row)]
        picks = [entries[row].token if row in entries else 0 for row in self._rows]
        logits = {row: entry.logits for row, entry in entries.items() if entry.logits is not None}
        if logits and not sampler.skip_pick():  # A row that is not needed has ended, and may have any logits.
            column = sampler.emit(
                sampler.pick(torch.stack([logits.get(row, logits[min(logits)]) for row in self._rows]))
            )
        else:
            column = sampler.emit(picks)
        self.accepted += sum(entry.was_drafted for entry in entries.values())
        self.overruled = sampler.model_changed or any(column[row] != picks[row] for row in entries)
        for row in filter(sampler.is_padding, live):
            self._queues[row].clear()
            self._ended[row] = self.emitted
