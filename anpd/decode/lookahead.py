"""What a drafter may do with the model's cache between two passes. Everything that it writes there is forgotten."""

import contextlib
import math
from typing import NamedTuple

from torch import Tensor

from anpd.decode.sampler import Sampler
from anpd.decode.scores import Score, Scores
from anpd.decode.step import Drafting, Pacing, step
from anpd.draft import DraftTree
from anpd.model.replay.backend import StandIn
from anpd.model.verify.call import ModelCall
from anpd.model.verify.verifier import Verifier


class Choice(NamedTuple):
    token: int
    runner_up: int
    margin: float  # the difference between the two tokens' scores


class Lookahead:
    """What a costly drafter may do before a pass.

    `ahead[row]` lists the row's accepted tokens that are not yet emitted, and `depths[row]` is how deep its draft may
    go. The drafter's own passes may take up to `slots` slots of the cache.
    """

    def __init__(
        self, call: ModelCall, verifier: Verifier, sampler: Sampler, score: Score,
        depths: dict[int, int], ahead: list[list[int]], slots: int,
    ) -> None:  # fmt: skip
        self.call, self.sampler, self.depths, self.ahead, self.slots = call, sampler, depths, ahead, slots
        self.takes_trees, self.rows = verifier.mode == "tree", len(sampler.live)
        self.steady = True  # This is False if the last step did one-time work, such as a capture.
        self._verifier, self._score = verifier, score
        self._open = contextlib.ExitStack()
        self._branch: Verifier | None = None

    def peek(self, row: int, stand_in: StandIn, tokens: list[int]) -> Tensor | None:
        """`stand_in`'s logits after each of `tokens`, which begin with the row's last; None if there is no room."""
        if len(tokens) > min(self.slots, self.depths[row] + 1) or not all(map(self.call.may_draft, tokens)):
            return None
        with self._verifier.branch(stand_in) as branch:
            chains = [DraftTree.chain(tokens[0], tokens[1:])] * self.rows
            return branch.run(chains, self._verifier.backend.rounded(len(tokens), self.rows)).of_row(row)

    def step(self, drafting: Drafting, stand_in: StandIn, pacing: Pacing) -> None:
        """One step of speculative decoding with `stand_in` as the model. It goes on from what earlier steps kept."""
        self._branch = self._branch or self._open.enter_context(self._verifier.branch(stand_in))
        self.steady = step(drafting, self._branch, self._score, pacing).report.steady

    def choice(self, row: int, chain: list[int], scores: Scores, node: int) -> Choice:
        """What the sampler would pick after `chain`, if the model's logits there were those of this node."""
        likely = self.sampler.foresee(row, self.ahead[row] + chain, scores.logits[row][node])
        if likely is None:
            ids, chances = (values[node, :2].tolist() for values in scores.rows[row][:2])
            margin = math.log(max(chances[0], 1e-30) / max(chances[-1], 1e-30))
        else:
            if self.sampler.sampling:
                likely -= self.sampler.noise.after(len(self.ahead[row] + chain), len(likely))[row].log()
            best, ids = (values.tolist() for values in likely.topk(min(2, len(likely))))
            margin = best[0] - best[-1]
        return Choice(ids[0], ids[-1], margin if margin >= 0 else 0.0)  # A margin of NaN becomes 0.

    def close(self) -> None:
        self._open.close()
