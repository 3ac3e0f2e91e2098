"""Recognise how a linear layer's weights are stored. Each format is a class of `kernels.linear.Weights`."""

import sys
from typing import Any

from torch import nn

from anpd.kernels.experts import Experts
from anpd.kernels.launch import PLAIN
from anpd.kernels.linear import INT8_GROUP, Dense, Int8
from anpd.kernels.selection import Kernels
from anpd.kernels.transposed import Transposed
from anpd.model.replay import capture


def weights_of(weight: Any, kernels: Kernels) -> Any:
    """A `Weights` or an `Experts` that reads this tensor in place, or None if no kernel reads its format."""
    if weight is not None and weight.dim() == 3:
        return _experts_of(weight, kernels)
    if type(weight) in PLAIN:
        return Dense(weight) if "linear" in kernels else None
    return None if _rounds_activations(weight) else _torchao_int8(weight, kernels)


def _torchao_int8(weight: Any, kernels: Kernels) -> Int8 | None:
    torchao, found = sys.modules.get("torchao.quantization"), None  # A torchao weight implies that it was imported.
    if type(weight) is getattr(torchao, "Int8Tensor", False) and getattr(weight, "act_pre_scale", None) is None:
        found = Int8(weight.qdata, weight.scale, None)  # torchao's own product ignores the zero points too.
    elif type(weight) is getattr(torchao, "IntxUnpackedToInt8Tensor", False):
        found = Int8(weight.qdata, weight.scale, weight.zero_point)
    return found if found and "int8" in kernels and found.is_readable() else None


def why_unread(name: str) -> str:
    if name == "Int8Tensor":
        return f"our kernels read {name} only with one scale a row, and rows that are a multiple of {INT8_GROUP}"
    if name == "IntxUnpackedToInt8Tensor":
        return f"our kernels read {name} only in groups that are a multiple of {INT8_GROUP}"
    return f"no kernel of ours reads weights of type {name}"


def _experts_of(weight: Any, kernels: Kernels) -> Experts | None:
    """`weight` is [experts, outputs, inputs], and may be a view of [experts, inputs, outputs]."""
    if type(weight) not in PLAIN or not kernels.check("experts"):
        return None
    with capture.unrecorded():
        first = Dense(weight[0]) if weight.is_contiguous() else Transposed(weight[0].T)
    usable = "linear" in kernels if weight.is_contiguous() else kernels.check("transposed")
    return Experts(first, len(weight), weight.stride(0) * weight.element_size()) if usable else None


def rounds_activations(module: nn.Module) -> bool:
    """Whether a layer quantises its input, which amplifies any change in rounding."""
    weight = module._parameters.get("weight")
    if type(module).__name__ == "Linear8bitLt":  # bitsandbytes even chooses outliers across the tokens of a pass.
        return True
    in_quanto = vars(module).get("activation_qtype") is not None
    return in_quanto or (type(weight) not in PLAIN and _rounds_activations(weight))


def _rounds_activations(weight: Any) -> bool:
    settings = ("act_quant_kwargs", "activation_quantization", "input_quant_func")
    return any(getattr(weight, name, None) is not None for name in settings)
