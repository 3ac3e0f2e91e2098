"""The keys under which verdicts and plans are kept between calls. A changed key means a new proof or capture."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch

from anpd.kernels.selection import KernelsKey


@dataclass(frozen=True)
class ModelKey:
    """What decides the arithmetic of any pass."""

    code: Hashable
    settings: Hashable  # the config, the weights' layouts, and the modules' attributes that are numbers, flags or names
    dtype: torch.dtype
    precision: torch.dtype
    device: torch.device
    kernels: KernelsKey
    has_users_code: bool


@dataclass(frozen=True)
class CallKey:
    """What decides the operations of a segment's passes."""

    model: ModelKey
    cache_types: tuple[type, ...]  # of the cache and of each layer
    arguments: frozenset[str]  # the names of the model's arguments that are not None
    past_limits: tuple[bool, ...]  # for each of the config's limits, whether the text has passed it
    is_batch: bool
    is_padded: bool
    keeps_hidden_states: bool
    threads: int
    inference_mode: bool
    default_dtype: torch.dtype


@dataclass(frozen=True)
class VerdictKey:
    call: CallKey
    mode: str
    backend: str
    width: int


@dataclass(frozen=True)
class ResumeKey:
    """What decides whether a prompt can be read in parts."""

    model: ModelKey
    inputs: frozenset[str]  # the names of the inputs that each token has
    token_types: tuple[tuple[str, int], ...]  # of the prompt's last token
    is_batch: bool
