"""Read a long prompt in chunks, so that the work can stop between them when the client hangs up."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from anpd.assistants import NGramAssistant
from anpd.errors import raise_if_out_of_memory
from anpd.model.compat import CACHE_NAME, UNLIMITED
from anpd.model.patch.site import LONG_PREFILL
from anpd.model.verify.limits import Limits

CHUNK = 256  # tokens


class Prefill:
    """`generate` takes a prompt's ids and the options of the model's `generate`, and returns a dictionary."""

    def __init__(self, generate: Callable[..., Any], config: Any) -> None:
        self._generate = generate
        # Past this length some models rotate the whole prompt differently, which an early chunk cannot know.
        self._most_tokens = min(Limits.of(config).switches, default=UNLIMITED)
        self.is_exact = False  # whether chunks are known to give the bits of a prompt that is read whole

    def prove(self, ids: list[int]) -> None:
        """Set `is_exact` by reading a prompt made of `ids` both ways. This also shows that a cache can be resumed."""
        # A longer prefill may be left to torch, whose rounding depends on the length.
        prompt = (ids * LONG_PREFILL * 2)[: min(LONG_PREFILL + 7, self._most_tokens - 2)]
        try:
            whole = self._read(prompt, None, output_logits=True)
            parts = self._read(prompt, self._read(prompt[: len(prompt) // 2], None)[CACHE_NAME], output_logits=True)
            self.is_exact = torch.equal(whole.logits[0], parts.logits[0])
        except Exception as error:  # A model that cannot go on from its cache may raise any error.
            raise_if_out_of_memory(error)

    def chunks(self, prompt: list[int], past: Any, length: int) -> Iterator[tuple[Any, int]]:
        """Go on from `past`, which holds `length` tokens of `prompt`. Yield the cache and its length after each chunk.

        The last chunk is left to the call that generates the answer.
        """
        if self.is_exact and len(prompt) < self._most_tokens:
            for end in range(length + CHUNK, len(prompt), CHUNK):
                past = self._read(prompt[:end], past)[CACHE_NAME]
                yield past, end

    def _read(self, ids: list[int], past: Any, **options: Any) -> Any:
        # The one new token is greedy, so that it draws no random number. It never enters the cache.
        options |= {"max_new_tokens": 1, "do_sample": False} | ({} if past is None else {CACHE_NAME: past})
        return self._generate(ids, assistant=NGramAssistant(draft_tokens=0), **options)
