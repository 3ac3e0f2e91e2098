"""What a back end is: a way to execute a pass, whose inputs a verifier has already built."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from anpd.kernels.selection import Kernels
from anpd.model.replay.pool import Plans

if TYPE_CHECKING:
    from anpd.model.replay.arena import Arena

Forward = Callable[..., Any]


class Unavailable(Exception):
    """A back end could not get what it needs, such as memory. The message says what, and the next one is tried."""


@dataclass(frozen=True)
class Workload:
    """What a back end is told about a segment."""

    model: Any  # the patched model
    compiled: Forward | None  # the compiled forward that plain decoding would use, if any
    kernels: Kernels
    users_code: Callable[[], str | None]  # This names any code of the user's that a pass would run now.
    tokens: int  # the most tokens that a row will add
    slots: int  # the most slots that passes may take, rejected nodes included
    # Plain steps need none of the rest.
    widest: int = 1  # the most nodes that a row has in one pass
    length: int = 0  # the tokens in the cache
    keys_and_values: Callable[[], list[Tensor]] = list  # A list would keep the cache's old tensors alive.
    has_recurrent_layers: bool = False
    keeps_hidden_states: bool = False
    plans: Callable[[], Plans] | None = None  # The first call takes the model's fingerprint, which costs some time.


@dataclass(frozen=True)
class StandIn:
    """A cheaper variant of the model that can run on the model's cache."""

    model: Any
    name: Hashable = None  # Its plans are kept under this name. With None, its passes are not captured.
    weights: dict[int, Any] = field(default_factory=dict)  # its own storages that outlive the call, by address


class Pass(NamedTuple):
    """One pass over trees. Running it again leaves the cache the same, so a back end may do that."""

    run: Callable[..., Tensor]  # run(forward, *inputs) gives the logits, [rows, width, vocabulary].
    inputs: list[Tensor]  # The first is the token ids.
    moving: list[Tensor]  # the masks and other operands whose address or length changes from pass to pass
    slots: Callable[[], NDArray[np.int64]]  # This gives the descriptors of the cache's buffers.
    layout: Hashable  # Passes of one call with an equal layout and shape make the same operations.


class Report(NamedTuple):
    """How a pass was executed."""

    backend: str
    steady: bool = True  # This is False if the pass did one-time work, such as a capture, and so was slower.
    slowed_by: str | None = None


class Backend(Protocol):
    """Executes the passes of one segment. Making one costs nothing; ask `why_not`, then `open`, `run` and `close`.

    A back end that finds in mid-segment that it cannot do its work runs the pass eagerly, and says why in the report.
    """

    name: str  # as `stats.backend` shows it
    uses_kernels: bool = False  # If True, passes run whole on our CPU kernels, and the prefill must round alike.
    work: Workload  # `open` may reduce its `tokens` and `slots`.
    forward: Forward  # This runs the model's Python, as plain steps and chains always do.
    static_widths: Sequence[int] = ()  # If all passes of a width have the same shapes, these are the widths to use.
    arena: "Arena | None" = None  # the buffers that the KV cache must use, if shapes are static

    def __init__(self, work: Workload) -> None: ...

    def why_not(self) -> str | None:
        """Why it cannot run the segment, or None if it can."""
        return None

    def open(self) -> None:
        """Take what the segment needs, or raise `Unavailable`."""
        return

    def rounded(self, width: int, rows: int) -> int:
        """The width at which to run trees of `width` nodes. Each width may need a plan, so there should be few."""
        return next((static for static in self.static_widths if static >= width), width)

    def run(self, step: Pass) -> tuple[Tensor, Report]:
        """The logits, which are valid until the next pass."""
        return step.run(self.forward, *step.inputs), Report(self.name)

    def for_stand_in(self, stand_in: StandIn) -> "Backend":
        """An open back end that runs `stand_in` on the same cache. It is closed with this one."""

    def close(self) -> None:
        """Give back what `open` and the passes took."""
        return
