"""Attention on the lane kernel: queries sit in the lanes, and keys and values are read where they lie."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from anpd.jit import inner
from anpd.kernels import simd as v
from anpd.kernels.launch import KINDS, Kernel, dense, readable, scratch
from anpd.kernels.simd import LANES, VECTOR
from anpd.kernels.tiles import PANEL, SQUARE, multiply, padded, widen

_GROUP = 6  # vectors of queries that share one reading of the keys
_CHUNK = 48  # values widened at a time


def reference(q: Tensor, k: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """From [batch, heads, tokens, size] to [batch, tokens, heads, size]. Heads may share keys and values."""
    out = F.scaled_dot_product_attention(q, k, value, mask, is_causal=causal, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).contiguous()


def folded(q: Tensor, k: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """`reference` for a mask that all heads share, on any device, without repeating keys for each head."""
    batch, heads, tokens, size = q.shape
    groups = heads // k.shape[1]
    q = q.reshape(batch, -1, groups * tokens, size)
    out = F.scaled_dot_product_attention(q, k, value, mask.repeat(1, 1, groups, 1), scale=scale)
    return out.reshape(batch, heads, tokens, -1).transpose(1, 2).contiguous()


def attention(
    q: Tensor,
    k: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    causal: bool,
    out: Tensor | None = None,
) -> Tensor | None:
    """`reference`, or None for operands that the kernel cannot read."""
    dtype = q.dtype
    if dtype not in KINDS or not (readable(q, dtype) and readable(k, dtype) and readable(value, dtype)):
        return None
    (batch, heads, tokens, size), (_, kv_heads, length, value_size) = q.shape, value.shape
    q_steps, k_steps, v_steps = q.stride(), k.stride(), value.stride()
    if k.shape != (batch, kv_heads, length, size) or value.shape[0] != batch:
        return None
    if 0 in (size, value_size, kv_heads, length, tokens) or heads % kv_heads:
        return None
    if not q_steps[3] == k_steps[3] == v_steps[3] == 1 or scale <= 0:
        return None
    mask_fields: tuple[int, ...] = (0, 0, 0, 0)
    if mask is not None:
        if mask.dtype is torch.bool:
            mask = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -math.inf)
        if not readable(mask, dtype) or mask.dim() != 4 or mask.shape[3] != length or mask.stride(3) != 1:
            return None
        mask_fields = (mask.data_ptr(), *mask.expand(batch, heads, tokens, length).stride()[:3])

    if out is None:
        out = q.new_empty((batch, tokens, heads, value_size))
    elif not dense(out, dtype) or out.shape != (batch, tokens, heads, value_size):
        return None
    widest = max(size, value_size)
    small, large = padded(widest), padded(length)
    share = SQUARE + _CHUNK * (4 * widest + VECTOR) + 64 + _GROUP * (VECTOR + 2 * small + large)
    share += -share % 64
    parts = torch.get_num_threads()
    _attend(
        parts, parts, KINDS[dtype], batch, kv_heads, heads // kv_heads, tokens, length, size, value_size,
        q.data_ptr(), *q_steps[:3], k.data_ptr(), *k_steps[:3], value.data_ptr(), *v_steps[:3], *mask_fields,
        causal, scale, out.data_ptr(), scratch(parts * share), share, small, large,
    )  # fmt: skip
    return out


@Kernel
def _attend(
    part: int, parts: int, kind: int, batch: int, kv_heads: int, groups: int, tokens: int, length: int,
    size: int, value_size: int,
    q: int, q_batch: int, q_head: int, q_token: int,
    k: int, k_batch: int, k_head: int, k_token: int,
    value: int, v_batch: int, v_head: int, v_token: int,
    mask: int, mask_batch: int, mask_head: int, mask_token: int,
    causal: int, scale: float, out: int, space: int, share: int, small: int, large: int,
) -> None:  # fmt: skip
    """Lane i of a key head is token i // groups, in the (i % groups)th query head that shares it."""
    unit = v.size_of(kind)
    square = space + part * share
    totals = square + SQUARE
    queries = totals + _GROUP * VECTOR
    sums = queries + _GROUP * small
    scores = sums + _GROUP * small
    spare = scores + _GROUP * large
    lanes = tokens * groups
    per_head = (lanes + LANES - 1) // LANES
    at, last = batch * kv_heads * per_head * part // parts, batch * kv_heads * per_head * (part + 1) // parts

    while at < last:
        row, head, first = at // per_head // kv_heads, at // per_head % kv_heads, at % per_head * LANES
        vectors = min(_GROUP, last - at, per_head - at % per_head)
        end = min(lanes, first + vectors * LANES)
        seen = min(length, (end - 1) // groups + 1) if causal else length
        at += vectors

        head_q = q + (row * q_batch + head * groups * q_head) * unit
        for j in range(vectors):
            for d in range(0, size, LANES):
                source, to = head_q + d * unit, queries + j * small + d * VECTOR
                _gather(to, source, kind, size - d, first + j * LANES, end, groups, q_token, q_head)
                v.transpose(to)

        keys = k + (row * k_batch + head * k_head) * unit
        _score(scores, large, keys, k_token * unit, kind, seen, size, queries, small, vectors, spare)

        head_mask = mask + (row * mask_batch + head * groups * mask_head) * unit
        for j in range(vectors):
            own, lane = scores + j * large, first + j * LANES
            if causal:
                for i in range(LANES):
                    for t in range((lane + i) // groups + 1, seen):
                        v.poke(own + t * VECTOR + 4 * i, -math.inf)
            for t in range(0, seen if mask else 0, LANES):
                if _gather(square, head_mask + t * unit, kind, seen - t, lane, end, groups, mask_token, mask_head):
                    v.transpose(square)
                    for i in range(min(LANES, seen - t)):
                        place = own + (t + i) * VECTOR
                        v.store(place, v.load(place) + v.load(square + i * VECTOR) / v.splat(scale))
            v.store(totals + j * VECTOR, _exponentiate(own, seen, scale))

        values = value + (row * v_batch + head * v_head) * unit
        _mix(sums, small, values, v_token * unit, kind, seen, value_size, scores, large, vectors, spare)

        for j in range(vectors):
            for d in range(0, value_size, LANES):
                done = sums + j * small + d * VECTOR
                for i in range(LANES):
                    v.store(done + i * VECTOR, v.load(done + i * VECTOR) / v.load(totals + j * VECTOR))
                v.transpose(done)
                for i in range(min(LANES, end - first - j * LANES)):
                    token, member = divmod(first + j * LANES + i, groups)
                    place = ((row * tokens + token) * kv_heads + head) * groups + member
                    target = out + (place * value_size + d) * unit
                    v.write(target, kind, value_size - d, v.load(done + i * VECTOR))


@inner
def _gather(
    square: int, source: int, kind: int, count: int, lane: int, end: int, groups: int, token: int, head: int
) -> bool:
    """Read one vector for each of the lanes from `lane` on. Returns whether any number was not zero."""
    found = False
    member = lane % groups
    source += lane // groups * token * v.size_of(kind)
    for i in range(LANES):
        x = v.read(source + member * head * v.size_of(kind), kind, count) if lane + i < end else v.splat(0)
        v.store(square + i * VECTOR, x)
        found |= v.any_nonzero(x)
        member += 1
        if member == groups:
            member, source = 0, source + token * v.size_of(kind)
    return found


@inner
def _score(
    scores: int, large: int, keys: int, step: int, kind: int, seen: int, size: int,
    queries: int, small: int, vectors: int, spare: int,
) -> None:  # fmt: skip
    for t in range(0, seen, PANEL):
        source, source_step = keys + t * step, step
        ahead, half = source + 2 * PANEL * step, PANEL // 2 * step
        if kind != v.FLOAT32 or t + PANEL > seen:
            source_step = (size + LANES - 1) // LANES * VECTOR
            widen(spare, source_step, source, step, kind, min(PANEL, seen - t), size)
            source = spare
        to = scores + t * VECTOR
        multiply(source, source_step, 4, size, queries, small, vectors, to, large, 0, ahead, half, half)


@inner
def _exponentiate(scores: int, seen: int, scale: float) -> v.Vector:
    """Softmax in each lane, all but the division. Returns the divisor."""
    top = v.splat(-3.0e38)  # finite, so that a query that sees nothing gets zeros, as in torch
    for t in range(seen):
        top = v.larger(v.load(scores + t * VECTOR), top)
    total = v.splat(1e-30)
    for t in range(seen):
        weight = v.exp((v.load(scores + t * VECTOR) - top) * v.splat(scale))
        v.store(scores + t * VECTOR, weight)
        total = total + weight
    return total


@inner
def _mix(
    sums: int, small: int, values: int, step: int, kind: int, seen: int, size: int,
    scores: int, large: int, vectors: int, spare: int,
) -> None:  # fmt: skip
    spare_step = (size + LANES - 1) // LANES * VECTOR
    half = _CHUNK // 2 * step // ((size + PANEL - 1) // PANEL)
    for t in range(0, seen, _CHUNK):
        depth = min(_CHUNK, seen - t)
        widen(spare, spare_step, values + t * step, step, kind, depth, size)
        weights = scores + t * VECTOR
        for d in range(0, size, PANEL):
            ahead, to = values + (t + _CHUNK) * step + d // PANEL * 2 * half, sums + d * VECTOR
            multiply(spare + 4 * d, 4, spare_step, depth, weights, large, vectors, to, small, t, ahead, half, half)
