"""The back ends that call a forward for every pass: the patched model's, or the one that torch.compile made."""

import torch
from torch import Tensor
from torch.backends import cuda

from anpd.model.replay import arena
from anpd.model.replay.backend import Backend, Forward, Pass, Report, StandIn, Workload

CUDNN = {"cuda"}  # the device types that may have cuDNN's attention


class Eager(Backend):
    """Runs the model's Python. It can run any segment."""

    name = "eager"

    def __init__(self, work: Workload, forward: Forward | None = None) -> None:
        self.work, self.forward = work, forward or work.model

    def run(self, step: Pass) -> tuple[Tensor, Report]:
        # On recent GPUs torch prefers cuDNN's attention, which plans anew for each shape. Without an arena, no two
        # passes have the same shape. All threads share the switch, so only the one that turns it off turns it on.
        avoids_cudnn = self.arena is None and step.inputs[0].device.type in CUDNN and cuda.cudnn_sdp_enabled()
        try:
            if avoids_cudnn:
                cuda.enable_cudnn_sdp(False)
            return super().run(step)
        finally:
            if avoids_cudnn:
                cuda.enable_cudnn_sdp(True)

    def for_stand_in(self, stand_in: StandIn) -> Backend:
        return Eager(self.work, stand_in.model)


class Compiled(Eager):
    """Runs the compiled forward, with static shapes so that it is compiled once for each width."""

    name, static_widths = "compiled", arena.STATIC_WIDTHS

    def __init__(self, work: Workload) -> None:
        super().__init__(work, work.compiled)

    def why_not(self) -> str | None:
        if self.work.keeps_hidden_states:
            return "a compiled pass does not show its hidden states"
        return arena.why_no_static_shapes(self.work)

    def open(self) -> None:
        # Compiling again for a larger arena is slow, so this one has room for the whole answer.
        capacity, self.work = arena.fit(self.work, self.work.tokens)
        assert self.work.plans is not None
        self._pool, key, _ = self.work.plans()
        # On a GPU, torch.compile records a CUDA graph again for every new address, so later calls use this arena too.
        self._key, self.arena = arena.borrow(self._pool, key, self.work, capacity, stacked=False)
        for buffer in self.arena.buffers:
            torch._dynamo.mark_static_address(buffer)

    def close(self) -> None:
        if self.arena:  # Plain steps open no arena.
            self._pool.give_back(self._key, self.arena)
