"""Find the objects that the user's callables can get at, through the variables and attributes that their code names."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any

from anpd.model.code import LIBRARIES, closure_of, names_in, packages_of

_DEPTH, _ITEMS = 7, 64  # The search follows this many references, and this many items of a container.


def reachable(callables: Iterable[Any]) -> list[Any]:
    """The callables, and each value that they refer to, in an order that stays the same while nothing changes."""
    names, found = {"__call__", "put"}, list(callables)
    for _ in range(_DEPTH):  # Each round may learn new names, so it looks at the earlier objects again.
        distinct = list({id(value): value for value in found}.values())
        found = [*distinct, *(part for value in distinct for part in _named_parts(value, names))]
    return found


def _named_parts(value: Any, names: set[str]) -> Iterable[Any]:
    """What `value` refers to. An object's attributes count if they are in `names`, to which a function adds its own."""
    if isinstance(value, dict | list | tuple | set):
        return itertools.islice(value.values() if isinstance(value, dict) else value, _ITEMS)
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if not isinstance(value, FunctionType):
        return _attributes(value, names)
    if packages_of(value) <= {*LIBRARIES, "anpd"}:
        return ()
    names.update(own := names_in(value.__code__))
    return *map(value.__globals__.get, own), *closure_of(value), *(value.__defaults__ or ())


def _attributes(value: Any, names: set[str]) -> Iterator[Any]:
    """The named attributes of an object and of its classes, read without running any of its code."""
    for scope in (getattr(value, "__dict__", {}), *map(vars, type(value).__mro__[:-1])):
        for part in (scope[name] for name in sorted(names & scope.keys())):
            if isinstance(part, MemberDescriptorType):  # This is a slot, which may be empty.
                with contextlib.suppress(AttributeError, TypeError):
                    yield part.__get__(value)
            elif isinstance(part, staticmethod | classmethod):
                yield part.__func__
            else:
                yield part.fget if isinstance(part, property) else part
