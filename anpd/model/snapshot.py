"""Shallow copies of the dictionaries, lists and sets within an object, to see whether it changes or to undo that."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from torch import Tensor, nn

_LARGEST = 4096  # A container with more items than this, such as a vocabulary, is left out.
_SCALARS = {int, float, bool, str, type(None)}


def parts_of(roots: Iterable[Any], depth: int, skip: type | tuple[type, ...] = ()) -> tuple[list[Any], list[Tensor]]:
    """The containers and the tensors up to `depth` levels within `roots`. Objects of the `skip` classes stay closed."""
    containers, tensors, seen, level = [], [], set(), list(roots)
    for _ in range(depth + 1):
        below: list[Any] = []
        for value in level:
            if type(value) in _SCALARS or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Tensor):
                tensors.append(value)
                continue
            if not isinstance(value, dict | list | set | tuple):
                is_code = callable(value) and not isinstance(value, nn.Module)
                value = None if is_code or isinstance(value, (ModuleType, skip)) else getattr(value, "__dict__", None)
            if value is not None and len(value) <= _LARGEST:
                containers += [] if isinstance(value, tuple) else [value]
                below += value.values() if isinstance(value, dict) else value
        level = below
    return containers, tensors


class Snapshot:
    def __init__(self, containers: list[Any]) -> None:
        self._live, self._saved = containers, [container.copy() for container in containers]

    def forget(self, dictionaries: list[dict[str, Any]], keys: Iterable[str]) -> None:
        """Stop holding these entries of some of the containers. `restore` then sets them to None."""
        wanted = set(map(id, dictionaries))
        for live, saved in zip(self._live, self._saved):
            if id(live) in wanted:
                saved.update(dict.fromkeys(keys))

    def differs(self) -> bool:
        try:
            return self._live != self._saved  # Python compares identities first, so this is fast.
        except (RuntimeError, ValueError, TypeError):  # A tensor or an array has been replaced by another.
            return True

    def restore(self) -> None:
        for live, saved in zip(self._live, self._saved):
            if isinstance(live, list):
                live[:] = saved
            elif isinstance(live, set):
                live.clear()
                live.update(saved)
            else:  # Another thread may be reading a module's attributes, so the dictionary is never emptied.
                for added in live.keys() - saved.keys():
                    del live[added]
                live.update(saved)


class Undoing:
    """A context that calls `undo` when it ends, unless it stands in a generator that was abandoned.

    Ctrl-C can leave a generator suspended. Python closes it at some later time, when undoing would destroy newer work.
    """

    def __init__(self, undo: Callable[[], None]) -> None:
        self._undo = undo

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is not GeneratorExit:
            self._undo()
