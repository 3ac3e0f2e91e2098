"""A copy of a model's matrices in fewer bits, with which the model drafts for itself. The model's runner keeps it."""

import contextlib
import functools
import math
import random
import zlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from anpd import machine
from anpd.kernels.experts import Experts
from anpd.kernels.launch import PLAIN, readable
from anpd.kernels.linear import Weights
from anpd.kernels.lowbit import rounding
from anpd.kernels.lowbit.formats import ROUNDED
from anpd.kernels.selection import Kernels
from anpd.model import compat
from anpd.model.packed import OUTPUT_BITS, SMALLEST, PackedTensor, is_packed
from anpd.model.patch import experts, formats
from anpd.model.patch.patched import PatchedModel
from anpd.model.patch.site import Context
from anpd.model.ranks import Ranks
from anpd.model.runner import ModelRunner

_LARGE = 1 << 30  # A model with fewer weights suffers more from rounding, so "auto" gives it 6 bits and not 4.
_MOST_SHARE = 0.6  # A copy pays only if it has at most this share of the model's bytes.
_SPARE_MEMORY = 512 << 20  # bytes that must stay free
_SAMPLE = 32  # The typical size of each input is measured on this many tokens.
_SPARSER = 32  # A pass reads few of a layer's experts, so they are sampled this many times more sparsely.


class NoCopy(Exception):
    """Says why a copy cannot help."""


class LowBitCopy:
    """The packed matrices, with the `keys` and the `checksum` of the weights from which they were made."""

    def __init__(self, model: Any, weights: list[Tensor], bits: int, kernels: Kernels) -> None:
        self.checksum = _checksum(weights)
        self.name, self.bits = object(), bits  # Plans are captured under the name, so no other copy may share it.
        self.keys, self._packed, tensors = list(map(_key, weights)), dict[Hashable, Any](), list[Tensor]()
        sizes, head = _input_sizes(model, kernels), getattr(model.get_output_embeddings(), "weight", None)
        for weight in tqdm(weights, desc=f"Packing a {bits}-bit copy", leave=False, delay=0.5):
            own = max(bits, OUTPUT_BITS) if weight is head else bits
            dense = weight.dequantize() if type(weight) is PackedTensor else weight
            matrix = rounding.rounded(dense, own, sizes.get(_key(weight)))
            self._packed[_key(weight)] = Experts(matrix, *matrix.data.shape) if weight.dim() == 3 else matrix
            tensors += [tensor for tensor in (matrix.data, matrix.shrink) if tensor is not None]
        self.storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self.share = sum(tensor.nbytes for tensor in tensors) / sum(_stored(weight).nbytes for weight in weights)

    @classmethod
    def of(cls, model: Any, bits: int | None, reads_values: bool) -> "LowBitCopy":
        """The model's copy, which is made on first use, and again when the weights have changed.

        Fused optimisers and writes through `.data` leave no trace but the values, which `reads_values` samples.
        """
        if Ranks(model).are_several:  # Each rank would step its copy by its own drafts.
            raise NoCopy("the model is spread over several processes")
        kernels, runner = Kernels(model.device, model.dtype), ModelRunner.of(model)
        if kernels.why_none:
            raise NoCopy(kernels.why_none)
        weights = _weights(model)
        count = sum(weight.numel() for weight in weights)
        bits = bits or (4 if count > _LARGE or is_packed(model) else 6)
        if count * ROUNDED[bits].bits > _MOST_SHARE * 8 * sum(_stored(weight).nbytes for weight in weights):
            raise NoCopy(f"the model is quantised already, and a copy in {bits} bits would be hardly smaller")
        for name in ("rounding", ROUNDED[bits].name, ROUNDED[max(bits, OUTPUT_BITS)].name):
            if not kernels.check(name):
                raise NoCopy(kernels.left_out[name])
        with runner.lock:
            keys, copies = list(map(_key, weights)), runner.drafts.get("low-bit copies", {})
            checksum = _checksum(weights) if copies and reads_values else None
            copies = runner.drafts["low-bit copies"] = {
                bits: copy for bits, copy in copies.items() if copy.keys == keys and checksum in (None, copy.checksum)
            }
            if bits not in copies:
                _check_memory(int(count * (bits + 0.5) / 8))
                copies[bits] = cls(model, weights, bits, kernels)
            return copies[bits]

    def weights_of(self, weight: Any, kernels: Kernels) -> Any:
        packed = self._packed.get(_key(weight)) if type(weight) in (*PLAIN, PackedTensor) else None
        return packed or formats.weights_of(weight, kernels)


