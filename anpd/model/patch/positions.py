"""Trees for decoders that take no position ids, and count their positions from the cache's length, as BART and T5 do.

In a tree pass the cache gives such a model a tensor [rows, width] for its length: each node's position, less its place
in the pass. These fusions take that tensor where the model's own code expects one number for all rows. They are found
by the names that transformers' families use, and the probe shows whether they mean the same.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from anpd.model.patch.site import Site
from anpd.model.replay.backend import Forward

OFFSETS = "offsets"


def absolute(site: Site) -> Forward | None:
    """An embedding that is given one row of positions, and adds the axis of rows itself."""
    if not isinstance(site.module, torch.nn.Embedding) or not _takes(site.theirs, "position_ids"):
        return None
    site.context.fused.add(OFFSETS)

    def forward(*args: Any, position_ids: Tensor | None = None, **kwargs: Any) -> Tensor:
        if position_ids is None or position_ids.dim() != 2:
            return site.theirs(*args, **kwargs, **{} if position_ids is None else {"position_ids": position_ids})
        return site.theirs(*args, position_ids=position_ids.flatten(), **kwargs).view(*position_ids.shape, -1)

    return forward


def add_relative(site: Site) -> None:
    """Replace `compute_bias` in the copy of an attention layer that has a bias for each distance."""
    module, theirs = site.module, getattr(site.copy, "compute_bias", None)
    if not (getattr(module, "has_relative_attention_bias", False) and theirs and _takes(theirs, "past_seen_tokens")):
        return
    site.context.fused.add(OFFSETS)

    def compute_bias(width: int, keys: int, device: Any = None, past_seen_tokens: Any = 0) -> Tensor:
        if not (isinstance(past_seen_tokens, Tensor) and past_seen_tokens.dim() == 2):
            return theirs(width, keys, device=device, past_seen_tokens=past_seen_tokens)
        slots = torch.arange(keys, device=past_seen_tokens.device).repeat(len(past_seen_tokens), 1)
        slots[:, -width:] = nodes = past_seen_tokens + slots[:, :width]
        buckets = module._relative_position_bucket(
            slots[:, None] - nodes[..., None],
            bidirectional=False,
            num_buckets=module.relative_attention_num_buckets,
            max_distance=module.relative_attention_max_distance,
        )
        return site.copy.relative_attention_bias(buckets).permute(0, 3, 1, 2)

    site.copy.__dict__["compute_bias"] = compute_bias


def _takes(function: Any, name: str) -> bool:
    return name in inspect.signature(function).parameters
