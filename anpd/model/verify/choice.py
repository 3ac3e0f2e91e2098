"""Choose how to run a segment: the first verifier and back end that the rules allow and that the probe proves."""

import contextlib
import dataclasses
import functools
from dataclasses import dataclass

import torch

from anpd.locks import cached_property
from anpd.model.cache import kv_cache
from anpd.model.compat import UNLIMITED
from anpd.model.replay.backend import Unavailable, Workload
from anpd.model.replay.eager import Compiled, Eager
from anpd.model.replay.fingerprint import Fingerprint, Fingerprinter
from anpd.model.replay.pool import PlanKey, Plans
from anpd.model.verify import logits, probe
from anpd.model.verify.chain import ChainVerifier
from anpd.model.verify.keys import CallKey, VerdictKey
from anpd.model.verify.plain import PlainVerifier
from anpd.model.verify.probe import Way
from anpd.model.verify.rules import Rules
from anpd.model.verify.setup import Setup
from anpd.model.verify.tree import TreeVerifier
from anpd.model.verify.verifier import State, Verifier

TOO_SHORT = "the answer was too short to draft for"
_ROUNDS_ACTIVATIONS = (
    "the model quantises its activations, which would turn a wider pass's rounding into other tokens; "
    "quantise only the weights"
)
_ONLY_REPLAYED = (
    "{}; a quantised model drafts only in replayed trees, as other passes' rounding could change its tokens"
)
_WRONG_PREFILL = f"{probe.WRONG_KERNELS} again; they read this call's prompt, so repeat the call for a sure answer"
_KEEPS_COMPILING = "{}, and drafts without compiling could be slower than compiled steps; use the default cache"


@dataclass(frozen=True)
class Segment:
    """A run of tokens over which nothing changes in how the model may be fed."""

    verifier: Verifier
    tokens: int  # how many tokens each row may add before the next segment
    reason: str | None  # why the drafts are not trees
    passed_over: str | None = None  # why the trees do not run on the fastest back end
    last_token: int | None = None  # A draft may hold this token, but no token after it.
    is_lowered: bool = False  # whether its eager passes round as replayed ones do


def plain(setup: Setup, state: State, tokens: int, reason: str) -> Segment:
    work = Workload(setup.model, setup.compiled, setup.kernels, setup.users_code, tokens, tokens)
    # The few steps at a limit or at the answer's end are lowered, so that they round as the trees around them do.
    forward = setup.lowered(state) if tokens <= probe.ROOM else setup.model
    verifier = PlainVerifier(state, Compiled(work) if setup.compiled else Eager(work, forward))
    return Segment(verifier, tokens, reason, is_lowered=forward is not setup.model)


def unpatched(setup: Setup, state: State, left: int, reason: str) -> Segment:
    """Plain steps on the user's own model, which follow any change to it."""
    work = Workload(setup.original, setup.compiled, setup.kernels, setup.users_code, left, left)
    state = dataclasses.replace(state, model=setup.original)
    return Segment(PlainVerifier(state, Compiled(work) if setup.compiled else Eager(work)), left, reason)


def fastest(setup: Setup, state: State, left: int, max_length: int) -> Segment:
    """Open the fastest segment that is proved safe, for at most `left` more tokens."""
    if setup.patched.rounds_activations:
        return plain(setup, state, left, _ROUNDS_ACTIVATIONS)
    if reason := kv_cache.why_no_rollback(state.cache, state.is_padded):
        return plain(setup, state, left, reason)
    rules = Rules(state, setup.limits, setup.context.fused, max_length)
    room, limit = rules.room
    if room < 2 or left < 2:  # Single steps take the text past a limit, unless the limit lasts to the end.
        return plain(setup, state, left if room == -UNLIMITED else 1, limit if room < 2 else TOO_SHORT)

    tree = functools.partial(TreeVerifier, windows=rules.windows)
    ways = [Way("tree", tree, backend) for backend in setup.backends]
    ways += [] if setup.compiled else [Way("chain", ChainVerifier, Eager)]
    judge, refusals, is_packed = _Judge(setup, state, rules, left), list[str](), setup.kernels.packed
    for way in ways[:1] if is_packed else ways:
        try:
            if not (refusal := judge.why_not(way)):
                return _opened(way.open(state, judge.workload(way)), refusals, setup.pad)
        except Unavailable as error:
            refusal = str(error)
        refusals.append(refusal)

    if setup.compiled:
        return plain(setup, state, min(room, left), _KEEPS_COMPILING.format(refusals[-1]))
    if judge.blames_kernels():
        setup.verdicts[setup.key] = probe.WRONG_KERNELS  # The next call's prefill does without them too.
        setup.kernels.switch_off(probe.WRONG_KERNELS if setup.prefill_verdict else _WRONG_PREFILL)
        return fastest(setup, state, left, max_length)
    return plain(setup, state, min(room, left), _ONLY_REPLAYED.format(refusals[-1]) if is_packed else refusals[-1])


