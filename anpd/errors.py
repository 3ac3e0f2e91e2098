"""Errors that the user can fix, and ways to put another library's error into one of our messages."""

import contextlib
from collections.abc import Iterator

_LONGEST = 200  # characters


class UserError(Exception):
    """A command shows this error as one message, with no traceback. The message names the cause and the cure."""


class LoadError(ValueError):
    """A model cannot be loaded as it was asked for. The message names the cause and the cure."""


class NotFound(LoadError, FileNotFoundError):
    """A model's file is not there."""


def raise_unless_fault(error: BaseException) -> None:
    """Let a cancellation or an exit through. A panic in llguidance's or a tokenizer's Rust is no `Exception`."""
    if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
        raise error


def first_line(error: BaseException) -> str:
    """The first line of the error's message without its full stop, or the error's class if it has no message."""
    return (str(error).strip().partition("\n")[0][:_LONGEST] or type(error).__name__).rstrip(".")


def summary(error: BaseException) -> str:
    """The error's class and first line, as in "KeyError: 'weight'"."""
    name, line = type(error).__name__, first_line(error)
    return name if line == name else f"{name}: {line}"


def raise_if_out_of_memory(error: Exception) -> None:
    """A lack of memory says nothing about a model, so code that judges a model by its errors calls this first."""
    # On a CPU, torch raises a plain RuntimeError.
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or "CPUAllocator" in str(error):
        raise error


@contextlib.contextmanager
def explained(problem: str, cure: str, caught: type[Exception] = Exception) -> Iterator[None]:
    """Turn an error of the `caught` class into a UserError that reads "<problem>: <cause>. <cure>".

    By default every error is caught, since the Hub, safetensors and chat templates each raise their own classes.
    """
    try:
        yield
    except caught as error:
        # An OSError's full message would repeat a path that `problem` already names.
        brief = error.strerror if isinstance(error, OSError) and str(error.filename or "") in problem else None
        raise UserError(f"{problem}: {brief or first_line(error)}. {cure}") from error


@contextlib.contextmanager
def shown_to_user(*caught: type[Exception]) -> Iterator[None]:
    """Turn anpd's own errors, whose messages already name the cause and the cure, into a UserError."""
    try:
        yield
    except caught as error:
        raise UserError(str(error)) from error
