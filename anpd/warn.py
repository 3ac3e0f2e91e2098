"""Warnings are logged. `warnings.warn` could be set to raise, which would stop a program that otherwise works."""

import functools
import logging


@functools.cache
def warn_once(message: str) -> None:
    logging.getLogger("anpd").warning("anpd: %s.", message)
