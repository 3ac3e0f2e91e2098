"""What a verifier is: it feeds drafts to the model, and keeps the accepted ones in the cache."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache

from anpd.draft import DraftTree
from anpd.model import compat
from anpd.model.cache.checkpoint import tensors_in
from anpd.model.cache.kv_cache import KVCache
from anpd.model.compat import Kwargs
from anpd.model.replay.backend import Backend, Report, StandIn

NodePaths = Sequence[Sequence[int]]  # For each row, this lists nodes from the root down.


@dataclass(frozen=True)
class State:
    """Where decoding stands between passes. The cache holds all of `ids` but the last column."""

    model: Any
    ids: Tensor  # [rows, length]
    kwargs: Kwargs  # These are as `generate` would hold them, with masks and positions that cover the last column.

    @property
    def cache(self) -> Any:
        return compat.cache_in(self.kwargs)

    @property
    def is_padded(self) -> bool:
        mask = self.kwargs.get(self.key("attention_mask"))
        return isinstance(mask, Tensor) and not mask.all()

    def inputs(self, ids: Tensor, kwargs: Kwargs, width: int) -> Kwargs:
        """The model's arguments for a pass over the last `width` columns of `ids`."""
        return dict(self.model.prepare_inputs_for_generation(ids, next_sequence_length=width, **kwargs))

    def two_rows(self) -> "State":
        """A copy with only the most and the least padded row, if the inputs are plain text, or else this state."""
        tensors = {name: value for name, value in self.kwargs.items() if isinstance(value, Tensor)}
        is_text = all(name in ("attention_mask", "position_ids") and x.dim() == 2 for name, x in tensors.items())
        if len(self.ids) <= 2 or not is_text or type(self.cache) is not DynamicCache:
            return self
        rows = tensors.get("attention_mask", torch.ones_like(self.ids)).sum(1).argsort()[[0, -1]]
        # The layers replace their tensors when they choose rows, so the copy can start out sharing them.
        cache = copy.deepcopy(self.cache, {id(tensor): tensor for tensor in tensors_in(self.cache)})
        cache.reorder_cache(rows)
        chosen = {name: x.expand(len(self.ids), -1)[rows] for name, x in tensors.items()}
        return State(self.model, self.ids[rows], compat.with_cache(self.kwargs, cache) | chosen)

    def key(self, name: str) -> str:
        """The name under which the decoder takes an argument."""
        return f"decoder_{name}" if self.model.config.is_encoder_decoder else name


class Output(NamedTuple):
    """The result of a pass. All rows' nodes lie on one axis of tokens, so their trees need not be of one size."""

    logits: Tensor  # [tokens, vocabulary], valid until the next pass
    spans: list[slice]  # Row r's nodes are logits[spans[r]]. Tokens outside every span are filler.
    report: Report

    @classmethod
    def of_rows(cls, logits: Tensor, sizes: Sequence[int], report: Report) -> "Output":
        """For a pass that gave every row the same width. `logits` is [rows, width, vocabulary]."""
        spans = [slice(row * logits.shape[1], row * logits.shape[1] + size) for row, size in enumerate(sizes)]
        return cls(logits.flatten(0, 1), spans, report)

    def of_row(self, row: int) -> Tensor:
        return self.logits[self.spans[row]]


class Passes(Protocol):
    """What a step needs of a verifier."""

    mode: str  # "tree", "chain" or "plain": the most that a draft may be
    backend: Backend

    def run(self, trees: Sequence[DraftTree], width: int) -> Output:
        """One pass over a tree for each row. No tree has more than `width` nodes, and filler may bring it to that."""

    def keep(self, paths: NodePaths) -> None:
        """Keep these nodes of the last pass and forget the others. Only in tree mode may the paths differ in length."""

    def discard(self) -> None:
        """Forget the last pass, and wipe whatever any rejected node has left in the cache."""
        raise TypeError(f"A pass cannot be undone in {self.mode} mode.")

    def settle(self, tokens: int) -> None:
        """Promise that no row will be rewound to fewer than `tokens`, so that a window may drop what is older."""
        return

    def rewind(self, row: int, tokens: int) -> None:
        """Cut `row` back to its first `tokens`."""
        raise TypeError(f"A row cannot be rewound in {self.mode} mode.")


class Verifier(Passes, Protocol):
    """Runs the passes of one segment, on an open back end. Tokens are counted from the segment's start."""

    kwargs: Kwargs  # After `close`, these are the arguments with which `generate` would go on.

    @property
    def is_intact(self) -> bool:
        """Whether `close` can still leave the cache right. It cannot if an update of the cache was interrupted."""

    def reorder(self, rows: Tensor, tokens: int) -> None:
        """Give row i the text of `rows[i]`, from which it differs in at most its last `tokens`."""
        raise TypeError(f"Rows cannot be reordered in {self.mode} mode.")

    def branch(self, stand_in: StandIn) -> AbstractContextManager["Verifier"]:
        """A verifier that goes on from here with `stand_in`. What it keeps is forgotten when the context ends."""
        raise TypeError(f"A pass cannot be undone in {self.mode} mode.")

    def close(self, tokens: int | None) -> None:
        """Leave the user's cache and `kwargs` `tokens` further on. Give None if nobody will use them again."""


class RollbackVerifier(Verifier):
    """The base of the verifiers that take drafts. Each opens `_cache`, which lets it undo what a pass wrote."""

    def __init__(self, state: State, backend: Backend) -> None:
        self._state, self.backend, self.kwargs = state, backend, state.kwargs
        self._cache = KVCache(state.cache)

    @property
    def is_intact(self) -> bool:
        return self._cache.is_intact

    def discard(self) -> None:
        self._cache.discard()

    def settle(self, tokens: int) -> None:
        self._cache.settle(self._cache.start + tokens)

    @contextmanager
    def branch(self, stand_in: StandIn) -> Iterator[Verifier]:
        other = copy.copy(self)
        other.backend = self.backend.for_stand_in(stand_in)
        with self._cache.provisional():
            yield other


def filled(values: list[int], width: int) -> list[int]:
    """A value for each of a tree's nodes, and the root's value again for each filler node up to `width`."""
    return values + values[:1] * (width - len(values))


def extended(ids: Tensor, trees: Sequence[DraftTree], width: int) -> Tensor:
    """`ids` with each row's chain after it."""
    return torch.cat((ids, ids.new_tensor([filled(tree.tokens.tolist(), width) for tree in trees])), dim=1)
