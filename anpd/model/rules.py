"""How far a segment may go, and whether with trees, by the config and the cache. The probe checks the rest."""

from typing import Any

from torch import Tensor

from anpd.model import compat, probe
from anpd.model.code import is_from_a_library
from anpd.model.kv_cache import KVCache
from anpd.model.limits import FAR, Limits
from anpd.model.state_layers import StateLayer
from anpd.model.verifiers import State, TreeVerifier

MARGIN = 2  # Some models count positions from 2, so theirs run out that much early.


def room(state: State, cache: KVCache, limits: Limits, length: int, max_length: int) -> tuple[int, str]:
    """How many tokens can be fed after `length` before something changes, and what does."""
    positions = state.kwargs.get(state.key("position_ids"))
    counts = {length, state.ids.shape[1] - 1, length if positions is None else int(positions[..., -1].max())}
    if limits.dynamic_rope_from is not None and max(counts) >= limits.dynamic_rope_from - MARGIN:
        return -FAR, f"past {limits.dynamic_rope_from} tokens the model's rope changes with every token"
    rooms = [
        (limit - MARGIN - count, f"the model's positions end or change at {limit} tokens")
        for limit in limits.switches
        for count in counts
        if count <= limit
    ]
    if ties := limits.ties_from:  # topk breaks a tie by how many scores the pass has.
        rooms.append((ties - length, f"past {ties} tokens the model's indexer breaks ties anew in every pass"))
    layers: list[Any] = [*cache.attention.values(), *cache.recurrent.values()]
    ends = [end for layer in layers if (end := layer.last_slot)]
    if ends and (cache.recurrent or min(ends) < length + max_length - state.ids.shape[1]):
        rooms.append((min(ends) - length, f"the static cache ends at {min(ends)} tokens"))
    return min(rooms, default=(FAR, ""))


def for_trees(
    state: State, cache: KVCache, limits: Limits, length: int, on_trees: set[Any]
) -> tuple[dict[str, int | None], int, str | None]:
    """The window of each layer type (None: no mask), the length up to which trees are safe, and why not now.

    `on_trees` holds the functions of `state_layers` that the model calls.
    """
    for other in cache.recurrent.values():
        if not (on_trees and cache.attention and (needs := StateLayer.needs(other.real)) and needs <= on_trees):
            return {}, 0, other.why_no_tree
    if cause := _why_no_tree(state, cache, limits, length):
        return {}, 0, cause
    windows: dict[str, int | None] = dict.fromkeys(limits.windows, 0)
    windows |= {limits.type_of(index): None for index in cache.recurrent if limits.layer_types}
    windowed = set()
    for index, layer in cache.attention.items():
        kind, held = limits.type_of(index), layer.window
        declared = limits.windows[kind]
        if declared is None or (held and windows[kind] not in (0, held)) or held > declared:
            return {}, 0, f"there is no tree mask for the model's {kind} layers"
        windows[kind] = held
        # A static layer shorter than the window never fills, so it need not agree.
        if held and (held == declared or layer.real.is_compileable):
            windowed.add(kind)
    horizon, setting = limits.tree_horizon(windowed) or (FAR, "")
    near = horizon - length < probe.ROOM
    return windows, horizon, f"past {horizon} tokens the model's {setting} rules out a tree mask" if near else None


def _why_no_tree(state: State, cache: KVCache, limits: Limits, length: int) -> str | None:
    mask = state.kwargs.get(state.key("attention_mask"))
    if isinstance(mask, Tensor) and mask.shape[-1] != length + 1:
        return "the attention mask and the cache differ in length"
    if not is_from_a_library(state.model.prepare_inputs_for_generation):
        return "the model prepares the inputs of each pass in a way of its own"
    if not TreeVerifier.takes_positions(state):
        return "the model takes no position ids"
    if (name := compat.attention_name(state.model)) not in ("sdpa", "eager"):
        return f"{name} attention takes no tree mask"
    if limits.layer_types and max((*cache.attention, *cache.recurrent), default=0) >= len(
        limits.layer_types
    ):  # It runs some twice.
        return "the cache has more layers than the config has layer types"
    return None
