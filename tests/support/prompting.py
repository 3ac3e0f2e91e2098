"""Calls with the prompt cache, each compared with plain `generate` and with a call that has no cache."""

import random

import torch
import zoo

import anpd

DOCUMENT = zoo.prompt((60,))["input_ids"][0].tolist()
WHOLE = {"return_dict_in_generate": True, "output_logits": True}


def words(count, seed):
    return random.Random(seed).choices(range(2, zoo.VOCABULARY - 4), k=count)


def padded(*rows):
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
    return {"input_ids": ids, "attention_mask": torch.tensor([[0] * (width - len(r)) + [1] * len(r) for r in rows])}


def refusal(stats):
    return next((cause for cause in stats.slowed_by if "prompt cache" in cause), None)


class Asker:
    """Asks one model with one prompt cache. With `same_bits`, the logits must be those of a call with no cache."""

    def __init__(self, model, cache=True, same_bits=True, trust_hooks=False):
        self.model, self.same_bits, self.trust_hooks = model, same_bits, trust_hooks
        self.cache = anpd.PromptCache() if cache is True else cache
        self.accepted = self.drafted = 0

    def __call__(self, *rows, **options):
        """Return how many tokens were cached."""
        model, options = self.model, padded(*rows) | {"max_new_tokens": 10} | WHOLE | options
        torch.manual_seed(1)
        plain = model.generate(**options)
        answers = plain.sequences[:, options["input_ids"].shape[1] :]
        self.answers = answers.tolist()
        assistant = zoo.oracle(answers[:: options.get("num_return_sequences", 1)], 6, self.trust_hooks)
        assistant.prompt_cache = self.cache
        torch.manual_seed(1)
        self.result, self.stats = model.generate(**options, assistant=assistant), assistant.stats
        self.accepted, self.drafted = self.accepted + self.stats.accepted, self.drafted + self.stats.drafted
        if model.dtype.itemsize >= 4:
            zoo.assert_same(self.result, plain, 2e-3)
        if self.same_bits and self.stats.backend == "replay":
            torch.manual_seed(1)
            uncached = model.generate(**options | {"streamer": None}, assistant=anpd.NGramAssistant(draft_tokens=0))
            assert torch.equal(torch.stack(self.result.logits), torch.stack(uncached.logits))
        self.plain = plain
        return self.stats.cached_tokens

    def assert_speculated(self):
        assert 0 < self.accepted < self.drafted
        zoo.assert_backend(self.model, self.stats)
