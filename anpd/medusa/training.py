"""Fit heads to a frozen model's hidden states."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from anpd.medusa.heads import Heads

UNKNOWN = -100  # marks a target that would lie past the end of its text
_BATCH, _EPOCHS, _LEAST_STEPS = 256, 4, 100
_RATE, _DECAY = 2e-3, 0.1
# A step's softmax covers the batch's targets, this many of the commonest tokens, and this many random tokens.
_COMMON, _RANDOM = 2048, 1024


def targets_of(ids: Tensor, count: int) -> Tensor:
    """[positions, heads]: the token that each head should guess at each position of one text."""
    return F.pad(ids, (0, count + 1), value=UNKNOWN)[2:].unfold(0, count, 1)


def untrained(count: int, like: Tensor, base_model: str) -> Heads:
    """Make heads whose weights are zero, so that each starts out repeating the model's guess of the next token."""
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
    rate = _RATE * min(1.0, 512 / hidden.shape[1])  # Wider heads get a lower rate, since one step changes them more.
    counts = torch.bincount(targets[targets != UNKNOWN], minlength=len(projection))
    common = counts.topk(min(_COMMON, len(counts))).indices
    order = torch.cat([torch.randperm(len(hidden)) for _ in range(-(-steps * _BATCH // len(hidden)))])
    for step, batch in enumerate(order.split(_BATCH)[:steps]):
        wanted = targets[batch].T
        # Score only part of the vocabulary. All of it would take ten times as long, and most tokens never come close to
        # the target.
        scored = torch.cat((wanted[wanted != UNKNOWN], common, torch.randint(len(projection), (_RANDOM,)))).unique()
        places = torch.searchsorted(scored, wanted.contiguous()).where(wanted != UNKNOWN, UNKNOWN)
        logits = heads.states(hidden[batch].to(device, torch.float32)) @ projection[scored.to(device)].float().T
        loss = F.cross_entropy(logits.flatten(0, 1), places.flatten().to(device), ignore_index=UNKNOWN)
        # The rate rises over the first 20 steps, and then falls along a cosine.
        optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 20, (1 + math.cos(math.pi * step / steps)) / 2)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()
