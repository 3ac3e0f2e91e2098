"""Fused versions of what torch does in many small operations. Each rounds wherever those operations would.

Each function returns None for operands that its kernel cannot read.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anpd.kernels import simd as v
from anpd.kernels.launch import KINDS, Kernel, dense, readable
from anpd.kernels.reductions import insert_ranked
from anpd.kernels.shares import pieces_for
from anpd.kernels.simd import LANES

# Families scale a normalised row in three ways, which round differently.
ROUND_THEN_SCALE, SCALE_THEN_ROUND, SCALE_BY_ONE_MORE = NORM_STYLES = range(3)


def rms_norm_reference(x: Tensor, weight: Tensor, epsilon: float, style: int = ROUND_THEN_SCALE) -> Tensor:
    exact = x.float()
    normal = exact * torch.rsqrt(exact.pow(2).mean(-1, keepdim=True) + epsilon)
    if style == ROUND_THEN_SCALE:
        return weight * normal.to(x.dtype)
    return (normal * (weight.float() if style == SCALE_THEN_ROUND else 1.0 + weight.float())).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, style: int = ROUND_THEN_SCALE) -> Tensor | None:
    dtype, x, weight = x.dtype, x.contiguous(), weight.contiguous()
    if not (dtype in KINDS and dense(x, dtype) and dense(weight, dtype)):
        return None
    work, width = x.numel(), weight.numel()
    if not work or weight.shape != x.shape[-1:]:
        return None
    out = torch.empty_like(x)
    _rms_norm(pieces_for(work), 0, out, x, weight, KINDS[dtype], work // width, width, style, epsilon)
    return out


@Kernel
def _rms_norm(
    piece: int, pieces: int, _: int, out: int, x: int, weight: int,
    kind: int, rows: int, width: int, style: int, epsilon: float,
) -> None:  # fmt: skip
    size, more = v.size_of(kind), v.splat(style == SCALE_BY_ONE_MORE)
    for row in range(rows * piece // pieces, rows * (piece + 1) // pieces):
        start = row * width * size
        squares = v.splat(0)
        for k in range(0, width, LANES):
            value = v.read(x + start + k * size, kind, width - k)
            squares = v.fma(value, value, squares)
        factor = v.splat(1 / math.sqrt(v.total(squares) / width + epsilon))
        for k in range(0, width, LANES):
            value = v.read(x + start + k * size, kind, width - k) * factor
            if style == ROUND_THEN_SCALE:
                value = v.rounded(value, kind)
            value = value * (v.read(weight + k * size, kind, width - k) + more)
            v.write(out + start + k * size, kind, width - k, value)


def rotate_reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply rotary positions to `x`, [batch, heads, tokens, size]. `cos` and `sin` are [batch or 1, tokens, size]."""
    half = x.shape[-1] // 2
    return x * cos.unsqueeze(1) + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin.unsqueeze(1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    dtype = x.dtype
    if not (dtype in KINDS and readable(x, dtype) and dense(cos, dtype) and dense(sin, dtype) and x.dim() == 4):
        return None
    (batch, heads, tokens, size), steps, shape = x.shape, x.stride(), cos.shape
    if steps[3] != 1 or size % 2 or shape != sin.shape or shape not in ((1, tokens, size), (batch, tokens, size)):
        return None
    out = x.new_empty((batch, heads, tokens, size))
    _rotate(
        pieces_for(4 * out.numel()), 0, out, x, *steps[:3], cos, sin, tokens * size * (shape[0] > 1),
        KINDS[dtype], batch, heads, tokens, size,
    )  # fmt: skip
    return out


@Kernel
def _rotate(
    piece: int, pieces: int, _: int, out: int, x: int, x_batch: int, x_head: int, x_token: int, cos: int, sin: int,
    angle_batch: int, kind: int, batch: int, heads: int, tokens: int, size: int,
) -> None:  # fmt: skip
    unit, half = v.size_of(kind), size // 2
    for at in range(batch * heads * piece // pieces, batch * heads * (piece + 1) // pieces):
        row, head = divmod(at, heads)
        for token in range(tokens):
            source = x + (row * x_batch + head * x_head + token * x_token) * unit
            angles = (row * angle_batch + token * size) * unit
            target = out + (at * tokens + token) * size * unit
            for side in range(2):
                for k in range(0, half, LANES):
                    own, other, count = (side * half + k) * unit, (half - side * half + k) * unit, half - k
                    kept = v.read(source + own, kind, count) * v.read(cos + angles + own, kind, count)
                    turned = v.read(source + other, kind, count) * v.read(sin + angles + own, kind, count)
                    turned = v.rounded(turned, kind) * v.splat(2 * side - 1)
                    v.write(target + own, kind, count, v.rounded(kept, kind) + turned)


def top_reference(logits: Tensor, count: int, temperature: float) -> tuple[Tensor, Tensor]:
    """The `count` likeliest ids of each row, with its `argmax` first, and their probabilities, on any device."""
    best = logits.argmax(-1, keepdim=True)
    chances = (logits.float() / temperature).softmax(-1)
    top, ids = chances.topk(count, dim=-1)
    # topk breaks ties as it likes, and greedy decoding needs argmax's choice.
    return torch.cat((best, torch.where(ids == best, ids[..., :1], ids)[..., 1:]), dim=-1), top


def top(logits: Tensor, count: int, temperature: float) -> tuple[NDArray[np.int64], NDArray[np.float32]] | None:
    dtype = logits.dtype
    if not (dtype in KINDS and dense(logits, dtype) and logits.dim() and 0 < count <= logits.shape[-1]):
        return None
    shape = *logits.shape[:-1], count
    ids, chances = np.zeros(shape, np.int64), np.empty(shape, np.float32)
    _top(
        pieces_for(logits.numel()), 0, ids.ctypes.data, chances.ctypes.data, logits,
        KINDS[dtype], ids.size // count, logits.shape[-1], count, 1 / temperature,
    )  # fmt: skip
    return None if math.isnan(chances.sum()) else (ids, chances)


@Kernel
def _top(
    piece: int, pieces: int, _: int, all_ids: int, all_chances: int, logits: int,
    kind: int, rows: int, width: int, count: int, sharpness: float,
) -> None:  # fmt: skip
    unit = v.size_of(kind)
    for row in range(rows * piece // pieces, rows * (piece + 1) // pieces):
        source, ids, kept = (
            logits + row * width * unit,
            all_ids + 8 * row * count,
            all_chances + 4 * row * count,
        )
        for i in range(count):
            v.poke(kept + 4 * i, -math.inf)
        for k in range(0, width, LANES):
            x = v.read(source + k * unit, kind, width - k)
            if v.any_above(x, v.splat(v.peek(kept + 4 * (count - 1)))):
                for lane in range(min(LANES, width - k)):
                    insert_ranked(kept, ids, count, count, v.lane(x, lane), k + lane)

        best, sums, total = v.peek(kept), v.splat(0), 0.0
        for k in range(0, width, LANES):
            x = (v.read(source + k * unit, kind, width - k) - v.splat(best)) * v.splat(sharpness)
            if width - k < LANES:
                for lane in range(width - k):
                    total += math.exp(v.lane(x, lane))
            elif v.any_above(x, v.splat(-16)):  # NaN counts as above, so `top` sees it in the result.
                sums = sums + v.exp(x)
        total += v.total(sums)
        for i in range(count):
            v.poke(kept + 4 * i, math.exp((v.peek(kept + 4 * i) - best) * sharpness) / total)
