"""Time a replayed pass without each fusion that lowering could replace, beside the same pass with all fusions.

python scripts/fusion_gains.py smollm2-135m
"""

import argparse
import copy
from collections import defaultdict
from statistics import median

import torch

from anpd.cli import model_sizes, random_models
from anpd.model.patch import attention, fusions, modules

WIDTH = 8
OPTIONAL = {"none": None, "norm": modules.rms_norm, "gated MLP": modules.gated_mlp, "rotation": attention.rotation}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=model_sizes.MODELS)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--rounds", type=int, default=16)
    args = parser.parse_args()
    ids = torch.randint(512, (1, 64), generator=torch.Generator().manual_seed(0))
    model, table = random_models.build(args.family, args.dtype, "cpu"), fusions.TABLE
    models = {name: copy.copy(model) for name in OPTIONAL}  # They share weights, but each keeps plans of its own.
    ratios = defaultdict(list)
    for _ in range(args.rounds):
        seconds = {}
        for name, left_out in OPTIONAL.items():
            fusions.TABLE = [fusion for fusion in table if fusion.recognise is not left_out]
            fusions._fusions_for.cache_clear()
            times, stats = random_models.time_passes(models[name], ids, [WIDTH], 14)
            assert stats.backend == "replay", stats
            seconds[name] = median(times[WIDTH][2:])
            ratios[name].append(seconds[name] / seconds["none"])
    for name, found in ratios.items():
        print(f"Fusion left out: {name}. A pass of {WIDTH} tokens takes {median(found):.2f}x the time.")


if __name__ == "__main__":
    main()
