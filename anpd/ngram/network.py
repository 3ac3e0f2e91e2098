"""Give each of a tree's candidates its chance, with a network of one hidden layer.

A linear score cannot say that weak evidence counts only where nothing better is known, and most nodes of a wide tree
rest on weak evidence. Here each candidate has a vector, and each piece of evidence adds `weights[feature, 0] + value *
weights[feature, 1]` to it. A piece for the candidate EVERY describes the node, and is added to all the vectors. A
candidate's score is its vector's first element, plus the positive parts of the other elements, each multiplied by its
weight in `weights[0, 0]`. The softmax is the same as in `scorer`.
"""

from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from anpd.jit import DISABLED, inner
from anpd.ngram.counts import Record
from anpd.ngram.scorer import MOST_CANDIDATES, normalise

UNITS = 16
EVERY = MOST_CANDIDATES
BIAS = 1  # a feature that every node has
_RATE, _BIAS_RATE = 0.008, 0.08

Network: TypeAlias = NDArray[np.float32]  # [features, 2, UNITS]
Units: TypeAlias = NDArray[np.float32]  # [EVERY + 1, UNITS]: scratch space for the candidates' vectors


def _add_in_python(to: NDArray[np.float32], vector: NDArray[np.float32], factor: float) -> None:
    to += np.float32(factor) * vector


@intrinsic
def _add_in_lanes(_: Any, to: Any, vector: Any, factor: Any) -> Any:
    """`_add_in_python` for UNITS contiguous floats. numba would add them one by one, which is several times slower."""

    def emit(context: Any, b: Any, signature: Any, args: list[Any]) -> None:
        lanes = ir.VectorType(ir.FloatType(), UNITS)
        target, source = (
            b.bitcast(context.make_array(kind)(context, b, array).data, lanes.as_pointer())
            for kind, array in zip(signature.args, args[:2])
        )
        first = b.insert_element(lanes(None), args[2], ir.IntType(32)(0))
        factors = b.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), UNITS)(None))
        b.store(b.fadd(b.load(target, align=4), b.fmul(factors, b.load(source, align=4))), target, align=4)

    return types.void(to, vector, types.float32), emit


_add: Any = _add_in_python if DISABLED else _add_in_lanes


@inner
def rate(weights: Network, units: Units, candidates: Record, evidence: Record) -> None:
    """Fill in the candidates' chances."""
    for candidate in range(-1, candidates.count):  # Row -1 is that of EVERY.
        for unit in range(UNITS):
            units[candidate, unit] = 0
    for at in range(evidence.count):
        vector, feature = units[evidence.candidate[at]], evidence.feature[at]
        _add(vector, weights[feature, 0], 1.0)
        _add(vector, weights[feature, 1], evidence.value[at])
    for candidate in range(candidates.count):
        _add(units[candidate], units[EVERY], 1.0)
        total = units[candidate, 0]
        for unit in range(1, UNITS):
            total += weights[0, 0, unit] * max(units[candidate, unit], np.float32(0))
        candidates.chances[candidate] = total
    normalise(candidates)


@inner
def add_gradient(weights: Network, units: Units, candidates: Record, evidence: Record, to: Network) -> None:
    """Add to `to` the gradient of a weighted sum of the candidates' scores.

    Call `rate` first, and then replace each candidate's chance by its weight in that sum.
    """
    for unit in range(UNITS):
        units[EVERY, unit] = 0
    for candidate in range(candidates.count):
        factor = units[candidate, 0] = candidates.chances[candidate]
        for unit in range(1, UNITS):
            slope = factor * np.float32(units[candidate, unit] > 0)
            change, units[candidate, unit] = slope * units[candidate, unit], slope * weights[0, 0, unit]
            to[0, 0, unit] += change
        _add(units[EVERY], units[candidate], 1.0)
    for at in range(evidence.count):
        vector, feature = units[evidence.candidate[at]], evidence.feature[at]
        _add(to[feature, 0], vector, 1.0)
        _add(to[feature, 1], vector, evidence.value[at])


@inner
def learn(weights: Network, units: Units, candidates: Record, evidence: Record, token: int) -> None:
    """Update `weights` by one step of gradient descent on the log loss, given that `token` came next."""
    rate(weights, units, candidates, evidence)
    for candidate in range(candidates.count):
        error = (candidates.ids[candidate] == token) - candidates.chances[candidate]
        candidates.chances[candidate] = _RATE * error
        weights[BIAS, 0, 0] += _BIAS_RATE * error
    add_gradient(weights, units, candidates, evidence, weights)
