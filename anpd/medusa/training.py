"""Fit heads to a frozen model's hidden states."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from anpd.medusa.heads import Heads

UNKNOWN = -100  # a target past the end of its text
_BATCH, _EPOCHS, _LEAST_STEPS = 256, 4, 100
_RATE, _DECAY = 2e-3, 0.1
_COMMON, _RANDOM = 2048, 1024  # tokens that join a batch's own targets in its softmax


def targets_of(ids: Tensor, count: int) -> Tensor:
    """[positions, heads]: the token that each head should guess at each position of one text."""
    return F.pad(ids, (0, count + 1), value=UNKNOWN)[2:].unfold(0, count, 1)


def untrained(count: int, like: Tensor, base_model: str) -> Heads:
    """Each head starts as the model's own next-token guess."""
    size, device = like.shape[-1], like.device
    blocks = [[(torch.zeros((size, size), device=device), torch.zeros(size, device=device))] for _ in range(count)]
    return Heads(blocks, [], base_model=base_model)


def steps_for(positions: int) -> int:
    return max(_LEAST_STEPS, _EPOCHS * positions // _BATCH)


def train(heads: Heads, hidden: Tensor, targets: Tensor, projection: Tensor) -> Iterator[float]:
    """Change `heads` in place, and yield each step's loss. `projection` is the model's output weight."""
    device, steps = projection.device, steps_for(len(hidden))
    parameters = [tensor.requires_grad_() for blocks in heads.blocks for pair in blocks for tensor in pair]
    optimiser = torch.optim.AdamW(parameters, weight_decay=_DECAY)
    rate = _RATE * min(1.0, 512 / hidden.shape[1])  # A step's effect grows with the width.
    counts = torch.bincount(targets[targets != UNKNOWN], minlength=len(projection))
    common = counts.topk(min(_COMMON, len(counts))).indices
    order = torch.cat([torch.randperm(len(hidden)) for _ in range(-(-steps * _BATCH // len(hidden)))])
    for step, batch in enumerate(order.split(_BATCH)[:steps]):
        wanted = targets[batch].T
        # The whole vocabulary would take ten times as long, and most of it is never a rival.
        scored = torch.cat((wanted[wanted != UNKNOWN], common, torch.randint(len(projection), (_RANDOM,)))).unique()
        places = torch.searchsorted(scored, wanted.contiguous()).where(wanted != UNKNOWN, UNKNOWN)
        logits = heads.states(hidden[batch].to(device, torch.float32)) @ projection[scored.to(device)].float().T
        loss = F.cross_entropy(logits.flatten(0, 1), places.flatten().to(device), ignore_index=UNKNOWN)
        optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 20, (1 + math.cos(math.pi * step / steps)) / 2)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()
