"""The Python code that a module's forward runs, and whose code it is.

A library's code depends only on its arguments and on the module's attributes. A user's code may depend on anything.
So only a library's code is replaced by a kernel, or left out of a replay.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from anpd.locks import cached_property

# The code of these packages may be replaced by kernels, and replayed.
LIBRARIES = {"torch", "numpy", "transformers", "peft", "kernels", "huggingface_hub"}
LIBRARIES |= sys.stdlib_module_names - {"unittest"}


def package_of(module: str) -> str:
    """The top-level package of the Python module with this name."""
    return module.partition(".")[0]


def home_of(function: Any) -> str:
    """The name of the Python module that defines a function, or the class of another callable."""
    # `__module__` would mislead, because a patch made with `functools.wraps` copies it from the original.
    return str(getattr(function, "__globals__", {"__name__": type(function).__module__}).get("__name__", ""))


def packages_of(function: Any) -> set[str]:
    """The top-level packages that define a function and the decorators around it."""
    if isinstance(function, functools.partial):
        return packages_of(function.func)
    inside = getattr(function, "__wrapped__", None)
    return {package_of(home_of(function)), *(() if inside is None else packages_of(inside))}


def is_from_a_library(function: Any) -> bool:
    return packages_of(function) <= LIBRARIES


@dataclass(frozen=True)
class Code:
    """The code of one class of module, as it is now."""

    functions: tuple[Any, ...]  # `__call__`, the forward, and the methods and functions that it names, such as `F.silu`
    names: frozenset[str]  # every attribute and global that those functions name
    packages: frozenset[str]  # the packages that define those functions

    @classmethod
    def of(cls, module_class: Any) -> "Code":
        functions, names = [module_class.forward], set[str]()
        files = {base.__module__ for base in module_class.__mro__[:-2]}
        for function in functions:  # The list grows as the loop finds more functions.
            bare = inspect.unwrap(function)
            # Follow calls within the files that define the class, but not into the rest of the library.
            if isinstance(bare, FunctionType) and (function is functions[0] or bare.__module__ in files):
                used = names_in(bare.__code__)
                names.update(used)
                methods = [f for name in used if isinstance(f := getattr(module_class, name, None), FunctionType)]
                named = callables_named(bare.__globals__, used, 2)
                functions += [f for f in (*named, *methods) if f not in functions]
        functions.append(module_class.__call__)
        return cls(tuple(functions), frozenset(names), frozenset().union(*map(packages_of, functions)))

    @cached_property
    def identity(self) -> Hashable:
        """A value that changes when any of the functions is replaced, and that keeps none of them alive."""
        return tuple((id(function), getattr(function, "__code__", None)) for function in self.functions)

    def packages_for(self, module: Any) -> frozenset[str]:
        """`packages`, with those of the attributes that the forward calls, such as an activation function."""
        attributes = vars(module)
        called = [attributes[name] for name in attributes.keys() & self.names if callable(attributes[name])]
        return self.packages.union(*map(packages_of, called)) if called else self.packages


def copy_of(function: Any, scope: dict[str, Any], inside: Any = None) -> FunctionType:
    """A copy of a function with `scope` as its globals. A decorator's copy calls `inside` in place of what it wraps."""
    cells = function.__closure__
    if inside is not None and cells:
        cells = tuple(CellType(inside) if cell == CellType(function.__wrapped__) else cell for cell in cells)
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def closure_of(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable may have no value.
            yield cell.cell_contents


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    """Every attribute and global that the code names."""
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in names_in(constant))
    return (*code.co_names, *inner)


def callables_named(scope: dict[str, Any], names: tuple[str, ...], depth: int) -> Iterator[Any]:
    """The functions that have one of these names in `scope`, or in a Python module up to `depth` names away."""
    for name in filter(scope.__contains__, names):
        value = scope[name]
        if isinstance(value, ModuleType):
            yield from callables_named(vars(value), names, depth - 1) if depth else ()
        elif callable(value) and not isinstance(value, type):
            yield value
            # transformers wraps some functions in a module, so that a kernel from the Hub can take their place.
            cells = getattr(getattr(type(value), "forward", None), "__closure__", None) or ()
            yield from (cell.cell_contents for cell in cells if isinstance(cell.cell_contents, FunctionType))