def _opened(verifier: Verifier, refusals: list[str], pad: int | None) -> Segment:
    tokens = verifier.backend.work.tokens
    if verifier.mode == "tree":
        return Segment(verifier, tokens, None, passed_over=next(iter(refusals), None))
    # A model that counts positions from the ids skips a pad token within a pass, but not one in the cache.
    return Segment(verifier, tokens, refusals[-1], last_token=pad)


class _Judge:
    """Says why a way cannot run one segment. It asks the back end, then the rules, and then the probe."""

    def __init__(self, setup: Setup, state: State, rules: Rules, left: int) -> None:
        self._setup, self._state, self._rules, self._left = setup, state, rules, left
        limits = *setup.limits.switches, *setup.limits.localities.values()
        self._key = CallKey(
            model=setup.key,
            cache_types=(type(state.cache), *map(type, kv_cache.decoder_cache(state.cache).layers)),
            arguments=frozenset(name for name, value in state.kwargs.items() if value is not None),
            past_limits=tuple(rules.length >= limit for limit in limits),
            is_batch=len(state.ids) > 1,
            is_padded=state.is_padded,
            keeps_hidden_states=setup.hidden is not None,
            threads=torch.get_num_threads(),
            inference_mode=torch.is_inference_mode_enabled(),
            default_dtype=torch.get_default_dtype(),
        )
        self._plans = functools.cache(functools.partial(_plans, setup, self._key))

    def workload(self, way: Way) -> Workload:
        setup, rules, slots = self._setup, self._rules, self._rules.slots(way.mode)
        return Workload(
            setup.model, setup.compiled, setup.kernels, setup.users_code, min(slots, self._left), slots,
            setup.widest, rules.length, rules.cache.keys_and_values, bool(rules.cache.recurrent),
            setup.hidden is not None, self._plans,
        )  # fmt: skip

    def why_not(self, way: Way) -> str | None:
        setup, work = self._setup, self.workload(way)
        backend = way.backend(work)
        if refusal := backend.why_not() or (self._rules.why_no_tree if way.mode == "tree" else None):
            return refusal
        # The user's code may count positions from the end of a pass, so it is tried on the widest draft.
        has_users_code = not setup.is_stable or setup.patched.foreign
        width = max(probe.WIDTH, min(setup.widest, work.slots - 2) if has_users_code else 0)
        key, verdicts = VerdictKey(self._key, way.mode, backend.name, width), setup.verdicts
        if key not in verdicts:
            if work.slots < probe.ROOM:
                return self._rules.room.reason
            # A compiled back end is tried without compiling, which would take minutes for a width that may go unused.
            forward = setup.lowered(self._state) if backend.uses_kernels else setup.model
            verdicts[key] = self._probe.why_not(way, dataclasses.replace(work, compiled=None), width, forward)
        verdict = verdicts[key]
        if verdict is None and setup.kernels.packed:  # The probe's passes may have fallen back to the model's Python.
            pool, own, _ = self._plans()
            return next(
                (cause for key, cause in pool.obstacles.items() if dataclasses.replace(key, layout=None) == own), None
            )
        return f"on the {backend.name} back end, {verdict}" if verdict and way.backend is not Eager else verdict

    def blames_kernels(self) -> bool:
        """Whether even single steps on our kernels differ from the user's model."""
        with contextlib.suppress(Unavailable):
            plain_steps = Way("plain", PlainVerifier, Eager)
            return not self._setup.kernels.why_none and self.why_not(plain_steps) == probe.WRONG_KERNELS
        return False

    @cached_property
    def _probe(self) -> probe.Probe:
        setup, state = self._setup, self._state
        is_large = logits.widest(setup.original, len(state.ids), probe.WIDTH) < probe.WIDTH
        return probe.Probe(state.two_rows() if is_large else state, setup.patched, setup.sample_tokens())


def _plans(setup: Setup, key: CallKey) -> Plans:
    """The fingerprint is taken here, and not at the call's start, because a prefill may change the model."""
    summary = Fingerprinter()
    pool = setup.runner.plans(Fingerprint(setup.findings.identity, summary.of_modules(setup.patched.modules)))
    return Plans(pool, PlanKey(key), summary.storages)
