"""The Python code that a module's forward runs, and whether it is all as its library shipped it.

Library code depends only on its arguments and the module's attributes. A user's may depend on anything, so it
is never replaced by a kernel, and runs in every pass.
"""

import functools
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

_LIBRARIES = {"torch", "numpy", "transformers", "peft", "kernels", "huggingface_hub"}
_LIBRARIES |= sys.stdlib_module_names - {"unittest"}


def is_from_a_library(function: Any) -> bool:
    if isinstance(function, functools.partial):
        return is_from_a_library(function.func)
    # Not a function's `__module__`, which a patch made with `functools.wraps` copies.
    home = getattr(function, "__globals__", {"__name__": type(function).__module__}).get("__name__", "")
    inside = getattr(function, "__wrapped__", None)
    return home.partition(".")[0] in _LIBRARIES and (inside is None or is_from_a_library(inside))


@dataclass(frozen=True)
class Code:
    functions: tuple[Any, ...]  # the forward, and what it names: methods, its file's functions, `F.silu`...
    names: frozenset[str]  # of every attribute and global that those use
    is_library: bool

    @classmethod
    def of(cls, kind: Any) -> "Code":
        functions, names = [kind.forward], set[str]()
        for function in functions:  # It grows as we go.
            bare = inspect.unwrap(function)
            # Follow calls within the files that define the class, but not into the rest of the library.
            if isinstance(bare, FunctionType) and (
                function is functions[0] or any(bare.__module__ == base.__module__ for base in kind.__mro__[:-2])
            ):
                used = _names(bare.__code__)
                names.update(used)
                methods = [found for name in used if isinstance(found := getattr(kind, name, None), FunctionType)]
                functions += [f for f in (*_named(bare.__globals__, used, 2), *methods) if f not in functions]
        return cls(tuple(functions), frozenset(names), all(map(is_from_a_library, functions)))

    def runs_library_code_for(self, module: Any) -> bool:
        """A forward may also call an attribute, such as an activation that is a bare function."""
        attributes = vars(module)
        return self.is_library and all(
            is_from_a_library(attributes[name])
            for name in self.names.intersection(attributes)
            if callable(attributes[name])
        )


def _names(code: CodeType) -> tuple[str, ...]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))
    return (*code.co_names, *inner)


def _named(scope: dict[str, Any], names: tuple[str, ...], depth: int) -> Iterator[Any]:
    for name in filter(scope.__contains__, names):
        value = scope[name]
        if isinstance(value, ModuleType):
            yield from _named(vars(value), names, depth - 1) if depth else ()
        elif callable(value) and not isinstance(value, type):
            yield value
            # transformers wraps some functions in a module, so that a kernel from the Hub can take their place.
            cells = getattr(getattr(type(value), "forward", None), "__closure__", None) or ()
            yield from (cell.cell_contents for cell in cells if isinstance(cell.cell_contents, FunctionType))
