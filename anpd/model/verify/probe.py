"""Prove, against the user's own model, that a way of running it gives the right logits.

A wrong mask or a wrongly recognised module gives wrong text and no error, so nothing is taken on trust. There are two
checks. `why_no_kernels` comes before the prefill, and compares a short prompt on our kernels with the user's model.
A `Probe` comes before a segment, and compares drafts, before and after a rollback, with that model's single steps.
"""

import contextlib
import dataclasses
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anpd import errors
from anpd.draft import DraftTree
from anpd.model import packed
from anpd.model.cache.checkpoint import Checkpoint
from anpd.model.cache.kv_cache import KVCache
from anpd.model.modes import Mode
from anpd.model.patch.patched import PatchedModel
from anpd.model.patch.wrappers import Wrappers
from anpd.model.replay.backend import Backend, Forward, Unavailable, Workload
from anpd.model.replay.eager import Eager
from anpd.model.snapshot import Undoing
from anpd.model.verify import logits
from anpd.model.verify.chain import ChainVerifier
from anpd.model.verify.plain import PlainVerifier
from anpd.model.verify.verifier import State, Verifier

WIDTH = 8  # A probe's draft has at least this many nodes.
ROOM = WIDTH + 2  # A probe needs this many slots.
WRONG_KERNELS = "our kernels give other logits than the model's own code, and are not used"
UNPROVED = "the prefill runs in torch, as the model cannot safely be tried on a short text first"
DRAWS_NUMBERS = "the model draws random numbers in each pass (if it is in training mode, call model.eval())"
_SAMPLES = 6
_SUBJECTS = {"tree": "a tree mask", "chain": "several tokens in one pass", "plain": "our kernels"}


class _Tolerance(NamedTuple):
    """Errors are relative to the spread of the logits."""

    tight: float  # An error up to this is rounding.
    loose: float  # An error up to this may be rounding.


_TOLERANCES = {
    torch.float64: _Tolerance(1e-6, 1e-5),
    torch.float32: _Tolerance(1e-5, 3e-4),
    torch.float16: _Tolerance(3e-3, 2e-2),
}
_COARSE = _Tolerance(1.5e-2, 1e-1)  # This is for bfloat16.
_MOST_SENSITIVE = 5  # A model that amplifies rounding, as GPT-2 does, may exceed `loose` by up to this factor.


def sample_tokens(vocabulary: int, allowed: Callable[[int], bool]) -> list[list[int]]:
    """Some lists of nineteen arbitrary tokens, the same in every call, and distinct if the vocabulary has enough.

    A later list is used only if the model gives NaN on the earlier ones, as it may on a token that it never learnt.
    """
    draws = [random.Random(seed).choices(range(vocabulary), k=200) for seed in range(_SAMPLES)]
    return [(list(dict.fromkeys(filter(allowed, tokens))) * 19 or [0] * 19)[:19] for tokens in draws]


def why_no_kernels(state: State, patched: PatchedModel, forward: Forward, samples: list[list[int]]) -> str | None:
    """Compare `forward` with the user's model on a short prompt. UNPROVED means that the user's model did not run."""
    inputs: dict[str, Any] = {"use_cache": True, "return_dict": True}
    if encoder_decoder := state.model.config.is_encoder_decoder:
        inputs |= {name: state.kwargs.get(name) for name in ("encoder_outputs", "attention_mask")}

    def users() -> Tensor:
        with patched.trial(), patched.users_model() as model, NoRandomness():
            return model(**inputs).logits

    for tokens in samples:
        wanted, rows = None, len(state.ids) if encoder_decoder else 1
        inputs[state.key("input_ids")] = state.ids.new_tensor([tokens[:WIDTH]] * rows)
        try:
            if logits.are_nan(wanted := users()).all(0).any():
                continue
            with patched.trial():
                found = forward(**inputs).logits
            return None if is_rounding(found, wanted, precision(patched.original), users) else WRONG_KERNELS
        except Exception as error:  # The model needs more than text, or draws random numbers, or a kernel raised.
            errors.raise_if_out_of_memory(error)
            return UNPROVED if wanted is None else f"our kernels fail ({errors.summary(error)}), and are not used"
    return UNPROVED


class Way(NamedTuple):
    """A way to run a segment."""

    mode: str
    verifier: Callable[[State, Backend], Verifier]
    backend: Callable[[Workload], Backend]

    def open(self, state: State, work: Workload) -> Verifier:
        backend = self.backend(work)
        backend.open()
        try:
            return self.verifier(state, backend)
        except BaseException:
            backend.close()
            raise


