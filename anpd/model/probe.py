"""Prove that trees or chains are safe, against single steps, before and after a rollback.

A wrong mask gives wrong text and no error, so no architecture is taken on trust. The probe runs on a copy
of the call's own cache, which lets it cover encoders, images and padding.
"""

import contextlib
import copy
import dataclasses
import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from anpd.draft import DraftTree
from anpd.model import compat, kv_cache
from anpd.model.cache_layers import ATTENTION_LAYERS
from anpd.model.state_layers import StateLayer
from anpd.model.verifiers import ChainVerifier, PlainVerifier, State

ROOM = 10  # slots that the probe needs at least

# A relative error in the logits up to the first figure is rounding. Up to the second it may be.
_TOLERANCES = {torch.float64: (1e-6, 1e-5), torch.float32: (1e-5, 3e-4), torch.float16: (3e-3, 2e-2)}
_COARSE = (1.5e-2, 1e-1)


class RandomModel(Exception):
    pass


class _NoRandomness(TorchDispatchMode):
    """Stops a model before it draws a random number, and so leaves the generator as it was."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            given = {
                **dict(zip((argument.name for argument in func._schema.arguments), args)),
                **(kwargs or {}),
            }
            if "attention" not in func.__name__ or given.get("dropout_p"):
                raise RandomModel
        return func(*args, **(kwargs or {}))


class Probe:
    """Each `why_no_` method returns None if the check passed."""

    def __init__(
        self, state: State, allowed: Callable[[int], bool], vocabulary: int, suspect_rng: bool, room: int
    ) -> None:
        """With more `room` than it needs, it makes its passes that wide."""
        self._room, self._more = room, room - ROOM
        self._state, self._suspect_rng = state, suspect_rng
        draws = (token for token in random.Random(0).choices(range(vocabulary), k=200) if allowed(token))
        self._tokens = (list(dict.fromkeys(draws)) * 19 or [0] * 19)[:19]
        self._roots = self._tokens[-1:] * len(state.ids)  # The real ones may be special, as a pad token is.
        self._tight, self._loose = _TOLERANCES.get(precision(state.model), _COARSE)
        if any(map(StateLayer.needs, kv_cache.decoder_cache(compat.cache_in(state.kwargs)).layers)):
            # Their trees run on our own float32 code, so a chain's error says nothing of a tree's rounding.
            self._tight = self._loose = max(self._loose, _TOLERANCES[torch.float32][1])
        # In half precision one unlucky tie between experts can fail a try; a real fault fails both.
        self._tries = range(2 if self._loose > 1e-3 else 1)
        self._references: dict[int, Tensor] = {}
        self._chain_errors: dict[int, float] = {}

    def why_no_chain(self) -> str | None:
        return self._judge("several tokens in one pass", lambda n: self._chain_error(n) <= self._loose)

    def why_no_tree(self, make: Callable[[State], PlainVerifier]) -> str | None:
        def passes(attempt: int) -> bool:
            error = self._tree_error(make, attempt)
            return error <= self._tight or (error <= self._loose and error <= 4 * self._chain_error(attempt))

        return self._judge("a tree mask", passes)

    def _judge(self, what: str, passes: Callable[[int], bool]) -> str | None:
        try:
            if any(passes(attempt) for attempt in self._tries):
                return None
        except RandomModel:
            return "the model draws random numbers in each pass (if it is in training mode, call model.eval())"
        except (torch.OutOfMemoryError, MemoryError):
            raise  # That says nothing about the model, so it must not become its verdict.
        except Exception as error:
            return f"the model fails on {what} ({type(error).__name__}: {str(error).partition(chr(10))[0][:100]})"
        return f"with {what} the model gives other logits than with single steps"

    @contextlib.contextmanager
    def _trial(self, make: Callable[[State], PlainVerifier]) -> Iterator[PlainVerifier]:
        cache = compat.cache_in(self._state.kwargs)
        # Dynamic layers replace their tensors and never write into them, so the copy can share those.
        caches = [kv_cache.decoder_cache(cache), getattr(cache, "cross_attention_cache", None)]
        layers = [layer for part in caches if part is not None for layer in part.layers]
        dynamic = [layer for layer in layers if type(layer) in ATTENTION_LAYERS and not layer.is_compileable]
        shared = {id(tensor): tensor for layer in dynamic for tensor in (layer.keys, layer.values)}
        kwargs = compat.with_cache(self._state.kwargs, copy.deepcopy(cache, shared))
        verifier = make(dataclasses.replace(self._state, kwargs=kwargs))
        try:
            yield verifier
        finally:
            verifier.close(None)

    def _words(self, attempt: int) -> tuple[list[int], list[int]]:
        """The three tokens that really follow the root, and six that are rejected."""
        return self._tokens[9 * attempt :][:3], self._tokens[9 * attempt + 3 :][:6]

    def _run(
        self, verifier: PlainVerifier, firsts: Sequence[int], rest: Sequence[int], parents: Sequence[int]
    ) -> Tensor:
        trees = [DraftTree([first, *rest], [-1, *parents], [1] * (1 + len(rest))) for first in firsts]
        return verifier.run(trees, len(trees[0])).to(torch.float32, copy=True)

    def _error(self, wanted: Tensor, logits: list[Tensor]) -> float:
        found = torch.stack(logits, dim=1)
        usable = wanted.abs() < 1e6  # Some models rule tokens out with a huge negative logit.
        wanted, found = wanted.where(usable, 0), found.where(usable, 0)
        spread = (wanted - wanted.mean(-1, keepdim=True)).norm(dim=-1).clamp_min(1e-30)
        return float(((found - wanted).norm(dim=-1) / spread).nan_to_num(math.inf).max())

    def _reference(self, attempt: int) -> Tensor:
        if attempt not in self._references:
            columns = [self._roots, *([token] * len(self._roots) for token in self._words(attempt)[0])]
            with (
                self._trial(PlainVerifier) as verifier,
                _NoRandomness() if self._suspect_rng else contextlib.nullcontext(),
            ):
                self._references[attempt] = torch.cat([self._run(verifier, ids, (), ()) for ids in columns], dim=1)
        return self._references[attempt]

    def _chain_error(self, attempt: int) -> float:
        if attempt not in self._chain_errors:
            self._reference(attempt)
            (a, b, c), junk = self._words(attempt)
            rows = len(self._roots)
            with self._trial(functools.partial(ChainVerifier, room=self._room)) as verifier:
                first = self._run(verifier, self._roots, [a, *junk[:3], *junk[:1] * self._more], range(4 + self._more))
                verifier.keep([[0, 1]] * rows)
                second = self._run(verifier, [b] * rows, (), ())
                verifier.keep([[0]] * rows)
                third = self._run(verifier, [c] * rows, junk[3:4], [0])
            error = self._error(self._reference(attempt), [first[:, 0], first[:, 1], second[:, 0], third[:, 0]])
            self._chain_errors[attempt] = max(error, self._error_at_end(attempt)) if self._more else error
        return self._chain_errors[attempt]

    def _error_at_end(self, attempt: int) -> float:
        """The last token of a wide pass, against the same token in a pass of its own."""
        tokens, rows = (self._words(attempt)[1] * self._room)[: 4 + self._more], len(self._roots)
        with self._trial(functools.partial(ChainVerifier, room=self._room)) as verifier:
            wide = self._run(verifier, self._roots, tokens, range(len(tokens)))
            verifier.keep([range(len(tokens))] * rows)
            return self._error(self._run(verifier, tokens[-1:] * rows, (), ()), [wide[:, -1]])

    def _tree_error(self, make: Callable[[State], PlainVerifier], attempt: int) -> float:
        self._reference(attempt)
        (a, b, c), junk = self._words(attempt)
        others = len(self._roots) - 1
        with self._trial(make) as verifier:
            # The real path comes last, as far from its own slots as it can be.
            tokens, at = [*junk[:5], *junk[:1] * self._more, a, junk[5], b], 6 + self._more
            first = self._run(verifier, self._roots, tokens, [0, 0, 1, 3, 0, *[0] * self._more, 0, at, at])
            verifier.keep([[0, at, at + 2]] + [[0, at]] * others)  # The rows now differ in length.
            second = self._run(verifier, [c] + [b] * others, [junk[0], c], [0, 0])
        last = torch.cat((second[:1, 0], second[1:, 2]))
        return self._error(self._reference(attempt), [first[:, 0], first[:, at], first[:, at + 2], last])


def precision(model: Any) -> torch.dtype:
    device = model.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    reduced = model.dtype is torch.float32 and device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.float16 if reduced else model.dtype
