"""Put a transformers cache back as it was, whatever was done to it since, without a copy of its keys and values."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicLayer, PreTrainedConfig, StaticLayer

from anpd import signals
from anpd.kernels.launch import PLAIN
from anpd.model import compat
from anpd.model.snapshot import Snapshot, parts_of

_DEPTH = 7  # This reaches a state in the history of a layer of an encoder-decoder's cache.
_PARTS = ("keys", "values")


def tensors_in(cache: Any) -> list[Tensor]:
    return _parts_of(cache)[1]


def _parts_of(cache: Any) -> tuple[list[Any], list[Tensor]]:
    return parts_of([cache], _DEPTH, skip=(nn.Module, PreTrainedConfig))


class Checkpoint:
    """The state of a cache, or of one of its layers. It stays valid while tokens are only added after it."""

    def __init__(self, cache: Any) -> None:
        layers = [part for part in compat.parts_of_cache(cache) if isinstance(getattr(part, "keys", None), Tensor)]
        # A layer that only appends is cut back to its length. Holding its old tensors would double its memory.
        growing = [layer for layer in layers if type(layer).update is DynamicLayer.update and layer.keys.numel()]
        self._lengths = [(layer, layer.keys.shape[-2]) for layer in growing]
        self._static = [layer for layer in layers if type(layer).update is StaticLayer.update]
        # Other dynamic layers replace their keys and values, and never write into them. Any other tensor is copied.
        uncopied = (*(layer for layer in layers if isinstance(layer, DynamicLayer)), *self._static)
        shared = {id(getattr(layer, name)) for layer in uncopied for name in _PARTS}
        containers, tensors = _parts_of(cache)
        self._copies = [(x, x.clone()) for x in tensors if id(x) not in shared and type(x) in PLAIN]
        self._snapshot = Snapshot(containers)
        self._snapshot.forget([vars(layer) for layer in growing], _PARTS)

    @signals.uninterrupted()
    def restore(self) -> None:
        kept = [(layer, layer.keys[..., :n, :], layer.values[..., :n, :]) for layer, n in self._lengths]
        self._snapshot.restore()
        for layer, keys, values in kept:
            layer.keys, layer.values = keys, values
        for tensor, saved in self._copies:
            if not tensor.is_inference() or torch.is_inference_mode_enabled():  # Otherwise nothing could write to it.
                tensor.copy_(saved)
        for layer in self._static:
            length = int(layer.get_seq_length())
            layer.keys[:, :, length:], layer.values[:, :, length:] = 0, 0
