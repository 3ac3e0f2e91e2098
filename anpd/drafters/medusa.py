"""A tree from Medusa heads. One step gives all of it."""

import heapq
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from anpd.decode.costly import CostlyDrafter
from anpd.draft import Context, DraftTree, Verified
from anpd.drafters.calibration import Calibration, Guess
from anpd.kernels.linear import Dense
from anpd.kernels.selection import Kernels
from anpd.medusa.heads import Heads
from anpd.paths import Paths, tree_of

if TYPE_CHECKING:
    from anpd.decode.lookahead import Lookahead

_RANKS = 10


def _priors(head: int) -> list[float]:
    return [0.35 / (head + 1) / rank**1.5 for rank in range(1, _RANKS + 1)]


class MedusaDrafter(CostlyDrafter):
    wants_hidden_state = True

    def __init__(
        self, calibration: Calibration, heads: Heads, placed: Callable[[torch.device, torch.dtype], Heads]
    ) -> None:
        super().__init__()
        self._calibration, self._heads, self._placed = calibration, heads, placed
        self._guesses: list[list[Guess]] = []  # for each head
        self._waiting: list[tuple[int, int, list[Guess]]] = []  # (place in the answer, head, guesses) to be judged
        self._length = 0

    def start(self, context: Context) -> None:
        model, self._output = context.model, context.model.get_output_embeddings()
        config, weight = model.config.get_text_config(decoder=True), getattr(self._output, "weight", None)
        shape = weight.shape if type(weight) is torch.nn.Parameter else (config.vocab_size, config.hidden_size)
        self._heads.check_fit(shape[0], shape[1], model.name_or_path or "the model")
        self._kernels, self._temperature = Kernels(model.device, model.dtype), context.temperature or 1.0
        read = shape[0] * shape[1] * max(1, len(self._heads.projections))
        self.step_cost = 0.02 + min(1.0, read / sum(weight.numel() for weight in model.parameters()))

    def observe(self, result: Verified) -> None:
        tokens, before = result.tokens.tolist(), self._length
        self._length += len(tokens)
        for place, head, guesses in self._waiting:
            if place < self._length:
                self._calibration.learn(head, guesses, tokens[place - before], _priors(head))
        self._waiting = [entry for entry in self._waiting if entry[0] >= self._length]
        self._root, self._hidden, self._guesses = tokens[-1], result.hidden_state, []
        self._ranks = _RANKS if result.branching else 1
        self.reason = "the model does not show what its output layer reads" if self._hidden is None else None

    def outlook(self, budget: int) -> list[list[float]]:
        if self._guesses or self.reason:
            return []
        usual = [self._calibration.usual(head, _priors(head))[: self._ranks] for head in range(len(self._heads))]
        return [list(_likeliest([list(enumerate(chances)) for chances in usual], budget).values())]

    def step(self, row: int, lookahead: "Lookahead") -> None:
        heads = self._placed(self._hidden.device, self._hidden.dtype)
        states = heads.states(self._hidden, self._linear)
        if heads.projections:
            logits = torch.stack([self._linear(state, weight) for state, weight in zip(states, heads.projections)])
        elif type(self._output) is torch.nn.Linear and "forward" not in vars(self._output):
            logits = self._linear(states, self._output.weight, self._output.bias)
        else:  # The output layer is quantised, offloaded or adapted.
            logits = self._output.forward(states)
        claims, tokens = torch.softmax(logits.float() / self._temperature, -1).topk(min(self._ranks, logits.shape[-1]))
        self._guesses = [
            self._calibration.weigh(k, *pair) for k, pair in enumerate(zip(tokens.tolist(), claims.tolist()))
        ]
        self._waiting += [(self._length + head, head, guesses) for head, guesses in enumerate(self._guesses)]

    def draft(self, budget: int) -> DraftTree:
        levels = [[(guess.token, guess.chance) for guess in guesses] for guesses in self._guesses]
        return tree_of(self._root, _likeliest(levels, budget), budget)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        out = Dense(weight).linear(x, bias) if "linear" in self._kernels else None
        return F.linear(x, weight, bias) if out is None else out


def _likeliest(levels: Sequence[Sequence[tuple[int, float]]], budget: int) -> Paths:
    """The `budget` likeliest paths that take one (token, chance) from each level in turn."""
    paths: Paths = {}
    frontier: list[tuple[float, tuple[int, ...]]] = [(-1.0, ())]
    while frontier and len(paths) < budget:
        negative, path = heapq.heappop(frontier)
        if path:
            paths[path] = -negative
        for token, chance in levels[len(path)] if len(path) < len(levels) else ():
            heapq.heappush(frontier, (negative * chance, (*path, token)))
    return paths
