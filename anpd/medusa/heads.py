"""Medusa heads. From the hidden state at position t, head k (counted from 0) guesses the token at t + k + 2."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


@dataclass(frozen=True, eq=False)
class Heads:
    blocks: list[list[tuple[Tensor, Tensor]]]  # for each head, its residual blocks' weights and biases
    projections: list[Tensor]  # for each head, [vocabulary, hidden]; empty if the model's output layer is used
    name: str = ""
    base_model: str = ""

    def __len__(self) -> int:
        return len(self.blocks)

    @property
    def hidden_size(self) -> int:
        return (self.projections[0] if self.projections else self.blocks[0][0][0]).shape[1]

    def states(self, hidden: Tensor, linear: Linear = F.linear) -> Tensor:
        """Run each head's residual blocks, from [..., hidden] to [heads, ..., hidden], but not its projection."""
        states = []
        for blocks in self.blocks:
            state = hidden
            for weight, bias in blocks:
                state = state + F.silu(linear(state, weight, bias))
            states.append(state)
        return torch.stack(states)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Heads":
        blocks = [[(weight.to(device, dtype), bias.to(device, dtype)) for weight, bias in head] for head in self.blocks]
        return Heads(blocks, [weight.to(device, dtype) for weight in self.projections], self.name, self.base_model)

    def check_fit(self, vocabulary: int, hidden_size: int, model_name: str) -> None:
        base = f"their base model, {self.base_model}" if self.base_model else "the model that they were trained on"
        cure = f"Load {base}, or make heads for this one with `anpd train-heads`."
        if self.hidden_size != hidden_size:
            raise ValueError(
                f"The Medusa heads in {self.name} read a hidden size of {self.hidden_size}, "
                f"but {model_name} has {hidden_size}. {cure}"
            )
        if self.projections and len(self.projections[0]) != vocabulary:
            raise ValueError(
                f"The Medusa heads in {self.name} guess among a vocabulary of {len(self.projections[0])}, "
                f"but {model_name} has {vocabulary}. {cure}"
            )
