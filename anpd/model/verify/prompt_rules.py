"""What the model and a call's inputs allow: whether its prompt may be read in parts, and which tokens share a pass.

These rules cover what a short text cannot show. `resuming.py` checks the rest.
"""

import dataclasses
from typing import Any

import torch

from anpd.model import compat
from anpd.model.compat import UNLIMITED
from anpd.model.prefill import layers
from anpd.model.prefill.prompt import FEATURES, POSITIONS, TOKEN_TYPES, Prompt
from anpd.model.ranks import Ranks
from anpd.model.verify.limits import Limits
from anpd.model.verify.setup import Setup
from anpd.model.verify.verifier import State

_SCALARS = bool | int | float | str
_MASKED = {"sliding_attention", "chunked_attention"}  # The masks of these layer types allow for padding.
_ONE_ROW = "pass one prompt a call"


class Refused(Exception):
    """The prompt must be read whole and afresh. The message says why."""


def prompt_of(setup: Setup, state: State, config: Any) -> Prompt:
    """The call's prompt, unless a rule raises `Refused`."""
    prompt, limits = Prompt(state.ids, state.kwargs), setup.limits
    if cause := _why_not_this_model(setup) or _why_not_these_inputs(prompt) or why_too_long(prompt, limits):
        raise Refused(cause)
    if cause := layers.why_not_kept(state.cache, prompt.is_batch):
        raise Refused(cause)
    floor = max(_past_images(prompt, limits), _past_switches(prompt, limits, config))
    return dataclasses.replace(prompt, floor=min(floor, prompt.length))


def switches_passed(prompt: Prompt, limits: Limits) -> tuple[int, ...]:
    """The switches that the prompt's length has passed, and then those that its positions have."""
    return tuple(switch for count in (prompt.length, prompt.span) for switch in limits.switches if count > switch)


def why_too_long(prompt: Prompt, limits: Limits) -> str | None:
    length = max(prompt.length, prompt.span)
    if length >= (limit := limits.dynamic_rope_from or UNLIMITED):
        return f"past {limit} tokens the model's rope changes with every token"
    if length >= (limit := limits.ties_from or UNLIMITED):
        return f"past {limit} tokens the model's indexer breaks ties anew in every pass"
    horizon, setting = limits.tree_horizon(_MASKED) or (UNLIMITED, "")
    if any(prompt.pads) and length > horizon:
        return f"past {horizon} tokens the model's {setting} may depend on the padding; {_ONE_ROW}"
    return None


def _why_not_this_model(setup: Setup) -> str | None:
    if setup.original.config.is_encoder_decoder:
        return "an encoder reads its whole input at once"
    if Ranks(setup.original).are_several:
        return "the model is spread over several processes"
    if code := setup.findings.users or setup.patched.hook():
        return f"{code} may act otherwise in each call"
    if not setup.is_stable:
        return "the model's own code may act otherwise in each call"
    if setup.patched.rounds_activations:
        return "the model quantises its activations, whose rounding depends on the whole prompt"
    return "the model is compiled" if setup.compiled else None


def _why_not_these_inputs(prompt: Prompt) -> str | None:
    if (cache := compat.cache_in(prompt.kwargs)) is not None and compat.is_users(cache):
        return "the call brings its own KV cache"
    for name, value in prompt.other_inputs.items():
        if name != FEATURES and not isinstance(value, _SCALARS):
            return f"the call gives {name}, whose effect on each token is unknown"
    if not prompt.is_regular:
        return "the call's masks or positions do not match its tokens"
    if (prompt.mask[:, :-1] > prompt.mask[:, 1:]).any() or not prompt.mask[:, -1].all():
        return "the prompt's padding is not all on the left"
    return None


def _past_images(prompt: Prompt, limits: Limits) -> int:
    """The tokens of an image may see one another, and so may those of one type. So all share a pass with the next."""
    special = torch.zeros_like(prompt.ids, dtype=torch.bool, device="cpu")
    if FEATURES in prompt.other_inputs:
        special = torch.isin(prompt.ids, prompt.ids.new_tensor(list(limits.placeholders))).cpu()
        if not special.any():
            raise Refused("no token of the prompt marks the place of its image or audio")
    for name in prompt.per_token.keys() & set(TOKEN_TYPES):
        types = prompt.per_token[name].cpu()
        special |= (types != types[:, -1:]) & prompt.mask
    if not special.any():
        return 0
    if prompt.is_batch:
        raise Refused(f"the batch has images, audio or several token types; {_ONE_ROW}")
    return int(special[0].nonzero().max()) + 2


def _past_switches(prompt: Prompt, limits: Limits, config: Any) -> int:
    """Past a switch, LongRoPE rotates all tokens of a pass another way. So even the first pass must end past it."""
    if not (passed := switches_passed(prompt, limits)):
        return 0
    if prompt.is_batch or config.prefill_chunk_size:
        cure = _ONE_ROW if prompt.is_batch else "leave out prefill_chunk_size"
        raise Refused(f"the model's positions change at {max(passed)} tokens; {cure}")
    positions = prompt.per_token.get(POSITIONS, torch.arange(prompt.length)).reshape(-1, prompt.length).amax(0)
    return max(max(switch, int((positions >= switch).int().argmax())) + 1 for switch in passed)
