"""Recognise how a linear layer's weights are stored. Each format is a class of `kernels.linear.Weights`."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from anpd.kernels import int8, transposed
from anpd.kernels.experts import Experts
from anpd.kernels.launch import PLAIN
from anpd.kernels.linear import Dense, Int8, Weights
from anpd.kernels.selection import Kernels
from anpd.model.packed import PackedTensor
from anpd.model.patch import quantization
from anpd.model.replay import capture

SCATTERED = "scattered"  # This stands for weights that are adjacent in memory along neither of their dimensions.


def weights_of(weight: Any, kernels: Kernels) -> Any:
    """A `Weights` or an `Experts` that reads this tensor in place, or None if no kernel reads its format."""
    if type(weight) is PackedTensor:
        return _packed(weight, kernels)
    if weight is not None and weight.dim() == 3:
        return _experts_of(weight, kernels)
    if type(weight) in PLAIN:
        return _plain(weight, kernels)
    return None if quantization.is_declared_in(weight) else _torchao_int8(weight, kernels)


def _plain(matrix: Tensor, kernels: Kernels) -> Weights | None:
    if not transposed.suits(matrix):
        return Dense(matrix) if "linear" in kernels else None
    with capture.unrecorded():
        stored = matrix.T
    return transposed.Transposed(stored) if kernels.check("transposed") else None


def _packed(weight: PackedTensor, kernels: Kernels) -> Weights | Experts | None:
    if weight.is_transposed or not kernels.check(weight.format.name):
        return None
    if weight.panels.dim() == 1:
        return weight.matrix
    return Experts(weight.matrix, *weight.panels.shape) if kernels.check("experts") else None


def is_scattered(weight: Any) -> bool:
    return type(weight) in PLAIN and weight.layout is torch.strided and 1 not in weight.stride()[-2:]


def is_transposed_layer(module: Any) -> bool:
    weight = module._parameters.get("weight")
    return isinstance(module, Conv1D) or (type(weight) in PLAIN and transposed.suits(weight))


def layout_of(weight: Any) -> tuple[type, bool]:
    """The facts about a weight that decide which kernel reads it."""
    return type(weight), type(weight) in PLAIN and transposed.suits(weight)


def _torchao_int8(weight: Any, kernels: Kernels) -> Int8 | None:
    torchao, found = sys.modules.get("torchao.quantization"), None  # A torchao weight implies that it was imported.
    if type(weight) is getattr(torchao, "Int8Tensor", False) and getattr(weight, "act_pre_scale", None) is None:
        found = Int8(weight.qdata, weight.scale, None)  # torchao's own product ignores the zero points too.
    elif type(weight) is getattr(torchao, "IntxUnpackedToInt8Tensor", False):
        found = Int8(weight.qdata, weight.scale, weight.zero_point)
    return found if found and "int8" in kernels and found.is_readable() else None


def why_unread(name: str) -> str:
    if name == SCATTERED:
        return "some weights are not contiguous along any dimension, so our kernels collect them in every pass"
    if name == PackedTensor.__name__:
        return "some packed weights have no working kernel, and are expanded for every product"
    if name == "Int8Tensor":
        return f"our kernels read {name} only with one scale a row, and rows that are a multiple of {int8.GROUP}"
    if name == "IntxUnpackedToInt8Tensor":
        return f"our kernels read {name} only in groups that are a multiple of {int8.GROUP}"
    return f"no kernel of ours reads weights of type {name}"


def _experts_of(weight: Any, kernels: Kernels) -> Experts | None:
    """`weight` is [experts, outputs, inputs], and may be a view of [experts, inputs, outputs]."""
    if type(weight) not in PLAIN or not kernels.check("experts"):
        return None
    with capture.unrecorded():
        matrix = weight[0]
    first = _plain(matrix, kernels)
    return Experts(first, len(weight), weight.stride(0) * weight.element_size()) if first else None
