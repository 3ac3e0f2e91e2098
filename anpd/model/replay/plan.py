"""A captured pass on a CPU: lists of kernel jobs that compiled code walks, and the few torch operations between."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anpd.kernels import launch
from anpd.kernels.attention import SCRATCH_PER_KEY

_ROOM = 64  # A block has spare room for passes up to this width. Wider ones are rare.


@dataclass(eq=False)
class Plan:
    """A plan reads the model's weights by address and keeps none alive, so it is valid for one fingerprint only."""

    inputs: list[Tensor]
    # Where the masks and the KV cache's slots are in this pass: [operands, 5], or the table of `kernels.sequences`.
    descriptors: NDArray[np.int64]
    steps: list[bytes | Callable[[], object]]  # Each step is a list of encoded jobs, or one torch operation.
    result: Tensor
    buffers: list[NDArray[np.uint8]]  # all the memory that a pass writes, apart from the KV cache
    scratch: int  # bytes for each thread
    shared: int  # All threads share this many times as much.
    kept: list[object]  # other memory that the jobs point to, and that must stay alive
    outlives_call: bool  # This is False if the plan reads a tensor of one call, such as an encoder's output.
    slowed_by: str | None

    def replay(self, inputs: Sequence[Tensor], descriptors: NDArray[np.int64]) -> Tensor:
        """The result is overwritten by the next replay."""
        for own, given in zip(self.inputs, inputs):
            own.copy_(given)
        self.descriptors[: len(descriptors)] = descriptors
        scratch = self.scratch + SCRATCH_PER_KEY * int(descriptors[..., 4].max(initial=0))
        for step in self.steps:
            if isinstance(step, bytes):
                launch.run(step, torch.get_num_threads(), scratch, self.shared)
            else:
                step()
        return self.result


class PlanSet:
    """The plans for one sort of call, at all widths. Only one runs at a time, so they share their memory."""

    outlives_call = True

    def __init__(self) -> None:
        self.plans: dict[Hashable, Plan] = {}
        self._blocks: dict[tuple[int, int], NDArray[np.uint8]] = {}  # by the bytes for each node, and a serial number

    def allocator(self, width: int, widest: int) -> Callable[[int], NDArray[np.uint8]]:
        """A function that gives a new plan for passes of `width` nodes its blocks, one at a time.

        A new block has room for the same tensor in the `widest` pass. Its pages take no memory until they are used.
        """
        nodes, taken = max(min(widest, _ROOM), 1 << (width - 1).bit_length()), Counter[int]()

        def allocate(size: int) -> NDArray[np.uint8]:
            taken[each := -(-size // width)] += 1
            if (block := self._blocks.get((each, taken[each]))) is None or len(block) < size:
                block = torch.empty(each * nodes, dtype=torch.uint8, device="cpu").numpy()
                self._blocks[each, taken[each]] = block
            return block[:size]

        return allocate

    @property
    def buffers(self) -> list[NDArray[np.uint8]]:
        """The part of each block that some plan uses."""
        used = sorted((buffer for plan in self.plans.values() for buffer in plan.buffers), key=len)
        return list({buffer.ctypes.data: buffer for buffer in used}.values())

    def clear(self) -> None:
        """Forget the last call's tokens and activations, and the plans that read its tensors."""
        for buffer in self.buffers:
            buffer.fill(0)
        self.plans = {key: plan for key, plan in self.plans.items() if plan.outlives_call}
        used = {buffer.ctypes.data for buffer in self.buffers}
        self._blocks = {key: block for key, block in self._blocks.items() if block.ctypes.data in used}
