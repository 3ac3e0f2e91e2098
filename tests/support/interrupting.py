"""Ctrl-C at a chosen moment."""

import random
import sys
from pathlib import Path

import anpd

OURS = str(Path(anpd.__file__).parent)


class Interrupter:
    """Raises KeyboardInterrupt at the `n`th call of a function of ours, and otherwise notes each call's code."""

    def __init__(self, n=None, within=""):
        """Only functions count whose file has `within` in its path inside the package."""
        self.n, self.within, self.calls = n, within, []

    def __call__(self, frame, event, _):
        # Python ignores what a generator expression raises while it is being dropped, which is no moment of ours.
        path = frame.f_code.co_filename
        is_ours = path.startswith(OURS) and self.within in path[len(OURS) :]
        if event == "call" and is_ours and frame.f_code.co_name != "<genexpr>":
            self.calls.append(frame.f_code)
            if len(self.calls) == self.n:
                raise KeyboardInterrupt

    def run(self, function):
        """Whether `function` was interrupted."""
        sys.setprofile(self)
        try:
            function()
        except KeyboardInterrupt as error:
            self.error = error  # An interactive session keeps the frames alive too.
            return True
        finally:
            sys.setprofile(None)
        return False


def moments(calls, count, seed):
    """A seeded sample of calls, in which each function is as likely as any other, however often it is called."""
    by_code, draw = {}, random.Random(seed)
    for n, code in enumerate(calls, start=1):
        by_code.setdefault(code, []).append(n)
    return [draw.choice(ns) for ns in draw.sample(list(by_code.values()), min(count, len(by_code)))]
