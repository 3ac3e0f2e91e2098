"""The fast path on a GPU: capture a CUDA graph for each width, and replay it. It needs no `torch.compile`.

A graph reads constant addresses. So it owns its inputs, and an `Arena` owns the KV cache's buffers. A call copies
its keys and values into the arena and out again, and leaves the arena cleared for the next call.
"""

import os
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

from anpd import errors
from anpd.locks import new_lock
from anpd.model.modes import ThreadSafeMode
from anpd.model.replay import arena as arenas
from anpd.model.replay.backend import Pass, Report
from anpd.model.replay.capture import address_of, depends_on_values
from anpd.model.replay.capturing import Capturing, Uncapturable
from anpd.model.replay.pool import PlanKey

_AHEAD = 128  # An arena has room for at least this many new tokens. A longer answer moves on to a larger arena.
_capturing = new_lock()  # CUDA allows one capture at a time.


class CudaRecorder:
    """Makes CUDA graphs that share their working memory. Nothing else in this file is particular to CUDA."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool, self._stream = device, torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(self, run: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """A function that does `run`'s work again, and the tensor that it writes."""
        graph, own = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(own)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                run()  # Libraries set up their workspaces once for each stream, which they must not do in a capture.
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    result = run()
        finally:
            own.wait_stream(self._stream)
        return graph.replay, result


RECORDERS: dict[str, Callable[[torch.device], Any]] = {"cuda": CudaRecorder}  # by device type


def wanted(device: torch.device) -> bool:
    value = os.environ.get("ANPD_CUDA_GRAPHS", "").strip() or "0"
    if value not in ("0", "1"):
        raise ValueError(f"ANPD_CUDA_GRAPHS is {value!r}. Set it to 1 or 0, or unset it.")
    return value == "1" and device.type in RECORDERS


class Audit(ThreadSafeMode):
    """Watches an eager pass for what a graph could not repeat. `known` holds the addresses that outlive the call."""

    def __init__(self, known: Container[int]) -> None:
        super().__init__()
        self._known, self._made = known, {0}
        self.obstacle: str | None = None
        self.foreign: list[Tensor] = []  # the tensors that the pass read and that are neither known nor its own

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        given, made = (
            [x for x in _pytree.tree_leaves(values) if type(x) in (Tensor, torch.nn.Parameter)]
            for values in ((args, kwargs), result)
        )
        # Attention is tagged as random for its dropout, which the probe has ruled out.
        if depends_on_values(func, given) and "attention" not in name:
            self.obstacle = self.obstacle or f"what the model does depends on a tensor's values ({name})"
        if name == "_grouped_mm" and not _groups_on_the_device(given[0]):
            self.obstacle = self.obstacle or "the experts' product reads its groups' sizes on the host here"
        if len({x.device for x in given + made if x.dim()}) > 1:
            self.obstacle = self.obstacle or f"the pass moves a tensor between devices ({name})"
        if name != "lift_fresh":
            self.foreign += [x for x in given if address_of(x) not in self._made and address_of(x) not in self._known]
        self._made.update(map(address_of, made))
        return result


def _groups_on_the_device(x: Tensor) -> bool:
    """Where torch has no grouped kernel, it copies the offsets to the host within the one operation."""
    is_nvidia = x.is_cuda and not torch.version.hip
    return is_nvidia and x.dtype is torch.bfloat16 and torch.cuda.get_device_capability(x.device)[0] in (9, 10)


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], None]
    result: Tensor


class CudaGraph(Capturing):
    name, static_widths = "cuda-graph", arenas.STATIC_WIDTHS
    arena: arenas.Arena

    def why_not(self) -> str | None:
        if not wanted(device := self.work.model.device):
            cure = "set ANPD_CUDA_GRAPHS=1" if device.type == "cuda" else "only CUDA has graphs"
            return f"every pass runs the model's Python; {cure}"
        cause = arenas.why_no_static_shapes(self.work)
        return f"no CUDA graphs, as {cause}" if cause else super().why_not()

    def open(self) -> None:
        super().open()
        capacity, self.work = arenas.fit(self.work, _AHEAD)
        self._key, self.arena = arenas.borrow(self._pool, self._key, self.work, capacity, stacked=True)

    def close(self) -> None:
        self._pool.give_back(self._key, self.arena)

    def _replay(self, step: Pass, key: PlanKey) -> tuple[Tensor, Report]:
        if (graph := self.arena.graphs.get(key)) is None:
            return self._capture(step, key), Report(self.name, steady=False)
        torch._foreach_copy_(graph.inputs, step.inputs)
        graph.replay()
        if not (steady := key in self._pool.validated):
            # The inputs are new, so a value that the capture took for a constant would show.
            eager = step.run(self.forward, *step.inputs)
            ours, theirs = (x.float().where(eager.float().abs() < 1e6, 0) for x in (graph.result, eager))
            if not (ours - theirs).norm() <= max(1e-5, torch.finfo(eager.dtype).eps) * theirs.norm():
                del self.arena.graphs[key]
                raise Uncapturable("a replay gave other logits than an eager pass")
            self._pool.validated.add(key)
        return graph.result, Report(self.name, steady)

    def _capture(self, step: Pass, key: PlanKey) -> Tensor:
        """Make the graph, and return the logits of an eager pass."""
        held, own = self.arena, [given.clone() for given in step.inputs]
        with Audit({*self._weights, *map(address_of, (*held.buffers, *own))}) as audit:
            eager = step.run(self.forward, *own)
        if audit.obstacle:
            raise Uncapturable(audit.obstacle)
        try:
            with _capturing:
                held.recorder = held.recorder or RECORDERS[eager.device.type](eager.device)
                held.graphs[key] = _Graph(own, *held.recorder.capture(lambda: step.run(self.forward, *own)))
        except Exception as error:
            lasting = not isinstance(error, torch.OutOfMemoryError)  # A later call may find more memory free.
            raise Uncapturable(f"capturing failed ({errors.summary(error)})", lasting) from error
        held.outlives_call &= not audit.foreign
        self._pool.validated.discard(key)
        return eager
