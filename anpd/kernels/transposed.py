"""Products on dense weights that are stored [inputs, outputs], as in GPT-2 and gpt-oss. Outputs fill the lanes."""

from typing import Any

from torch import Tensor

from anpd.kernels import simd as v
from anpd.kernels.launch import KINDS, Job, Kernel, dense
from anpd.kernels.linear import Weights, share_of
from anpd.kernels.simd import LANES, VECTOR
from anpd.kernels.tiles import widen

_TOKENS = 16  # This many tokens share one reading of the weights.


class Transposed(Weights):
    def __init__(self, matrix: Tensor) -> None:
        self.matrix, self.shape = matrix, matrix.shape[::-1]

    def dequantized(self) -> Tensor:
        return self.matrix.T

    def job(self, out: Tensor, x: Tensor, tokens: int, bias: Tensor | None, up: Any, activation: int) -> Job | None:
        if up or not dense(self.matrix, x.dtype):
            return None
        scratch = _TOKENS * (4 * sum(self.shape) + 4 * VECTOR)
        return _product_across.job(
            self._pieces(tokens), scratch, out, x, bias, tokens, self.matrix, KINDS[x.dtype], *self.shape
        )


@Kernel
def _product_across(
    piece: int, pieces: int, scratch: int, out: int, x: int, bias: int, tokens: int, weight: int,
    kind: int, outputs: int, width: int,
) -> None:  # fmt: skip
    first, last = share_of(outputs, piece, pieces)
    size, x_step = v.size_of(kind), (width + LANES - 1) // LANES * VECTOR
    sums, step = scratch + _TOKENS * x_step, outputs * size
    for start in range(0, tokens, _TOKENS):
        count = min(_TOKENS, tokens - start)
        widen(scratch, x_step, x + start * width * size, width * size, kind, count, width)
        for k in range(0, width, 4):
            rows, at = width - k, sums  # Rows past the matrix's end are read as zeros.
            for n in range(first, last, LANES):
                w, left = weight + k * step + n * size, outputs - n
                for ahead in range(4, 8):
                    v.prefetch(w + ahead * step)
                w0, w1 = v.read(w, kind, left), v.read(w + step, kind, left * (rows > 1))
                w2, w3 = v.read(w + 2 * step, kind, left * (rows > 2)), v.read(w + 3 * step, kind, left * (rows > 3))
                for own in range(scratch + 4 * k, scratch + 4 * k + count * x_step, x_step):
                    y = v.fma(w0, v.splat(v.peek(own)), v.load(at) if k else v.splat(0))
                    y = v.fma(w2, v.splat(v.peek(own + 8)), v.fma(w1, v.splat(v.peek(own + 4)), y))
                    v.store(at, v.fma(w3, v.splat(v.peek(own + 12)), y))
                    at += VECTOR
        at = sums
        for n in range(first, last, LANES):
            shift = v.read(bias + n * size, kind, outputs - n) if bias else v.splat(0)
            for token in range(start, start + count):
                v.write(out + token * step + n * size, kind, outputs - n, v.load(at) + shift)
                at += VECTOR
