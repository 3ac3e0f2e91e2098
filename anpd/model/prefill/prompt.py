"""A call's prompts with the model's inputs for each token, so that any rows and columns of them can be read."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from anpd.locks import cached_property
from anpd.model import compat
from anpd.model.compat import Kwargs
from anpd.model.prefill.prefix_tree import Labels

MASK, POSITIONS = "attention_mask", "position_ids"
TOKEN_TYPES = "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"
PER_TOKEN = MASK, POSITIONS, *TOKEN_TYPES  # These arguments are [..., rows or 1, length].
FEATURES = "mm_encoder_outputs"  # Under this name `generate` hands over what encoders made of images and audio.


@dataclass(frozen=True)
class Prompt:
    ids: Tensor  # [rows, length]; any padding is on the left
    kwargs: Kwargs  # the model's other arguments, as `generate` holds them
    floor: int = 0  # The tokens before this column must share one pass, as an image's must.

    @property
    def length(self) -> int:
        return int(self.ids.shape[1])

    @cached_property
    def per_token(self) -> dict[str, Tensor]:
        return {name: self.kwargs[name] for name in PER_TOKEN if self.kwargs.get(name) is not None}

    @cached_property
    def other_inputs(self) -> Kwargs:
        """The arguments that keys and values may depend on, apart from those for each token."""
        cache, others = compat.cache_in(self.kwargs), {}
        for name, x in sorted(self.kwargs.items()):
            is_empty = x is None or (isinstance(x, dict) and not any(x.values()))
            # `generate` hands its tokenizer on, and no model reads it.
            is_idle = x is cache or name == "tokenizer" or (name == "logits_to_keep" and isinstance(x, int))
            if not (is_empty or is_idle or name in PER_TOKEN):
                others[name] = x
        return others

    @property
    def is_regular(self) -> bool:
        """Whether each input in `per_token` has a whole number for every token. The members below rely on that."""
        return self.length > 0 and all(
            isinstance(x, Tensor)
            and x.shape[-2:] in ((1, self.length), self.ids.shape)
            and (x.dim() == 2 or name == POSITIONS)
            and (bool((x == x.bool()).all()) if name == MASK else not x.is_floating_point())
            for name, x in self.per_token.items()
        )

    @cached_property
    def mask(self) -> Tensor:
        """[rows, length] on the CPU; it is False for padding."""
        return self.per_token.get(MASK, torch.ones_like(self.ids)).bool().cpu().expand(self.ids.shape)

    @cached_property
    def pads(self) -> list[int]:
        """How many columns of padding each row has."""
        return (~self.mask).sum(1).tolist()

    @property
    def span(self) -> int:
        """One more than the highest position."""
        return int(self.per_token[POSITIONS].max()) + 1 if POSITIONS in self.per_token else self.length

    @property
    def is_batch(self) -> bool:
        return self.pads != [0]

    @cached_property
    def labels(self) -> list[Labels]:
        """The labels of each row's tokens, without its padding."""
        inputs = [self.ids, *(x for name, x in self.per_token.items() if name != MASK)]
        columns = [x.expand(*x.shape[:-2], *self.ids.shape).reshape(-1, *self.ids.shape).cpu() for x in inputs]
        rows = torch.cat(columns).permute(1, 2, 0).long().contiguous().numpy()
        return [row[pad:] for row, pad in zip(rows, self.pads)]

    def row(self, row: int) -> "Prompt":
        """One row, without its padding."""
        pad = self.pads[row]
        own = {name: x.narrow(-2, row % x.shape[-2], 1)[..., pad:] for name, x in self.per_token.items()}
        return replace(self, ids=self.ids[row : row + 1, pad:], kwargs=self.kwargs | own)

    def inputs(self, model: Any, cache: Any, start: int, end: int, logits: int) -> Kwargs:
        """The model's arguments for a pass from column `start` to `end`, which gives at least that many `logits`."""
        given = compat.with_cache(self.kwargs, cache) | {name: x[..., :end] for name, x in self.per_token.items()}
        if "logits_to_keep" in given:
            given["logits_to_keep"] = logits
        inputs = model.prepare_inputs_for_generation(
            self.ids[:, :end], next_sequence_length=end - start, is_first_iteration=start == 0, **given
        )
        # For a prompt past its rope switch, Phi-3 leaves the empty cache out and would make another.
        is_dropped = start == 0 and compat.cache_in(inputs) is None
        return dict(inputs) | ({compat.CACHE_NAME: cache} if is_dropped else {})
