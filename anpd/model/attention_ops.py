"""The operations that an attention module calls as functions: attention itself, and the rotation.

The module keeps its own forward, which is made to find ours among its globals.
"""

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from anpd.kernels import attention, rowwise
from anpd.kernels.selection import Kernels
from anpd.model.code import Code
from anpd.model.trace import Trace

_EXTRAS = ("position_bias", "softcap", "s_aux", "head_mask")
_MOST_FOLDED = 64  # tokens; for more, repeating the mask costs more than repeating the keys


class _Ops(Protocol):
    kernels: Kernels
    dtype: torch.dtype

    @property
    def code_of(self) -> Callable[[type], Code]: ...

    def leaves_to_torch(self, positions: int) -> bool: ...

    def remembered(self, key: Hashable, recognise: Callable[[], Any]) -> Any: ...


def forward_for(kind: Any, ops: _Ops) -> Any:
    """The class's forward with our functions in place of its own; None if it calls none that we have."""
    chain = [kind.forward]
    while hasattr(chain[-1], "__wrapped__"):
        chain.append(chain[-1].__wrapped__)
    if not all(isinstance(function, types.FunctionType) for function in chain):
        return None
    scope, ours = chain[-1].__globals__, dict[str, Any]()
    for name in filter(scope.__contains__, chain[-1].__code__.co_names):
        theirs = scope[name]
        if name == "ALL_ATTENTION_FUNCTIONS" and theirs.get("sdpa") is sdpa_attention_forward:
            ours[name] = AttentionInterface()
            ours[name].update({**theirs, "sdpa": functools.partial(_attend, ops)})
        elif "rotary" in name and "rotation" in ops.kernels and (code := ops.code_of(kind)).is_library:
            matches = ops.remembered((name, code.functions), functools.partial(_is_rotation, theirs, ops.dtype))
            ours |= {name: functools.partial(_rotate, theirs)} if matches else {}
    return _with_globals(kind.forward, ours) if ours else None


def _with_globals(function: Any, names: dict[str, Any]) -> Any:
    """A copy of a function, and of the decorators around it, that sees other values for some globals."""
    scope, cells = function.__globals__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        inside = types.CellType(_with_globals(wrapped, names))
        cells = cells and tuple(inside if cell == types.CellType(wrapped) else cell for cell in cells)
    else:
        scope = {**scope, **names}
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _attend(
    ops: _Ops, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    mask, out = attention_mask, None
    usual = not (args or kwargs.get("dropout") or any(kwargs.get(name) is not None for name in _EXTRAS))
    if usual and query.dim() == key.dim() == 4:
        _, heads, tokens, size = query.shape
        scale = size**-0.5 if kwargs.get("scaling") is None else kwargs["scaling"]
        causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
        if isinstance(scale, int | float) and "attention" in ops.kernels and not ops.leaves_to_torch(tokens):
            out = attention.attention(
                query, key, value, mask, float(scale), bool(tokens > 1 and mask is None and causal)
            )
        shared_mask = isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[1:3] == (1, tokens)
        if out is None and tokens <= _MOST_FOLDED and shared_mask and heads > key.shape[1] == value.shape[1]:
            out = attention.folded(query, key, value, mask, scale)
    if out is None:
        return sdpa_attention_forward(module, query, key, value, mask, *args, **kwargs)
    return out, None


def _is_rotation(function: Any, dtype: torch.dtype) -> bool:
    shapes = {"q": (1, 3, 2, 10), "k": (1, 3, 2, 10), "cos": (1, 2, 10), "sin": (1, 2, 10)}
    inputs = {name: torch.ones(shape, dtype=dtype, device="cpu") for name, shape in shapes.items()}
    (q, k, cos, sin), trace = inputs.values(), Trace(inputs)
    wanted = trace.of(lambda: [rowwise.rotate_reference(x, cos, sin) for x in (q, k)])
    return wanted is not None and trace.of(lambda: function(q, k, cos, sin)) == wanted


def _rotate(theirs: Callable[..., Any], *args: Tensor, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs:
        q, k, cos, sin = args
        turned = rowwise.rotate(q, cos, sin), rowwise.rotate(k, cos, sin)
        if turned[0] is not None and turned[1] is not None:
            return turned
    return theirs(*args, **kwargs)
