"""Matrix products on the lane kernel. Each returns None for operands that it cannot read."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anpd.jit import as_int, inner
from anpd.kernels import dots
from anpd.kernels import simd as v
from anpd.kernels.launch import KINDS, Kernel, dense, scratch
from anpd.kernels.simd import LANES, VECTOR
from anpd.kernels.tiles import PANEL, TOKENS, multiply_pairs, padded, widen

_BLOCK = 48  # outputs finished together: whole panels, and whole vectors
_CHUNK = 256  # weights of a row widened at a time, so that a panel of them stays in the first cache
_CHUNK_STEP = 4 * _CHUNK + 64
KNEE = 3.25 * TOKENS  # at about so many, the arithmetic takes as long as reading the weights
_GROUP = 64 // TOKENS  # vectors of tokens that share one reading of the weights
_SUMS = _BLOCK * VECTOR
_SPARE = max(PANEL * _CHUNK_STEP, dots.SPARE)
_FIXED = _SPARE + 2 * _GROUP * _SUMS
_WORK_PER_THREAD = 1 << 15  # weights; less than this is not worth waking a thread


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """`F.linear`."""
    return _run(x, weight, None, bias)


def gated(x: Tensor, gate: Tensor, up: Tensor) -> Tensor | None:
    """`gated_reference`, in one launch that packs `x` once."""
    return _run(x, gate, up, None) if dense(up, x.dtype) and up.shape == gate.shape else None


def gated_reference(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def _run(x: Tensor, weight: Tensor, up: Tensor | None, bias: Tensor | None) -> Tensor | None:
    dtype, shape, sizes = x.dtype, x.shape, weight.shape
    x = x.contiguous()
    if not (dtype in KINDS and dense(x, dtype) and dense(weight, dtype) and len(sizes) == 2 and shape):
        return None
    outputs, width = sizes
    if shape[-1] != width or not width or not outputs:
        return None
    if bias is not None and not (dense(bias, dtype) and bias.shape == (outputs,)):
        return None
    out = x.new_empty((*shape[:-1], outputs))
    tokens = x.numel() // width
    parts = min(torch.get_num_threads(), 1 + outputs * width * (1 + tokens // 16) // _WORK_PER_THREAD)
    stride = padded(width // 2 + 1)
    share = _FIXED + _GROUP * stride
    _product(
        parts,
        parts,
        KINDS[dtype],
        x.data_ptr(),
        weight.data_ptr(),
        0 if up is None else up.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        out.data_ptr(),
        tokens,
        width,
        outputs,
        stride,
        scratch(parts * share),
        share,
    )
    return out


@Kernel
def _product(
    part: int,
    parts: int,
    kind: int,
    x: int,
    weight: int,
    up: int,
    bias: int,
    out: int,
    tokens: int,
    width: int,
    outputs: int,
    stride: int,
    space: int,
    share: int,
) -> None:
    size = v.size_of(kind)
    step = width * size
    panel = space + part * share
    sums = panel + _SPARE
    up_sums = sums + _GROUP * _SUMS
    packed = up_sums + _GROUP * _SUMS
    panels = (outputs + PANEL - 1) // PANEL
    first, last = panels * part // parts * PANEL, min(outputs, panels * (part + 1) // parts * PANEL)
    clashing = kind == v.FLOAT32 and step % 4096 == 0 and tokens <= _GROUP * TOKENS
    as_dots = clashing or (kind == v.BFLOAT16 and width % dots.BLOCK == 0)

    for start in range(0, tokens, _GROUP * TOKENS):
        count = min(tokens - start, _GROUP * TOKENS)
        # Every thread packs its own copy, which is cheaper than a barrier.
        if as_dots:
            dots.pack(packed, stride, x + start * step, kind, count, width)
        else:
            _pack(packed, stride, x + start * step, kind, count, width)
        vectors = (count + TOKENS - 1) // TOKENS
        for block in range(first, last, _BLOCK):
            end = min(block + _BLOCK, last)
            for n in range(block, end, PANEL):
                for second in range(1 + (up != 0)):
                    w = (up if second else weight) + n * step
                    to = (up_sums if second else sums) + (n - block) * VECTOR
                    rows = min(PANEL, end - n)
                    if as_dots:
                        dots.panel(to, as_int(_SUMS), w, kind, rows, width, packed, stride, vectors, panel)
                    else:
                        _panel(to, w, kind, rows, width, packed, stride, vectors, panel)
            shift = bias + block * size if bias else 0
            target = out + (start * outputs + block) * size
            _finish(target, outputs * size, kind, count, end - block, sums, up_sums if up else 0, shift)


@inner
def _pack(packed: int, stride: int, x: int, kind: int, count: int, width: int) -> None:
    for first in range(0, count, TOKENS):
        for k in range(0, width, LANES):
            square = packed + first // TOKENS * stride + k // 2 * VECTOR
            for i in range(TOKENS):
                at = x + ((first + i) * width + k) * v.size_of(kind)
                v.store(square + i * VECTOR, v.read(at, kind, width - k) if first + i < count else v.splat(0))
            v.transpose_pairs(square)


@inner
def _panel(
    sums: int, w: int, kind: int, rows: int, width: int, packed: int, stride: int, vectors: int, spare: int
) -> None:
    size = v.size_of(kind)
    step = width * size
    in_place = kind == v.FLOAT32 and rows == PANEL and width % 2 == 0
    for k in range(0, width, _CHUNK):
        depth = min(_CHUNK, width - k)
        source, source_step = w + k * size, step
        if not in_place:
            widen(spare, _CHUNK_STEP, source, step, kind, rows, depth)
            source, source_step = spare, _CHUNK_STEP
        lanes, pairs = packed + k // 2 * VECTOR, (depth + 1) // 2
        half = PANEL // 2
        ahead = w + PANEL * step + half * k * size, half * depth * size, half * step
        multiply_pairs(source, source_step, 8, pairs, lanes, stride, vectors, sums, _SUMS, k, *ahead)


@inner
def _finish(out: int, step: int, kind: int, count: int, outputs: int, sums: int, up: int, bias: int) -> None:
    """Unpack a block of sums into rows of the result, through the gate or with the bias."""
    size = v.size_of(kind)
    for first in range(0, count, TOKENS):
        for n in range(0, outputs, LANES):
            square = first // TOKENS * _SUMS + n * VECTOR
            for i in range(TOKENS):
                at = square + 2 * i * VECTOR
                y = v.add_pairs(v.load(sums + at), v.load(sums + at + VECTOR))
                if up:
                    y = v.rounded(y, kind)
                    y = v.rounded(y / (v.splat(1) + v.exp(v.splat(0) - y)), kind)
                    y = y * v.rounded(v.add_pairs(v.load(up + at), v.load(up + at + VECTOR)), kind)
                v.store(sums + square + i * VECTOR, y)
            v.transpose_pairs(sums + square)
            shift = v.read(bias + n * size, kind, outputs - n) if bias else v.splat(0)
            for i in range(min(TOKENS, count - first)):
                y = v.load(sums + square + i * VECTOR) + shift
                v.write(out + (first + i) * step + n * size, kind, outputs - n, y)
