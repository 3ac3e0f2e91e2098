"""Verify the trees of several sequences in one pass, with no padding between them."""

from collections.abc import Sequence
from itertools import accumulate

from anpd.draft import DraftTree
from anpd.model.replay.cpu import Replay
from anpd.model.replay.shared import SharedReplay, SharingKey
from anpd.model.verify.tree import TreeVerifier
from anpd.model.verify.verifier import NodePaths, Output, Passes, Verifier


def sharing_key(verifier: Verifier) -> SharingKey | str:
    """What the segments that may share a pass with this one have in common, or why there can be none."""
    backend = verifier.backend
    if not isinstance(verifier, TreeVerifier):
        return f"the model decodes in {verifier.mode} mode"
    if not isinstance(backend, Replay):
        return f"passes run on the {backend.name} back end, and only a CPU's replays can be shared"
    if backend.work.keeps_hidden_states:
        return "the drafter needs the hidden states of its own pass"
    key = SharingKey.of(backend, verifier.layout)
    return key.obstacle or key


class SharedVerifier(Passes):
    """Each row is a member that has one row of its own. The width of a pass counts the nodes of all rows."""

    mode = "tree"

    def __init__(self, members: Sequence[TreeVerifier], replay: SharedReplay) -> None:
        self._members, self._replay, self.backend = members, replay, members[0].backend

    def run(self, trees: Sequence[DraftTree], width: int) -> Output:
        members, sizes = self._members, [len(tree) for tree in trees]
        if not self._replay.has_plan(width):
            self._replay.capture(members[0].backend, members[0].prepare([trees[0].first(1)], width))
        widths = *sizes[:-1], width - sum(sizes[:-1])  # Any filler goes with the last row.
        steps = [member.prepare([tree], own) for member, tree, own in zip(members, trees, widths)]
        logits, report = self._replay.run([member.backend for member in members], steps)
        return Output(logits, [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes))], report)

    def keep(self, paths: NodePaths) -> None:
        for member, path in zip(self._members, paths):
            member.keep([path])
