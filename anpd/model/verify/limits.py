"""What a model's config says about drafts: the things that a short probe cannot see."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_POSITION_LIMIT = re.compile(
    r"(original_)?max_(\w+_)?position_embeddings|max_(target|text)_positions|n_positions|n_ctx|max_seq_len"
)
# Settings that make attention depend on a token's slot, which in a tree is not its position.
_LOCALITY = re.compile(
    r"(\w+_)?(window|chunk|block)(_size|_len|_length)?|floor_scale|local_(attention|radius)|index_\w*(topk|tokens)\w*"
)
_PLACEHOLDER = re.compile(r"(?!.*(start|end))\w*(image|img|video|audio|vision|speech|patch)\w*_token_(id|index)")
# A sparse indexer gives a key the score 0 if every head's ReLU is 0. With fewer heads than this, such ties are common.
_TIE_FREE_HEADS = 16
_WINDOW_SETTINGS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


@dataclass(frozen=True)
class Limits:
    switches: tuple[int, ...]  # lengths at which positions run out or the rope changes
    dynamic_rope_from: int | None  # the length from which the rope changes with every token
    ties_from: int | None  # the length from which an indexer must choose between equal scores
    localities: dict[str, int]  # the value of each setting that limits attention to nearby slots
    layer_types: tuple[str, ...] | None  # This is None if all layers are alike.
    windows: dict[str, int | None]  # by layer type: 0 for full attention, or None if we have no tree mask
    placeholders: frozenset[int]  # the tokens that stand for images or audio

    @classmethod
    def of(cls, config: Any) -> "Limits":
        text = config.get_text_config(decoder=True)
        settings = {**_numbers(config), **_numbers(text)}
        switches = {value for name, value in settings.items() if _POSITION_LIMIT.fullmatch(name)}
        dynamic_rope_from = None
        for rope in _ropes(getattr(text, "rope_parameters", None)):
            if rope["rope_type"] == "longrope":
                switches.add(rope.get("original_max_position_embeddings") or text.max_position_embeddings)
            elif "dynamic" in rope["rope_type"]:
                dynamic_rope_from = text.max_position_embeddings

        heads = settings.get("index_n_heads") or settings.get("indexer_n_heads") or _TIE_FREE_HEADS
        budget = settings.get("index_topk") or settings.get("indexer_budget")

        layer_types = getattr(text, "layer_types", None)
        implied = [name for name, setting in _WINDOW_SETTINGS.items() if settings.get(setting)]
        windows = {
            name: 0 if name == "full_attention" else settings.get(_WINDOW_SETTINGS.get(name, ""))
            for name in layer_types or implied[:1] or ["full_attention"]
        }
        return cls(
            switches=tuple(sorted(limit for limit in switches if limit > 0)),
            dynamic_rope_from=dynamic_rope_from,
            ties_from=budget if heads < _TIE_FREE_HEADS else None,
            localities={name: n for name, n in _numbers(text).items() if _LOCALITY.fullmatch(name) and n > 0},
            layer_types=tuple(layer_types) if layer_types else None,
            windows=windows,
            placeholders=frozenset(value for name, value in settings.items() if _PLACEHOLDER.fullmatch(name)),
        )

    def type_of(self, layer: int) -> str:
        return self.layer_types[layer] if self.layer_types else next(iter(self.windows))

    def tree_horizon(self, windowed: set[str]) -> tuple[int, str] | None:
        """The length past which a tree mask may be wrong, and the setting to blame.

        `windowed` holds the layer types for which the cache and the config agree on the window, so that we can mask it.
        """
        masked = {_WINDOW_SETTINGS[layer_type] for layer_type in windowed}
        return min(((n, name) for name, n in self.localities.items() if name not in masked), default=None)


def _numbers(config: Any) -> dict[str, int]:
    return {name: value for name, value in vars(config).items() if type(value) is int}


def _ropes(parameters: Any) -> Iterator[dict[str, Any]]:
    if isinstance(parameters, dict):
        if isinstance(parameters.get("rope_type"), str):
            yield parameters
        for by_layer_type in parameters.values():
            yield from _ropes(by_layer_type)
