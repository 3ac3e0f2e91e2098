"""Read a call's prompts in chunks, and keep each chunk in the prompt cache as soon as it is read."""

import copy
from collections.abc import Callable, Collection, Generator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anpd.model.prefill import layers
from anpd.model.prefill.layers import PromptLayers
from anpd.model.prefill.prefix_tree import Run, between, common_length
from anpd.model.prefill.prompt import Prompt
from anpd.model.prefill.prompt_cache import Entries

ForwardFor = Callable[[int], Callable[..., Any]]  # This gives the forward for a pass over that many columns.
Progress = Callable[[int, int], None]  # This is told how many of how many columns have been read.
_Result = TypeVar("_Result")
Chunks = Generator[int, None, _Result]  # Between two chunks this yields how many columns are left.

_TURN = 64  # A template's generation prompt follows an end token within this many tokens of the prompt's end.
_TAIL = 32  # With no such end token, the generation prompt is taken to be at most this long.
_WORTH_A_CHECKPOINT = 8  # A checkpoint costs a pass, so it must save the next caller at least this many tokens.


def read_all(chunks: Chunks[_Result]) -> _Result:
    while True:
        try:
            next(chunks)
        except StopIteration as end:
            return end.value


class Pace(NamedTuple):
    # The columns in a chunk double from `least` to `most`. Few passes are faster, and Ctrl-C loses about half at worst.
    least: int
    most: int
    overhead: int  # One more pass costs as much as this many more tokens in a pass.

    def cuts(self, start: int, end: int) -> list[int]:
        """The columns between chunks. A small rest joins the last chunk, if that stays within `most`."""
        cuts, size = [start], self.least
        while end - cuts[-1] > min(size + size // 4, self.most):
            cuts.append(cuts[-1] + size)
            size = min(2 * size, self.most)
        return cuts[1:]


class _Known(NamedTuple):
    """What the prompt cache holds of one row."""

    runs: list[Run]
    points: NDArray[np.int64]  # the lengths from which reading can go on, in order, beginning with 0

    @property
    def length(self) -> int:
        return self.runs[-1].end if self.runs else 0

    def point_up_to(self, length: Any) -> Any:
        return self.points[np.searchsorted(self.points, length, side="right") - 1]


class Reader:
    """`model` prepares the inputs of each pass. With no `entries`, nothing is found or kept."""

    def __init__(
        self, model: Any, forward_for: ForwardFor, entries: Entries | None, pace: Pace,
        end_tokens: Collection[int] = (), progress: Progress = lambda read, total: None,
    ) -> None:  # fmt: skip
        self._model, self._forward_for, self._entries, self._pace = model, forward_for, entries, pace
        self._end_tokens, self._progress = list(end_tokens), progress
        self.tokens = 0  # how many tokens the model has read, without padding

    def read(self, prompt: Prompt, cache: Any, wanted: int) -> Chunks[tuple[Any, Tensor]]:
        """Fill the empty `cache`. Return the last pass's outputs, and the logits of up to `wanted` last columns."""
        self._empty, self._reach = copy.deepcopy(cache), layers.reach_of(cache)
        self._is_recurrent, rows = layers.is_recurrent(cache), range(len(prompt.ids))
        common = self._known(prompt, (yield from self._read_common_prefix(prompt)))
        known = [max(self._find(prompt, row), common, key=lambda own: own.points[-1]) for row in rows]
        start = self._best_start(prompt, known)
        stand_ins = PromptLayers(cache, prompt.pads, prompt.length, start)
        for row, pad in enumerate(prompt.pads):
            if start > pad:
                stand_ins.fill(row, (yield from self._read_row(prompt, row, known[row], start - pad)))
        # The next prompt may be the same, or the next turn, or another question after the same document.
        marks = {prompt.length - 1, self._turn_end(prompt), prompt.length - self._pace.least}
        marks.update(self._parting(known[0], prompt.pads[0], start))
        result = yield from self._read(prompt, cache, start, prompt.length, marks, wanted)
        stand_ins.close()
        return result

    def _find(self, prompt: Prompt, row: int) -> _Known:
        """A row's last token is always read, since the pass must give its logits."""
        return self._known(prompt, self._entries.find(prompt.labels[row][:-1], self._reach) if self._entries else [])

    def _known(self, prompt: Prompt, runs: list[Run]) -> _Known:
        dropped = np.repeat([run.window is None for run in runs], np.array([run.end - run.start for run in runs], int))
        before, points = np.cumsum(np.append(0, dropped)), np.arange(len(dropped) + 1)
        usable = (points >= prompt.floor) & (before == before[np.maximum(points - self._reach, 0)])
        if self._is_recurrent:
            usable &= np.isin(points, [run.end for run in runs if run.state])
        return _Known(runs, points[usable | (points == 0)])

    def _read_common_prefix(self, prompt: Prompt) -> Chunks[list[Run]]:
        """What all rows begin with, read as one row. The result is empty if that would not repay a pass."""
        if not self._entries or len(prompt.ids) == 1:
            return []
        length = min(common_length(prompt.labels[0], labels[:-1]) for labels in prompt.labels)
        known = self._find(prompt, 0)
        saved = (length - known.point_up_to(length)) * (len(prompt.ids) - 1)
        return (yield from self._read_row(prompt, 0, known, length)) if saved > self._pace.overhead else []

    def _best_start(self, prompt: Prompt, known: list[_Known]) -> int:
        """The column from which to read all rows together. A row that is not known that far first catches up alone."""
        ends = [pad + own.points[-1] for pad, own in zip(prompt.pads, known)]
        if ends == prompt.pads:
            return 0
        least = max(min(prompt.pads) + 1, self._past_padding(prompt))
        columns = np.unique([0, *(max(end, least) for end in ends)])
        costs = (prompt.length - columns) * len(known)
        for pad, own in zip(prompt.pads, known):
            behind = (lengths := np.maximum(columns - pad, 0)) - own.point_up_to(lengths)
            costs += behind + self._pace.overhead * (behind > 0)
        return int(columns[costs.argmin()])

    def _past_padding(self, prompt: Prompt) -> int:
        """The first column at which a later pass may begin. A recurrent layer may not mask padding in such a pass."""
        return max(prompt.pads) if self._is_recurrent else 0

    def _read_row(self, prompt: Prompt, row: int, known: _Known, length: int) -> Chunks[list[Run]]:
        """The first `length` tokens of a row. What the prompt cache lacks of them is read as a batch of one."""
        if (start := int(known.point_up_to(length))) == length:
            return between(known.runs, 0, length)
        cache = copy.deepcopy(self._empty)
        stand_ins = PromptLayers(cache, [0], length, start)
        if start:
            stand_ins.fill(0, between(known.runs, 0, start))
        yield from self._read(prompt.row(row), cache, start, length, {length, *self._parting(known, 0, start)}, 1)
        return layers.runs_of(cache, 0, 0, length, 1)

    def _turn_end(self, prompt: Prompt) -> int:
        """The column before the template's generation prompt, where the next turn's prompt may part from this one."""
        tail = prompt.labels[0][:-1, 0][-_TURN:]
        ends = np.flatnonzero(np.isin(tail, self._end_tokens))
        return prompt.length - (len(tail) - int(ends[-1]) if len(ends) else _TAIL)

    def _parting(self, known: _Known, pad: int, start: int) -> list[int]:
        """The column at which a row parts from the known texts, if the next caller should find a checkpoint there."""
        return [pad + known.length] if pad + known.length >= start + _WORTH_A_CHECKPOINT else []

    def _read(
        self, prompt: Prompt, cache: Any, start: int, end: int, marks: set[int], wanted: int
    ) -> Chunks[tuple[Any, Tensor]]:
        """Read from column `start` to `end`. Recurrent layers get a checkpoint at each of the `marks`."""
        logits, at = [], start
        least = max(start + 1, prompt.floor, self._past_padding(prompt) + 1)
        for stop, lasting in self._stops(least, start, end, marks).items():
            if at > start:
                yield end - at
            self._progress(at - start, end - start)
            count = min(stop - at, stop - (end - wanted))
            inputs = prompt.inputs(self._model, cache, at, stop, max(count, 1))
            outputs = self._forward_for(stop - at)(**inputs, return_dict=True)
            logits += [outputs.logits[:, -count:]] if count > 0 else []
            for row, pad in enumerate(prompt.pads):
                self.tokens += max(0, stop - max(at, pad))
                if self._entries and self._entries.keeps and stop > pad:
                    runs = layers.runs_of(cache, row, pad, stop, len(prompt.ids), lasting)
                    self._entries.keep(prompt.labels[row], runs, self._reach)
            at = stop
        self._progress(end - start, end - start)
        return outputs, torch.cat(logits, dim=1) if len(logits) > 1 else logits[0]

    def _stops(self, least: int, start: int, end: int, marks: set[int]) -> dict[int, bool]:
        """The columns from `least` on at which passes end, in order, each with whether its checkpoint lasts."""
        stops = {end: False}
        # The checkpoints after the last, second last and fourth last chunk, and so on, are for a prompt that parts from
        # this one early. The others only serve after Ctrl-C.
        for number, cut in enumerate(reversed(self._pace.cuts(start, end)), start=1):
            stops[cut] = number.bit_count() == 1
        if self._is_recurrent and self._entries and self._entries.keeps:
            stops |= dict.fromkeys(marks, True)
        return {stop: stops[stop] for stop in sorted(stops) if least <= stop <= end}