class Probe:
    """Tries ways to run one segment on the call's own cache, which covers encoders, images and padding.

    Every try feeds a root and the same three tokens after it, gives their logits, [rows, 4, vocabulary], and then puts
    the cache back.
    """

    def __init__(self, state: State, patched: PatchedModel, samples: list[list[int]]) -> None:
        self._state, self._patched, self._samples = state, patched, samples
        self._precision = precision(patched.original)
        self._references: dict[tuple[int, ...], Tensor] = {}  # by the tokens that were fed

    def why_not(self, way: Way, work: Workload, width: int, forward: Forward) -> str | None:
        """Why `way` fails with drafts of `width` nodes, or None. `forward` rounds as the way's passes should."""
        self._work = dataclasses.replace(work, keys_and_values=KVCache(self._state.cache).keys_and_values)
        self._width, subject = width, _SUBJECTS[way.mode]
        try:
            with self._patched.trial():
                if self._passes_on_a_sample(way, forward):
                    return None
        except RandomModel:
            return DRAWS_NUMBERS
        except Unavailable:
            raise  # The back end may have what it needs in a later call, so this must not become a verdict.
        except Exception as error:
            errors.raise_if_out_of_memory(error)
            return f"the model fails on {subject} ({errors.summary(error)})"
        return (
            WRONG_KERNELS
            if way.mode == "plain"
            else f"with {subject} the model gives other logits than with single steps"
        )

    def _passes_on_a_sample(self, way: Way, forward: Forward) -> bool:
        # In half precision, one unlucky tie between experts can fail an attempt. A real fault fails both.
        attempts, was_judged = range(2 if self._precision.itemsize < 4 else 1), False
        for tokens in self._samples:
            # The real roots are not used, as they may be special tokens.
            self._tokens, self._roots = tokens, tokens[-1:] * len(self._state.ids)
            try:
                return any(self._passes(way, forward, attempt) for attempt in attempts)
            except _NanLogits as error:
                was_judged |= not error.are_the_users
        if not was_judged:
            raise Unavailable("the model's logits are NaN, so drafts cannot be proved safe")
        return False

    def _passes(self, way: Way, forward: Forward, attempt: int) -> bool:
        tight, loose = _TOLERANCES.get(self._precision, _COARSE)
        if self._work.has_recurrent_layers:  # Their trees are computed in float32, and round otherwise than chains.
            tight = loose = max(loose, _TOLERANCES[torch.float32].loose)
        if (wanted := self._references.get(fed := (self._roots[0], *self._words(attempt)[0]))) is None:
            with NoRandomness():
                wanted = self._users_steps(attempt)
            if logits.are_nan(wanted).all(0).any():
                raise _NanLogits(are_the_users=True)
            self._references[fed] = wanted
        found = {"tree": self._tree, "chain": self._chain, "plain": self._steps}[way.mode](way, attempt)
        if (logits.are_nan(found) & ~logits.are_nan(wanted)).any():
            raise _NanLogits(are_the_users=False)
        if way.mode == "chain" and self._width > WIDTH and not self._error_at_end(way, attempt) <= loose:
            return False
        if _errors(found, wanted).max() <= (tight if way.mode == "tree" else loose):
            return True
        if not is_rounding(found, wanted, self._precision, lambda: self._users_steps(attempt)):
            return False
        # The difference may be our kernels' rounding, or a slightly wrong mask. Steps on the same kernels tell which.
        steps = self._steps(_eager("plain", forward), attempt)
        error = _errors(found, steps).max()
        if error > loose or error <= tight or way.mode != "tree":
            return bool(error <= loose)
        return bool(error <= 4 * _errors(self._chain(_eager("chain", forward), attempt), steps).max())

    def _users_steps(self, attempt: int) -> Tensor:
        with self._patched.users_model() as model:
            return self._steps(_eager("plain", model), attempt)

    def _steps(self, way: Way, attempt: int) -> Tensor:
        columns = [self._roots, *([token] * len(self._roots) for token in self._words(attempt)[0])]
        with self._trial(way) as verifier:
            return torch.cat([_run(verifier, column) for column in columns], dim=1)

    def _chain(self, way: Way, attempt: int) -> Tensor:
        ((a, b, c), junk), rows = self._words(attempt), len(self._roots)
        with self._trial(way) as verifier:
            first = _run(verifier, self._roots, [a, *(junk * self._width)[: self._width - 2]])
            verifier.keep([[0, 1]] * rows)
            second = _run(verifier, [b] * rows)
            verifier.keep([[0]] * rows)
            third = _run(verifier, [c] * rows, junk[3:4])
        return torch.cat((first[:, :2], second, third[:, :1]), dim=1)

    def _error_at_end(self, way: Way, attempt: int) -> Tensor:
        """How far the last token of a wide chain is from the same token in a pass of its own."""
        tokens, rows = (self._words(attempt)[1] * self._width)[: self._width - 1], len(self._roots)
        with self._trial(way) as verifier:
            wide = _run(verifier, self._roots, tokens)
            verifier.keep([range(len(tokens))] * rows)
            return _errors(wide[:, -1:], _run(verifier, tokens[-1:] * rows)).max()

    def _tree(self, way: Way, attempt: int) -> Tensor:
        ((a, b, c), junk), others, more = self._words(attempt), len(self._roots) - 1, self._width - WIDTH
        with self._trial(way) as verifier:
            # The right path, a and then b, comes last, so that its slots are as far from its positions as can be.
            tokens, at = [*junk[:4], *junk[:1] * more, a, junk[5], b], 5 + more
            first = _run(verifier, self._roots, tokens, [0, 0, 1, 3, *[0] * more, 0, at, at])
            verifier.keep([[0, at, at + 2]] + [[0, at]] * others)  # The rows now differ in length.
            # At the least width this pass is as wide as the first, so a back end that captured that one replays it.
            second = _run(verifier, [c] + [b] * others, [junk[0], c], [0, 0], WIDTH)
        last = torch.cat((second[:1, :1], second[1:, 2:]))
        return torch.cat((first[:, [0, at, at + 2]], last), dim=1)

    def _words(self, attempt: int) -> tuple[list[int], list[int]]:
        """The three tokens that follow the root, and six that are drafted and rejected."""
        return self._tokens[9 * attempt :][:3], self._tokens[9 * attempt + 3 :][:6]

    @contextlib.contextmanager
    def _trial(self, way: Way) -> Iterator[Verifier]:
        with Undoing(Checkpoint(self._state.cache).restore):
            verifier = way.open(self._state, self._work)
            with Undoing(verifier.backend.close), Undoing(lambda: verifier.close(None)):
                yield verifier


