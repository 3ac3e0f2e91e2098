"""Capture what a pass does on a CPU, so that it can be replayed without the model's Python: our CUDA graph.

Kernel launches and torch operations are written down with buffers of the plan's own. The masks and the KV cache's
slots move and grow from pass to pass, so kernels reach these "moving" operands through descriptors. A pass is
uncapturable if anything else touches one, reads a tensor's values, or uses the cache's length.
"""

import contextlib
import ctypes
import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from anpd.kernels import launch
from anpd.kernels.selection import Kernels
from anpd.model import lowering
from anpd.model.plan import Plan

_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.new_empty}
_VIEWS = {_aten.view.default, _aten.transpose.int, _aten.unsqueeze.default}  # the common ones, for speed
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}
_READS = {"tolist", "numpy", "__array__", "__dlpack__"}  # These bypass the dispatcher.
_PRODUCTS = {"mm", "addmm", "bmm", "_grouped_mm"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_FEW_STEPS = 48  # torch operations in a pass that cost little. Embedding and rotary angles take up to half.


def depends_on_values(func: Any, operands: list[Any]) -> bool:
    """Whether an operation's shapes or host results do, or it draws random numbers."""
    if func is _aten.index.Tensor:  # Only a mask makes its shape vary.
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
    """Many models ask for the cache's length and never use it. Any use of this raises."""

    def __bool__(self, *_: object) -> bool:
        raise TypeError

    __eq__ = __ne__ = __hash__ = __bool__


class _Lease(weakref.ref[np.ndarray]):
    block: np.ndarray


class _Buffers:
    """Memory that is reused as soon as the model lets go of it, so that a replay stays in the processor's caches."""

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


def _view(block: np.ndarray, like: Tensor) -> Tensor:
    storage = torch.from_numpy(block).untyped_storage()
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())


