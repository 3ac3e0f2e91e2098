"""The operations that a module calls as functions: attention, the rotation, a convolution and the delta rule.

The module keeps its own forward, which is made to find ours among its globals.
"""

import functools
import types
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from anpd.kernels import rowwise
from anpd.model import attention_ops, state_layers
from anpd.model.attention_ops import Context
from anpd.model.trace import Trace


def forward_for(kind: Any, ops: Context) -> Any:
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
            ours[name].update({**theirs, "sdpa": functools.partial(attention_ops.sdpa, ops)})
        elif not (callable(theirs) and (code := ops.code_of(kind)).is_library):
            continue
        elif name == "eager_attention_forward" and "attention" in ops.kernels:
            ours[name] = attention_ops.Eager(ops, theirs, code)
        elif name in state_layers.FUNCTIONS:
            ops.kernels.check("recurrence")
            ops.on_trees.add(state_layers.FUNCTIONS[name])
            ours[name] = functools.partial(state_layers.FUNCTIONS[name], ops.kernels, theirs)
        elif "rotary" in name and "rotation" in ops.kernels:
            matches = ops.remembered((name, code.functions), functools.partial(_is_rotation, theirs, ops.kernels.dtype))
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


def _is_rotation(function: Any, dtype: torch.dtype) -> bool:
    shapes = {"q": (1, 3, 2, 10), "k": (1, 3, 2, 10), "cos": (1, 2, 10), "sin": (1, 2, 10)}
    inputs = {name: torch.ones(shape, dtype=dtype, device="cpu") for name, shape in shapes.items()}
    (q, k, cos, sin), trace = inputs.values(), Trace(inputs)
    wanted = trace.of(lambda: [rowwise.rotate_reference(x, cos, sin) for x in (q, k)])
    return wanted is not None and trace.of(lambda: function(q, k, cos, sin)) == wanted


def _rotate(theirs: Any, *args: Tensor, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs:
        q, k, cos, sin = args
        turned = rowwise.rotate(q, cos, sin), rowwise.rotate(k, cos, sin)
        if turned[0] is not None and turned[1] is not None:
            return turned
    return theirs(*args, **kwargs)
