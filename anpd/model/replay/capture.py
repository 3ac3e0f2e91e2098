"""Capture what a pass does on a CPU, as a CUDA graph does on a GPU, so that it can be replayed without Python.

Kernel launches and torch operations are recorded, on buffers that the plan owns. The masks and the KV cache's slots
move and grow from pass to pass, so kernels reach these "moving" operands through descriptors. A pass cannot be
captured if it hands a moving operand to torch, reads a tensor's values in Python, or uses the cache's length.
"""

import contextlib
import ctypes
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

from anpd.kernels import launch, sequences
from anpd.kernels.selection import Kernels
from anpd.model.modes import Mode
from anpd.model.replay import lowering
from anpd.model.replay.backend import Forward, Pass
from anpd.model.replay.capturing import Uncapturable
from anpd.model.replay.left_to_torch import LeftToTorch
from anpd.model.replay.plan import Plan

Allocate = Callable[[int], NDArray[np.uint8]]  # This gives another block of so many bytes.

_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.new_empty}
_VIEWS = {_aten.view.default, _aten.transpose.int, _aten.unsqueeze.default}  # These common views take a short cut.
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}
_READS = {"tolist", "numpy", "__array__", "__dlpack__"}  # These bypass the dispatcher.


def depends_on_values(func: Any, operands: list[Any]) -> bool:
    """Whether an operation draws random numbers, or lets a tensor's values decide a shape or a Python value."""
    if func is _aten.index.Tensor:  # The result's shape varies only if an index is a boolean mask.
        return any(operand.dtype in (torch.bool, torch.uint8) for operand in operands)
    return not _UNREPEATABLE.isdisjoint(func.tags)


def capturing() -> "Capture | None":
    capture: Capture | None = launch.local.recorder
    return capture


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    with torch._C._DisableTorchDispatch():
        yield


class _Unknown:
    """Stands for the cache's length, which many models ask for and never use. Any use of it raises TypeError."""

    def __bool__(self, *_: object) -> bool:
        raise TypeError

    __eq__ = __ne__ = __hash__ = __bool__


class _Lease(weakref.ref[np.ndarray]):
    block: np.ndarray


class _Buffers:
    """The plan's memory. A block is reused as soon as the model drops it, so a replay stays in the CPU's caches."""

    def __init__(self, allocate: Allocate) -> None:
        self.blocks: dict[int, np.ndarray] = {}
        self._allocate = allocate
        self._free: defaultdict[int, list[_Lease]] = defaultdict(list)
        self._leases: list[_Lease] = []

    def like(self, tensor: Tensor) -> Tensor:
        size = tensor.untyped_storage().nbytes()
        free = self._free[size]
        block = free.pop().block if free else self._allocate(size)
        self.blocks[block.ctypes.data] = block
        lease = block[:]
        self._leases.append(_Lease(lease, free.append))  # A callback in Python could swallow a Ctrl-C.
        self._leases[-1].block = block
        return _view(lease, tensor)


def _view(block: np.ndarray, like: Tensor) -> Tensor:
    storage = torch.from_numpy(block).untyped_storage()
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())


