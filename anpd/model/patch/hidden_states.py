"""Catch the hidden states that a model's output layer reads."""

import threading
from typing import Any

from torch import Tensor, nn

from anpd.model.replay.backend import Forward


class HiddenStates:
    """Keeps the last `widest` positions of each pass between `open` and `close`. Give `wrap` to the patched model."""

    def __init__(self, model: Any, widest: int) -> None:
        self._head, self._widest, self._wrapped = model.get_output_embeddings(), widest, False
        self._thread: int | None = None
        self._hook: Any = None
        self._states: Tensor | None = None

    def wrap(self, module: nn.Module, forward: Forward) -> Forward:
        if module is not self._head:
            return forward
        self._wrapped = True

        def catching(*args: Any, **kwargs: Any) -> Any:
            self._catch(module, args)
            return forward(*args, **kwargs)

        return catching

    def open(self) -> None:
        self._thread = threading.get_ident()
        if not self._wrapped and self._head is not None:  # An offloaded layer has no copy to wrap, so it gets a hook.
            self._hook = self._head.register_forward_pre_hook(self._catch)

    def close(self) -> None:
        if self._hook:
            self._hook.remove()

    def last(self, width: int) -> Tensor | None:
        """The last pass's hidden states, [rows, width, hidden], which the next pass overwrites."""
        return None if self._states is None else self._states[:, -width:]

    def _catch(self, _: nn.Module, args: tuple[Any, ...]) -> None:
        if args and args[0].dim() == 3 and threading.get_ident() == self._thread:
            states = args[0][:, -self._widest :]
            if self._states is None or len(self._states) != len(states):  # A prefill may read one row first.
                self._states = states.new_empty((len(states), self._widest, states.shape[2]))
            self._states[:, -states.shape[1] :].copy_(states)  # A replay repeats a copy, but not an assignment.