class _NanLogits(Exception):
    """The logits of a try say nothing, since one of its tokens gives NaN. Other tokens must be tried."""

    def __init__(self, are_the_users: bool) -> None:
        self.are_the_users = are_the_users  # If this is False, only the way that is being tried gave NaN.


def _eager(mode: str, forward: Forward) -> Way:
    return Way(mode, ChainVerifier if mode == "chain" else PlainVerifier, lambda work: Eager(work, forward))


def _run(
    verifier: Verifier, roots: list[int], tokens: Sequence[int] = (), parents: Sequence[int] = (), least: int = 1
) -> Tensor:
    """The logits, [rows, nodes, vocabulary], of `tokens` after each row's root. Without `parents` they are a chain."""
    trees = [
        DraftTree([root, *tokens], [-1, *(parents or range(len(tokens)))], [1] * (1 + len(tokens))) for root in roots
    ]
    width = max(len(trees[0]), least)
    output = verifier.run(trees, width if width > WIDTH else verifier.backend.rounded(width, len(roots)))
    return torch.stack([output.of_row(row) for row in range(len(roots))]).float()


def _errors(found: Tensor, wanted: Tensor) -> Tensor:
    """For each token, the distance between two sets of logits, over the spread of the wanted ones."""
    usable = wanted.abs() < 1e6  # Some models rule tokens out with a huge negative logit.
    wanted, found = wanted.float().where(usable, 0), found.float().where(usable, 0)
    spread = (wanted - wanted.mean(-1, keepdim=True)).norm(dim=-1).clamp_min(1e-30)
    return ((found - wanted).norm(dim=-1) / spread).nan_to_num(math.inf)


def is_rounding(found: Tensor, wanted: Tensor, dtype: torch.dtype, users: Callable[[], Tensor]) -> bool:
    """Whether another order of rounding explains the difference. `users` runs the user's model for `wanted` again."""
    # In half precision the median token is judged, because rounding can send a single token to another expert.
    typical, loose = torch.median if dtype.itemsize < 4 else torch.max, _TOLERANCES.get(dtype, _COARSE).loose
    error = float(typical(_errors(found, wanted)))
    if error <= loose or error > _MOST_SENSITIVE * loose:
        return error <= loose
    with _Jitter(max(torch.finfo(dtype).eps, 1e-6)):
        return error <= 2 * float(typical(_errors(users(), wanted)))


class _Jitter(Mode):
    """Disturbs every matrix product by about one rounding, to show how much this model amplifies rounding."""

    def __init__(self, size: float) -> None:
        super().__init__()
        self._size, self._generator = size, torch.Generator().manual_seed(0)

    def handle(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if name not in ("mm", "addmm", "bmm"):
            return result
        noise = torch.randn(result.shape, generator=self._generator, device="cpu").to(result.device)
        return (result * (1 + self._size * noise)).to(result.dtype)


class RandomModel(Exception):
    pass


class NoRandomness(Mode):
    """Stops a model before it draws a random number, and so leaves the generator as it was."""

    def handle(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            given = dict(zip((argument.name for argument in func._schema.arguments), args)) | kwargs
            if "attention" not in name or given.get("dropout_p"):
                raise RandomModel
        return func(*args, **kwargs)


def precision(model: Any) -> torch.dtype:
    """The dtype whose rounding a pass has, which autocast, TF32 and packed weights make coarser than the model's."""
    device = model.device.type
    if packed.is_packed(model):  # Activations are rounded to 8 bits, as many as bfloat16 has.
        return torch.bfloat16
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    if "forward" in vars(model) and (autocast := Wrappers(model).autocast):
        return autocast
    reduced = model.dtype is torch.float32 and device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.float16 if reduced else model.dtype
