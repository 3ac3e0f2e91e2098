"""Which of our kernels run. Rules decide and timings never do, so that every process on a machine rounds alike.

Before its first use, each kernel is compiled and compared with torch on this processor. One that fails is left out.
"""

import logging
import os
from typing import NamedTuple

import torch

from anpd import errors, jit
from anpd.kernels import extensions, launch, product, simd
from anpd.kernels.checks import CHECKS, TOLERANCES, USUAL
from anpd.kernels.lowbit import matrix
from anpd.locks import new_lock


def setting() -> str:
    """The value of the variable ANPD_KERNELS. A value that means nothing raises ValueError."""
    value = os.environ.get("ANPD_KERNELS", "").strip().lower() or "auto"
    if value not in ("auto", "lanes", "torch"):
        raise ValueError(f"ANPD_KERNELS is {value!r}. Set it to auto, lanes or torch, or unset it.")
    return value


class KernelsKey(NamedTuple):
    setting: str
    usable: frozenset[str]


class Kernels:
    """The kernels for one call, under the setting in force when it began. Ask with `"linear" in kernels`."""

    def __init__(self, device: torch.device, dtype: torch.dtype, packed: bool = False) -> None:
        """`packed` says that the model's products are low-bit ones."""
        self.setting, self.dtype, self.packed = setting(), dtype, packed
        self.why_none = _why_none(device, dtype, self.setting)  # This is None if kernels may run.
        if not self.why_none and torch.is_autocast_enabled("cpu"):
            self.why_none = "autocast switches our kernels off"
        self.left_out: dict[str, str] = {}  # For each kernel that failed its check, this says how.
        self._usable = frozenset(name for name in USUAL if self.check(name))
        self.form = product.LANE if self.why_none else product.form_for(dtype)
        self.costs = matrix.COSTS if packed else self.form.costs

    def torch_prefills(self, transposed: bool) -> bool:
        """Whether torch has matrix units that our kernels would leave idle, and so reads a long prompt faster.

        `transposed` says that the model has layers whose weights are stored that way, which our AMX kernel cannot read.
        """
        if self.packed:
            return False
        if self.dtype is torch.bfloat16 and extensions.ADVERTISED[extensions.AMX]:
            return self.setting == "auto" and (transposed or self.form is not product.AMX)
        return self.setting == "auto" and simd.ARM and self.dtype is torch.float32

    def slowed_by(self) -> list[str | None]:
        wanted = extensions.ADVERTISED if self.dtype is torch.bfloat16 else [extensions.SDOT]
        return [self.why_none, *self.left_out.values(), *map(extensions.why_unused, () if self.why_none else wanted)]

    def __contains__(self, name: str) -> bool:
        return name in self._usable

    @property
    def key(self) -> KernelsKey:
        return KernelsKey(self.setting, self._usable)

    def switch_off(self, reason: str) -> None:
        """Use no kernel for the rest of the call."""
        self.why_none, self._usable = reason, frozenset()

    def check(self, name: str) -> bool:
        """Whether a kernel may run. Ask this way for a kernel outside `USUAL`, which is compiled on first request."""
        if not self.why_none and (fault := _fault(name, self.dtype)):
            self.left_out[name] = f"the {name} kernel {fault}"
        return not self.why_none and name not in self.left_out


def why_unusable(name: str, dtype: torch.dtype) -> str | None:
    """Why one kernel cannot run on the CPU now, or None. This compiles no other kernel."""
    why_none = _why_none(torch.device("cpu"), dtype, setting())
    return why_none or ((fault := _fault(name, dtype)) and f"the {name} kernel {fault}")


def _why_none(device: torch.device, dtype: torch.dtype, chosen: str) -> str | None:
    causes = {
        "NUMBA_DISABLE_JIT switches our kernels off, and makes n-grams draft in slow Python; unset it": jit.DISABLED,
        f"our kernels do not run on {device.type}": device.type != "cpu",
        "ANPD_KERNELS=torch switches our kernels off": chosen == "torch",
        f"our kernels do not take {dtype}": dtype not in launch.KINDS,
        "this build of torch does not lend its threads to our kernels": launch.parallel_for is None,
    }
    return next((cause for cause, holds in causes.items() if holds), None)


_faults: dict[tuple[str, torch.dtype], str | None] = {}
_lock = new_lock()


def _fault(name: str, dtype: torch.dtype) -> str | None:
    if (name, dtype) not in _faults:
        with _lock, launch.recorded_by(None), torch.device("cpu"):
            if (name, dtype) not in _faults:
                _faults[name, dtype] = fault = _compare(name, dtype)
                if fault:
                    logging.getLogger("anpd").warning(f"anpd's {name} kernel {fault}, and is left out.")
    return _faults[name, dtype]


def _compare(name: str, dtype: torch.dtype) -> str | None:
    try:
        return None if agrees(name, dtype) else "disagrees with torch on this processor"
    except Exception as error:
        errors.raise_if_out_of_memory(error)
        return f"fails on this machine ({errors.summary(error)})"


def agrees(name: str, dtype: torch.dtype) -> bool:
    """Compile a kernel, and compare it with torch on its case in `CHECKS`."""
    generator = torch.Generator().manual_seed(0)
    tolerance = TOLERANCES.get(name, max(2 * torch.finfo(dtype).eps, 1e-5))
    return all(
        ours is not None and (ours.double() - theirs.double()).norm() <= tolerance * theirs.double().norm()
        for ours, theirs in CHECKS[name](lambda *shape: torch.randn(shape, generator=generator).to(dtype))
    )
