"""Put another library's error into one of our messages."""

_LONGEST = 200  # characters


def first_line(error: BaseException) -> str:
    """The first line of the error's message without its full stop, or the error's class if it has no message."""
    return (str(error).strip().partition("\n")[0][:_LONGEST] or type(error).__name__).rstrip(".")


def summary(error: BaseException) -> str:
    """The error's class and first line, as in "KeyError: 'weight'"."""
    name, line = type(error).__name__, first_line(error)
    return name if line == name else f"{name}: {line}"
