"""Attention on the lane kernel: queries sit in the lanes, and keys and values are read where they lie.

A query adds its keys in the order of their slots, and a hidden key adds exactly nothing. Ancestors precede their
descendants in a tree, so a node's result is bit for bit the same wherever the tree put its path.

A mask hides a key with its dtype's lowest number or with minus infinity. Adding that to the score would not be
enough, as the key or its value may be NaN or huge, so the score is replaced and such a value is skipped. A "blind"
query, from which every key is hidden, is the exception: it gets what torch's arithmetic makes of that mask.

Where there are too few vectors of queries for the threads, the work is split further, in three jobs: the scores and
their exponentials are cut by keys, and the sums of the values by the values' dimensions. No sum is cut, so a split
changes no bit.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from anpd.jit import as_int, inner
from anpd.kernels import simd as v
from anpd.kernels.launch import KINDS, SHARED, Described, Kernel, dense, local, readable, start, unpack_descriptor
from anpd.kernels.pointwise import tanh
from anpd.kernels.product import has_bfloat16_dots
from anpd.kernels.shares import pieces_for_all
from anpd.kernels.simd import LANES, VECTOR
from anpd.kernels.tiles import PADDING, PANEL, SQUARE, multiply, multiply_bfloat16, padded, widen

_GROUP = 6  # This many vectors of queries share one reading of the keys.
_CHUNK = 48  # The values of this many slots are widened to float32 at a time.
_LONG = 128  # Under a causal mask later queries cost more, so a job gets more pieces for every _LONG tokens.
_BUSY = 0.7  # The work is split if whole vectors of queries would keep the threads busy for less of the time than this,
_SPLIT_KEYS = 256  # and there are at least this many keys.
_RUN = max(LANES, PANEL)  # A split falls on a multiple of this many keys or dimensions.
_WHOLE, _SCORES, _WEIGHTS, _VALUES = range(4)  # The stages: a job does all the work, or is one of a split's three.
_LOWEST = torch.finfo(torch.float32).min
_LEAST_TOTAL = 1e-30  # The sum of a softmax starts from this, so that it is never zero.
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
    cap: float = 0, sinks: Tensor | None = None, eager: bool = False, past: int = 0,
) -> Tensor | None:  # fmt: skip
    """What `reference` gives, or None for operands that the kernel cannot read.

    With `eager`, a blind query's scores are rounded to the dtype, as in a family's eager function. In float16 that
    rounding decides which keys the query reads. With `causal`, the first query follows `past` keys.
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
    threads, units = torch.get_num_threads(), batch * kv_heads * -(-tokens * (heads // kv_heads) // LANES)
    parts, stages = 1, {_WHOLE: max(pieces_for_all(units, _GROUP), threads * (1 + tokens // _LONG * 2))}
    if units < _BUSY * (units + -units % threads) and not (local.recorder and local.recorder.is_shared):
        parts = threads // math.gcd(threads, units)
        stages = {_SCORES: units * parts, _WEIGHTS: units * parts, _VALUES: units * min(parts, -(-value_size // _RUN))}
    fixed = SQUARE + _CHUNK * (4 * widest + VECTOR) + _GROUP * ((2 + parts + 2 * widest) * VECTOR + 3 * PADDING)
    fields = (
        *map(Described, (out.transpose(1, 2), q, k, value)), None if mask is None else Described(mask),
        KINDS[dtype], batch, kv_heads, heads // kv_heads, size, value_size, causal, past, scale,
        cap, sinks, 0 if sinks is None else KINDS[sinks.dtype],
        max(_HIDES, torch.finfo(dtype).min), KINDS[dtype] if eager else v.FLOAT32,
        dtype is torch.bfloat16 and size % 2 == 0 and has_bfloat16_dots(), parts, _SPLIT_KEYS,
    )  # fmt: skip
    jobs = [_attend.job(pieces, fixed + length * SCRATCH_PER_KEY, *fields, stage) for stage, pieces in stages.items()]
    for job in jobs if parts > 1 else ():
        job.shared = -(-units // _GROUP)
    start(*jobs)
    return out


@Kernel
def _attend(
    piece: int, pieces: int, scratch: int, out_at: int, q_at: int, k_at: int, value_at: int, mask_at: int,
    kind: int, batch: int, kv_heads: int, groups: int, size: int, value_size: int, causal: int, past: int,
    scale: float, cap: float, sinks: int, sinks_kind: int, hides: float, score_kind: int, paired: int,
    parts: int, split_keys: int, stage: int,
) -> None:  # fmt: skip
    """`groups` query heads share each key head. Lane i holds token i // groups of query head i % groups.

    With `paired`, the scores use bfloat16 dot products, and a pair of numbers is moved as if it were one float32.
    A split cuts each vector of queries' keys into `parts`.
    """
    out = v.peek_integer(out_at)
    q, q_batch, q_head, q_token, tokens = unpack_descriptor(q_at)
    k, k_batch, k_head, k_token, length = unpack_descriptor(k_at)
    value, v_batch, v_head, v_token, _ = unpack_descriptor(value_at)
    mask, mask_batch, mask_head, mask_token, _ = unpack_descriptor(mask_at if mask_at else q_at)
    if stage != _WHOLE and length < split_keys:  # The length changes between replays, and the list of jobs cannot.
        if stage != _SCORES:
            return
        stage = _WHOLE
    unit, small, large = v.size_of(kind), padded(max(size, value_size)), padded(length)
    totals = scratch + SQUARE
    queries = totals + _GROUP * VECTOR
    sums = queries + _GROUP * small
    scores = sums + _GROUP * small
    spare = scores + _GROUP * large
    q_kind, depth = (as_int(v.FLOAT32), size // 2) if paired else (kind, size)
    lanes = tokens * groups
    per_head = (lanes + LANES - 1) // LANES
    units = batch * kv_heads * per_head
    at, last, part, cuts, notes = units * piece // pieces, units * (piece + 1) // pieces, 0, 1, 0
    if stage != _WHOLE:
        cuts = pieces // units
        at, last, part = piece // cuts, piece // cuts + 1, piece % cuts
        # The notes are the scales that the scores still need, and then each part's largest scores.
        notes = v.peek_integer(scratch + SHARED) + at * (large + (1 + parts) * VECTOR)
        scores = notes + (1 + parts) * VECTOR

    while at < last:
        row, head, first = at // per_head // kv_heads, at // per_head % kv_heads, at % per_head * LANES
        vectors = min(_GROUP, last - at, per_head - at % per_head)
        end = min(lanes, first + vectors * LANES)
        seen = min(length, past + (end - 1) // groups + 1) if causal else length
        at += vectors
        begin, stop = _cut(seen, part, cuts)
        with_sink = stop + (sinks != 0 and part == cuts - 1)

        if stage <= _SCORES:
            head_q = q + row * q_batch + head * groups * q_head
            for j in range(vectors):
                for d in range(0, depth, LANES):
                    source, to = head_q + d * v.size_of(q_kind), queries + j * small + d * VECTOR
                    _gather(to, source, q_kind, depth - d, first + j * LANES, end, groups, q_token, q_head)
                    v.transpose(to)

            keys, to = k + row * k_batch + head * k_head + begin * k_token, scores + begin * VECTOR
            _score(to, large, keys, k_token, q_kind, paired, stop - begin, depth, queries, small, vectors, spare)

            head_mask = mask + row * mask_batch + head * groups * mask_head
            for j in range(vectors):
                own, lane = scores + j * large, first + j * LANES
                for t in range(begin, stop if cap else begin):
                    squeezed = tanh(v.load(own + t * VECTOR) * v.splat(scale / cap))
                    v.store(own + t * VECTOR, squeezed * v.splat(cap / scale))
                for i in range(LANES if causal else 0):
                    for t in range(max(begin, past + (lane + i) // groups + 1), stop):
                        v.poke(own + t * VECTOR + 4 * i, -math.inf)
                scales = v.splat(scale)
                if mask_at:
                    layout, span = (lane, end, groups, mask_token, mask_head), (begin, stop, seen)
                    scales = _apply_mask(own, scratch, head_mask, kind, span, layout, scale, hides, score_kind)
                for i in range(LANES if with_sink > stop else 0):
                    sink = sinks + (head * groups + (lane + i) % groups) * v.size_of(sinks_kind)
                    v.poke(own + seen * VECTOR + 4 * i, v.peek_as(sink, sinks_kind) / v.lane(scales, i))
                top = _largest(own + begin * VECTOR, with_sink - begin)
                if stage == _WHOLE:
                    v.store(totals + j * VECTOR, _exponentiate(own, with_sink, top, scales))
                else:
                    v.store(notes + (1 + part) * VECTOR, top)
                    if part == 0:
                        v.store(notes, scales)
        elif stage == _WEIGHTS:
            _exponentiate(scores + begin * VECTOR, with_sink - begin, _largest(notes + VECTOR, parts), v.load(notes))
        else:
            total = v.splat(_LEAST_TOTAL)
            for t in range(seen + (sinks != 0)):
                total = total + v.load(scores + t * VECTOR)
            v.store(totals, total)
        if stage in (_SCORES, _WEIGHTS):
            return

        begin, stop = _cut(value_size, part, cuts)
        values, count = value + row * v_batch + head * v_head + begin * unit, stop - begin
        for careful in range(2):  # Zero times NaN is NaN, so after such a result the values are mixed again with care.
            _mix(sums, small, values, v_token, kind, seen, count, scores, large, vectors, spare, careful)
            if _are_finite(sums, small, vectors, count):
                break

        for j in range(vectors):
            for d in range(0, count, LANES):
                done = sums + j * small + d * VECTOR
                for i in range(LANES):
                    v.store(done + i * VECTOR, v.load(done + i * VECTOR) / v.load(totals + j * VECTOR))
                v.transpose(done)
                for i in range(min(LANES, end - first - j * LANES)):
                    token, member = divmod(first + j * LANES + i, groups)
                    place = ((row * tokens + token) * kv_heads + head) * groups + member
                    v.write(out + (place * value_size + begin + d) * unit, kind, count - d, v.load(done + i * VECTOR))


@inner
def _cut(count: int, part: int, parts: int) -> tuple[int, int]:
    """One part of `count` keys or dimensions. The last part is never empty."""
    runs = (count + _RUN - 1) // _RUN
    return runs * part // parts * _RUN, min(count, runs * (part + 1) // parts * _RUN)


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
    scores: int, square: int, mask: int, kind: int, span: tuple[int, int, int], layout: tuple[int, int, int, int, int],
    scale: float, hides: float, score_kind: int,
) -> v.Vector:  # fmt: skip
    """Mask one vector of queries' scores, and return the scale that each lane's scores still need.

    `span` holds the first key to mask, the key to stop at, and the number of all keys. `layout` holds the last five
    arguments of `_gather`. A blind lane's scores are scaled here, because its mask would overflow if it were divided
    by the scale.
    """
    begin, stop, seen = span
    unit, zero, scales, limit = v.size_of(kind), v.splat(0), v.splat(scale), v.splat(hides)
    clear = _clear_keys(mask, unit, seen, *layout)
    blind = zero if clear else _blind_lanes(square, mask, kind, seen, hides, *layout)
    for t in range(max(begin, clear), stop, LANES):
        if _gather(square, mask + t * unit, kind, stop - t, *layout):
            v.transpose(square)
            for i in range(min(LANES, stop - t)):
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
    scores: int, large: int, keys: int, step: int, kind: int, paired: int, seen: int, depth: int,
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
def _largest(scores: int, count: int) -> v.Vector:
    top = other = v.splat(_LOWEST)  # With a finite start, scores that are all minus infinity give zeros, as in sdpa.
    for t in range(0, count, 2):
        top = v.larger(v.load(scores + t * VECTOR), top)
        other = v.larger(v.load(scores + min(t + 1, count - 1) * VECTOR), other)
    return v.larger(other, top)


@inner
def _exponentiate(scores: int, count: int, top: v.Vector, scales: v.Vector) -> v.Vector:
    """Compute each lane's softmax in place, except for the last division, and return the divisor."""
    total = v.splat(_LEAST_TOTAL)
    for t in range(count):
        weight = v.exp((v.load(scores + t * VECTOR) - top) * scales)
        v.store(scores + t * VECTOR, weight)
        total = total + weight
    return total


@inner
def _mix(
    sums: int, small: int, values: int, step: int, kind: int, seen: int, size: int,
    scores: int, large: int, vectors: int, spare: int, careful: int,
) -> None:  # fmt: skip
    """Add up the weighted values. If `careful`, a number that is not finite spoils only the lanes that read it.

    Such a number then counts as zero, and its dimension's sum becomes NaN in the lanes that give it any weight.
    """
    spare_step = (size + LANES - 1) // LANES * VECTOR
    half = _CHUNK // 2 * step // ((size + PANEL - 1) // PANEL)
    for j in range(vectors if careful else 0):
        for d in range(size):
            v.store(sums + j * small + d * VECTOR, v.splat(0))
    for t in range(0, seen, _CHUNK):
        depth = min(_CHUNK, seen - t)
        widen(spare, spare_step, values + t * step, step, kind, depth, size)
        weights, resume = scores + t * VECTOR, t + careful
        for i in range(depth if careful else 0):
            for d in range(size):
                if not math.isfinite(v.peek(spare + i * spare_step + 4 * d)):
                    v.poke(spare + i * spare_step + 4 * d, 0)
                    for j in range(vectors):
                        weight, to = v.load(weights + j * large + i * VECTOR), sums + j * small + d * VECTOR
                        v.store(to, v.if_above(weight, v.splat(0), v.splat(math.nan), v.load(to)))
        for d in range(0, size, PANEL):
            ahead, to = values + (t + _CHUNK) * step + d // PANEL * 2 * half, sums + d * VECTOR
            multiply(spare + 4 * d, 4, spare_step, depth, weights, large, vectors, to, small, resume, ahead, half, half)


@inner
def _are_finite(first: int, step: int, rows: int, count: int) -> bool:
    """Whether all numbers are finite in `rows` runs of `count` vectors, which lie `step` bytes apart."""
    found = False
    for row in range(rows):
        for i in range(count):
            x = v.load(first + row * step + i * VECTOR)
            found |= v.any_nonzero(x - x)
    return not found
