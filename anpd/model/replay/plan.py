"""A captured pass on a CPU: lists of kernel jobs that compiled code walks, and the few torch operations between."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anpd.kernels import launch
from anpd.kernels.attention import SCRATCH_PER_KEY


@dataclass(eq=False)
class Plan:
    """A plan reads the model's weights by address and keeps none alive, so it is valid for one fingerprint only."""

    inputs: list[Tensor]
    descriptors: NDArray[np.int64]  # [operands, 5]: where the masks and the KV cache's slots are in this pass
    steps: list[bytes | Callable[[], object]]  # Each step is a list of encoded jobs, or one torch operation.
    result: Tensor
    buffers: list[NDArray[np.uint8]]  # all the memory that a pass writes, apart from the KV cache
    scratch: int  # bytes for each thread
    kept: list[object]  # other memory that the jobs point to, and that must stay alive
    outlives_call: bool  # This is False if the plan reads a tensor of one call, such as an encoder's output.
    slowed_by: str | None

    def replay(self, inputs: Sequence[Tensor], descriptors: NDArray[np.int64]) -> Tensor:
        """The result is overwritten by the next replay."""
        for own, given in zip(self.inputs, inputs):
            own.copy_(given)
        self.descriptors[:] = descriptors
        scratch = self.scratch + SCRATCH_PER_KEY * int(descriptors[:, 4].max(initial=0))
        for step in self.steps:
            if isinstance(step, bytes):
                launch.run(step, torch.get_num_threads(), scratch)
            else:
                step()
        return self.result

    def clear(self) -> None:
        """Forget the last pass's tokens and activations."""
        for buffer in self.buffers:
            buffer.fill(0)
