"""The products of a mixture of experts. Each chosen expert is read once, for all the tokens that chose it.

The kernel gathers those tokens, runs the kernel of the weights' own format on them, and scatters the results.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from anpd.kernels import simd as v
from anpd.kernels.launch import FIELDS, HEADER, KINDS, MEMO, Kernel, call, dense, start
from anpd.kernels.linear import Weights
from anpd.kernels.shares import TOGETHER, share_of


@dataclass(frozen=True)
class Experts:
    """`count` matrices of one format, each `step` bytes after the one before."""

    first: Weights
    count: int
    step: int

    def linear(self, x: Tensor, ids: Tensor, bias: Tensor | None = None) -> Tensor | None:
        """What `reference` gives, or None for operands that the kernel cannot read."""
        dtype, x, ids, (outputs, width) = x.dtype, x.contiguous(), ids.contiguous(), self.first.shape
        if not (dtype in KINDS and dense(x, dtype) and dense(ids, torch.int64) and ids.dim() == 2 and ids.numel()):
            return None
        if x.shape not in ((len(ids), width), (ids.numel(), width)):
            return None
        bias = None if bias is None else bias.contiguous()
        if not (bias is None or (dense(bias, dtype) and bias.shape == (self.count, outputs))):
            return None
        # An expert serves only so many tokens at a time, which also bounds each thread's scratch memory.
        tokens, chosen = min(len(ids), TOGETHER), ids.shape[1]
        size, out = x.element_size(), x.new_empty((ids.numel(), outputs))
        if (product := self.first.job(out, x, tokens, bias, None, 0)) is None:
            return None
        fields = np.frombuffer(product.fields.ljust(FIELDS, b"\0"), np.uint8)
        own = -(-(FIELDS + tokens * (8 + (width + outputs) * size) + 128 + HEADER) // 128) * 128
        parts = -(-2 * torch.get_num_threads() // chosen)  # Even one token's experts then keep all threads busy.
        job = _route.job(
            ids.numel() * parts, own + product.scratch, out, x, ids, product.address, fields.ctypes.data, own,
            ids.numel(), ids.numel() // len(x), tokens, self.count, self.step, width, outputs, size,
        )  # fmt: skip
        job.operands = (*job.operands, *product.operands[2:], fields)
        start(job)
        return out


def reference(x: Tensor, ids: Tensor, matrices: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply each token by each of its experts, `ids` [tokens, chosen], giving [tokens * chosen, outputs].

    `x` has one row for each token, or one for each (token, choice) pair.
    """
    ids = ids.flatten()
    out = (matrices[ids] @ x.repeat_interleave(len(ids) // len(x), dim=0)[..., None])[..., 0]
    return out if bias is None else out + bias[ids]


@Kernel
def _route(
    piece: int, pieces: int, scratch: int, out: int, x: int, ids: int, product: int, fields: int, own: int,
    entries: int, repeats: int, most: int, experts: int, step: int, width: int, outputs: int, size: int,
) -> None:  # fmt: skip
    """Multiply tokens by their experts.

    `ids` has one entry for each (token, choice) pair, and every entry gets the same number of pieces. An expert can
    be named by many entries. Only the pieces of its first entry run: they divide the expert's outputs between them,
    and serve all the tokens that chose it, `most` at a time.
    """
    parts = pieces // entries
    entry, part = piece // parts, piece % parts
    expert = v.peek_integer(ids + 8 * entry)
    first, last = share_of(outputs, part, parts)
    if not 0 <= expert < experts:  # An id out of range means that no expert was chosen, and gives zeros.
        for at in range(out + (entry * outputs + first) * size, out + (entry * outputs + last) * size, size):
            v.write(at, v.FLOAT32 if size == 4 else v.BFLOAT16, 1, v.splat(0))
        return
    for earlier in range(entry):
        if v.peek_integer(ids + 8 * earlier) == expert:
            return

    places = scratch + FIELDS
    inputs = places + 8 * most
    results, bias = inputs + most * width * size, v.peek_integer(fields + 16)
    v.copy_bytes(scratch, fields, FIELDS)  # See `Weights.job` for the order of a product's fields.
    v.poke_integer(scratch, results)
    v.poke_integer(scratch + 8, inputs)
    v.poke_integer(scratch + 16, bias + expert * outputs * size if bias else 0)
    v.poke_integer(scratch + 32, v.peek_integer(fields + 32) + expert * step)
    while entry < entries:
        count = 0
        while entry < entries and count < most:
            if v.peek_integer(ids + 8 * entry) == expert:
                v.poke_integer(places + 8 * count, entry)
                v.copy_bytes(inputs + count * width * size, x + entry // repeats * width * size, width * size)
                count += 1
            entry += 1
        v.poke_integer(scratch + 24, count)
        if count:
            v.poke_integer(scratch + own + MEMO, 0)
            call(product, part, parts, scratch + own, scratch)
        for i in range(count):
            target = out + (v.peek_integer(places + 8 * i) * outputs + first) * size
            v.copy_bytes(target, results + (i * outputs + first) * size, (last - first) * size)
