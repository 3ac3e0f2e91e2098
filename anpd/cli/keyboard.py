"""Read a chat's turns from a terminal, with line editing. Pasted text of several lines is one turn."""

from collections.abc import Callable

from prompt_toolkit import PromptSession
from prompt_toolkit.input import create_input
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

_KEYS = KeyBindings()


@_KEYS.add("enter")
def _send(event: KeyPressEvent) -> None:
    # Most terminals mark a paste. In the others, a pasted line break is known by the keys that have come with it.
    if any(press.key != Keys.CPRResponse for press in event.app.key_processor.input_queue):
        event.current_buffer.insert_text("\n")
    else:
        event.current_buffer.validate_and_handle()


@_KEYS.add("escape", "enter")
def _break_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


@_KEYS.add("tab")
def _indent(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\t")


def reader() -> Callable[[], str]:
    """A function that returns the next turn. It raises EOFError at Ctrl-D, and KeyboardInterrupt at Ctrl-C."""
    keys, screen = create_input(always_prefer_tty=True), create_output(always_prefer_tty=True)
    return PromptSession[str]("> ", key_bindings=_KEYS, input=keys, output=screen).prompt
