"""Catch the hidden states that a model's output layer reads."""

import functools
import threading
from typing import Any

from torch import Tensor, nn

from anpd.model.patch import Forward, Patcher


class HiddenStates:
    """A patcher, around another. It keeps the last `widest` positions of each pass."""

    def __init__(self, model: Any, patcher: Patcher, widest: int) -> None:
        self._head, self._patcher, self._widest = model.get_output_embeddings(), patcher, widest
        self._thread, self._patched = threading.get_ident(), False
        self._hook: Any = None
        self._states: Tensor | None = None

    def runs_library_code(self, module: nn.Module) -> bool:
        return self._patcher.runs_library_code(module)

    def forward_for(self, original: Any, copy: Any) -> Forward | None:
        inner = self._patcher.forward_for(original, copy)
        if original is not self._head:
            return inner
        self._patched, project = True, inner or functools.partial(type(original).forward, copy)

        def forward(*args: Any, **kwargs: Any) -> Any:
            self._catch(original, args)
            return project(*args, **kwargs)

        return forward

    def open(self) -> None:
        """An offloaded layer has no copy in the patched model, and gets a hook for the length of the call."""
        if not self._patched and self._head is not None:
            self._hook = self._head.register_forward_pre_hook(self._catch)

    def close(self) -> None:
        if self._hook:
            self._hook.remove()

    def last(self, width: int) -> Tensor | None:
        """[rows, width, hidden], until the next pass."""
        return None if self._states is None else self._states[:, -width:]

    def _catch(self, _: nn.Module, args: tuple[Any, ...]) -> None:
        if args and args[0].dim() == 3 and threading.get_ident() == self._thread:
            states = args[0][:, -self._widest :]
            if self._states is None:
                self._states = states.new_empty((len(states), self._widest, states.shape[2]))
            self._states[:, -states.shape[1] :].copy_(states)  # A copy, so that a replayed pass makes it too.
