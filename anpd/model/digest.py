"""Digests of a model's weights and settings, by which the prompt cache knows that its texts still hold.

A write through `.data`, or by a fused optimiser, leaves no trace in a tensor but its new values. So every weight is
read, which takes about as long as one pass of a model that has no experts.
"""

import contextlib
import ctypes
import re
import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from anpd.kernels.launch import PLAIN
from anpd.model.replay.fingerprint import SKIPPED_WITH_TENSORS, Fingerprinter
from anpd.model.users_code import in_a_pass

_PIECE = 1 << 23  # Threads share the bytes in pieces of this size.
_WORDS = 1 << 24  # A GPU sums this many at a time, since it widens them to 64 bits first.
# `generate` leaves these attributes on a model, and no later call's keys and values depend on them.
_LEFT_BY_CALLS = re.compile("rope_deltas|_cache|_compiled_call|_last_compile_config")
# LongRoPE works these out in each pass, from the config and the original frequencies.
_SET_BY_LONGROPE = re.compile(r"(?!\w*original)\w*inv_freq")


class Unreadable(Exception):
    """The values of a tensor cannot be read. The message says why."""


class Digest(NamedTuple):
    values: int  # of all tensors
    settings: int  # of everything else


def of_model(model: Any) -> Digest:
    """The digest of the modules that a pass may run."""
    summary = _Summary()
    return summary.digest([(name, type(module), summary.of_module(module)) for name, module in in_a_pass(model)])


def of_inputs(inputs: dict[str, Any]) -> Digest:
    summary = _Summary()
    return summary.digest(summary.of_value(inputs))


class _Summary(Fingerprinter):
    """Stands a number in for each tensor, and not its address, and gathers the tensors."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[int, int] = {}
        self._tensors: list[Tensor] = []

    def digest(self, summary: object) -> Digest:
        # Python's own hash would not do: it is the same for -1 and -2, which an adapter's scale may well be.
        return Digest(_of_tensors(self._tensors), xxhash.xxh3_128_intdigest(ascii(summary).encode()))

    def of_module(self, module: nn.Module) -> Hashable:
        ignored = _SET_BY_LONGROPE if "longrope" in str(vars(module).get("rope_type")) else _LEFT_BY_CALLS
        attributes = [(name, value) for name, value in vars(module).items() if name not in SKIPPED_WITH_TENSORS]
        items = *attributes, *module._parameters.items(), *module._buffers.items()
        return tuple([(name, self.of_value(value)) for name, value in items if not ignored.fullmatch(name)])

    def _of_tensor(self, tensor: Tensor) -> Hashable:
        if type(tensor) in PLAIN:
            return self._number_of(tensor)
        # A quantised tensor holds plain tensors. Unless it is only a wrapper of those, it also has values of its own.
        own = None if hasattr(tensor, "__tensor_flatten__") else self._number_of(tensor.as_subclass(Tensor))
        return type(tensor), own, self._of(dict(vars(tensor)), 3)

    def _number_of(self, tensor: Tensor) -> Hashable:
        if tensor.is_meta or tensor.layout is not torch.strided:
            raise Unreadable("offloaded" if tensor.is_meta else "sparse")
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self._tensors)
            self._tensors.append(tensor)
        return self._numbers[id(tensor)], tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.device


def _of_tensors(tensors: list[Tensor]) -> int:
    held = [_dense(x) if x.device.type == "cpu" else reduced(_dense(x)) for x in tensors]
    pieces = [(x, at) for x in held for at in range(0, x.nbytes, _PIECE)]
    digests, left = [b""] * len(pieces), iter(range(len(pieces)))

    def work() -> None:
        for number in left:
            x, at = pieces[number]
            # A numpy view would forbid resizing the tensor's storage for ever.
            piece = (ctypes.c_char * min(_PIECE, x.nbytes - at)).from_address(x.data_ptr() + at)
            digests[number] = xxhash.xxh3_128_digest(piece)

    count = min(torch.get_num_threads() - 1, sum(x.nbytes for x in held) // _PIECE)
    threads = [threading.Thread(target=work) for _ in range(count)]
    for thread in threads:
        thread.start()
    work()
    for thread in threads:
        thread.join()
    return xxhash.xxh3_128_intdigest(b"".join(digests))


def _dense(tensor: Tensor) -> Tensor:
    """The tensor's values in one run of memory. A transposed weight is not copied."""
    if tensor.is_contiguous():
        return tensor
    return tensor.detach().permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).contiguous()


def reduced(tensor: Tensor) -> Tensor:
    """A GPU's tensor in few bytes on the CPU: the sums of its rows and of its columns, read as 32-bit integers."""
    if tensor.dim() > 1 and tensor.numel():
        with contextlib.suppress(RuntimeError):  # Its rows may not be whole integers.
            words = tensor.detach().view(torch.int32).flatten(0, -2)
            parts = words.split(1 + _WORDS // words.shape[1])
            return torch.cat([part.sum(dim) for part in parts for dim in (0, 1)]).cpu()
    return tensor.cpu()
