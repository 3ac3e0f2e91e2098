"""Two ways through a stretch: all rows in step, or each ahead at its own pace."""

from collections import deque

import torch
from torch import Tensor

from anpd.decode import sizer as sizing
from anpd.decode.accept import walk
from anpd.decode.sampler import Output
from anpd.decode.step import Stepper
from anpd.draft import DraftTree
from anpd.model.verifiers import TreeVerifier


def _padding(output: Output, root: int, count: int) -> DraftTree:
    """What a row that has ended goes on with: no guess is needed."""
    return DraftTree.chain(root, [output.pad or 0] * min(count, sizing.WIDTHS[-1]), 1)


def together(stepper: Stepper, output: Output) -> None:
    """Follow the real picks down every row's tree at once. That is all that one row needs."""
    stretch, start, every = stepper.stretch, len(output.columns), range(len(stepper.rows))

    def since(row: int) -> list[int]:
        return [column[row] for column in output.columns[before:]]

    def pick(nodes: list[int]) -> list[int] | None:
        if nodes[0]:
            stepper.tally.accepted += sum(row not in known and not output.is_padding(row) for row in every)
        if output.needs_logits:
            drawn = [None if row in known else stepper.rows[row].proposal_after(since(row)) for row in every]
            column = output.emit(output.pick(torch.stack([scored.logits[row, nodes[row]] for row in every]), drawn))
        else:
            column = output.emit([scored.best(row, nodes[row]) for row in every])
        return None if output.done else column

    while not output.done and (used := len(output.columns) - start) < stretch.tokens:
        depth, before = stretch.tokens - used - 1, len(output.columns)
        known = {row: _padding(output, output.columns[-1][row], depth) for row in every if output.is_padding(row)}
        scored = stepper.run([depth] * len(every), known, used, output.length)
        paths: list[list[int]] = [[] for _ in every]
        try:
            walk(scored.trees, pick, paths)
        finally:
            stretch.runner.keep(paths)
        stepper.learn(scored, {row: (paths[row], since(row)) for row in every if row not in known})


def each_ahead(stepper: Stepper, runner: TreeVerifier, output: Output, lead: int, pads_matter: bool) -> bool:
    """Let each row of a greedy batch run up to `lead` ahead on the picks it foresees; emit a column when all have one.

    Returns False if it stopped because a real pick was not the one foreseen.
    """
    stretch, start, every = stepper.stretch, len(output.columns), range(len(stepper.rows))
    queues: list[deque[tuple[int, Tensor | None, bool]]] = [deque() for _ in every]  # pick, logits, was drafted

    def advance(row: int) -> tuple[list[int], list[int]]:
        queue, before = queues[row], len(queues[row])
        path: list[int] = []

        def foresee(nodes: list[int]) -> list[int]:
            node, logits = nodes[0], None
            token = scored.best(row, node)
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
            stepper.tally.accepted += sum(entry[2] for entry in entries.values())
            if any(column[row] != foreseen[row] for row in needed):
                return False
            for row in needed:
                if output.is_padding(row) and not was_padding[row]:
                    queues[row].clear()
                    runner.rewind(row, used + 1)
            continue

        room = [min(stretch.tokens - used, lead) - len(queues[row]) if row in needed else 0 for row in every]
        roots = [queues[row][-1][0] if queues[row] else output.columns[-1][row] for row in every]
        known = {
            row: _padding(output, roots[row], room[row] - 1) for row in every if output.is_padding(row) or room[row] < 1
        }
        scored = stepper.run([max(n - 1, 0) for n in room], known, used + max(map(len, queues)), output.length)
        outcomes = {row: advance(row) for row in every if room[row] > 0}
        runner.keep([outcomes[row][0] if row in outcomes else [] for row in every])
        stepper.learn(scored, {row: outcome for row, outcome in outcomes.items() if row not in known})
    return True
