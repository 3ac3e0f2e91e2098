"""How work is cut into pieces for the threads. No result depends on the cut.

A large job has several pieces for each thread, so that the others take over the work of a slow or busy core.
"""

import torch

from anpd.jit import inner

ROWS = 16  # A piece of a product computes a multiple of this many outputs.
TOGETHER = 128  # A product of up to this many tokens is cut only by its outputs, and is one job.

_MOST = 4  # pieces for each thread
_NUMBERS = 1 << 16  # For fewer numbers than this, moving them between cores costs more than it saves.
_WEIGHTS_PER_THREAD = 1 << 15  # Fewer weights than this are not worth waking a thread for.
_WEIGHTS_PER_PIECE = 1 << 18  # A further piece needs this many weights, since it starts with nothing prefetched.


def pieces_for_all(work: int, least: int) -> int:
    """An equal number of pieces for each thread. A thread gets more than one if each then has `least` of `work`."""
    threads = torch.get_num_threads()
    return threads * max(1, min(_MOST, work // (threads * least)))


def pieces_for(numbers: int) -> int:
    """The pieces of a job whose kernel does little work for each of its `numbers`."""
    return 1 if numbers < _NUMBERS else pieces_for_all(numbers, _NUMBERS)


def pieces_for_product(outputs: int, width: int, tokens: int, parts: int = 1) -> int:
    """The pieces of a product whose tokens are cut into `parts`. Each part has an equal number."""
    work, threads = outputs * width * (1 + tokens // 16), torch.get_num_threads()
    if parts > 1:
        shares = -(-2 * _MOST * threads // parts)
    else:
        shares = min(pieces_for_all(work, _WEIGHTS_PER_PIECE), 1 + work // _WEIGHTS_PER_THREAD)
    return parts * min(shares, -(-outputs // ROWS))


@inner
def share_of(outputs: int, piece: int, pieces: int) -> tuple[int, int]:
    blocks = (outputs + ROWS - 1) // ROWS
    return blocks * piece // pieces * ROWS, min(outputs, blocks * (piece + 1) // pieces * ROWS)
