"""Products on dense weights that are stored [inputs, outputs], as in GPT-2 and gpt-oss. Outputs fill the lanes."""

from typing import Any

import torch
from torch import Tensor

from anpd.jit import inner
from anpd.kernels import simd as v
from anpd.kernels.launch import KINDS, Job, Kernel, readable, step_of, steps_of
from anpd.kernels.linear import Weights
from anpd.kernels.shares import pieces_for_product, share_of
from anpd.kernels.simd import LANES, VECTOR
from anpd.kernels.tiles import PANEL, multiply, widen

_TOKENS = 128  # This many tokens share one reading of the weights.
_DEPTH, _VECTORS = 64, 6  # The weights are widened in blocks of this many rows and vectors, which fit in L1.


def suits(matrix: Tensor) -> bool:
    """Whether a matrix [outputs, inputs] has adjacent outputs and not adjacent inputs, as `Transposed` reads best."""
    strides = matrix.stride() if matrix.layout is torch.strided else ()
    return len(strides) == 2 and strides[0] == 1 != strides[1] and len(matrix) > 1


class Transposed(Weights):
    """`matrix` is [inputs, outputs]. Its rows may lie any distance apart, but each row's numbers must be adjacent."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix, self.shape = matrix, matrix.shape[::-1]

    def dequantized(self) -> Tensor:
        return self.matrix.T

    def job(self, out: Tensor, x: Tensor, tokens: int, bias: Tensor | None, up: Any, activation: int) -> Job | None:
        if up or not readable(self.matrix, x.dtype) or (self.matrix.stride(1) != 1 and self.shape[0] > 1):
            return None
        outputs, width = self.shape
        scratch = _TOKENS * (4 * (outputs + width) + 4 * VECTOR + 64) + _VECTORS * _DEPTH * VECTOR
        pieces = pieces_for_product(outputs, width, tokens)
        if tokens < PANEL:  # A piece streams a strip of every row, and memory is slower for narrow strips.
            pieces = min(pieces, torch.get_num_threads())
        return _product_across.job(
            pieces, scratch, out, x, bias, tokens, self.matrix, KINDS[x.dtype], outputs, width,
            steps_of(self.matrix)[0], step_of(bias),
        )  # fmt: skip


@Kernel
def _product_across(
    piece: int, pieces: int, scratch: int, out: int, x: int, bias: int, tokens: int, weight: int,
    kind: int, outputs: int, width: int, step: int, bias_step: int,
) -> None:  # fmt: skip
    """The sums are [vector of outputs][token]. Both ways to find them add in one order, and so give the same bits."""
    first, last = share_of(outputs, piece, pieces)
    size, x_step = v.size_of(kind), (width + LANES - 1) // LANES * VECTOR + 64
    packed = scratch + _TOKENS * x_step
    sums = packed + _VECTORS * _DEPTH * VECTOR
    for start in range(0, tokens, _TOKENS):
        count = min(_TOKENS, tokens - start)
        rows = count if count < PANEL else count + -count % PANEL  # A last panel is filled up with unused rows.
        widen(scratch, x_step, x + start * width * size, width * size, kind, count, width)
        if rows < PANEL:
            _few_tokens(sums, scratch, x_step, rows, weight + first * size, step, kind, last - first, width)
        else:
            _many_tokens(sums, scratch, x_step, rows, weight + first * size, step, kind, last - first, width, packed)
        for n in range(first, last, LANES):
            shift = v.read_apart(bias + n * bias_step, bias_step, kind, outputs - n) if bias else v.splat(0)
            for token in range(count):
                y = v.load(sums + ((n - first) // LANES * rows + token) * VECTOR) + shift
                v.write(out + ((start + token) * outputs + n) * size, kind, outputs - n, y)


@inner
def _few_tokens(
    sums: int, x: int, x_step: int, tokens: int, weight: int, step: int, kind: int, outputs: int, width: int
) -> None:
    """Stream four rows of weights at a time, straight from memory."""
    for k in range(0, width, 4):
        rows, at = width - k, sums  # Rows past the matrix's end are read as zeros.
        for n in range(0, outputs, LANES):
            w, left = weight + k * step + n * v.size_of(kind), outputs - n
            for ahead in range(4, 8):
                v.prefetch(w + ahead * step)
            w0, w1 = v.read(w, kind, left), v.read(w + step, kind, left * (rows > 1))
            w2, w3 = v.read(w + 2 * step, kind, left * (rows > 2)), v.read(w + 3 * step, kind, left * (rows > 3))
            for own in range(x + 4 * k, x + 4 * k + tokens * x_step, x_step):
                y = v.fma(w0, v.splat(v.peek(own)), v.load(at) if k else v.splat(0))
                y = v.fma(w2, v.splat(v.peek(own + 8)), v.fma(w1, v.splat(v.peek(own + 4)), y))
                v.store(at, v.fma(w3, v.splat(v.peek(own + 12)), y))
                at += VECTOR


@inner
def _many_tokens(
    sums: int, x: int, x_step: int, tokens: int, weight: int, step: int, kind: int, outputs: int, width: int,
    packed: int,
) -> None:  # fmt: skip
    """Widen a block of weights into `packed`, and run the lane product with each panel of tokens broadcast over it."""
    chunk = _DEPTH if tokens > 2 * PANEL else _DEPTH // 8  # A narrow pass waits for memory, which prefers few rows.
    for k in range(0, width, chunk):
        depth = min(chunk, width - k)
        for n in range(0, outputs, _VECTORS * LANES):
            vectors = min(_VECTORS, (outputs - n + LANES - 1) // LANES)
            for row in range(depth):
                for j in range(vectors):
                    w = weight + (k + row) * step + (n + j * LANES) * v.size_of(kind)
                    v.prefetch(w + chunk * step)
                    v.store(packed + (j * depth + row) * VECTOR, v.read(w, kind, outputs - n - j * LANES))
            for token in range(0, tokens, PANEL):
                own, to = x + token * x_step + 4 * k, sums + (n // LANES * tokens + token) * VECTOR
                multiply(own, x_step, 4, depth, packed, depth * VECTOR, vectors, to, tokens * VECTOR, k, own, 0, 0)