def address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Capture(TorchDispatchMode):
    """`weights` holds the addresses of the storages that outlive the call."""

    def __init__(self, weights: Container[int], moving: int, kernels: Kernels) -> None:
        super().__init__()
        self.uncapturable: str | None = None  # why
        self._weights, self._kernels, self._gave_length = weights, kernels, False
        self._buffers, self._descriptors = _Buffers(), np.zeros((moving, 5), np.int64)
        self._moving: dict[int, tuple[Tensor, int]] = {}  # by id: the tensor, and its row of the descriptors
        self._steps: list[Any] = []
        self._kept: list[object] = []
        self._scratch, self._outlives_call, self._in_torch = 0, True, Counter[str]()
        self._jobs: list[bytes] = []  # since the last torch operation
        self._pieces = self._after = 0  # of those jobs in all, and before the latest wait
        self._read, self._written = set[int](), set[int]()  # since that wait

    def run(self, call: Callable[..., Tensor], inputs: list[Tensor], masks: list[Tensor], strict: bool) -> Plan | None:
        """Run `call(*inputs)`, which uses `masks`, into a new plan's result. `strict` also notices reads of values."""
        inputs = [self._buffers.like(given.clone()).copy_(given) for given in inputs]
        for row, mask in enumerate(masks):
            self.moves(mask, row)
        self._masks = len(masks)
        try:
            with launch.recorded_by(self), self, _Reads(self) if strict else contextlib.nullcontext():
                result = call(*inputs)
        except Exception:
            if not self._gave_length:
                raise
            self.refuse("the model uses the cache's length")
        finally:
            self._moving.clear()
        if self.uncapturable:
            return None
        self._end_jobs()
        own, held = [self._hold(tensor) for tensor in inputs], self._hold(result)
        buffers, rest = list(self._buffers.blocks.values()), (self._kept, self._outlives_call, self._slowness())
        return Plan(own, self._descriptors, self._steps, held, buffers, self._scratch, *rest)

    def refuse(self, cause: str) -> None:
        self.uncapturable = self.uncapturable or cause

    def length(self) -> Any:
        self._gave_length = True
        return _Unknown()

    def moves(self, tensor: Tensor, row: int) -> None:
        self._moving[id(tensor)] = tensor, row
        self._descriptors[row] = launch.describe(tensor)

    def slots_move(self, tensor: Tensor, buffer: int) -> None:
        """`tensor` is the slots in use of the KV cache's buffer with this number."""
        self.moves(tensor, self._masks + buffer)

    def descriptor(self, tensor: Tensor) -> NDArray[np.int64]:
        if id(tensor) in self._moving:
            return self._descriptors[self._moving[id(tensor)][1]]
        descriptor = np.array(launch.describe(tensor), np.int64)
        self._kept.append(descriptor)
        return descriptor

    def launched(self, job: launch.Job) -> None:
        """A job waits for earlier ones only if it shares memory with them. The products for q, k and v do not."""
        written, *read = (self._memory_of(operand) for operand in job.operands if hasattr(operand, "data_ptr"))
        if written in self._read or not self._written.isdisjoint((written, *read)):
            self._after, self._read, self._written = self._pieces, set(), set()
        self._kept += [operand for operand in job.operands if isinstance(operand, np.ndarray)]
        self._read.update(read)
        self._written.add(written)
        self._jobs.append(job.encode(self._after))
        self._pieces += job.pieces
        self._scratch = max(self._scratch, job.scratch)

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
        """The same memory, in a form that neither counts as the model's use of a buffer nor keeps a weight alive."""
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

    def _slowness(self) -> str | None:
        count, products = self._in_torch.total(), _PRODUCTS & self._in_torch.keys()
        if count <= _FEW_STEPS and not products:
            return None
        examples = dict.fromkeys([*sorted(products), *(name for name, _ in self._in_torch.most_common(3))])
        return f"{count} operations in each pass have no kernel of ours ({', '.join(examples)})"

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled while we capture, and torch's guard against it is slow.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if self.uncapturable or launch.local.recorder is not self:
            return func(*args, **kwargs)
        if func in _VIEWS or func.overloadpacket in _ALLOCATIONS:
            self._check_not_moving(args[0], name)
            result = func(*args, **kwargs)
            allocates = func not in _VIEWS and type(result) is Tensor and result.is_cpu and result.numel()
            return self._buffers.like(result) if allocates else result
        if func.has_kernel_for_dispatch_key(_COMPOSITE):  # Only in inference mode do these come here whole.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        given = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        self._check(func, given)
        if name in lowering.IN_PLACE and not self.uncapturable and self._lowered(name, given[:1], args, kwargs):
            return args[0]
        result = func(*args, **kwargs)
        self._check(func, list(result) if isinstance(result, tuple | list) else [result])
        return result if self.uncapturable else self._record(func, args, kwargs, given, result)

    def _check(self, func: Any, tensors: list[Any]) -> None:
        name = func.overloadpacket.__name__
        for tensor in tensors:
            self._check_not_moving(tensor, name)
        if depends_on_values(func, tensors):
            self.refuse(f"what the model does depends on a tensor's values ({name})")
        if not all(type(t) in launch.PLAIN and t.is_cpu and t.layout is torch.strided for t in tensors):
            self.refuse(f"the model runs {name} on a special kind of tensor")

    def _lowered(self, name: str, results: list[Tensor], args: Any, kwargs: Any) -> bool:
        return lowering.lower(self._kernels, name, results, args, kwargs)

    def _record(self, func: Any, args: Any, kwargs: Any, given: list[Tensor], result: Any) -> Any:
        outputs, name = list(result) if isinstance(result, tuple | list) else [result], func.overloadpacket.__name__
        sources = set(map(address_of, given))
        fresh = any(address_of(output) not in sources for output in outputs)
        if func is _aten.lift_fresh.default:  # a constant that the forward wrote out
            func, args, fresh = result.clone().clone, (), True
        elif not fresh and not func._schema.is_mutable:
            return result  # A view goes on showing the same memory.
        if fresh:
            outputs = [self._buffers.like(output).copy_(output) if output.numel() else output for output in outputs]
            result = outputs[0] if isinstance(result, Tensor) else type(result)(outputs)
        if not (fresh and self._lowered(name, outputs, args, kwargs)):
            self._end_jobs()
            self._in_torch[name] += 1
            held = tree_map_only(Tensor, self._hold, (args, kwargs, outputs if fresh else []))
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
