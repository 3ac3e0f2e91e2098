"""Find the rows of a batch that have the same prompt, so that each prompt is read once."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from anpd.model import compat
from anpd.model.compat import Kwargs

_SCALARS = bool | int | float | str | None


class EqualRows:
    """`ids` and `kwargs` hold each prompt once. `rows` gives each original row's place among those."""

    def __init__(self, ids: Tensor, kwargs: Kwargs, firsts: list[int], rows: list[int]) -> None:
        self.ids, self.rows = ids[firsts], rows
        self.kwargs = {name: _chosen(name, value, firsts, len(ids)) for name, value in kwargs.items()}

    @classmethod
    def of(cls, ids: Tensor, kwargs: Kwargs) -> "EqualRows | None":
        """None if all rows differ, or if the call has an input whose rows are not known."""
        if len(ids) < 2 or not ids.shape[1] or (inputs := _by_row(ids, kwargs)) is None:
            return None
        firsts, rows, by_text = list[int](), list[int](), dict[tuple[int, ...], list[int]]()
        for row, text in enumerate(ids.tolist()):
            alike = by_text.setdefault(tuple(text), [])
            place = next((at for at in reversed(alike) if all(_equal(x[firsts[at]], x[row]) for x in inputs)), None)
            if place is None:
                alike.append(place := len(firsts))
                firsts.append(row)
            rows.append(place)
        return cls(ids, kwargs, firsts, rows) if len(firsts) < len(ids) else None

    def spread(self, cache: Any, is_returned: bool) -> None:
        """Give each original row its copy in the filled cache. Passes only read an encoder's part, so rows share it."""
        rows = torch.tensor(self.rows, device=self.ids.device)
        if not isinstance(cache, EncoderDecoderCache) or len(self.ids) > 1 or is_returned:
            return cache.reorder_cache(rows)
        cache.self_attention_cache.reorder_cache(rows)
        for layer in filter(lambda layer: layer.is_initialized, cache.cross_attention_cache.layers):
            layer.keys, layer.values = (x.expand(len(rows), *x.shape[1:]) for x in (layer.keys, layer.values))


def _by_row(ids: Tensor, kwargs: Kwargs) -> list[Tensor] | None:
    """The inputs that have a value for each row, with the rows first."""
    cache, found = compat.cache_in(kwargs), []
    parts = [cache.self_attention_cache, cache.cross_attention_cache] if type(cache) is EncoderDecoderCache else [cache]
    if any(type(part) is not DynamicCache for part in parts) or compat.is_users(cache):
        return None
    for name, value in kwargs.items():
        is_empty = isinstance(value, dict) and not any(x is not None for x in value.values())
        if value is cache or name == "tokenizer" or isinstance(value, _SCALARS) or is_empty:
            continue
        for x in value.values() if name == "encoder_outputs" and isinstance(value, dict) else [value]:
            if not isinstance(x, Tensor) or x.dim() < 2 or x.shape[_axis(name)] not in (1, len(ids)):
                return None
            found += [x.movedim(_axis(name), 0)] * (x.shape[_axis(name)] > 1)
    return found


def _axis(name: str) -> int:
    return -2 if name.endswith("position_ids") else 0


def _equal(one: Tensor, other: Tensor) -> bool:
    return one.data_ptr() == other.data_ptr() or torch.equal(one, other)


def _chosen(name: str, value: Any, rows: list[int], count: int) -> Any:
    if name == "encoder_outputs" and isinstance(value, dict):
        return type(value)(**{key: _chosen(key, x, rows, count) for key, x in value.items()})
    if not isinstance(value, Tensor) or value.shape[_axis(name)] != count:
        return value
    return value.index_select(_axis(name), torch.tensor(rows, device=value.device))
