"""The decoding loop."""

import dataclasses
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anpd.draft import DraftTree
from anpd.generation.output import Output
from anpd.generation.request import Request
from anpd.generation.rows import Row, contexts
from anpd.generation.step import Scored, Stepper, top_guesses
from anpd.runtime import versions
from anpd.runtime.runners import TreeRunner
from anpd.runtime.session import TOO_SHORT, Session, Stretch
from anpd.verify import sizing
from anpd.verify.acceptance import walk
from anpd.verify.stats import Stats

_MODES = ("plain", "chain", "tree")
_PROMPT_GUESSES = 96  # positions at the prompt's end whose logits are worth computing for the drafter
_SPARE_LOGITS = 5 << 20  # numbers that we will hold for that, or for rows that are ahead
_BRIEF = 10  # So few tokens in a lesser mode, as at a limit, are not worth a reason once drafts have run.
_LEAD = 128  # columns that a row may be ahead


def decode(
    request: Request,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    streamer: Any = None,
    **kwargs: Any,
) -> Any:
    """What `GenerationMixin._sample` returns, in fewer passes."""
    output = Output(input_ids, logits_processor, stopping_criteria, generation_config, streamer)
    rows = [Row(request, context) for context in contexts(request, input_ids, generation_config, kwargs)]
    widest = sizing.WIDTHS[-1] if request.draft_tokens is None else request.draft_tokens + 1
    session = Session(request.model, generation_config, kwargs, widest)
    cache_is_seen = generation_config.return_dict_in_generate or versions.is_users(session.cache)
    loop = _Loop(request, session, output, rows, cache_is_seen)
    try:
        loop.prefill(ids_are_prompt=kwargs.get("inputs_embeds") is None)
        while not output.done:
            loop.stretch()
    finally:
        session.close()
        request.stats = loop.stats()
    for row in rows:
        row.finish()
    return output.finish(generation_config, request.model.config.is_encoder_decoder, session.cache)


