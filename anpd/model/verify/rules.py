"""What the config and the cache allow a segment: how long it may be, and whether it may take trees.

These rules cover what a short probe cannot see. The probe checks the rest.
"""

from typing import Any, NamedTuple

from torch import Tensor

from anpd.model import compat
from anpd.model.cache.kv_cache import KVCache
from anpd.model.cache.state_layer import CONVOLUTION, DELTA_RULE, StateLayer
from anpd.model.code import is_from_a_library
from anpd.model.compat import UNLIMITED
from anpd.model.patch.positions import OFFSETS
from anpd.model.verify import probe
from anpd.model.verify.limits import Limits
from anpd.model.verify.verifier import State

_MARGIN = 2  # Some models count positions from 2, so their positions run out that many tokens early.
_RECURRENCES = {"conv": CONVOLUTION, "linear_attention": DELTA_RULE}  # what each layer type needs to take trees


class Room(NamedTuple):
    tokens: int  # how many tokens can be fed before something changes; -UNLIMITED if it changes with every token
    reason: str  # what changes


class Rules:
    """The rules for the segment that begins at `state`. `fused` is that of the patched model's `Context`."""

    def __init__(self, state: State, limits: Limits, fused: set[str], max_length: int) -> None:
        self._state, self._limits, self._fused = state, limits, fused
        self.cache = cache = KVCache(state.cache)
        self.length = int(state.cache.get_seq_length()) if cache.attention else state.ids.shape[1] - 1
        self.room = self._room(max_length)
        # Each layer type has a window, 0 for full attention, or None if it takes no mask.
        self.windows: dict[str, int | None] = dict.fromkeys(limits.windows, 0)
        self._horizon = UNLIMITED  # Past this length, a tree mask may be wrong.
        self.why_no_tree = self._why_no_tree() or self._find_windows()

    def slots(self, mode: str) -> int:
        """How many slots the passes may take in this mode."""
        return min(self.room.tokens, self._horizon - self.length) if mode == "tree" else self.room.tokens

    def _room(self, max_length: int) -> Room:
        state, limits, length = self._state, self._limits, self.length
        positions = state.kwargs.get(state.key("position_ids"))
        # Models differ in which of these they hold against their limit.
        counts = {length, state.ids.shape[1] - 1, length if positions is None else int(positions[..., -1].max())}
        if limits.dynamic_rope_from is not None and max(counts) >= limits.dynamic_rope_from - _MARGIN:
            return Room(-UNLIMITED, f"past {limits.dynamic_rope_from} tokens the model's rope changes with every token")
        rooms = [
            Room(limit - _MARGIN - count, f"the model's positions end or change at {limit} tokens")
            for limit in limits.switches
            for count in counts
            if count <= limit
        ]
        if ties := limits.ties_from:  # How topk breaks a tie depends on how many scores the pass has.
            rooms.append(Room(ties - length, f"past {ties} tokens the model's indexer breaks ties anew in every pass"))
        layers: list[Any] = [*self.cache.attention.values(), *self.cache.recurrent.values()]
        ends = [end for layer in layers if (end := layer.last_slot)]
        if ends and (self.cache.recurrent or min(ends) < length + max_length - state.ids.shape[1]):
            rooms.append(Room(min(ends) - length, f"the static cache ends at {min(ends)} tokens"))
        room = min(rooms, default=Room(UNLIMITED, ""))
        return room._replace(tokens=-UNLIMITED) if room.tokens < -_MARGIN else room

    def _why_no_tree(self) -> str | None:
        state, cache, layer_types = self._state, self.cache, self._limits.layer_types
        for other in cache.recurrent.values():
            if not (cache.attention and (needs := StateLayer.needs(other.real)) and needs <= self._fused):
                return other.why_no_tree
        mask = state.kwargs.get(state.key("attention_mask"))
        if isinstance(mask, Tensor) and mask.shape[-1] != self.length + 1:
            return "the attention mask and the cache differ in length"
        if cause := _why_model_takes_no_tree(state, self._fused):
            return cause
        if layer_types and max((*cache.attention, *cache.recurrent), default=0) >= len(layer_types):
            return "the cache has more layers than the config has layer types"  # The model runs some layers twice.
        return None

    def _find_windows(self) -> str | None:
        """Fill in `windows` and the horizon. Returns why they rule trees out, if they do."""
        limits, windowed = self._limits, set()
        self.windows |= {limits.type_of(index): None for index in self.cache.recurrent if limits.layer_types}
        for index, layer in self.cache.attention.items():
            layer_type, held = limits.type_of(index), layer.window
            declared = limits.windows[layer_type]
            if declared is None or (held and self.windows[layer_type] not in (0, held)) or held > declared:
                return f"there is no tree mask for the model's {layer_type} layers"
            self.windows[layer_type] = held
            # A static layer that is shorter than the window never fills, so its length need not equal the window.
            if held and (held == declared or layer.real.is_compileable):
                windowed.add(layer_type)
        self._horizon, setting = limits.tree_horizon(windowed) or (UNLIMITED, "")
        near = self._horizon - self.length < probe.ROOM
        return f"past {self._horizon} tokens the model's {setting} rules out a tree mask" if near else None


def may_take_trees(state: State, limits: Limits, fused: set[str]) -> bool:
    """Whether trees are possible, as far as can be told before the prefill has filled the cache."""
    unmasked = [layer_type for layer_type, window in limits.windows.items() if window is None]
    return not _why_model_takes_no_tree(state, fused) and all(_RECURRENCES.get(name) in fused for name in unmasked)


def _why_model_takes_no_tree(state: State, fused: set[str]) -> str | None:
    if not is_from_a_library(state.model.prepare_inputs_for_generation):
        return "the model prepares the inputs of each pass in a way of its own"
    if not (compat.takes_position_ids(state.model) or OFFSETS in fused):
        return "the model takes no position ids"
    name = compat.attention_name(state.model)
    return None if name in ("sdpa", "eager") else f"{name} attention takes no tree mask"
