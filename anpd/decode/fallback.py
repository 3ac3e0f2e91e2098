"""When a whole call must run transformers' own loop, and why."""

from typing import Any

from torch import Tensor
from transformers import GenerationMixin
from transformers.integrations.fsdp import is_fsdp_managed_module

from anpd.decode.request import Request
from anpd.model import compat, modes
from anpd.model.ranks import Ranks, is_distributed
from anpd.model.reach import reachable
from anpd.model.users_code import Findings

_CALLBACKS = "logits_processor", "stopping_criteria", "streamer"
_CURE = "if that does no harm, give the assistant trust_hooks=True"
_WORTH_A_PROBE = 16  # Drafts in fewer tokens than this save fewer passes than a probe takes.


def why_plain(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """The reason that lies in the arguments of `_sample`, if any."""
    if type(model)._sample is not GenerationMixin._sample or len(args) != 1 or args[0].dim() != 2:
        return f"{type(model).__name__} has a decoding loop of its own"
    config = kwargs["generation_config"]
    adapter = getattr(model.prepare_inputs_for_generation, "__self__", model)
    if adapter is not model and getattr(getattr(adapter, "active_peft_config", None), "is_prompt_learning", False):
        return "prompt tuning rewrites the inputs of every pass"
    if not kwargs.get("use_cache"):
        return "use_cache=False leaves no cache to draft on; pass use_cache=True"
    if kwargs.get("synced_gpus"):
        return "synced_gpus needs the same passes on every rank"
    if is_distributed() and is_fsdp_managed_module(model) and Ranks(model).are_several:
        return "FSDP needs the same passes on every rank, whatever their prompts"
    pads = any(hasattr(criterion, "eos_token_id") for criterion in kwargs["stopping_criteria"])
    if pads and (pad := config._pad_token_tensor) is not None and (pad.numel() > 1 or pad.is_floating_point()):
        return "the padding is not one token id; pass a whole number as pad_token_id"
    if config.return_dict_in_generate and (config.output_attentions or config.output_hidden_states):
        return "attentions and hidden states are returned one pass a token"
    return modes.why_missing(modes.FOR_DRAFTS)


def why_untrusted(request: Request, findings: Findings, ranks: Ranks) -> str | None:
    """The reason that lies in the user's hooks and patches, on any rank."""
    everywhere = ranks.gather((findings.users, request.trust_hooks))
    if users := next((users for users, is_trusted in everywhere if users and not is_trusted), None):
        return f"drafted tokens would also go through {users}; {_CURE}"
    if len({users is None for users, _ in everywhere}) > 1:
        return "only some ranks run a hook or a patch, so they could not prove drafts safe together"
    return None


def why_cache_is_used(request: Request, kwargs: dict[str, Any], ranks: Ranks) -> str | None:
    """While we draft, the user's cache holds drafted tokens, and lags behind the accepted ones."""
    cache, given = compat.cache_in(kwargs), [kwargs.get(name) for name in _CALLBACKS]
    is_used = False
    if cache is not None and compat.is_users(cache) and not request.trust_hooks:
        is_used = not set(map(id, compat.parts_of_cache(cache))).isdisjoint(map(id, reachable(given)))
    cause = "a logits processor, stopping criterion or streamer refers to the cache, which would hold drafted tokens"
    return f"{cause}; {_CURE}" if any(ranks.gather(is_used)) else None


def why_too_short(request: Request, findings: Findings, ids: Tensor, config: Any) -> str | None:
    """The user's code is probed in every call, which a short answer does not repay."""
    if findings.is_stable or request.draft_tokens is not None or config.max_length - ids.shape[1] >= _WORTH_A_PROBE:
        return None
    return (
        f"an answer of under {_WORTH_A_PROBE} tokens does not repay a probe of your code; give a number as draft_tokens"
    )