class _WeightKey(NamedTuple):
    address: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    version: int | None  # torch raises this on most changes in place.


def _stored(weight: Tensor) -> Tensor:
    """The tensor that holds the weight's bytes."""
    return weight.panels if isinstance(weight, PackedTensor) else weight


def _key(weight: Tensor) -> _WeightKey:
    weight = _stored(weight)
    version = None if weight.is_inference() else weight._version
    return _WeightKey(weight.data_ptr(), weight.shape, weight.stride(), weight.dtype, version)


def _checksum(weights: list[Tensor]) -> int:
    """A checksum of a sample of the weights, as reading them all would take as long as a pass."""
    places, checksum = functools.cache(_sampled_places), 0
    for weight in (weight for weight in weights if type(weight) in PLAIN):  # Packed weights cannot be changed.
        checksum = zlib.crc32(weight.detach().take(places(weight.shape)).view(torch.uint8).numpy().data, checksum)
    return checksum


def _sampled_places(shape: torch.Size) -> Tensor:
    """Evenly spaced indices into a flattened weight. In a matrix they meet every row and every column.

    A step that is no longer than a row skips no row. A step with no factor in common with a row's length comes to
    each column in turn, and there are enough steps for all columns if it is no longer than a column.
    """
    longest = min(shape[-2:]) * (_SPARSER if len(shape) > 2 else 1)
    step = next(step for step in range(longest, 0, -1) if math.gcd(step, shape[-1]) == 1)
    return torch.arange(0, shape.numel(), step, device="cpu")


def _weights(model: Any) -> list[Tensor]:
    """The matrices and experts that passes read, as [..., outputs, inputs]."""
    found, every = list[Tensor](), 0
    for module in dict.fromkeys((*model.get_decoder().modules(), model.get_output_embeddings())):
        if module is None or isinstance(module, nn.Embedding):
            continue
        every += sum(weight.numel() for weight in module.parameters(recurse=False) if weight.dim() > 1)
        if experts.has_stacked_weights(module):
            found += [weight for weight, _ in experts.matrices(module)]
        elif type(module) is nn.Linear and "weight" in module._parameters:
            found.append(module.weight)
    found = [weight for weight in found if readable(weight, model.dtype) or type(weight) is PackedTensor]
    found = [weight for weight in found if min(weight.shape[-2:]) >= SMALLEST]
    if 2 * sum(weight.numel() for weight in found) < every:
        raise NoCopy("most of the model's weights are quantised by another library, offloaded, or not in linear layers")
    return found


def _check_memory(needed: int) -> None:
    free, needed = machine.memory_room().free, needed + _SPARE_MEMORY
    if free < needed:
        raise NoCopy(f"a low-bit copy needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")


class _Measured:
    """Stands for `exact`, and notes the size of its inputs."""

    def __init__(self, exact: Weights, key: Hashable, sizes: dict[Hashable, Tensor]) -> None:
        self._exact, self._key, self._sizes = exact, key, sizes

    def linear(self, x: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor | None:
        size = x.flatten(0, -2)[1:].float().square().mean(0).sqrt()  # The first token is an outlier.
        if (typical := size.mean()).isfinite() and typical > 0:
            self._sizes[self._key] = (size / typical).clamp(0.1, 100)
        return self._exact.linear(x, bias, out)

    def gated(self, x: Tensor, up: Weights, activation: int) -> Tensor | None:
        return None  # The gate and up layers are then called, and measured, one by one.


def _input_sizes(model: Any, kernels: Kernels) -> dict[Hashable, Tensor]:
    """A few inputs of each layer are far larger than the rest, whatever the text. So arbitrary tokens find them."""
    sizes: dict[Hashable, Tensor] = {}

    def weights_of(weight: Tensor, kernels: Kernels) -> Any:
        exact = formats.weights_of(weight, kernels)
        return _Measured(exact, _key(weight), sizes) if isinstance(exact, Weights) else exact

    with contextlib.closing(PatchedModel(model, Context(model, kernels, weights_of), muted=True)) as patched:
        if patched.steered or patched.has_wrapper:
            raise NoCopy("a global hook or a wrapped forward would be shown the copy's guesses")
        common = range(min(compat.embedded_ids(model), 4096))  # Tokenizers number the commonest first.
        ids = torch.tensor([random.Random(0).choices(common, k=_SAMPLE)], device="cpu")
        # A model that needs more than ids, such as an encoder-decoder, is packed without the sizes.
        with contextlib.suppress(Exception), torch.random.fork_rng([]), patched.trial():
            patched.model(input_ids=ids, use_cache=False)
    return sizes
