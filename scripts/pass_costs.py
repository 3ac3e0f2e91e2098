"""Time a verify pass at each width, on families at their published sizes with random weights.

python scripts/pass_costs.py smollm2-360m --widths 1 8 16 32
python scripts/pass_costs.py qwen3-0.6b lfm2-350m granite-moe-1b

Between a family's passes, one of SmolLM2-360M (a Llama) is timed too, so that both meet the same machine.
"""

import argparse
import time
from statistics import median

import torch

from anpd.cli import model_sizes, random_models
from anpd.drafters.draft_runner import DraftRunner


def bytes_read(model):
    """The bytes of weights that a pass of one token reads. That leaves out unused experts and an untied embedding."""
    share = getattr(model.config, "num_experts_per_tok", 1) / getattr(model.config, "num_local_experts", 1)
    table = model.get_input_embeddings().weight
    weights = [w for w in model.parameters() if w is not table or w is model.get_output_embeddings().weight]
    return int(sum(weight.nbytes * (share if weight.dim() == 3 else 1) for weight in weights))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="+", choices=model_sizes.MODELS)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--context", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--widths", type=int, nargs="+", default=[1, 8])
    args = parser.parse_args()
    ids = torch.randint(512, (1, args.context), generator=torch.Generator().manual_seed(0)).to(args.device)
    llama = random_models.build("smollm2-360m", args.dtype, args.device)
    runner, yardstick = DraftRunner(llama, None), {}

    def time_llama():
        for width in args.widths:
            began = time.perf_counter()
            runner.logits([*ids[0].tolist(), *torch.randint(512, (width,)).tolist()], args.context).max().item()
            yardstick.setdefault(width, []).append(time.perf_counter() - began)

    print("| Family | GB read | Tokens | ms | Time a GB, over Llama's | Passes |\n|" + " --- |" * 6)
    for name in args.families:
        model = random_models.build(name, args.dtype, args.device)
        yardstick.clear()
        seconds, stats = random_models.time_passes(model, ids, args.widths, args.rounds, time_llama)
        size = bytes_read(model)
        ours, theirs = ([median(times[width][2:]) for width in args.widths] for times in (seconds, yardstick))
        ratios = [a / size / (b / bytes_read(llama)) for a, b in zip(ours, theirs)]
        cells = args.widths, [f"{x * 1e3:.0f}" for x in ours], [f"{x:.2f}" for x in ratios]
        how = ", ".join([stats.mode, stats.backend, *stats.slowed_by])
        print(f"| {name} | {size / 1e9:.2f} |", *(", ".join(map(str, cell)) + " |" for cell in cells), how, "|")
        del model


if __name__ == "__main__":
    main()
