"""The child process of `extensions.py`: compare the kernels that use one extension with torch.

The compiled code goes to the usual cache, so the parent does not compile it again.
"""

import resource
import sys

import torch

from anpd.kernels import extensions, selection

_CASES = {
    extensions.AMX: [("linear", torch.bfloat16)],
    extensions.BFDOT: [("linear", torch.bfloat16), ("attention", torch.bfloat16)],
    extensions.SDOT: [("low-bit", torch.float32)],
}


def main(name: str) -> int:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is an answer, and should leave no core file.
    if extensions.why_refused(name):
        return 1
    extensions.faults[name] = None
    return 0 if all(selection.agrees(*case) for case in _CASES[name]) else extensions.DISAGREES


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
