"""Faster forwards for the operations that many architectures share.

transformers repeats these word for word from model to model. So an operation is replaced only where its
bytecode is that of Llama's, and whatever a kernel declines goes to the model's own code.
"""

import functools
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import ACT2FN
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama as llama

from anpd.kernels import attention, linear, rowwise
from anpd.kernels.choice import NARROW, Chooser
from anpd.kernels.launch import dense
from anpd.model import capture as tape
from anpd.model.patch import Forward, has_hooks

_SILU = (nn.SiLU, type(ACT2FN["silu"]))
_ATTENTION_EXTRAS = ("position_bias", "softcap", "s_aux", "head_mask")


def _same_code(function: Any, known: Any) -> bool:
    """Whether `function` is a copy of transformers' own `known`, which nobody has patched."""
    ours, theirs = (getattr(f, "__code__", None) for f in (function, known))
    if ours is None or theirs is None or hasattr(function, "__wrapped__") or theirs.co_filename != llama.__file__:
        return False
    return _outline(ours) == _outline(theirs)


@functools.cache
def _outline(code: types.CodeType) -> tuple[Any, ...]:
    constants = [value for value in code.co_consts if value is not None and not isinstance(value, str)]
    return code.co_code, code.co_names, code.co_argcount, constants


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


class Tuning:
    """Gives each module of a twin its forward."""

    def __init__(self, chooser: Chooser) -> None:
        self._chooser = chooser
        self._attention_forwards: dict[type, Any] = {}

    def __call__(self, original: Any, copy: Any) -> Forward | None:
        kind: Any = type(original)
        if self._chooser.native:
            if kind is nn.Linear and self._is_plain_linear(original):
                return self._linear(original)
            if _same_code(kind.forward, llama.LlamaRMSNorm.forward):
                return self._norm(original)
            if _same_code(kind.forward, llama.LlamaMLP.forward) and self._is_plain_gate(original):
                return self._mlp(original, copy)
        if kind not in self._attention_forwards:
            self._attention_forwards[kind] = self._attention_forward(kind)
        forward = self._attention_forwards[kind]
        return forward and types.MethodType(forward, copy)

    @staticmethod
    def _is_plain_linear(module: Any) -> bool:
        if type(module) is not nn.Linear or "forward" in vars(module) or "bias" not in module._parameters:
            return False
        weight = module._parameters.get("weight")
        return weight is not None and dense(weight, weight.dtype) and weight.dim() == 2 and weight.numel() > 0

    def _is_plain_gate(self, mlp: Any) -> bool:
        plain = all(self._is_plain_linear(part) and part.bias is None for part in (mlp.gate_proj, mlp.up_proj))
        return plain and type(mlp.act_fn) in _SILU and "forward" not in vars(mlp.act_fn)

    def _on_lanes(self, module: nn.Linear) -> Forward:
        """A quick test of whether the lanes are the choice for this layer and an input."""
        chosen = functools.cache(functools.partial(self._chooser.linear, module.weight))
        narrow = NARROW * module.weight.shape[1]
        return lambda x: chosen(x.numel() > narrow)

    def _linear(self, module: Any) -> Forward:
        parameters, on_lanes = module._parameters, self._on_lanes(module)

        def forward(input: Tensor) -> Tensor:
            weight, bias = parameters["weight"], parameters["bias"]
            out = linear.linear(input, weight, bias) if on_lanes(input) else None
            return F.linear(input, weight, bias) if out is None else out

        return forward

    @staticmethod
    def _norm(module: Any) -> Forward:
        def forward(hidden_states: Tensor) -> Tensor:
            out = rowwise.rms_norm(hidden_states, module.weight, module.variance_epsilon)
            return type(module).forward(module, hidden_states) if out is None else out

        return forward

    def _mlp(self, module: Any, copy: Any) -> Forward:
        gate, up, activation = module.gate_proj, module.up_proj, module.act_fn
        on_lanes = self._on_lanes(gate)

        def forward(*args: Tensor, **kwargs: Tensor) -> Tensor:
            out = None
            watched = has_hooks(gate) or has_hooks(up) or has_hooks(activation)
            if len(args) == 1 and not watched and on_lanes(args[0]):
                out = linear.gated(args[0], gate._parameters["weight"], up._parameters["weight"])
            return type(module).forward(copy, *args, **kwargs) if out is None else copy.down_proj(out)

        return forward

    def _attention_forward(self, kind: Any) -> Any:
        """The class's own forward, looking up our attention and rotation in place of its module's."""
        chain = [kind.forward]
        while hasattr(chain[-1], "__wrapped__"):
            chain.append(chain[-1].__wrapped__)
        if not all(isinstance(function, types.FunctionType) for function in chain):
            return None
        used, scope = chain[-1].__code__.co_names, chain[-1].__globals__
        names: dict[str, Any] = {}
        stock = scope.get("ALL_ATTENTION_FUNCTIONS") if "ALL_ATTENTION_FUNCTIONS" in used else None
        if stock is not None and stock.get("sdpa") is sdpa_attention_forward:
            names["ALL_ATTENTION_FUNCTIONS"] = ours = AttentionInterface()
            ours.update({**stock, "sdpa": self._attend})
        rotate = scope.get("apply_rotary_pos_emb") if "apply_rotary_pos_emb" in used else None
        if self._chooser.native and rotate is not None and _is_llamas_rotation(rotate):
            names["apply_rotary_pos_emb"] = functools.partial(_rotate, rotate)
        return _with_globals(kind.forward, names) if names else None

    def _attend(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        mask, out = attention_mask, None
        usual = not (args or kwargs.get("dropout") or any(kwargs.get(k) is not None for k in _ATTENTION_EXTRAS))
        if usual and query.dim() == key.dim() == 4:
            _, heads, tokens, size = query.shape
            scale = size**-0.5 if kwargs.get("scaling") is None else kwargs["scaling"]
            causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
            wide = tokens > NARROW
            if isinstance(scale, float) and self._chooser.attention(query, key, wide):
                out = (tape.recording() or attention).attention(
                    query, key, value, mask, scale, tokens > 1 and mask is None and causal
                )
            shared_mask = isinstance(mask, torch.Tensor) and mask.dim() == 4 and mask.shape[1:3] == (1, tokens)
            if out is None and not wide and shared_mask and heads > key.shape[1] == value.shape[1]:
                out = attention.folded(query, key, value, mask, scale)
        if out is None:
            return sdpa_attention_forward(module, query, key, value, mask, *args, **kwargs)
        return out, None


def _bare(function: Any) -> Any:
    """If the `kernels` package is installed, transformers wraps some functions in a module."""
    if isinstance(function, nn.Module) and hasattr(function, "kernel_layer_name"):
        cells = [cell.cell_contents for cell in getattr(type(function).forward, "__closure__", None) or ()]
        return next((value for value in cells if isinstance(value, types.FunctionType)), function)
    return function


def _is_llamas_rotation(function: Any) -> bool:
    function, known = _bare(function), _bare(llama.apply_rotary_pos_emb)
    if not (_same_code(function, known) and function.__defaults__ == (1,)):
        return False
    return _same_code(function.__globals__.get("rotate_half"), llama.rotate_half)


def _rotate(stock: Forward, *args: Tensor, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs:
        q, k, cos, sin = args
        turned = rowwise.rotate(q, cos, sin), rowwise.rotate(k, cos, sin)
        if turned[0] is not None and turned[1] is not None:
            return turned
    return stock(*args, **kwargs)