def address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Capture(Mode):
    """`weights` holds the addresses of the storages that outlive the call.

    If the plan `is_shared`, the pass has one sequence, and a replay may divide its tokens among several.
    """

    def __init__(self, weights: Container[int], kernels: Kernels, allocate: Allocate, is_shared: bool = False) -> None:
        super().__init__()
        self.is_shared = is_shared
        self._obstacle: str | None = None  # why the pass cannot be replayed
        self._weights, self._kernels, self._gave_length = weights, kernels, False
        self._buffers = _Buffers(allocate)
        self._moving: dict[int, tuple[Tensor, int]] = {}  # by id: the tensor, and its row of the descriptors
        self._steps: list[Any] = []
        self._kept: list[object] = []
        self._scratch, self._shared, self._outlives_call, self._in_torch = 0, 0, True, LeftToTorch()
        self._jobs: list[bytes] = []  # the jobs since the last torch operation
        self._pieces = self._after = 0  # the pieces of all those jobs, and of the jobs before the last barrier
        self._read, self._written = set[int](), set[int]()  # the storages used since that barrier

    def run(self, forward: Forward, step: Pass) -> Plan:
        """Run the pass and return its plan, whose result holds the logits, or raise `Uncapturable`."""
        inputs = [self._buffers.like(given.clone()).copy_(given) for given in step.inputs]
        self._masks = len(step.moving)
        count = step.inputs[0].shape[-1] if self.is_shared else 1
        self._table = np.zeros((count, 1 + self._masks + len(step.slots()), 5), np.int64)
        self._descriptors = self._table[0, 1:]
        for row, mask in enumerate(step.moving):
            self.moves(mask, row)
        try:
            with launch.recorded_by(self), self, _Reads(self):
                result = step.run(forward, *inputs)
        except Exception:
            if not self._gave_length:
                raise
            self.refuse("the model uses the cache's length")
        finally:
            self._moving.clear()
        if self._obstacle:
            raise Uncapturable(self._obstacle)
        self._end_jobs()
        own, held = [self._hold(tensor) for tensor in inputs], self._hold(result)
        buffers, rest = list(self._buffers.blocks.values()), (self._kept, self._outlives_call, self._in_torch.cost())
        descriptors = self._table if self.is_shared else self._descriptors
        return Plan(own, descriptors, self._steps, held, buffers, self._scratch, self._shared, *rest)

    def refuse(self, cause: str) -> None:
        self._obstacle = self._obstacle or cause

    def length(self) -> Any:
        self._gave_length = True
        return _Unknown()

    def moves(self, tensor: Tensor, row: int) -> None:
        self._moving[id(tensor)] = tensor, row
        self._descriptors[row] = launch.describe(tensor)

    def slots_move(self, tensor: Tensor, buffer: int) -> None:
        """Note that `tensor` is the part that this pass reads of the KV cache's buffer with this number."""
        self.moves(tensor, self._masks + buffer)

    def descriptor(self, tensor: Tensor) -> NDArray[np.int64]:
        if id(tensor) in self._moving:
            return self._descriptors[self._moving[id(tensor)][1]]
        descriptor = np.array(launch.describe(tensor), np.int64)
        self._kept.append(descriptor)
        return descriptor

    def launched(self, job: launch.Job) -> None:
        """Record a job. It waits for earlier jobs only if it conflicts with them, so q, k and v run side by side."""
        written, *read = (self._memory_of(operand) for operand in job.operands if hasattr(operand, "data_ptr"))
        job = self._for_each_sequence(job) if self.is_shared else job
        if job.shared or written in self._read or not self._written.isdisjoint((written, *read)):
            self._after, self._read, self._written = self._pieces, set(), set()
        self._kept += [operand for operand in job.operands if isinstance(operand, np.ndarray)]
        self._read.update(read)
        self._written.add(written)
        self._jobs.append(job.encode(self._after))
        self._pieces += job.pieces
        self._scratch, self._shared = max(self._scratch, job.scratch), max(self._shared, job.shared)

    def _for_each_sequence(self, job: launch.Job) -> launch.Job:
        tensors = {place: x.tensor for place, x in enumerate(job.operands) if isinstance(x, launch.Described)}
        if not (moving := {place for place, tensor in tensors.items() if id(tensor) in self._moving}):
            return job
        if any((len(x), x.shape[2]) != (1, len(self._table)) for place, x in tensors.items() if place not in moving):
            self.refuse("the model reads its cache in a way that cannot be divided among requests")
        return sequences.for_each_sequence(job, self._table, moving)

    def _end_jobs(self) -> None:
        if self._jobs:
            self._steps.append(b"".join(self._jobs))
            self._jobs, self._pieces, self._after, self._read, self._written = [], 0, 0, set(), set()

    def _memory_of(self, operand: Any) -> int:
        tensor = operand.tensor if isinstance(operand, launch.Described) else operand
        if tensor is operand or id(tensor) not in self._moving:
            self._check_not_moving(tensor, "a kernel")
            if address_of(tensor) not in self._buffers.blocks and address_of(tensor) not in self._weights:
                self._kept.append(tensor.untyped_storage())
                self._outlives_call = False
        return address_of(tensor)

    def _hold(self, tensor: Tensor) -> Tensor:
        """A tensor on the same memory, for the plan. It neither stops a block's reuse nor keeps a weight alive."""
        address, size = address_of(tensor), tensor.untyped_storage().nbytes()
        if (block := self._buffers.blocks.get(address)) is not None:
            return _view(block, tensor)
        if size and address in self._weights:
            return _view(np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8), tensor)
        self._outlives_call &= not size
        return tensor

    def _check_not_moving(self, tensor: Any, user: Any) -> None:
        if id(tensor) in self._moving:
            self.refuse(f"the mask or the cache goes through {user} and not only our attention kernel")

    def handle(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._obstacle or launch.local.recorder is not self:
            return func(*args, **kwargs)
        if func in _VIEWS or func.overloadpacket in _ALLOCATIONS:
            self._check_not_moving(args[0], name)
            result = func(*args, **kwargs)
            allocates = func not in _VIEWS and type(result) is Tensor and result.is_cpu and result.numel()
            return self._buffers.like(result) if allocates else result
        given = [value for value in _pytree.tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        self._check(func, given)
        if name in lowering.IN_PLACE and not self._obstacle and self._lowered(name, given[:1], args, kwargs):
            return args[0]
        result = func(*args, **kwargs)
        self._check(func, list(result) if isinstance(result, tuple | list) else [result])
        return result if self._obstacle else self._record(func, args, kwargs, given, result)

    def _check(self, func: Any, tensors: list[Any]) -> None:
        name = func.overloadpacket.__name__
        for tensor in tensors:
            self._check_not_moving(tensor, name)
        if depends_on_values(func, tensors):
            self.refuse(f"what the model does depends on a tensor's values ({name})")
        if not all(type(t) in launch.PLAIN and t.is_cpu and t.layout is torch.strided for t in tensors):
            self.refuse(f"the model runs {name} on a tensor that our kernels cannot read")

    def _lowered(self, name: str, results: list[Tensor], args: Any, kwargs: Any) -> bool:
        return lowering.lower(self._kernels, name, results, args, kwargs)

    def _record(self, func: Any, args: Any, kwargs: Any, given: list[Tensor], result: Any) -> Any:
        outputs, name = list(result) if isinstance(result, tuple | list) else [result], func.overloadpacket.__name__
        sources = set(map(address_of, given))
        fresh = any(address_of(output) not in sources for output in outputs)
        if func is _aten.lift_fresh.default:  # The forward made a tensor from Python numbers.
            func, args, fresh = result.clone().clone, (), True
        elif not fresh and not func._schema.is_mutable:
            return result  # A view needs no step, as it will show the same memory in a replay.
        if fresh:
            outputs = [self._buffers.like(output).copy_(output) if output.numel() else output for output in outputs]
            result = outputs[0] if isinstance(result, Tensor) else type(result)(outputs)
        if not (fresh and self._lowered(name, outputs, args, kwargs)):
            self._end_jobs()
            self._in_torch.add(name, given, outputs)
            held = _pytree.tree_map_only(Tensor, self._hold, (args, kwargs, outputs if fresh else []))
            self._steps.append(functools.partial(_again, func, *held))
        return result


def _again(func: Any, args: Any, kwargs: Any, targets: list[Tensor]) -> None:
    result = func(*args, **kwargs)
    for target, output in zip(targets, result if isinstance(result, tuple | list) else [result]):
        target.copy_(output)


class _Reads(TorchFunctionMode):
    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._capture = capture

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READS and launch.local.recorder is self._capture:
            self._capture.refuse(f"what the model does depends on a tensor's values ({func.__name__})")
        return func(*args, **(kwargs or {}))
