"""The table of fusions: the modules and functions that are replaced as a whole by one of our kernels.

Lowering is the general way onto a kernel. A fusion is the exception, for code that lowering cannot run, or runs
measurably slower; docs/internals.md gives the reason for each. No fusion goes by a family's name.
"""

import functools
import re
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from anpd.model.code import LIBRARIES, copy_of
from anpd.model.patch import attention, experts, formats, modules, positions, recurrence
from anpd.model.patch.site import Context, Fused, Site
from anpd.model.replay.backend import Forward


class Fusion(NamedTuple):
    replaces: str  # "forward" for a whole module, or a pattern for the name of a global that a forward calls
    kernel: str | None  # the kernel that it needs, as named in `kernels.checks`; None if it also works in torch
    recognise: Callable[[Site], Fused | None]  # This gives our version of the code at a site, or None if there is none.


TABLE = (
    Fusion("forward", "linear", modules.linear_layer),
    Fusion("forward", "norm", modules.rms_norm),
    Fusion("forward", "linear", modules.gated_mlp),
    Fusion("forward", "linear", experts.experts),
    Fusion("ALL_ATTENTION_FUNCTIONS", None, attention.sdpa),
    Fusion("eager_attention_forward", "attention", attention.EagerAttention),
    Fusion(".*rotary.*", "rotation", attention.rotation),
    Fusion("causal_conv1d_forward", None, recurrence.convolution),
    Fusion("torch_(chunk|recurrent)_gated_delta_rule", None, recurrence.delta_rule),
)


@functools.cache
def _fusions_for(name: str) -> list[Fusion]:
    return [fusion for fusion in TABLE if re.fullmatch(fusion.replaces, name)]


class Fuser:
    """Gives each module of a patched model its forward."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._by_class: dict[type, Forward | None] = {}

    def forward_for(self, module: Any, copy: Any) -> Forward:
        context, cls = self._context, type(module)
        context.has_transposed |= formats.is_transposed_layer(module)
        # A module without children runs on the user's own object, so that any state that it keeps stays there.
        site = Site(context, module, copy, types.MethodType(cls.forward, copy if module._modules else module))
        if context.counts_positions and context.runs_library_code(module):
            positions.add_relative(site)
            if embed := positions.absolute(site):
                return embed
        if not context.kernels.why_none and context.runs_library_code(module) and (fused := _fuse("forward", site)):
            return fused
        context.in_torch += any(weight is not None and weight.dim() > 1 for weight in module._parameters.values())
        if cls not in self._by_class:
            self._by_class[cls] = _with_fused_functions(site)
        forward = self._by_class[cls]
        return types.MethodType(forward, copy) if forward else site.theirs


def _fuse(name: str, site: Site) -> Forward | None:
    """The first fusion that recognises the site, with the model's own code behind it."""
    context, theirs = site.context, site.theirs
    for _, kernel, recognise in _fusions_for(name):
        if (kernel is None or kernel in context.kernels) and (ours := recognise(site)):
            break
    else:
        return None

    def run(*args: Any, **kwargs: Any) -> Any:
        out = ours(*args, **kwargs) if context.enabled and (kernel is None or kernel in context.kernels) else None
        return theirs(*args, **kwargs) if out is None else out

    return run


def _with_fused_functions(site: Site) -> Forward | None:
    """The class's own forward, made to find our functions among its globals; None if it calls none that we have."""
    chain = [type(site.module).forward]
    while hasattr(chain[-1], "__wrapped__"):
        chain.append(chain[-1].__wrapped__)
    if not all(isinstance(function, types.FunctionType) for function in chain):
        return None
    scope, ours = chain[-1].__globals__, dict[str, Any]()
    for name in filter(scope.__contains__, chain[-1].__code__.co_names):
        theirs = scope[name]
        if isinstance(theirs, AttentionInterface) and theirs.get("sdpa") is sdpa_attention_forward:
            if fused := _fuse(name, site._replace(theirs=sdpa_attention_forward)):
                ours[name] = AttentionInterface()
                ours[name].update({**theirs, "sdpa": fused})
        elif callable(theirs) and site.code.packages <= LIBRARIES and name != "forward":
            ours[name] = _fuse(name, site._replace(theirs=theirs))
    ours = {name: fused for name, fused in ours.items() if fused}
    return _with_globals(chain[0], ours) if ours else None


def _with_globals(function: Any, names: dict[str, Any]) -> Any:
    """A copy of a function, and of the decorators around it, that sees other values for some globals."""
    if wrapped := getattr(function, "__wrapped__", None):
        return copy_of(function, function.__globals__, _with_globals(wrapped, names))
    return copy_of(function, {**function.__globals__, **names})
