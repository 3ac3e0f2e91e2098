"""Time one verify pass at each width, on a Llama with random weights, beside reading its weights once.

python scripts/pass_costs.py 360M --dtype float32
python scripts/pass_costs.py 7B --dtype bfloat16 --device cuda --widths 1 2 4 8 16 32 64 128
"""

import argparse
import time
from statistics import median

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from anpd import Assistant, DraftTree

# hidden size, MLP size, layers, heads, key-value heads, vocabulary
SIZES = {
    "135M": (576, 1536, 30, 9, 3, 49152),
    "360M": (960, 2560, 32, 15, 5, 49152),
    "1.7B": (2048, 8192, 24, 32, 32, 49152),
    "7B": (4096, 11008, 32, 32, 32, 32000),
}


class Stopwatch:
    """A drafter that cycles through the widths with wrong guesses, and times from draft to verdict."""

    top_guesses = 8

    def __init__(self, widths, seconds, between):
        self.widths, self.seconds, self.between, self.passes = widths, seconds, between, 0

    def start(self, context):
        self.width = None

    def observe(self, result):
        if len(result.tree) == self.width:
            self.seconds[self.width].append(time.perf_counter() - self.began)
        self.root = result.tokens[-1]

    def draft(self, budget):
        if self.passes % len(self.widths) == 0:
            self.between()
        self.width, self.passes = self.widths[self.passes % len(self.widths)], self.passes + 1
        tree = DraftTree([self.root, *range(1, self.width)], [-1] + [0] * (self.width - 1), [1] * self.width)
        self.began = time.perf_counter()
        return tree


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--context", type=int, default=800)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--widths", type=int, nargs="+", default=[1, 4, 8, 12, 16, 32, 64])
    args = parser.parse_args()
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    config = LlamaConfig(**dict(zip(names.split(), SIZES[args.size])), tie_word_embeddings=True, eos_token_id=None)
    config.max_position_embeddings = args.context + 4096
    with torch.device(args.device):
        model = AutoModelForCausalLM.from_config(config, dtype=args.dtype).eval()
        ids = torch.randint(config.vocab_size, (1, args.context))
    matrices = [weight.detach().view(torch.float32) for weight in model.parameters() if weight.dim() == 2]
    seconds, reads = {width: [] for width in args.widths}, []

    def read_weights():
        began = time.perf_counter()
        float(sum(matrix.sum() for matrix in matrices))
        reads.append(time.perf_counter() - began)

    assistant = Assistant(lambda: Stopwatch(args.widths, seconds, read_weights), draft_tokens=max(args.widths))
    model.generate(ids, max_new_tokens=args.rounds * len(args.widths) + 2, assistant=assistant)
    read = median(reads)
    print(f"{args.size}, {args.dtype}, {args.context} tokens of context; reading the weights: {read * 1e3:.1f} ms")
    for width, times in seconds.items():
        print(f"{width:4} tokens: {median(times) * 1e3:6.1f} ms, {median(times) / read:.2f}x")


if __name__ == "__main__":
    main()
