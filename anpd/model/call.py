"""The model's side of one call: the prefill, then segments of trees, chains or plain steps."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anpd.kernels.selection import Kernels
from anpd.model import compat, kv_cache, patch, probe, rules
from anpd.model.compat import Kwargs
from anpd.model.fingerprint import Fingerprinter
from anpd.model.hidden_states import HiddenStates
from anpd.model.limits import FAR, Limits
from anpd.model.ops import Ops
from anpd.model.patch import PatchedModel
from anpd.model.replay import Replayer
from anpd.model.runner import ModelRunner, Verdict
from anpd.model.verifiers import ChainVerifier, PlainVerifier, StandIn, State, TreeVerifier

TOO_SHORT = "the answer was too short to draft for"
_ROUNDS_ACTIVATIONS = (
    "the model quantises its activations, which would turn a wider pass's rounding into other tokens; "
    "quantise only the weights"
)


@dataclass(frozen=True)
class Segment:
    """A run of tokens over which nothing changes in how the model may be fed."""

    verifier: PlainVerifier
    tokens: int  # how many each row may feed before the next segment
    slots: int  # how many a pass may occupy, counting from the segment's start
    reason: str | None  # why it is not a tree
    last_token: int | None = None  # A draft may hold it, but nothing after it.


class ModelCall:
    def __init__(self, model: Any, config: Any, kwargs: Kwargs, widest: int, hidden_states: bool = False) -> None:
        """With `hidden_states`, passes keep their last ones, which a compiled pass cannot."""
        self._original, self._config, self._kwargs, self._widest = model, config, kwargs, widest
        self.runner, self._limits = ModelRunner.of(model), Limits.of(model.config)
        self.kernels = Kernels(model.device, model.dtype)
        self._compiled = compat.compiled_call(model, config, kwargs)
        if self._compiled is None and model.device.type != "cpu" and patch.is_compiled(model):
            self._compiled = model  # On a CPU our kernels do better than the user's compiled pass.
        self._ops = Ops(model, self.kernels)
        self._hidden = HiddenStates(model, self._ops, widest) if hidden_states else None
        self._compiled = None if hidden_states else self._compiled
        self._patched = PatchedModel(model, self._hidden or self._ops)
        self.model = model if self._patched.rounds_activations else self._patched.model
        self._vocabulary = 0
        self._stand_ins: dict[Hashable, tuple[PatchedModel, Ops]] = {}
        self._own_verdicts: dict[Hashable, Verdict] = {}
        self._pad = getattr(model.config.get_text_config(decoder=True), "pad_token_id", None)

    @property
    def cache(self) -> Any:
        return compat.cache_in(self._kwargs)

    @property
    def has_hooks(self) -> bool:
        return self._patched.hook() is not None

    @property
    def reads_all_weights(self) -> bool:
        """Whether the products run on our kernels, and every token needs them all. A wider pass needs more experts."""
        return self._ops.on_kernels > self._ops.in_torch and not self._ops.has_experts

    def may_draft(self, token: int) -> bool:
        return 0 <= token < self._vocabulary and token not in self._limits.placeholders

    def hidden_states(self, width: int) -> Tensor | None:
        """[rows, width, hidden]: what the output layer read in the last pass."""
        return self._hidden.last(width) if self._hidden else None

    def stand_in(self, name: Hashable, weights_of: Callable[..., Any], storages: dict[int, Any]) -> StandIn:
        """The model with other weights, as `formats.weights_of` would find them. The user's hooks do not see it."""
        if name not in self._stand_ins:
            ops = Ops(self._original, self.kernels, functools.partial(weights_of, kernels=self.kernels))
            self._stand_ins[name] = PatchedModel(self._original, ops, muted=True), ops
        return StandIn(self._stand_ins[name][0].model, name, storages)

    def slowed_by(self, segment: Segment) -> list[str]:
        """What kept this segment's passes from full speed."""
        verifier = segment.verifier
        if self._original.device.type != "cpu":
            return (
                [] if verifier.backend == "compiled" else ['passes are compiled only with a tree and a "static" cache']
            )
        causes = [self.kernels.why_none, *self.kernels.left_out.values()]
        causes += [f"no kernel of ours reads weights of type {name}" for name in sorted(self._ops.unread)]
        if self.kernels.native and verifier.mode != "tree":
            causes.append(f"passes are not replayed in {verifier.mode} mode")
        return [*filter(None, (*causes, verifier.slowed_by))]

    def prefill(self, ids: Tensor, wanted: int) -> Tensor:
        """The logits of up to `wanted` last positions."""
        if self._hidden:
            self._hidden.open()
        kwargs = dict(self._kwargs)
        if kwargs.get("logits_to_keep") == 1 and self._config.prefill_chunk_size is None:
            kwargs["logits_to_keep"] = 1 if self._patched.rounds_activations or self.has_hooks else wanted
        before, self._ops.prefilling = _random_state(self._original.device), True
        outputs = compat.prefill(self._original if self._compiled else self.model, ids, self._config, kwargs)
        self._suspect_rng = not torch.equal(before, _random_state(self._original.device))
        self._ops.prefilling, self._patched.prefilled = False, True
        self._patched.sync()
        if "logits_to_keep" in kwargs:
            kwargs["logits_to_keep"] = self._kwargs["logits_to_keep"]
        self._kwargs = compat.one_token_on(self._original, kwargs, outputs)
        self._vocabulary = min(outputs.logits.shape[-1], compat.embedded_ids(self._original))
        return outputs.logits[:, -wanted:]

    def open_plain(self, ids: Tensor, tokens: int, reason: str) -> Segment:
        return Segment(PlainVerifier(self._state(ids)), tokens, FAR, reason)

    def open(self, ids: Tensor, left: int) -> Segment:
        """Begin the best segment that is safe after `ids`, for at most `left` more tokens."""
        state, self._patched.observing = self._state(ids), False
        mask = self._kwargs.get(state.key("attention_mask"))
        padded = isinstance(mask, Tensor) and not mask.all()
        reason = _ROUNDS_ACTIVATIONS if self._patched.rounds_activations else None
        if reason := reason or kv_cache.why_no_rollback(self.cache, padded):
            return self.open_plain(ids, left, reason)
        cache = kv_cache.KVCache(self.cache)
        length = int(self.cache.get_seq_length()) if cache.attention else ids.shape[1] - 1
        room, reason = rules.room(state, cache, self._limits, length, self._config.max_length)
        if room < 2 or left < 2:  # Beyond a limit that is never passed, it is plain to the end.
            return self.open_plain(ids, left if room < -rules.MARGIN else 1, reason if room < 2 else TOO_SHORT)

        on_trees = set() if self._compiled else self._ops.on_trees  # A compiled pass is the user's own model.
        windows, horizon, no_tree = rules.for_trees(state, cache, self._limits, length, on_trees)
        tree = functools.partial(TreeVerifier, windows=windows)
        # The user's code may count positions from the end of a pass, so it is tried at the widest.
        has_users_code = self._patched.steered or self._patched.foreign
        width = max(
            probe.ROOM, min(self._widest + 1, room, room if no_tree else horizon - length) * bool(has_users_code)
        )
        kind = self._kind_of_call(state, length), no_tree, padded, width
        # What the user's code does can change from call to call, so a verdict on it is not kept.
        verdicts = self._own_verdicts if self._patched.steered else self.runner.verdicts
        if kind not in verdicts:
            if room < probe.ROOM:
                return self.open_plain(ids, min(room, left), reason)
            with patch.attributes_restored(self._original):
                verdicts[kind] = self._probe(state, tree, no_tree, width)
        verdict = verdicts[kind]
        if verdict.no_tree is None:
            room = min(room, horizon - length)
            compiled = self._compiled if room >= left + self._widest else None
            replayer = functools.partial(self._replayer, kind) if "cache" in self.kernels and compiled is None else None
            verifier = tree(state, room=min(room, left + self._widest), compiled=compiled, replayer=replayer)
            return Segment(verifier, min(room, left), room, None)
        if verdict.no_chain is None:
            # Models that count positions from the ids skip a pad token within a pass, and not one in the cache.
            return Segment(ChainVerifier(state, min(room, left)), min(room, left), room, verdict.no_tree, self._pad)
        return self.open_plain(ids, left, verdict.no_chain)

    def end(self, segment: Segment, tokens: int | None) -> None:
        segment.verifier.close(tokens)
        self._kwargs = segment.verifier.kwargs

    def close(self) -> None:
        if self._hidden:
            self._hidden.close()
        self._patched.sync()
        for patched, ops in ((self._patched, self._ops), *self._stand_ins.values()):
            patched.close()
            ops.close()

    def _state(self, ids: Tensor) -> State:
        return State(self.model, ids, self._kwargs, self.kernels)

    def _replayer(self, kind: Hashable, layout: Hashable) -> Replayer:
        """The fingerprint is taken now, as the prefill may have changed the model."""
        summary = Fingerprinter()
        pool = self.runner.plans(summary.of_model(self._original, self._ops.code_of))
        torchs = torch.get_num_threads(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
        kind = kind, layout, torchs, compat.attention_function(self._original), self._hidden is None
        return Replayer(pool, kind, summary.storages, self._patched.users_code, self.kernels)

    def _kind_of_call(self, state: State, length: int) -> Hashable:
        """Everything that a verdict may depend on."""
        model = self._original
        bounds = (*self._limits.switches, *self._limits.localities.values())
        return (
            self._patched.structure,
            (model.dtype, model.device, compat.attention_name(model), self.kernels.key),
            (type(self.cache), *(type(layer) for layer in kv_cache.decoder_cache(self.cache).layers)),
            frozenset(name for name, value in self._kwargs.items() if value is not None),
            tuple(length >= bound for bound in bounds),
            (len(state.ids) > 1, self._suspect_rng, self._compiled is None),
        )

    def _probe(self, state: State, tree: Callable[..., TreeVerifier], no_tree: str | None, room: int) -> Verdict:
        # Hooks that only watch are spared the probe. Those that steer the model are part of what is proved.
        quiet = PatchedModel(self._original, self._ops, muted=not self._patched.steered)
        quiet.prefilled, quiet.observing = True, False
        try:
            check = probe.Probe(
                dataclasses.replace(state, model=quiet.model),
                lambda token: self.may_draft(token) and token != self._pad,
                self._vocabulary,
                self._suspect_rng,
                room,
            )
            fixed = quiet.model if self._compiled else None
            no_tree = no_tree or check.why_no_tree(functools.partial(tree, room=room, compiled=fixed))
            return Verdict(no_tree, no_tree and check.why_no_chain())
        finally:
            quiet.close()


def _random_state(device: torch.device) -> Tensor:
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    return torch.cat((torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)))
