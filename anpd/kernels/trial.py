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
    extensions.SDOT: [("Q4_0", torch.float32), ("Q8_0", torch.float32)],
}


def main(name: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is an answer, and should leave no core file.
    if refusal := extensions.why_refused(name):
        sys.exit(refusal)
    extensions.faults[name] = None
    print(extensions.AGREES if all(selection.agrees(*case) for case in _CASES[name]) else extensions.DISAGREES)


if __name__ == "__main__":
    main(sys.argv[1])
