"""A copy of a model's matrices in fewer bits, with which the model drafts for itself. The model's runner keeps it."""

import contextlib
import random
from collections.abc import Hashable
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from anpd.kernels import lowbit
from anpd.kernels.launch import dense
from anpd.kernels.linear import Dense, Weights
from anpd.kernels.selection import Kernels
from anpd.model import compat, formats, patch
from anpd.model.ops import Ops
from anpd.model.runner import ModelRunner

_SMALLEST = 32  # rows or columns. Thinner matrices, such as routers and LoRA's, cost little and stay exact.
_LARGE = 1 << 30  # weights. Smaller models suffer more from rounding, and "auto" gives them 6 bits and not 4.
_SPARE_MEMORY = 512 << 20  # bytes that must stay free
_SAMPLE = 32  # tokens on which the typical size of each input is measured


class NoCopy(Exception):
    """Says why a copy cannot help."""


class LowBitCopy:
    """A weight that is overwritten in place through `.data` goes unnoticed. That costs drafts, never the answer."""

    def __init__(self, model: Any, layers: list[nn.Linear], bits: int, kernels: Kernels) -> None:
        self.name, self.bits = object(), bits  # Plans are captured under the name, so no other copy may share it.
        self.keys = list(map(_key, layers))
        sizes, head = _input_sizes(model, kernels), model.get_output_embeddings()
        self._matrices: dict[Hashable, lowbit.LowBit] = {}
        for layer in tqdm(layers, desc=f"Packing a {bits}-bit copy", leave=False, delay=0.5):
            own = max(bits, 6) if layer is head else bits  # Its errors go straight into the margins.
            self._matrices[_key(layer)] = lowbit.LowBit(layer.weight.detach(), own, sizes.get(_key(layer)))
        tensors = [tensor for matrix in self._matrices.values() for tensor in matrix.tensors]
        self.storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self.share = sum(tensor.nbytes for tensor in tensors) / sum(layer.weight.nbytes for layer in layers)

    @classmethod
    def of(cls, model: Any, bits: int | None) -> "LowBitCopy":
        """Made on first use, and again when the weights have changed."""
        kernels, runner = Kernels(model.device, model.dtype), ModelRunner.of(model)
        if not kernels.check("low-bit"):
            raise NoCopy(kernels.why_none or kernels.left_out["low-bit"])
        layers = _layers(model)
        bits = bits or (4 if sum(layer.weight.numel() for layer in layers) > _LARGE else 6)
        with runner.lock:
            keys, copies = list(map(_key, layers)), runner.drafts.get(cls, {})
            copies = runner.drafts[cls] = {bits: copy for bits, copy in copies.items() if copy.keys == keys}
            if bits not in copies:
                _check_memory(sum(lowbit.packed_bytes(layer.weight.shape, bits) for layer in layers))
                copies[bits] = cls(model, layers, bits, kernels)
            return copies[bits]

    def weights_of(self, layer: nn.Module, kernels: Kernels) -> Weights | None:
        exact = formats.weights_of(layer, kernels)
        return self._matrices.get(_key(layer), exact) if isinstance(exact, Dense) else exact


def _key(layer: Any) -> Hashable:
    weight = layer._parameters["weight"]
    return weight.data_ptr(), weight.shape, weight.dtype, None if weight.is_inference() else weight._version


def _layers(model: Any) -> list[nn.Linear]:
    """The linear layers that every pass reads."""
    modules = dict.fromkeys(filter(None, (*model.get_decoder().modules(), model.get_output_embeddings())))
    matrices = {
        module: weight
        for module in modules
        if not isinstance(module, nn.Embedding)
        for weight in module._parameters.values()
        if weight is not None and weight.dim() > 1
    }
    layers = [
        module
        for module, weight in matrices.items()
        if type(module) is nn.Linear and dense(weight, model.dtype) and min(weight.shape) >= _SMALLEST
    ]
    if 2 * sum(layer.weight.numel() for layer in layers) < sum(weight.numel() for weight in matrices.values()):
        raise NoCopy("most of the model's weights are quantised already, offloaded, or not in linear layers")
    return layers


def _check_memory(needed: int) -> None:
    if (free := psutil.virtual_memory().available) < needed + _SPARE_MEMORY:
        raise NoCopy(f"a low-bit copy needs {(needed + _SPARE_MEMORY) / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")


class _Measured(Dense):
    def __init__(self, layer: Any, sizes: dict[Hashable, Tensor]) -> None:
        super().__init__(layer._parameters["weight"])
        self._key, self._sizes = _key(layer), sizes

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor | None:
        size = x.flatten(0, -2)[1:].float().square().mean(0).sqrt()  # The first token is an outlier.
        if (typical := size.mean()).isfinite() and typical > 0:
            self._sizes[self._key] = (size / typical).clamp(0.1, 100)
        return super().linear(x, bias)

    def gated(self, x: Tensor, up: Weights, activation: int) -> Tensor | None:
        return None  # so that both layers are called on their own


def _input_sizes(model: Any, kernels: Kernels) -> dict[Hashable, Tensor]:
    """A few inputs of each layer are far larger than the rest, whatever the text. So arbitrary tokens find them."""
    sizes: dict[Hashable, Tensor] = {}

    def weights_of(layer: nn.Module) -> Weights | None:
        exact = formats.weights_of(layer, kernels)
        return _Measured(layer, sizes) if isinstance(exact, Dense) else exact

    ops = Ops(model, kernels, weights_of)
    patched = patch.PatchedModel(model, ops, muted=True)
    with contextlib.closing(ops), contextlib.closing(patched):
        if patched.steered:
            raise NoCopy("a global hook or a wrapped forward would be shown the copy's guesses")
        common = range(min(compat.embedded_ids(model), 4096))  # Tokenizers number the commonest first.
        ids = torch.tensor([random.Random(0).choices(common, k=_SAMPLE)], device="cpu")
        # A model that needs more than ids, such as an encoder-decoder, is packed without the sizes.
        with contextlib.suppress(Exception), torch.random.fork_rng([]), patch.attributes_restored(model):
            patched.model(input_ids=ids, use_cache=False)
    return sizes
