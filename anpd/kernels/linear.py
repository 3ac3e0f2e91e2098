"""Matrix products on weights that are read in place: dense ones, and int8 ones with float activations."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anpd.kernels import int8, product
from anpd.kernels.launch import KINDS, Job, dense, readable, start
from anpd.kernels.product import GELU_TANH, SILU

ACTIVATIONS = {SILU: F.silu, GELU_TANH: lambda x: F.gelu(x, approximate="tanh")}


class Weights(ABC):
    """A matrix [outputs, inputs] in one format. A product returns None for operands that it cannot read."""

    shape: tuple[int, ...]

    @abstractmethod
    def dequantized(self) -> Tensor:
        """The matrix as ordinary numbers, for the torch reference."""

    @abstractmethod
    def job(self, out: Tensor, x: Tensor, tokens: int, bias: Tensor | None, up: Any, activation: int) -> Job | None:
        """The job that writes `out`, or None if the kernel cannot run. `up` is None, or weights like these.

        The experts' kernel relies on two things in every format: the job's fields begin with out, x, bias, tokens
        and the weights, and for up to `TOGETHER` tokens each piece computes its `share_of` the outputs.
        """

    def linear(self, x: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor | None:
        """What `F.linear` gives with these weights."""
        return self._run(x, bias, None, 0, out)

    def gated(self, x: Tensor, up: "Weights", activation: int) -> Tensor | None:
        """What `gated_reference` gives with these weights as the gate, in one launch."""
        return self._run(x, None, up, activation) if type(up) is type(self) and up.shape == self.shape else None

    def _run(
        self, x: Tensor, bias: Tensor | None, up: Any, activation: int, out: Tensor | None = None
    ) -> Tensor | None:
        dtype, shape, x = x.dtype, x.shape, x.contiguous()
        if not (dtype in KINDS and dense(x, dtype) and len(self.shape) == 2 and shape[-1:] == self.shape[1:]):
            return None
        outputs, width = self.shape
        if not (outputs and x.numel()) or not (bias is None or (readable(bias, dtype) and bias.shape == (outputs,))):
            return None
        out = x.new_empty((*shape[:-1], outputs)) if out is None else out
        if (job := self.job(out, x, x.numel() // width, bias, up, activation)) is None:
            return None
        start(job)
        return out


def gated_reference(x: Tensor, gate: Tensor, up: Tensor, activation: int) -> Tensor:
    return ACTIVATIONS[activation](F.linear(x, gate)) * F.linear(x, up)


class Dense(Weights):
    """A matrix of any strides. A row whose numbers are not adjacent is collected in every product, which is slow."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix, self.shape = matrix, matrix.shape

    def dequantized(self) -> Tensor:
        return self.matrix

    def job(self, out: Tensor, x: Tensor, tokens: int, bias: Tensor | None, up: Any, activation: int) -> Job | None:
        if not readable(self.matrix, x.dtype) or (up and not readable(up.matrix, x.dtype)):
            return None
        matrices = self.matrix, None, None, up and up.matrix, None, None
        return product.job(out, x, tokens, bias, activation, matrices)


class Int8(Weights):
    """Weights that equal (levels - zeros) * scales. `scales` and `zeros` are [outputs, groups in a row].

    With no `zeros`, a row has one scale, which is applied to its sum.
    """

    def __init__(self, levels: Tensor, scales: Tensor, zeros: Tensor | None) -> None:
        self.levels, self.scales, self.zeros, self.shape = levels, scales, zeros, levels.shape

    def is_readable(self) -> bool:
        scales, zeros = self.scales, self.zeros
        if not (dense(self.levels, torch.int8) and scales.dtype in KINDS and dense(scales, scales.dtype)):
            return False
        if not len(self.shape) == scales.dim() == 2 or len(scales) != self.shape[0] or not scales.numel():
            return False
        grouped = scales.shape[1] == 1 if zeros is None else dense(zeros, torch.int8) and zeros.shape == scales.shape
        return grouped and self.shape[1] % (scales.shape[1] * int8.GROUP) == 0

    def dequantized(self) -> Tensor:
        groups = self.levels.unflatten(1, (self.scales.shape[1], -1)).to(self.scales.dtype)
        return ((groups if self.zeros is None else groups - self.zeros[..., None]) * self.scales[..., None]).flatten(1)

    def job(self, out: Tensor, x: Tensor, tokens: int, bias: Tensor | None, up: Any, activation: int) -> Job | None:
        scales = self.scales
        if up and (up.scales.shape != scales.shape or up.scales.dtype != scales.dtype):
            return None
        matrices = self.levels, scales, self.zeros, *((up.levels, up.scales, up.zeros) if up else [None] * 3)
        return product.job(out, x, tokens, bias, activation, matrices, scales.shape[1], KINDS[scales.dtype])
