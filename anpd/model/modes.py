"""torch's modes, which intercept every operation on a thread, and the private names of torch that they need."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch.utils import _python_dispatch as dispatch

from anpd.kernels import launch

# The probe needs the first of these lists of private names, and our kernels also need the second.
FOR_DRAFTS = (
    "utils._python_dispatch._push_mode", "utils._python_dispatch._pop_mode",
    "utils._python_dispatch._get_current_dispatch_mode_stack", "overrides._get_current_function_mode_stack",
    "overrides._push_mode", "overrides._pop_mode", "_C.DispatchKey", "ops.aten.linear.default._op_dk",
    "ops.aten.linear.default._schema",
)  # fmt: skip
FOR_KERNELS = (
    "_C._DisableTorchDispatch", "utils._python_dispatch._disable_current_modes", "utils._pytree.tree_leaves",
    "utils._pytree.tree_map_only", "ops.aten.linear.default._overloadname",
)  # fmt: skip


def why_missing(names: tuple[str, ...]) -> str | None:
    """A message about the first of `names` that this torch lacks, or None if it has them all."""
    for name in names:
        try:
            operator.attrgetter(name)(torch)
        except AttributeError:
            return f"torch {torch.__version__} has no torch.{name}; upgrade anpd"
    return None


def active() -> list[Any]:
    """The modes that are on in this thread."""
    return [*torch.overrides._get_current_function_mode_stack(), *dispatch._get_current_dispatch_mode_stack()]


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """If the block raises, put this thread's modes back. Ctrl-C can come between a mode's start and its `with` body."""
    functions, depth = (
        torch.overrides._get_current_function_mode_stack(),
        len(dispatch._get_current_dispatch_mode_stack()),
    )
    recorder = launch.local.recorder
    try:
        yield
    except BaseException:
        launch.local.recorder = recorder
        for _ in dispatch._get_current_dispatch_mode_stack()[depth:]:
            dispatch._pop_mode()
        for _ in torch.overrides._get_current_function_mode_stack():
            torch.overrides._pop_mode()
        for mode in functions:
            torch.overrides._push_mode(mode)
        raise


class ThreadSafeMode(dispatch.TorchDispatchMode):
    """Entering torch's own mode also sets flags that all threads share, and two threads can leave them set."""

    def __enter__(self) -> Self:
        dispatch._push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        dispatch._pop_mode()


class Mode(ThreadSafeMode):
    """A dispatch mode that sees the same operations with and without `torch.inference_mode`."""

    def handle(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, is_composite = _facts_of(func)
        if not is_composite:
            return self.handle(func, name, args, kwargs or {})
        with self:  # In inference mode, an operation such as `linear` arrives whole, and must be taken apart.
            return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **(kwargs or {}))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled within the mode, and torch's guard against that is slow.


@functools.cache
def _facts_of(func: Any) -> tuple[str, bool]:
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return func.overloadpacket.__name__, func.has_kernel_for_dispatch_key(composite)
