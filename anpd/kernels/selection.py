"""Which of our kernels run. Rules decide and no clock does, so that every process on a machine rounds alike.

Before its first use, each kernel is compiled and compared with torch on this processor. One that fails is left out.
"""

import logging
import os
import threading
from collections.abc import Callable

import numba
import torch
import torch.nn.functional as F
from torch import Tensor

from anpd.kernels import attention, launch, linear, lowbit, rowwise, simd, slots

Draw = Callable[..., Tensor]
Pairs = list[tuple[Tensor | None, Tensor]]  # ours, and torch's


def setting() -> str:
    """ANPD_KERNELS, checked."""
    value = os.environ.get("ANPD_KERNELS", "").strip().lower() or "auto"
    if value not in ("auto", "lanes", "torch"):
        raise ValueError(f"ANPD_KERNELS is {value!r}. Set it to auto, lanes or torch, or unset it.")
    return value


class Kernels:
    """The kernels for one call, under the setting in force when it began. Ask with `"linear" in kernels`."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.setting, self._dtype = setting(), dtype
        self.why_none = _why_none(device, dtype, self.setting)
        self.native = self.why_none is None  # whether any may run
        self.left_out: dict[str, str] = {}
        self._usable = frozenset(name for name in _USUAL if self.check(name))
        # Matrix units, which our kernels do not use, win where there is much arithmetic for each weight.
        has_unit = "+amx-bf16" in simd.FEATURES if dtype is torch.bfloat16 else simd.ARM and dtype is torch.float32
        self.torch_prefills = has_unit and self.setting == "auto"

    def __contains__(self, name: str) -> bool:
        return name in self._usable

    @property
    def key(self) -> tuple[object, ...]:
        return self.setting, self._usable

    def check(self, name: str) -> bool:
        """Whether a kernel is right. Ask this way for one that few calls need, which is compiled only then."""
        if self.native and (fault := _fault(name, self._dtype)):
            self.left_out[name] = f"the {name} kernel {fault}"
        return self.native and name not in self.left_out


def _why_none(device: torch.device, dtype: torch.dtype, chosen: str) -> str | None:
    causes = {
        f"our kernels do not run on {device.type}": device.type != "cpu",
        "ANPD_KERNELS=torch switches our kernels off": chosen == "torch",
        f"our kernels do not take {dtype}": dtype not in launch.KINDS,
        "autocast switches our kernels off": torch.is_autocast_enabled("cpu"),
        "NUMBA_DISABLE_JIT switches our kernels off": numba.config.DISABLE_JIT,
        "this build of torch does not lend its threads to our kernels": launch.parallel_for is None,
    }
    return next((cause for cause, holds in causes.items() if holds), None)


_faults: dict[tuple[str, torch.dtype], str | None] = {}
_lock = threading.Lock()


def _fault(name: str, dtype: torch.dtype) -> str | None:
    if (name, dtype) not in _faults:
        with _lock, launch.recorded_by(None), torch.device("cpu"):
            if (name, dtype) not in _faults:
                _faults[name, dtype] = fault = _compare(name, dtype)
                if fault:
                    logging.getLogger("anpd").warning(f"anpd's {name} kernel {fault}, and is left out.")
    return _faults[name, dtype]


def _compare(name: str, dtype: torch.dtype) -> str | None:
    generator = torch.Generator().manual_seed(0)
    try:
        pairs = CHECKS[name](lambda *shape: torch.randn(shape, generator=generator).to(dtype))
    except MemoryError:
        raise
    except Exception as error:
        return f"fails on this machine ({type(error).__name__}: {str(error).partition(chr(10))[0][:100]})"
    tolerance = 0.03 if name == "low-bit" else max(2 * torch.finfo(dtype).eps, 1e-5)
    for ours, theirs in pairs:
        if ours is None or not (ours.double() - theirs.double()).norm() <= tolerance * theirs.double().norm():
            return "disagrees with torch on this processor"
    return None


def _products(draw: Draw, gate: linear.Weights, up: linear.Weights) -> Pairs:
    pairs: Pairs = []
    exact, bias = [weights.dequantized().double() for weights in (gate, up)], draw(gate.shape[0])
    for tokens in (1, 2, 3):  # vectors of them, for which there is different code
        x = draw(tokens * simd.LANES // 2 - 1, gate.shape[1])
        pairs.append((gate.linear(x, bias), F.linear(x.double(), exact[0], bias.double())))
        pairs += [(gate.gated(x, up, a), linear.gated_reference(x.double(), *exact, a)) for a in linear.ACTIVATIONS]
    return pairs


def _linear(draw: Draw) -> Pairs:
    return _products(draw, linear.Dense(draw(43, 104) / 8), linear.Dense(draw(43, 104) / 8))


def _int8(draw: Draw) -> Pairs:
    levels, scales, zeros = (draw(43, 64) * 8).to(torch.int8), draw(43, 2) / 64, (draw(43, 2) * 2).to(torch.int8)
    formats = linear.Int8(levels, scales, zeros), linear.Int8(levels, scales[:, :1].contiguous(), None)
    return [pair for weights in formats for pair in _products(draw, weights, weights)]


def _low_bit(draw: Draw) -> Pairs:
    matrix, pairs = draw(43, 104) / 8, []
    for bits in lowbit.BITS:
        weights = lowbit.LowBit(matrix, bits)
        pairs += _products(draw, weights, weights)
    return [*pairs, (weights.dequantized(), matrix)]


def _attention(draw: Draw) -> Pairs:
    pairs: Pairs = []
    for tokens, mask in ((3, draw(1, 1, 3, 61)), (23, None)):
        qkv, rest = (draw(1, 4, tokens, 32), draw(1, 2, 61, 32), draw(1, 2, 61, 32)), (0.2, mask is None)
        exact = attention.reference(*(x.double() for x in qkv), None if mask is None else mask.double(), *rest)  # type: ignore[call-arg]
        pairs.append((attention.attention(*qkv, mask, *rest), exact))
    return pairs


def _norm(draw: Draw) -> Pairs:
    operands = draw(3, 75), draw(75), 1e-2
    return [(rowwise.rms_norm(*operands, s), rowwise.rms_norm_reference(*operands, s)) for s in rowwise.NORM_STYLES]


def _rotation(draw: Draw) -> Pairs:
    operands = draw(2, 3, 5, 40), draw(2, 5, 40), draw(2, 5, 40)
    return [(rowwise.rotate(*operands), rowwise.rotate_reference(*operands))]


def _add(draw: Draw) -> Pairs:
    x, y = draw(75), draw(75)
    return [(rowwise.add(x, y, torch.empty_like(x)), x + y)]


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
    "linear": _linear, "attention": _attention, "norm": _norm, "rotation": _rotation, "add": _add, "top-k": _top,
    "cache": _cache, "int8": _int8, "low-bit": _low_bit,
}  # fmt: skip
_USUAL = [name for name in CHECKS if name != "low-bit"]
