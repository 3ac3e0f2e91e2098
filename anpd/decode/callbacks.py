"""Run a call's logits processors, stopping criteria and streamer, and notice if they touch the model or its cache."""

import functools
import itertools
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any

from anpd.model.code import LIBRARIES, closure_of, names_in, packages_of
from anpd.model.ranks import Ranks
from anpd.model.users_code import are_from_libraries
from anpd.model.watch import Watch

_GRAMMARS = {"llguidance", "outlines", "outlines_core", "xgrammar"}
_DEPTH, _ITEMS = 7, 64  # The search for the cache follows this many references, and this many items of a container.


class Callbacks:
    """A library's callbacks never change the model, so a call with no others is not watched."""

    def __init__(self, model: Any, ranks: Ranks, callbacks: list[Any]) -> None:
        is_watched = any(ranks.gather(not are_from_libraries(callbacks, _GRAMMARS)))
        self._watch, self._ranks = Watch(model) if is_watched else None, ranks

    def after_a_pass(self) -> None:
        if self._watch:
            self._watch.begin()

    def run(self, callback: Callable[..., Any], *args: Any) -> Any:
        return self._watch.run(callback, *args) if self._watch else callback(*args)

    def changed_the_model(self) -> bool:
        """Whether the model now differs, on any rank, from the one that made the last pass."""
        return self._watch is not None and any(self._ranks.gather(self._watch.saw_a_change()))

    def stop_watching(self) -> None:
        self._watch = None


def may_use(callbacks: list[Any], cache: Any) -> bool:
    """Whether the callbacks' code can get at `cache`, through the variables and attributes that it names."""
    names, found = {"__call__", "put"}, {id(callback): callback for callback in callbacks}
    for _ in range(_DEPTH):  # Each round may learn new names, so it looks at the earlier objects again.
        found |= {id(part): part for value in list(found.values()) for part in _named_parts(value, names)}
    return id(cache) in found


def _named_parts(value: Any, names: set[str]) -> Iterable[Any]:
    """What `value` refers to. An object's attributes count if they are in `names`, to which a function adds its own."""
    if isinstance(value, dict | list | tuple):
        return itertools.islice(value.values() if isinstance(value, dict) else value, _ITEMS)
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, FunctionType):
        if packages_of(value) <= {*LIBRARIES, *_GRAMMARS, "anpd"}:
            return ()
        names.update(own := names_in(value.__code__))
        return *map(value.__globals__.get, own), *closure_of(value), *(value.__defaults__ or ())
    scopes = [getattr(value, "__dict__", {}), *map(vars, type(value).__mro__[:-1])]
    parts = (scope[name] for scope in scopes for name in names & scope.keys())
    return [part.fget if isinstance(part, property) else part for part in parts]