class _Loop:
    def __init__(
        self, request: Request, session: Session, output: Output, rows: list[Row], cache_is_seen: bool
    ) -> None:
        self._request, self._session, self._output, self._rows = request, session, output, rows
        self._cache_is_seen = cache_is_seen
        self._foreseeable = len(rows) > 1 and not output.sampling
        self._passes = self._drafted = self._accepted = 0
        self._mode = "plain"
        self._reason: str | None = None
        text = request.model.config.get_text_config(decoder=True)
        self._spare_positions = _SPARE_LOGITS // (len(rows) * (getattr(text, "vocab_size", None) or 1 << 16))

    def stats(self) -> Stats:
        mode, reason = self._mode, self._reason
        if self._request.draft_tokens == 0:
            mode, reason = "plain", "draft_tokens=0"
        elif mode == "tree" and self._request.chains_only:
            mode, reason = "chain", "this assistant drafts one chain"
        elif mode == "plain" and reason is None:
            reason = TOO_SHORT
        return Stats(self._output.tokens, self._passes, self._drafted, self._accepted, mode, reason)

    def prefill(self, ids_are_prompt: bool) -> None:
        output, rows, wanted = self._output, self._rows, 1
        if (
            ids_are_prompt
            and rows[0].top_guesses
            and self._request.draft_tokens != 0
            and rows[0].context.temperature <= 1
        ):
            wanted = max(1, min(_PROMPT_GUESSES, self._spare_positions, output.left))
        self._passes += 1
        logits = self._session.prefill(output.ids, wanted)
        ids, chances = top_guesses(logits, rows, self._session.chooser.native)
        column = output.emit(output.pick(logits[:, -1]) if output.needs_logits else ids[:, -1, 0].tolist())
        for index, row in enumerate(rows):
            row.observe_prompt(column[index], ids[index], chances[index])

    def stretch(self) -> None:
        output, start = self._output, len(self._output.columns)
        stretch = self._session.open(output.ids, max(output.left, 1))
        try:
            mode = stretch.runner.mode
            if _MODES.index(mode) >= _MODES.index(self._mode) or stretch.tokens > _BRIEF:
                self._reason = stretch.reason
            self._mode = max(self._mode, mode, key=_MODES.index)
            if self._foreseeable and isinstance(stretch.runner, TreeRunner):
                self._each_ahead(stretch, stretch.runner)
            else:
                self._together(stretch)
        finally:
            needed = self._cache_is_seen or not output.done
            self._session.end(stretch, output.steps - start if needed else None)

    def _run(self, stepper: Stepper, depths: list[int], known: dict[int, DraftTree], used: int) -> Scored:
        self._passes += 1
        scored = stepper.run(depths, known, used, self._output.prompt_length + len(self._output.columns))
        self._drafted += sum(len(tree) - 1 for row, tree in enumerate(scored.trees) if row not in known)
        return scored

    def _padding(self, root: int, count: int) -> DraftTree:
        """What a row that has ended goes on with: no guess is needed."""
        return DraftTree.chain(root, [self._output.pad or 0] * min(count, sizing.WIDTHS[-1]), 1)

    def _together(self, stretch: Stretch) -> None:
        """Follow the real picks down every row's tree at once. That is all that one row needs."""
        output, start = self._output, len(self._output.columns)
        stepper = Stepper(self._request, self._session, stretch, self._rows, together=True)
        every = range(len(self._rows))

        def pick(nodes: list[int]) -> list[int] | None:
            if nodes[0]:
                self._accepted += sum(row not in known and not output.is_padding(row) for row in every)
            if output.needs_logits:
                column = output.emit(output.pick(torch.stack([scored.logits[row, nodes[row]] for row in every])))
            else:
                column = output.emit([scored.ids.item(row, nodes[row], 0) for row in every])
            return None if output.done else column

        while not output.done and (used := len(output.columns) - start) < stretch.tokens:
            depth, before = stretch.tokens - used - 1, len(output.columns)
            known = {row: self._padding(output.columns[-1][row], depth) for row in every if output.is_padding(row)}
            scored = self._run(stepper, [depth] * len(every), known, used)
            paths: list[list[int]] = [[] for _ in every]
            try:
                walk(scored.trees, pick, paths)
            finally:
                stretch.runner.keep(paths)
            new = output.columns[before:]
            stepper.learn(scored, {row: (paths[row], [c[row] for c in new]) for row in every if row not in known})

    def _each_ahead(self, stretch: Stretch, runner: TreeRunner) -> None:
        """Let each row of a greedy batch run ahead on the picks it foresees; emit a column when all have one."""
        output, start = self._output, len(self._output.columns)
        stepper = Stepper(self._request, self._session, stretch, self._rows, together=False)
        every = range(len(self._rows))
        lead = min(_LEAD, max(8, self._spare_positions)) if output.needs_logits else _LEAD
        pads_matter = self._cache_is_seen or output.needs_logits or stretch.tokens < output.left
        queues: list[deque[tuple[int, Tensor | None, bool]]] = [deque() for _ in every]  # pick, logits, was drafted

        def advance(row: int) -> tuple[list[int], list[int]]:
            queue, before = queues[row], len(queues[row])
            path: list[int] = []

            def foresee(nodes: list[int]) -> list[int]:
                node, logits = nodes[0], None
                token = scored.ids.item(row, node, 0)
                if output.needs_logits:
                    logits = scored.logits[row, node].clone()
                    token = output.foresee(row, [entry[0] for entry in queue], logits, token)
                token = output.pad if output.pad is not None and output.is_padding(row) else token
                queue.append((token, logits, node > 0 and row not in known))
                return [token]

            walk([scored.trees[row]], foresee, [path])
            return path, [entry[0] for entry in queue][before:]

        while not output.done and (used := len(output.columns) - start) < stretch.tokens:
            needed = [row for row in every if pads_matter or not output.is_padding(row)]
            if all(queues[row] for row in needed):
                entries = {row: queues[row].popleft() for row in needed}
                was_padding = [output.is_padding(row) for row in every]
                foreseen = [entries[row][0] if row in entries else 0 for row in every]
                logits = [entry[1] for entry in entries.values() if entry[1] is not None]
                column = output.emit(output.pick(torch.stack(logits)) if logits else foreseen)
                self._accepted += sum(entry[2] for entry in entries.values())
                if any(column[row] != foreseen[row] for row in needed):
                    return self._give_up_foreseeing()
                for row in needed:
                    if output.is_padding(row) and not was_padding[row]:
                        queues[row].clear()
                        runner.rewind(row, used + 1)
                continue

            room = [min(stretch.tokens - used, lead) - len(queues[row]) if row in needed else 0 for row in every]
            roots = [queues[row][-1][0] if queues[row] else output.columns[-1][row] for row in every]
            known = {
                row: self._padding(roots[row], room[row] - 1)
                for row in every
                if output.is_padding(row) or room[row] < 1
            }
            scored = self._run(stepper, [max(n - 1, 0) for n in room], known, used + max(map(len, queues)))
            outcomes = {row: advance(row) for row in every if room[row] > 0}
            runner.keep([outcomes[row][0] if row in outcomes else [] for row in every])
            stepper.learn(scored, {row: outcome for row, outcome in outcomes.items() if row not in known})
        return None

    def _give_up_foreseeing(self) -> None:
        """A processor overruled a row. The drafters have seen text that is not to be, so they start afresh."""
        self._foreseeable = False
        for index, row in enumerate(self._rows):
            *earlier, last = (column[index] for column in self._output.columns)
            prompt = np.concatenate((row.context.prompt, np.array(earlier, np.int64)))
            self._rows[index] = row = Row(self._request, dataclasses.replace(row.context, prompt=prompt))
            row.observe_prompt(
                last, np.zeros((1, row.top_guesses), np.int64), np.zeros((1, row.top_guesses), np.float32)
            )
