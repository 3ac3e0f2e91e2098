"""For each kernel, a small case on which it is compared with its torch reference."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anpd.kernels import attention, experts, linear, pointwise, recurrence, reductions, rowwise, simd, slots
from anpd.kernels.lowbit import formats, matrix, rounding
from anpd.kernels.transposed import Transposed

Draw = Callable[..., Tensor]
Pairs = list[tuple[Tensor | None, Tensor]]  # Each pair is our result and torch's.


def _products(draw: Draw, gate: linear.Weights, up: linear.Weights, counts: Sequence[int] = (2, 11)) -> Pairs:
    pairs: Pairs = []
    exact, bias = [weights.dequantized().double() for weights in (gate, up)], draw(gate.shape[0])
    for tokens in counts:
        x = draw(tokens, gate.shape[1])
        pairs.append((gate.linear(x, bias), F.linear(x.double(), exact[0], bias.double())))
        pairs += [
            (gate.gated(x, up, a), linear.gated_reference(x.double(), exact[0], exact[1], a))
            for a in linear.ACTIVATIONS
        ]
    return pairs


def _linear(draw: Draw) -> Pairs:
    # Each size of tile has code of its own, and so does packing for several pieces. The gate is read in place but for
    # its last rows, and `up` is copied.
    counts = (*range(1, 7), simd.LANES - 1, 3 * simd.LANES // 2 - 1, 1400)
    return _products(draw, linear.Dense(draw(43, 128) / 8), linear.Dense((draw(43, 256) / 8)[:, ::2]), counts)


def _int8(draw: Draw) -> Pairs:
    levels, scales, zeros = (draw(43, 64) * 8).to(torch.int8), draw(43, 2) / 64, (draw(43, 2) * 2).to(torch.int8)
    formats = linear.Int8(levels, scales, zeros), linear.Int8(levels, scales[:, :1].contiguous(), None)
    return [pair for weights in formats for pair in _products(draw, weights, weights)]


def random_rows(format: formats.Format, outputs: int, blocks: int, seed: int = 0) -> np.ndarray:
    """Arbitrary rows as a file stores them, with scales that make each weight a small fraction."""
    generator = np.random.default_rng(seed)
    rows = generator.integers(0, 256, (outputs, blocks * format.fields.itemsize), np.uint8)
    fields, sizes = rows.view(format.fields), generator.uniform(-1, 1, (2, outputs, blocks, 1))
    scales = sizes / (4 * format.top * (32 if format.weights > formats.GROUP else 1))
    halves = dict(zip(("scale", "minimum"), scales.astype(np.float16).view(np.uint16)))
    exponent = -formats.LEAST_EXPONENT - format.top.bit_length() - 2
    for name, values in (halves | {"exponent": 122 + sizes[0], "header": (exponent + sizes[0]) * 2**11}).items():
        if name in (format.fields.names or ()):
            fields[name] = values
    return rows


def _low_bit(format: formats.Format, draw: Draw) -> Pairs:
    shape = 43, 2 * format.weights
    weights = matrix.LowBit(format, matrix.allocate(format, shape), shape)
    matrix.interleave(format, random_rows(format, 43, 2), weights.data)
    ids = torch.tensor([42, 0, 1, 17])
    return [*_products(draw, weights, weights), (weights.rows(ids, draw(1).dtype), weights.dequantized()[ids])]


def _rounding(draw: Draw) -> Pairs:
    weights = draw(43, 104) / 8
    return [(rounding.rounded(weights, bits).dequantized(), weights) for bits in formats.BITS]


def _attention(draw: Draw) -> Pairs:
    cases: list[tuple[Any, ...]] = [
        (3, draw(1, 1, 3, 61), 0.2, False),
        (23, None, 0.2, True),
        (9, draw(1, 1, 9, 61), 0.2, False, 1.5, draw(4)),
    ]
    pairs: Pairs = []
    for tokens, *rest in cases:
        operands: list[Any] = [draw(1, 4, tokens, 32), draw(1, 2, 61, 32), draw(1, 2, 61, 32), *rest]
        exact: list[Any] = [x.double() if isinstance(x, Tensor) else x for x in operands]
        pairs.append((attention.attention(*operands), attention.reference(*exact)))
    return pairs


def _norm(draw: Draw) -> Pairs:
    operands = draw(3, 75), draw(75), 1e-2
    return [(rowwise.rms_norm(*operands, s), rowwise.rms_norm_reference(*operands, s)) for s in rowwise.NORM_STYLES]


def _rotation(draw: Draw) -> Pairs:
    operands = draw(2, 3, 5, 40), draw(2, 5, 40), draw(2, 5, 40)
    return [(rowwise.rotate(*operands), rowwise.rotate_reference(*operands))]


def _pointwise(draw: Draw) -> Pairs:
    pairs: Pairs = []
    for op, reference in pointwise.REFERENCES.items():
        x = draw(3, 75).abs() if op == pointwise.RSQRT else draw(3, 75) * 3
        operands, out = (x, draw(75, 3).T) if op in pointwise.BINARY else (x,), torch.empty_like(x)
        pairs.append((out if pointwise.apply(op, out, *operands) else None, reference(*(y.double() for y in operands))))
    return pairs


def _reductions(draw: Draw) -> Pairs:
    x, weight, bias, indices = draw(3, 5, 75), draw(75), draw(75), torch.empty((3, 5, 4), dtype=torch.int64)
    exact = x.double()
    cases: list[tuple[Callable[[Tensor], bool], Tensor]] = [
        (lambda out: reductions.total(out, x, 1), exact.sum(1)),
        (lambda out: reductions.total(out, x, -1, mean=True), exact.mean(-1)),
        (lambda out: reductions.softmax(out, x), exact.softmax(-1)),
        (
            lambda out: reductions.layer_norm(out, x, weight, bias, 0.1),
            F.layer_norm(exact, (75,), weight.double(), bias.double(), 0.1),
        ),
        (lambda out: reductions.largest(out, indices, x), exact.topk(4).values),
    ]
    pairs: Pairs = [(out if run(out := x.new_empty(theirs.shape)) else None, theirs) for run, theirs in cases]
    return [*pairs, (x.gather(-1, indices), pairs[-1][1])]


def _transposed(draw: Draw) -> Pairs:
    x, stored, bias = draw(19, 43), draw(43, 75), draw(75)
    return [(Transposed(stored).linear(x[:n], bias), x[:n].double() @ stored.double() + bias) for n in (3, 19)]


def _experts(draw: Draw) -> Pairs:
    x, matrices, bias, ids = draw(3, 40), draw(4, 43, 40), draw(4, 43), torch.tensor([[2, 0], [3, 2], [0, 2]])
    ours = experts.Experts(linear.Dense(matrices[0]), 4, matrices[0].nbytes).linear(x, ids, bias)
    return [(ours, experts.reference(x.double(), ids, matrices.double(), bias))]


def _recurrence(draw: Draw) -> Pairs:
    lineage = torch.tensor([[-1, 0, 0, 2], [-3, 0, 1, -3]])
    window = draw(2, 1, 9, 21), lineage, draw(3, 21), draw(21)
    state, records, queries = draw(2, 3, 8, 21).float(), draw(2, 3, 9, 31).float() / 2, draw(2, 4, 3, 8).float()
    tree = state, records, lineage, queries
    pairs: Pairs = [
        (recurrence.convolve(*window), recurrence.convolve_reference(*window)),
        (recurrence.scan(*tree), recurrence.scan_reference(*tree)),
    ]
    chain = torch.tensor([[-1, 0, 1, 2]] * 2)
    read = recurrence.scan(ours := state.clone(), records, None, queries)
    pairs.append((read, recurrence.scan_reference(state, records, chain, queries)))
    recurrence.advance_reference(state, records)
    return [*pairs, (ours, state)]


def _top(draw: Draw) -> Pairs:
    logits = draw(3, 75)
    found, (ids, chances) = rowwise.top(logits, 4, 0.7), rowwise.top_reference(logits, 4, 0.7)
    return [(found and torch.from_numpy(found[0][:, 0]), ids[:, 0]), (found and torch.from_numpy(found[1]), chances)]


def _cache(draw: Draw) -> Pairs:
    ours, new = draw(2, 3, 5, 8), draw(2, 3, 2, 8)
    theirs = torch.cat((ours[:, :, :3], new), dim=2)
    slots.append(ours, new)
    slots.Buffers([(ours, 0)]).move([(1, 4, 2)])
    slots.move_reference(theirs, 0, torch.tensor([[1], [4], [2]]))
    return [(ours, theirs)]


CHECKS: dict[str, Callable[[Draw], Pairs]] = {
    "linear": _linear, "attention": _attention, "norm": _norm, "rotation": _rotation, "top-k": _top, "cache": _cache,
    "int8": _int8, "pointwise": _pointwise, "reduction": _reductions,
}  # fmt: skip
USUAL = list(CHECKS)
# These kernels are compiled only when a model or a drafter first needs them.
CHECKS |= {"rounding": _rounding, "transposed": _transposed, "experts": _experts, "recurrence": _recurrence}
CHECKS |= {name: functools.partial(_low_bit, format) for name, format in formats.FORMATS.items()}
# These kernels round weights or activations, and so are further from their references than their dtype explains.
TOLERANCES = {"rounding": 0.1} | dict.fromkeys(formats.FORMATS, 0.03)
