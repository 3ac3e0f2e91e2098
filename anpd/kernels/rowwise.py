"""Operations that torch runs as many small steps, each as one launch that rounds where the steps do.

Each returns None for operands that it cannot read.
"""

import math

import torch
from torch import Tensor

from anpd.kernels import simd as v
from anpd.kernels.launch import KINDS, Kernel, dense, readable
from anpd.kernels.simd import LANES

_WORK_PER_THREAD = 1 << 15  # numbers


def _parts(work: int) -> int:
    return 1 if work < _WORK_PER_THREAD else torch.get_num_threads()


def rms_norm_reference(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return weight * torch.nn.functional.rms_norm(x.float(), weight.shape, eps=epsilon).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor | None:
    dtype, x = x.dtype, x.contiguous()
    if not (dtype in KINDS and dense(x, dtype) and dense(weight, dtype)):
        return None
    work, width = x.numel(), weight.numel()
    if not work or weight.shape != x.shape[-1:]:
        return None
    out, parts = torch.empty_like(x), _parts(work)
    pointers = x.data_ptr(), weight.data_ptr(), out.data_ptr()
    _rms_norm(parts, parts, KINDS[dtype], *pointers, work // width, width, epsilon)
    return out


@Kernel
def _rms_norm(
    part: int, parts: int, kind: int, x: int, weight: int, out: int, rows: int, width: int, epsilon: float
) -> None:
    size = v.size_of(kind)
    for row in range(rows * part // parts, rows * (part + 1) // parts):
        start = row * width * size
        squares = v.splat(0)
        for k in range(0, width, LANES):
            value = v.read(x + start + k * size, kind, width - k)
            squares = v.fma(value, value, squares)
        factor = v.splat(1 / math.sqrt(v.total(squares) / width + epsilon))
        for k in range(0, width, LANES):
            value = v.rounded(v.read(x + start + k * size, kind, width - k) * factor, kind)
            v.write(out + start + k * size, kind, width - k, value * v.read(weight + k * size, kind, width - k))


def rotate_reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions: `x` is [batch, heads, tokens, size], the others [batch or 1, tokens, size]."""
    low, high = x.chunk(2, dim=-1)
    return x * cos[:, None] + torch.cat((-high, low), dim=-1) * sin[:, None]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    dtype = x.dtype
    if not (dtype in KINDS and readable(x, dtype) and dense(cos, dtype) and dense(sin, dtype) and x.dim() == 4):
        return None
    (batch, heads, tokens, size), steps, shape = x.shape, x.stride(), cos.shape
    if steps[3] != 1 or size % 2 or shape != sin.shape or shape not in ((1, tokens, size), (batch, tokens, size)):
        return None
    out, parts = x.new_empty((batch, heads, tokens, size)), _parts(batch * heads * tokens * size)
    _rotate(
        parts, parts, KINDS[dtype], x.data_ptr(), *steps[:3], cos.data_ptr(), sin.data_ptr(),
        tokens * size * (shape[0] > 1), out.data_ptr(), batch, heads, tokens, size,
    )  # fmt: skip
    return out


@Kernel
def _rotate(
    part: int, parts: int, kind: int, x: int, x_batch: int, x_head: int, x_token: int, cos: int, sin: int,
    angle_batch: int, out: int, batch: int, heads: int, tokens: int, size: int,
) -> None:  # fmt: skip
    unit, half = v.size_of(kind), size // 2
    for at in range(batch * heads * part // parts, batch * heads * (part + 1) // parts):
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
    """The likeliest ids of each row, led by its `argmax`, and their probabilities. Any device."""
    best = logits.argmax(-1, keepdim=True)
    chances = (logits.float() / temperature).softmax(-1)
    top, ids = chances.topk(count, dim=-1)
    # topk breaks ties as it likes, and greedy decoding needs argmax's choice.
    return torch.cat((best, torch.where(ids == best, ids[..., :1], ids)[..., 1:]), dim=-1), top


def top(logits: Tensor, count: int, temperature: float) -> tuple[Tensor, Tensor] | None:
    dtype = logits.dtype
    if not (dtype in KINDS and dense(logits, dtype) and logits.dim() and 0 < count <= logits.shape[-1]):
        return None
    ids = logits.new_zeros((*logits.shape[:-1], count), dtype=torch.int64)
    chances, parts = torch.empty_like(ids, dtype=torch.float32), _parts(logits.numel())
    _top(
        parts, parts, KINDS[dtype], logits.data_ptr(), ids.numel() // count, logits.shape[-1], count,
        1 / temperature, ids.data_ptr(), chances.data_ptr(),
    )  # fmt: skip
    return None if math.isnan(chances.numpy().sum()) else (ids, chances)


@Kernel
def _top(
    part: int, parts: int, kind: int, logits: int, rows: int, width: int, count: int, sharpness: float,
    all_ids: int, all_chances: int,
) -> None:  # fmt: skip
    unit = v.size_of(kind)
    for row in range(rows * part // parts, rows * (part + 1) // parts):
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
                    value, place = v.lane(x, lane), count
                    while place and value > v.peek(kept + 4 * (place - 1)):
                        if place < count:
                            v.poke(kept + 4 * place, v.peek(kept + 4 * (place - 1)))
                            v.poke_integer(ids + 8 * place, v.peek_integer(ids + 8 * (place - 1)))
                        place -= 1
                    if place < count:
                        v.poke(kept + 4 * place, value)
                        v.poke_integer(ids + 8 * place, k + lane)

        best, sums, total = v.peek(kept), v.splat(0), 0.0
        for k in range(0, width, LANES):
            x = (v.read(source + k * unit, kind, width - k) - v.splat(best)) * v.splat(sharpness)
            if width - k < LANES:
                for lane in range(width - k):
                    total += math.exp(v.lane(x, lane))
            elif v.any_above(x, v.splat(-16)):  # NaN counts as above, and so reaches the caller.
                sums = sums + v.exp(x)
        total += v.total(sums)
        for i in range(count):
            v.poke(kept + 4 * i, math.exp((v.peek(kept + 4 * i) - best) * sharpness) / total)
