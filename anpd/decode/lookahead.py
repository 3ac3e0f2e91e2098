"""What a drafter may do with the model's cache between two passes. None of it lasts."""

import contextlib

from torch import Tensor

from anpd.decode.sampler import Sampler
from anpd.decode.scores import Score, Scores
from anpd.draft import DraftTree
from anpd.model.call import ModelCall
from anpd.model.verifiers import PlainVerifier, StandIn


class Lookahead:
    """Row r may draft depths[r] deep, and a pass may take `slots`."""

    def __init__(
        self, call: ModelCall, verifier: PlainVerifier, sampler: Sampler, score: Score,
        depths: dict[int, int], slots: int,
    ) -> None:  # fmt: skip
        self.call, self.sampler, self.depths, self.slots = call, sampler, depths, slots
        self.takes_trees, self.rows = verifier.mode == "tree", len(sampler.live)
        self.steady = True  # False if the last step did work that later ones will not
        self._verifier, self._score = verifier, score
        self._open = contextlib.ExitStack()
        self._branch: PlainVerifier | None = None

    def peek(self, row: int, stand_in: StandIn, tokens: list[int]) -> Tensor | None:
        """`stand_in`'s logits after each of `tokens`, which begin with the row's last; None if there is no room."""
        if len(tokens) > min(self.slots, self.depths[row] + 1) or not all(map(self.call.may_draft, tokens)):
            return None
        with self._verifier.branch(stand_in) as branch:
            return branch.run([DraftTree.chain(tokens[0], tokens[1:])] * self.rows, len(tokens))[row]

    def run(self, stand_in: StandIn, trees: list[DraftTree], width: int) -> Scores:
        """A pass of `stand_in` after what `keep` has kept of the earlier ones."""
        self._branch = self._branch or self._open.enter_context(self._verifier.branch(stand_in))
        scores = self._score(self._branch.run(trees, width))
        self.steady = self._branch.steady
        return scores

    def keep(self, paths: list[list[int]]) -> None:
        assert self._branch is not None
        self._branch.keep(paths)
        self.slots -= max(map(len, paths))

    def close(self) -> None:
        self._open.close()
