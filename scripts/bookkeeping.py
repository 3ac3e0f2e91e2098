"""Time what a pass spends outside the model: drafting, masks, cache moves and acceptance.

python scripts/bookkeeping.py

The model is one tiny layer with a made-up cache, so that a long context needs no prefill.
"""

import time
from statistics import median

import numpy as np
import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

from anpd import Assistant
from anpd.drafters.ngram import NGramDrafter
from anpd.model.compat import CACHE_NAME


def measure(model, context):
    stamps, drafting = [], []

    class Timed(NGramDrafter):
        def observe(self, result):
            began = time.perf_counter()
            super().observe(result)
            drafting.append(time.perf_counter() - began)

        def draft(self, budget):
            began = time.perf_counter()
            tree = super().draft(budget)
            drafting[-1] += time.perf_counter() - began
            return tree

    ids = torch.from_numpy(np.random.default_rng(0).zipf(1.3, (1, context)) % model.config.vocab_size)
    cache = DynamicCache()
    cache.update(*torch.randn(2, 1, 1, context - 1, 8), 0)
    with (
        model.register_forward_pre_hook(lambda *_: stamps.append(time.perf_counter())),
        model.register_forward_hook(lambda *_: stamps.append(time.perf_counter())),
    ):
        model.generate(
            ids,
            max_new_tokens=600,
            **{CACHE_NAME: cache},
            assistant=Assistant(Timed, draft_tokens=15, trust_hooks=True),
        )
    return median(drafting), median(np.diff(stamps)[1::2])


def main():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(
        vocab_size=512, max_position_embeddings=1 << 20, eos_token_id=None, initializer_range=1.0, **sizes
    )
    model = LlamaForCausalLM(config).eval()
    for context in (1000, 10_000, 100_000):
        drafter, between = measure(model, context)
        print(f"{context:7} tokens: {between * 1e6:.0f} µs between passes, {drafter * 1e6:.0f} µs in the drafter")


if __name__ == "__main__":
    main()
