"""Capture a pass as a CUDA graph, one for each width, and replay it. It needs no `torch.compile`.

A graph reads fixed addresses. So it owns its inputs, and an `Arena` owns the KV cache's buffers: a call copies its
keys and values in, and out again, and leaves the arena cleared for the next.
"""

import dataclasses
import os
import threading
from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from anpd.model.capture import address_of, depends_on_values
from anpd.model.replay import PlanPool

_capturing = threading.Lock()  # CUDA takes one capture at a time.


class CudaGraphs:
    """All that is particular to CUDA. The graphs of one instance share their working memory."""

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


BACK_ENDS: dict[str, Callable[[torch.device], Any]] = {"cuda": CudaGraphs}  # by device type


def wanted(device: torch.device) -> bool:
    value = os.environ.get("ANPD_CUDA_GRAPHS", "").strip() or "0"
    if value not in ("0", "1"):
        raise ValueError(f"ANPD_CUDA_GRAPHS is {value!r}. Set it to 1 or 0, or unset it.")
    return value == "1" and device.type in BACK_ENDS


def capacity_for(slots: int) -> int:
    """512, 768, 1024, 1536...: few sizes, so that graphs and compiled passes serve later calls too."""
    power = 1 << (max(slots, 512) - 1).bit_length()
    return power * 3 // 4 if 512 < slots <= power * 3 // 4 else power


@dataclass
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], None]
    result: Tensor
    validated: bool = False


class Arena:
    """Buffers of `capacity` slots for keys and values `like` these, and the graphs that read them."""

    def __init__(self, like: Sequence[Tensor], capacity: int, stacked: bool) -> None:
        """If `stacked`, buffers of one shape are one tensor, so that one gather moves a path in every layer."""
        kinds = [
            ((*x.shape[:2], capacity, x.shape[3]), x.dtype, x.device, 0 if stacked else n) for n, x in enumerate(like)
        ]
        stacks = {
            kind: torch.zeros((count, *kind[0]) if stacked else kind[0], dtype=kind[1], device=kind[2])
            for kind, count in Counter(kinds).items()
        }
        parts = {kind: iter(stack.unbind() if stacked else [stack]) for kind, stack in stacks.items()}
        self.buffers, self.slots = list(stacks.values()), [next(parts[kind]) for kind in kinds]
        self.graphs: dict[tuple[Hashable, torch.Size], _Graph] = {}
        self.back_end: Any = None
        self.outlives_call = True  # False if a graph reads something of the call's

    def clear(self) -> None:
        """Forget the last call's text."""
        for tensor in (*self.buffers, *(x for graph in self.graphs.values() for x in (*graph.inputs, graph.result))):
            tensor.zero_()


class Audit(TorchDispatchMode):
    """Watches an eager pass for what a graph could not repeat. `known` holds the addresses that outlive the call."""

    def __init__(self, known: Container[int]) -> None:
        super().__init__()
        self._known, self._made = known, {0}
        self.obstacle: str | None = None
        self.foreign: list[Tensor] = []  # other tensors that it read

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
        given, made = (
            [x for x in tree_leaves(values) if type(x) in (Tensor, torch.nn.Parameter)]
            for values in ((args, kwargs), result)
        )
        # Attention is tagged as random for its dropout, which the probe has ruled out.
        if depends_on_values(func, given) and "attention" not in name:
            self.obstacle = self.obstacle or f"what the model does depends on a tensor's values ({name})"
        if len({x.device for x in given + made if x.dim()}) > 1:
            self.obstacle = self.obstacle or f"the pass moves a tensor between devices ({name})"
        if name != "lift_fresh":
            self.foreign += [x for x in given if address_of(x) not in self._made and address_of(x) not in self._known]
        self._made.update(map(address_of, made))
        return result


class GraphReplayer:
    """`Replayer` for a GPU. It borrows an arena until it is closed."""

    def __init__(
        self, pool: PlanPool, kind: Hashable, weights: dict[int, Any], users_code: Callable[[], str | None],
        arena: Arena, layout: Hashable, stand_in: Hashable = None,
    ) -> None:  # fmt: skip
        self._pool, self._key, self._weights, self._users_code = pool, kind, weights, users_code
        self._arena, self._variant = arena, (layout, stand_in)
        self._kind = pool.kinds[kind, self._variant]
        self.steady = True
        self.slowed_by: str | None = None

    @property
    def backend(self) -> str:
        return "eager" if self.slowed_by else "cuda-graph"

    def variant(self, name: Hashable, weights: dict[int, Any]) -> "GraphReplayer":
        weights, layout = self._weights | weights, self._variant[0]
        return GraphReplayer(self._pool, self._key, weights, self._users_code, self._arena, layout, name)

    def run(self, call: Callable[..., Tensor], inputs: list[Tensor], *_: object) -> Tensor:
        """`call(*inputs)`, which may be made more than once."""
        key = self._variant, inputs[0].shape
        self.slowed_by = self._kind.obstacle(self._users_code())
        self.steady = self.slowed_by is not None
        if self.slowed_by:
            return call(*inputs)
        if (graph := self._arena.graphs.get(key)) is None:
            return self._capture(key, call, inputs)
        torch._foreach_copy_(graph.inputs, inputs)
        graph.replay()
        if graph.validated:
            self.steady = True
            return graph.result
        # On new inputs, so that a value that the capture fixed shows. The eager pass writes the cache's slots again.
        eager = call(*inputs)
        ours, theirs = (x.float().where(eager.float().abs() < 1e6, 0) for x in (graph.result, eager))
        graph.validated = bool((ours - theirs).norm() <= max(1e-5, torch.finfo(eager.dtype).eps) * theirs.norm())
        if not graph.validated:
            self._give_up("a replay gave other logits than an eager pass")
        return eager

    def close(self) -> None:
        if self._variant[1] is None:
            self._pool.give_back(self._key, self._arena)

    def _capture(self, key: tuple[Hashable, torch.Size], call: Callable[..., Tensor], inputs: list[Tensor]) -> Tensor:
        arena, own = self._arena, [given.clone() for given in inputs]
        with Audit({*self._weights, *map(address_of, (*arena.buffers, *own))}) as audit:
            eager = call(*own)
        if audit.obstacle:
            self._give_up(audit.obstacle)
            return eager
        try:
            with _capturing:
                arena.back_end = arena.back_end or BACK_ENDS[eager.device.type](eager.device)
                arena.graphs[key] = _Graph(own, *arena.back_end.capture(lambda: call(*own)))
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError):  # A later call may have more room.
                self._kind = dataclasses.replace(self._kind)
            self._give_up(f"capturing failed ({type(error).__name__}: {str(error).partition(chr(10))[0][:100]})")
            return call(*inputs)
        arena.outlives_call &= not audit.foreign
        return eager

    def _give_up(self, cause: str) -> None:
        self._kind.uncapturable = cause
        self.slowed_by = self._kind.obstacle(None)
        self._arena.graphs = {key: graph for key, graph in self._arena.graphs.items() if key[0] != self._variant}
