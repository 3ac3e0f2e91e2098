"""Record what a pass does on a CPU, and replay it without the model's Python: our CUDA graph.

Between two matrix products a model runs hundreds of microseconds of Python, which is a fifth of a pass.
A tape holds the kernel launches and torch operations of one pass, bound to buffers of its own. Only the
cache update and attention change from pass to pass, so those two run afresh on "late" operands. Anything
else that touches a late operand, reads a tensor's values or asks for the length spoils the tape.
"""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from anpd.kernels import attention, launch

_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.new_empty}
_VIEWS = {_aten.view.default, _aten.transpose.int, _aten.unsqueeze.default}  # the common ones, for speed
_UNREPEATABLE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
}
_READS = {"tolist", "numpy", "__array__", "__dlpack__"}  # These bypass the dispatcher.


def recording() -> "Tape | None":
    tape: Tape | None = launch.local.recorder
    return tape


@contextlib.contextmanager
def _unheard() -> Iterator[None]:
    with launch.recorded_by(None), torch._C._DisableTorchDispatch():
        yield


class _Lease(weakref.ref[np.ndarray]):
    block: np.ndarray


class _Buffers:
    """Memory that is reused as soon as the model lets go of it, so that a replay stays in the caches."""

    def __init__(self) -> None:
        self.blocks: dict[int, np.ndarray] = {}
        self._free: defaultdict[int, list[_Lease]] = defaultdict(list)
        self._leases: list[_Lease] = []

    def like(self, tensor: Tensor) -> Tensor:
        size = tensor.untyped_storage().nbytes()
        free = self._free[size]
        block = free.pop().block if free else torch.empty(size, dtype=torch.uint8, device="cpu").numpy()
        self.blocks[block.ctypes.data] = block
        lease = block[:]
        self._leases.append(_Lease(lease, free.append))  # A callback in Python could swallow a Ctrl-C.
        self._leases[-1].block = block
        return _view(lease, tensor)

    def held(self, tensor: Tensor) -> Tensor:
        """The same memory, in a form that does not count as the model's use of it."""
        block = self.blocks.get(tensor.untyped_storage().data_ptr())
        return tensor if block is None else _view(block, tensor)


def _view(block: np.ndarray, like: Tensor) -> Tensor:
    storage = torch.from_numpy(block).untyped_storage()
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())


class Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.spoilt = False
        self._steps: list[Callable[[], Any]] = []
        self._buffers = _Buffers()
        self._kept: list[Any] = []
        self._late: list[Tensor] = []  # as they are in the pass that is running
        self._places: dict[int, int] = {}  # from a late tensor's id to its place

    def record(self, call: Callable[..., Tensor], fed: list[Tensor], masks: list[Tensor], strict: bool) -> Tensor:
        """Run `call(*fed)`, which uses `masks`. `strict` is slower, and also notices reads of values."""
        self._fed = [tensor.clone() for tensor in fed]
        for mask in masks:
            self._make_late(mask)
        with launch.recorded_by(self), self, _Reads(self) if strict else contextlib.nullcontext():
            result = call(*self._fed)
        self._result = self._buffers.held(result)
        self._places.clear()
        return result

    def replay(self, fed: list[Tensor], masks: list[Tensor]) -> Tensor:
        """The result is overwritten by the next replay."""
        for own, given in zip(self._fed, fed):
            own.copy_(given)
        self._late[: len(masks)] = masks
        for step in self._steps:
            step()
        return self._result

    def update(
        self, update: Callable[..., tuple[Tensor, Tensor]], keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        with _unheard():
            results, late = update(keys, values), self._late
            keys, values = self._hold(keys), self._hold(values)
        first, second = map(self._make_late, results)

        def step() -> None:
            late[first], late[second] = update(keys, values)

        self._steps.append(step)
        return results

    def attention(
        self, q: Tensor, k: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool
    ) -> Tensor | None:
        places, late = [self._places.get(id(tensor), -1) for tensor in (k, value, mask)], self._late
        if -1 in places:
            return attention.attention(q, k, value, mask, scale, causal)
        with _unheard():
            out = self._buffers.like(q.new_empty((len(q), q.shape[2], q.shape[1], value.shape[3])))
            result = attention.attention(q, k, value, mask, scale, causal, out)
            q, out = self._hold(q), self._hold(out)
        keys, values, masked = places

        def step() -> None:
            if attention.attention(q, late[keys], late[values], late[masked], scale, causal, out) is None:
                raise RuntimeError("The attention kernel declined a recorded pass. Set ANPD_KERNELS=torch.")

        self._steps.append(step)
        return result

    def reads(self, tensor: Tensor) -> None:
        """A kernel is about to take this tensor's address."""
        self.spoilt |= id(tensor) in self._places
        if type(tensor) in launch.PLAIN and tensor.layout is torch.strided:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self._buffers.blocks:
                self._kept.append(storage)

    def launches(self, step: Callable[[], Any], scratch: Any) -> None:
        self._steps.append(step)
        self._kept.append(scratch)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled while we record, and torch's guard against it is slow.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.spoilt or launch.local.recorder is not self:
            return result
        if func in _VIEWS:
            self.spoilt |= id(args[0]) in self._places
            return result
        if func.overloadpacket in _ALLOCATIONS and type(result) is Tensor and result.is_cpu and result.numel():
            self.spoilt |= id(args[0]) in self._places
            return self._buffers.like(result)
        given = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        if (
            not _UNREPEATABLE.isdisjoint(func.tags)
            or any(id(tensor) in self._places for tensor in given)
            or not all(type(t) in launch.PLAIN and t.is_cpu and t.layout is torch.strided for t in given + outputs)
        ):
            self.spoilt = True
            return result
        sources = {tensor.untyped_storage().data_ptr() for tensor in given}
        fresh = [output.untyped_storage().data_ptr() not in sources for output in outputs]
        if not any(fresh) and not func._schema.is_mutable:
            return result  # A view goes on showing the same memory.
        if isinstance(result, Tensor) and fresh[0] and result.numel():
            outputs = [self._buffers.like(result)]
            result = outputs[0].copy_(result)
        args, kwargs, targets = tree_map_only(Tensor, self._hold, (args, kwargs or {}, outputs))
        if func is _aten.add.Tensor:
            self._steps.append(functools.partial(torch.add, *args, **kwargs, out=targets[0]))
        else:
            self._steps.append(functools.partial(_again, func, args, kwargs, targets if any(fresh) else []))
        return result

    def _hold(self, tensor: Tensor) -> Tensor:
        self.spoilt |= id(tensor) in self._places
        return self._buffers.held(tensor)

    def _make_late(self, tensor: Tensor) -> int:
        self._places[id(tensor)] = len(self._late)
        self._late.append(tensor)
        return len(self._late) - 1


def _again(func: Any, args: Any, kwargs: Any, targets: list[Tensor]) -> None:
    result = func(*args, **kwargs)
    for target, output in zip(targets, result if isinstance(result, tuple | list) else [result]):
        target.copy_(output)


class _Reads(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READS and launch.local.recorder is self._tape:
            self._tape.spoilt = True
        return func(*args, **(kwargs or {}))
