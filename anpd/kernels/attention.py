"""Attention on the lane kernel: queries sit in the lanes, and keys and values are read where they lie.

A query adds its keys in the order of their slots, and a hidden key adds exactly nothing. Ancestors precede their
descendants in a tree, so a node's result is bit for bit the same wherever the tree put its path.

A mask hides a key with its dtype's lowest number or with minus infinity. Adding that to the score would not be
enough, as the key or its value may be NaN or huge, so the score is replaced and such a value is skipped. A "blind"
query, from which every key is hidden, is the exception: it gets what torch's arithmetic makes of that mask.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from anpd.jit import as_int, inner
from anpd.kernels import simd as v
from anpd.kernels.launch import KINDS, Described, Kernel, dense, readable, unpack_descriptor
from anpd.kernels.pointwise import tanh
from anpd.kernels.simd import LANES, VECTOR
from anpd.kernels.tiles import PADDING, PANEL, SQUARE, multiply, multiply_bfloat16, padded, widen

_GROUP = 6  # This many vectors of queries share one reading of the keys.
_CHUNK = 48  # The values of this many slots are widened to float32 at a time.
_LONG = 128  # Under a causal mask later queries cost more, so a job gets more pieces for every _LONG tokens.
_LOWEST = torch.finfo(torch.float32).min
_HIDES = -(2.0**100)  # A mask's number hides its key if it is at most this, or is the lowest of its dtype.
SCRATCH_PER_KEY = _GROUP * VECTOR


def reference(
    q: Tensor, k: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool,
    cap: float = 0, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """From [batch, heads, tokens, size] to [batch, tokens, heads, size]. Heads may share keys and values.

    If `cap` is not 0, tanh squeezes the scores to within it.
    A head's sink is the score of one more key, whose value is zero.
    """
    if not cap and sinks is None:
        out = F.scaled_dot_product_attention(q, k, value, mask, is_causal=causal, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).contiguous()
    k, value = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, value))
    scores = q @ k.mT * scale
    scores = ((scores / cap).tanh() * cap if cap else scores) + (0 if mask is None else mask)
    total = scores.logsumexp(-1, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks.to(total)[:, None, None])
    return ((scores - total).exp() @ value).transpose(1, 2).contiguous()


def folded(q: Tensor, k: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """What `reference` gives for a mask that all heads share, in torch on any device.

    The query heads that share a key head are folded into the token axis, so that the keys need not be repeated.
    """
    batch, heads, tokens, size = q.shape
    groups = heads // k.shape[1]
    q = q.reshape(batch, -1, groups * tokens, size)
    out = F.scaled_dot_product_attention(q, k, value, mask.repeat(1, 1, groups, 1) if tokens > 1 else mask, scale=scale)
    return out.reshape(batch, heads, tokens, -1).transpose(1, 2).contiguous()


def attention(
    q: Tensor, k: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool,
    cap: float = 0, sinks: Tensor | None = None, eager: bool = False,
) -> Tensor | None:  # fmt: skip
    """What `reference` gives, or None for operands that the kernel cannot read.

    With `eager`, a blind query's scores are rounded to the dtype, as in a family's eager function. In float16 that
    rounding decides which keys the query reads.
    """
    dtype, sinks = q.dtype, None if sinks is None else sinks.contiguous()
    if dtype not in KINDS or not (readable(q, dtype) and readable(k, dtype) and readable(value, dtype)):
        return None
    (batch, heads, tokens, size), (_, kv_heads, length, value_size) = q.shape, value.shape
    if k.shape != (batch, kv_heads, length, size) or value.shape[0] != batch:
        return None
    if 0 in (size, value_size, kv_heads, length, tokens) or heads % kv_heads:
        return None
    if not q.stride(3) == k.stride(3) == value.stride(3) == 1 or scale <= 0:
        return None
    if not (sinks is None or (sinks.dtype in KINDS and dense(sinks, sinks.dtype) and sinks.shape == (heads,))):
        return None
    if mask is not None:
        if mask.dtype is torch.bool:
            mask = torch.where(mask, q.new_zeros(()), -math.inf)
        if not readable(mask, dtype) or mask.dim() != 4 or mask.shape[3] != length or mask.stride(3) != 1:
            return None
        if any(own not in (1, wanted) for own, wanted in zip(mask.shape, (batch, heads, tokens))):
            return None

    out, widest = q.new_empty((batch, tokens, heads, value_size)), max(size, value_size)
    fixed = SQUARE + _CHUNK * (4 * widest + VECTOR) + _GROUP * (VECTOR + 2 * widest * VECTOR + 3 * PADDING)
    _attend(
        torch.get_num_threads() * (1 + tokens // _LONG * 2), fixed + length * SCRATCH_PER_KEY,
        out, Described(q), Described(k), Described(value), None if mask is None else Described(mask),
        KINDS[dtype], batch, kv_heads, heads // kv_heads, size, value_size, causal, scale,
        cap, sinks, 0 if sinks is None else KINDS[sinks.dtype],
        max(_HIDES, torch.finfo(dtype).min), KINDS[dtype] if eager else v.FLOAT32,
    )  # fmt: skip
    return out


@Kernel
def _attend(
    piece: int, pieces: int, scratch: int, out: int, q_at: int, k_at: int, value_at: int, mask_at: int,
    kind: int, batch: int, kv_heads: int, groups: int, size: int, value_size: int, causal: int, scale: float,
    cap: float, sinks: int, sinks_kind: int, hides: float, score_kind: int,
) -> None:  # fmt: skip
    """`groups` query heads share each key head. Lane i holds token i // groups of query head i % groups."""
    q, q_batch, q_head, q_token, tokens = unpack_descriptor(q_at)
    k, k_batch, k_head, k_token, length = unpack_descriptor(k_at)
    value, v_batch, v_head, v_token, _ = unpack_descriptor(value_at)
    mask, mask_batch, mask_head, mask_token, _ = unpack_descriptor(mask_at if mask_at else q_at)
    unit, small, large = v.size_of(kind), padded(max(size, value_size)), padded(length)
    totals = scratch + SQUARE
    queries = totals + _GROUP * VECTOR
    sums = queries + _GROUP * small
    scores = sums + _GROUP * small
    spare = scores + _GROUP * large
    # With bfloat16 dot products, a pair of numbers is moved as if it were one float32.
    paired = v.BFLOAT16_DOTS and kind == v.BFLOAT16 and size % 2 == 0
    q_kind, depth = (as_int(v.FLOAT32), size // 2) if paired else (kind, size)
    lanes = tokens * groups
    per_head = (lanes + LANES - 1) // LANES
    at, last = batch * kv_heads * per_head * piece // pieces, batch * kv_heads * per_head * (piece + 1) // pieces

    while at < last:
        row, head, first = at // per_head // kv_heads, at // per_head % kv_heads, at % per_head * LANES
        vectors = min(_GROUP, last - at, per_head - at % per_head)
        end = min(lanes, first + vectors * LANES)
        seen = min(length, (end - 1) // groups + 1) if causal else length
        at += vectors

        head_q = q + row * q_batch + head * groups * q_head
        for j in range(vectors):
            for d in range(0, depth, LANES):
                source, to = head_q + d * v.size_of(q_kind), queries + j * small + d * VECTOR
                _gather(to, source, q_kind, depth - d, first + j * LANES, end, groups, q_token, q_head)
                v.transpose(to)

        keys = k + row * k_batch + head * k_head
        _score(scores, large, keys, k_token, q_kind, paired, seen, depth, queries, small, vectors, spare)

        head_mask = mask + row * mask_batch + head * groups * mask_head
        for j in range(vectors):
            own, lane = scores + j * large, first + j * LANES
            for at_key in range(own, own + seen * VECTOR if cap else own, as_int(VECTOR)):
                v.store(at_key, tanh(v.load(at_key) * v.splat(scale / cap)) * v.splat(cap / scale))
            if causal:
                for i in range(LANES):
                    for t in range((lane + i) // groups + 1, seen):
                        v.poke(own + t * VECTOR + 4 * i, -math.inf)
            scales = v.splat(scale)
            if mask_at:
                layout = lane, end, groups, mask_token, mask_head
                scales = _apply_mask(own, scratch, head_mask, kind, seen, layout, scale, hides, score_kind)
            for i in range(LANES if sinks else 0):
                sink = sinks + (head * groups + (lane + i) % groups) * v.size_of(sinks_kind)
                v.poke(own + seen * VECTOR + 4 * i, v.peek_as(sink, sinks_kind) / v.lane(scales, i))
            v.store(totals + j * VECTOR, _exponentiate(own, seen + (sinks != 0), scales))

        values = value + row * v_batch + head * v_head
        for again in range(2):  # Zero times NaN is NaN, so after such a result the values are mixed again with care.
            _mix(sums, small, values, v_token, kind, seen, value_size, scores, large, vectors, spare, totals * again)
            if _are_finite(sums, small, vectors, value_size):
                break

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
    source += lane // groups * token
    for i in range(LANES):
        x = v.read(source + member * head, kind, count) if lane + i < end else v.splat(0)
        v.store(square + i * VECTOR, x)
        found |= v.any_nonzero(x)
        member += 1
        if member == groups:
            member, source = 0, source + token
    return found


@inner
def _apply_mask(
    scores: int, square: int, mask: int, kind: int, seen: int, layout: tuple[int, int, int, int, int],
    scale: float, hides: float, score_kind: int,
) -> v.Vector:  # fmt: skip
    """Mask one vector of queries' scores, and return the scale that each lane's scores still need.

    `layout` holds the last five arguments of `_gather`. A blind lane's scores are scaled here, because its mask would
    overflow if it were divided by the scale.
    """
    unit, zero, scales, limit = v.size_of(kind), v.splat(0), v.splat(scale), v.splat(hides)
    clear = _clear_keys(mask, unit, seen, *layout)
    blind = zero if clear else _blind_lanes(square, mask, kind, seen, hides, *layout)
    for t in range(clear, seen, LANES):
        if _gather(square, mask + t * unit, kind, seen - t, *layout):
            v.transpose(square)
            for i in range(min(LANES, seen - t)):
                at, added = scores + (t + i) * VECTOR, v.load(square + i * VECTOR)
                masked = v.if_above(added, limit, v.load(at) + added / scales, v.splat(-math.inf))
                if v.any_nonzero(blind):
                    literal = v.rounded(v.rounded(v.load(at) * scales, score_kind) + added, score_kind)
                    masked = v.if_above(blind, zero, v.if_above(added, v.splat(-math.inf), literal, masked), masked)
                v.store(at, masked)
    return v.if_above(blind, zero, v.splat(1), scales)


@inner
def _blind_lanes(
    spare: int, mask: int, kind: int, seen: int, hides: float, lane: int, end: int, groups: int, token: int, head: int
) -> v.Vector:
    """1 in each of the lanes from `lane` on whose mask hides every key, and 0 in the others."""
    unit, whole = v.size_of(kind), seen // LANES * LANES
    v.store(spare, v.splat(0))
    for i in range(min(LANES, end - lane)):
        own, t = mask + (lane + i) // groups * token + (lane + i) % groups * head, 0
        while t < whole and not v.any_above(v.read(own + t * unit, kind, LANES), v.splat(hides)):
            t += LANES
        while t < seen and v.peek_as(own + t * unit, kind) <= hides:
            t += 1
        v.poke(spare + 4 * i, t == seen)
    return v.load(spare)


@inner
def _clear_keys(mask: int, unit: int, seen: int, lane: int, end: int, groups: int, token: int, head: int) -> int:
    """How many leading keys the mask shows to all of these lanes. They need no masking, and are most of a long text."""
    clear = 0 if head else seen * unit // VECTOR * VECTOR
    for query in range(lane // groups, (min(end, lane + LANES) - 1) // groups + 1):
        for at in range(0, clear, VECTOR):
            if v.any_bit(v.load(mask + query * token + at)):
                clear = at
                break
    return clear // unit


@inner
def _score(
    scores: int, large: int, keys: int, step: int, kind: int, paired: bool, seen: int, depth: int,
    queries: int, small: int, vectors: int, spare: int,
) -> None:  # fmt: skip
    for t in range(0, seen, PANEL):
        source, source_step = keys + t * step, step
        ahead, half = source + 4 * PANEL * step, PANEL // 2 * step
        if kind != v.FLOAT32 or t + PANEL > seen:
            source_step = (depth + LANES - 1) // LANES * VECTOR
            widen(spare, source_step, source, step, kind, min(PANEL, seen - t), depth)
            source = spare
        to = scores + t * VECTOR
        if v.BFLOAT16_DOTS and paired:
            multiply_bfloat16(source, source_step, 4, depth, queries, small, vectors, to, large, 0, ahead, half, half)
        else:
            multiply(source, source_step, 4, depth, queries, small, vectors, to, large, 0, ahead, half, half)


@inner
def _exponentiate(scores: int, seen: int, scales: v.Vector) -> v.Vector:
    """Compute each lane's softmax in place, except for the last division, and return the divisor."""
    top = other = v.splat(_LOWEST)  # With a finite start, scores that are all minus infinity give zeros, as in sdpa.
    for t in range(0, seen, 2):
        top = v.larger(v.load(scores + t * VECTOR), top)
        other = v.larger(v.load(scores + min(t + 1, seen - 1) * VECTOR), other)
    top = v.larger(other, top)
    total = v.splat(1e-30)
    for t in range(seen):
        weight = v.exp((v.load(scores + t * VECTOR) - top) * scales)
        v.store(scores + t * VECTOR, weight)
        total = total + weight
    return total


@inner
def _mix(
    sums: int, small: int, values: int, step: int, kind: int, seen: int, size: int,
    scores: int, large: int, vectors: int, spare: int, totals: int,
) -> None:  # fmt: skip
    """Add up the weighted values. If `totals` is not 0, a value that is not finite spoils only the lanes that read it.

    Such a value then counts as zero, and the divisors at `totals` become NaN in the lanes that give it any weight.
    """
    spare_step = (size + LANES - 1) // LANES * VECTOR
    half = _CHUNK // 2 * step // ((size + PANEL - 1) // PANEL)
    for t in range(0, seen, _CHUNK):
        depth = min(_CHUNK, seen - t)
        widen(spare, spare_step, values + t * step, step, kind, depth, size)
        weights = scores + t * VECTOR
        for i in range(depth if totals else 0):
            if not _are_finite(spare + i * spare_step, spare_step, as_int(1), spare_step // VECTOR):
                for d in range(0, spare_step, VECTOR):
                    v.store(spare + i * spare_step + d, v.splat(0))
                for j in range(vectors):
                    weight, total = v.load(weights + j * large + i * VECTOR), totals + j * VECTOR
                    v.store(total, v.if_above(weight, v.splat(0), v.splat(math.nan), v.load(total)))
        for d in range(0, size, PANEL):
            ahead, to = values + (t + _CHUNK) * step + d // PANEL * 2 * half, sums + d * VECTOR
            multiply(spare + 4 * d, 4, spare_step, depth, weights, large, vectors, to, small, t, ahead, half, half)


@inner
def _are_finite(first: int, step: int, rows: int, count: int) -> bool:
    """Whether all numbers are finite in `rows` runs of `count` vectors, which lie `step` bytes apart."""
    found = False
    for row in range(rows):
        for i in range(count):
            x = v.load(first + row * step + i * VECTOR)
            found |= v.any_nonzero(x - x)
    return not found
