"""Say whether models fit in memory, before their weights are downloaded or loaded.

Only what cannot run is refused. A model that may still run gets a warning: memory can be freed or swapped, and weights
that keep their stored dtype are mapped from their files, so the system can drop them and read them again.
"""

import contextlib
import copy
import math
import platform
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from anpd import machine
from anpd.errors import UserError
from anpd.loading.source import is_quantised
from anpd.machine import Room
from anpd.warn import warn_once


class Checkpoint(NamedTuple):
    """A model that is about to be loaded."""

    name: str
    config: Any
    auto_class: Any
    dtype: torch.dtype | None  # None leaves the choice to transformers, which takes the checkpoint's own.
    bits: int | None = None  # to which the weights are rounded
    packed: int | None = None  # the bytes of weights that come packed


class _Need(NamedTuple):
    name: str
    parameters: int  # 0 if the weights' size is unknown
    dtype: torch.dtype
    is_firm: bool  # whether the dtype is certain, and the weights cannot stay in their files
    packed: int = 0  # the bytes of the weights, if they are in few bits

    @property
    def size(self) -> int:
        return self.packed or self.parameters * self.dtype.itemsize

    def __str__(self) -> str:
        form = "quantised" if self.packed else f"in {str(self.dtype).removeprefix('torch.')}"
        return f"{self.name} ({_shown(self.size)} {form})"


def room_on(device: torch.device) -> Room | None:
    """The memory that `device` has to spare, or None if that cannot be known."""
    if device.type == "cpu":
        return machine.memory_room()
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    spills = platform.system() == "Windows" or "microsoft" in platform.release()  # That driver also uses RAM.
    return Room(free, math.inf if spills else total)


def check(checkpoints: Sequence[Checkpoint], device: torch.device) -> None:
    """Warn, or raise UserError, if the weights do not fit on `device`. The model comes first, then any draft model."""
    if (room := room_on(device)) is None:
        return
    needs = [need for checkpoint in checkpoints if (need := _need(checkpoint, device)).size]
    if sum(need.size for need in needs) <= room.free:
        return
    place = "of RAM" if device.type == "cpu" else f"on {device}"
    limit = f" under the container's limit of {_shown(room.limit)}" if room.limit else ""
    problem = f"The weights of {' and '.join(map(str, needs))} do not fit in the {_shown(room.free)} {place} that are"
    cure = ", or ".join(_cures(needs, room, device))
    cure = cure[0].upper() + cure[1:]
    if sum(need.size for need in needs if need.is_firm) > room.most:
        raise UserError(f"{problem} free{limit}. {cure}.")
    warn_once(f"{problem} free{limit}. The command may be very slow, or run out of memory. {cure}")


def _cures(needs: list[_Need], room: Room, device: torch.device) -> list[str]:
    """Each of these makes the weights fit."""
    size, halved = sum(need.size for need in needs), sum(need.packed or 2 * need.parameters for need in needs)
    cures, rounded = [], size - needs[0].size + _rounded_size(needs[0].parameters, 4)
    if halved <= room.free:
        cures.append(f"give --dtype bfloat16, which needs {_shown(halved)}")
    elif device.type == "cpu" and needs[0].parameters and rounded <= room.free:
        cures.append(f"give --bits 4, which needs {_shown(rounded)}")
    if needs[0].size <= room.free:
        cures.append("leave out --draft-model")
    if device.type != "cpu" and size <= machine.memory_room().free:
        cures.append("give --device cpu")
    if room.limit:
        cures.append(f"raise that limit by more than {_shown(size - room.free)}")
    elif size <= room.most:
        cures.append(f"close other programs to free more than {_shown(size - room.free)}")
    if halved > room.free and needs[0].packed:
        cures.append(
            f"choose a model with under {room.free / _rounded_size(10**9, 4):,.1f} billion parameters, in 4 bits"
        )
    elif halved > room.free:
        cures.append(f"choose a model with under {room.free / 2e9:,.2f} billion parameters, in half precision")
    return cures


def _rounded_size(parameters: int, bits: int) -> int:
    """A weight's share of its scale is half a bit, and the embeddings' extra bits come to a little more."""
    return int(parameters * (bits + 0.75) / 8)


def _shown(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _need(checkpoint: Checkpoint, device: torch.device) -> _Need:
    name, config, auto_class, asked, bits, packed = checkpoint
    if packed or bits:
        parameters = 0 if packed else _parameters(config, auto_class)
        return _Need(name, parameters, torch.uint8, True, packed or _rounded_size(parameters, bits or 0))
    dtype = asked or config.dtype
    is_firm = dtype is not None and (device.type != "cpu" or config.dtype not in (dtype, None))
    # A config that names no dtype is usually an old one, with weights in float32.
    return _Need(name, _parameters(config, auto_class), dtype or torch.float32, is_firm)


def _parameters(config: Any, auto_class: Any) -> int:
    """Count on a model that has no storage. Tied weights then count once, and parts that are not loaded not at all."""
    if is_quantised(config):
        return 0  # The size depends on the format, and on whether transformers unpacks it.
    # If the model cannot be built, loading it will say why.
    with contextlib.suppress(Exception), torch.device("meta"):
        model = auto_class.from_config(copy.deepcopy(config), trust_remote_code=False)
        return sum(parameter.numel() for parameter in model.parameters())
    return 0
