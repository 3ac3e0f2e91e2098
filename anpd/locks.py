"""Locks that are safe under `fork`.

A forked child has only the thread that forked. A lock that another thread held would stay held in the child for ever,
and the work that it guards would stay half done. So a fork first waits until no other thread holds one of these locks.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

# Before a fork, filelock makes every other thread that uses it wait, perhaps with one of our locks held. Python calls
# the fork hooks that were registered last first, so this import lets those threads finish before filelock stops them.
import filelock  # noqa: F401

from anpd.signals import uninterrupted

Value = TypeVar("Value")

_registry = threading.RLock()  # This guards `_locks` and `_held_for_fork`.
_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_held_for_fork: "list[threading.RLock]" = []


def new_lock() -> "threading.RLock":
    """A reentrant lock that a fork waits for. While holding it, never call the user's code, which may fork.

    The result is Python's own lock and not a wrapper, so Ctrl-C cannot keep a `with` block from releasing it.
    """
    lock = threading.RLock()
    with _registry:
        _locks.add(lock)
    return lock


IMPORTING = new_lock()  # A late import holds this, since a child would wait for ever for a half-imported module.


class cached_property(Generic[Value]):
    """Like `functools.cached_property`, but without the lock that Python 3.11 holds while the value is computed.

    Two threads may both compute the value. Both then get the one that was stored first.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


def _take_all() -> None:
    """Take every lock. Other threads nest them in any order, so this waits for a lock only while it holds no other."""
    with uninterrupted():  # Python would fork even if Ctrl-C ended this wait.
        wanted = _registry
        while True:
            wanted.acquire()
            taken = [wanted]
            busy = _try_to_take([_registry], taken) or _try_to_take(list(_locks), taken)
            if busy is None:
                _held_for_fork.extend(taken)
                return
            for lock in taken:
                lock.release()
            wanted = busy


def _try_to_take(locks: "list[threading.RLock]", taken: "list[threading.RLock]") -> "threading.RLock | None":
    """Take each of `locks` and add it to `taken`. Stop at the first that another thread holds, and return that one."""
    for lock in locks:
        if not lock.acquire(blocking=False):
            return lock
        taken.append(lock)
    return None


def _release_all() -> None:
    with uninterrupted():
        taken = _held_for_fork.copy()
        _held_for_fork.clear()
        for lock in taken:
            lock.release()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
