"""The back ends that call a forward for every pass: the patched model's, or the one that torch.compile made."""

import torch

from anpd.model.replay import arena
from anpd.model.replay.backend import Backend, Forward, StandIn, Workload


class Eager(Backend):
    """Runs the model's Python. It can run any segment."""

    name = "eager"

    def __init__(self, work: Workload, forward: Forward | None = None) -> None:
        self.work, self.forward = work, forward or work.model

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
        self.arena = arena.Arena(self.work.keys_and_values(), capacity, stacked=False)
        for buffer in self.arena.buffers:
            torch._dynamo.mark_static_address(buffer)
