"""Find the objects that the user's callables can get at, without running them."""

import contextlib
import functools
import gc
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import nn

from anpd.model.code import LIBRARIES, closure_of, names_in, package_of, packages_of

_DEPTH, _ITEMS = 7, 64  # The search follows this many references, and this many items of a container.
_ATOMS = (str, int, float, bytes)
_MOST_HELD = 20_000  # objects
# Code that uses one of these names can get at anything.
_REFLECTION = {
    "__import__", "_getframe", "currentframe", "eval", "exec", "gc", "getattr", "globals", "import_module", "inspect",
    "modules", "vars", "__dict__", "__globals__", "__subclasses__",
}  # fmt: skip


def everything_held(callables: Iterable[Any]) -> list[Any] | None:
    """Every object that the callables could get at. It is None if that may include a torch module, or is not known."""
    queue, seen, names, scopes = list(callables), dict[int, Any](), set[str](), list[dict[str, Any]]()
    while queue:
        while queue:
            if type(value := queue.pop()) in _ATOMS or id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, nn.Module) or len(seen) > _MOST_HELD:
                return None
            if isinstance(value, ModuleType):
                scopes.append(vars(value))
            elif isinstance(value, FunctionType):
                queue += *closure_of(value), value.__defaults__, value.__kwdefaults__, vars(value)
                if not _is_a_librarys(value):
                    names.update(own := names_in(value.__code__))
                    queue += *map(value.__globals__.get, own), *map(sys.modules.get, own)  # It may import a module.
            elif isinstance(value, type):
                is_a_librarys = package_of(value.__module__) in LIBRARIES
                queue += () if is_a_librarys else (*vars(value).values(), *value.__bases__)
            else:
                queue += type(value), *gc.get_referents(value), value() if isinstance(value, weakref.ref) else None
        # A Python module holds too much to follow, so only those of its names count that the user's code uses.
        named = (scope[name] for scope in scopes for name in names & scope.keys())
        queue = [value for value in named if type(value) not in _ATOMS and id(value) not in seen]
    return None if names & _REFLECTION else list(seen.values())


def _is_a_librarys(function: FunctionType) -> bool:
    return packages_of(function) <= {*LIBRARIES, "anpd"}


def reachable(callables: Iterable[Any]) -> list[Any]:
    """The callables, and each value that their code names, in an order that stays the same while nothing changes."""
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
    if _is_a_librarys(value):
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
