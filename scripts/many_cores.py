"""Estimate a replayed pass's speed-up on more cores than this machine has.

python scripts/many_cores.py llama-1b --cores 8 32

Each job is cut as it would be for that many threads. One real thread runs and times the pieces, and each is charged
to the core that would be free first. So the estimate counts large pieces, waits between jobs, work that every core
repeats, and Python. It leaves out the limit of memory bandwidth and the traffic between cores, and is an upper bound.
"""

import argparse
import ctypes
import time
from statistics import median

import numpy as np
import torch

from anpd.cli import model_sizes, random_models
from anpd.kernels import launch

Piece = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 4)


class Simulation:
    """Stands in for `launch.run`. `saved` is the time so far that the simulated cores would not have needed."""

    def __init__(self):
        self.memory, self.saved = np.zeros(0, np.uint8), 0.0
        self.overhead = min(self.timed(Piece(launch._YIELD_ADDRESS), 0, 0, 0, 0) for _ in range(1000))

    @staticmethod
    def timed(piece, *args):
        began = time.perf_counter()
        piece(*args)
        return time.perf_counter() - began

    def run(self, jobs, threads, scratch, shared=0):
        began, share = time.perf_counter(), scratch + -scratch % 128 + 2 * launch.HEADER
        if len(self.memory) < (threads + shared) * share + 64:
            self.memory = np.ones(2 * (threads + shared) * share + 64, np.uint8)
        common = self.memory.ctypes.data + 63 & -64
        own = [common + (shared + core) * share + launch.HEADER for core in range(threads)]
        fields, free, done = ctypes.cast(jobs, ctypes.c_void_p).value + 24, [0.0] * threads, []
        for index, (address, pieces, after, _) in enumerate(launch._JOB.iter_unpack(jobs)):
            kernel, ready = Piece(address), max(free) if after == len(done) else max(done[:after], default=0.0)
            for at in own:
                ctypes.c_int64.from_address(at + launch.MEMO).value = 0
                ctypes.c_int64.from_address(at + launch.SHARED).value = common
            for piece in range(pieces):
                core = free.index(min(free))
                seconds = self.timed(kernel, piece, pieces, own[core], fields + index * launch._JOB.size)
                free[core] = max(free[core], ready) + max(0, seconds - self.overhead)
                done.append(free[core])
        self.saved += time.perf_counter() - began - max(free)


def pass_seconds(model, ids, width, cores):
    simulation, saved = Simulation(), []
    launch.run, torch.get_num_threads = simulation.run, lambda: cores
    seconds, stats = random_models.time_passes(model, ids, [width], 8, lambda: saved.append(simulation.saved))
    assert stats.backend == "replay", stats
    return median((np.array(seconds[width][: len(saved) - 1]) - np.diff(saved))[2:])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=model_sizes.MODELS)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--cores", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--context", type=int, default=200)
    parser.add_argument("--width", type=int, default=8)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    ids = torch.randint(512, (1, args.context), generator=torch.Generator().manual_seed(0))
    model = random_models.build(args.family, args.dtype, "cpu")
    # The machine's speed drifts, so the counts of cores take turns, and the best turn of each is used.
    turns = [[pass_seconds(model, ids, args.width, cores) for cores in (1, *args.cores)] for _ in range(args.turns)]
    one, *others = np.min(turns, axis=0)
    print(f"1 core: {one * 1e3:.1f} ms", *(f"{n}: {one / t:.1f}x" for n, t in zip(args.cores, others)), sep="; ")


if __name__ == "__main__":
    main()
