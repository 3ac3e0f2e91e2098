"""The model's side of one call: the prefill, then segments of trees, chains or plain steps."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anpd.kernels.selection import Kernels
from anpd.model import compat, cuda_graph, formats, kv_cache, patch, probe, rules
from anpd.model.compat import Kwargs
from anpd.model.cuda_graph import Arena, GraphReplayer
from anpd.model.fingerprint import Fingerprinter
from anpd.model.hidden_states import HiddenStates
from anpd.model.kv_cache import KVCache
from anpd.model.limits import FAR, Limits
from anpd.model.ops import Ops
from anpd.model.patch import PatchedModel
from anpd.model.replay import PlanPool, Replayer
from anpd.model.runner import ModelRunner, Verdict
from anpd.model.verifiers import FIXED_WIDTHS, ChainVerifier, PlainVerifier, StandIn, State, TreeVerifier

TOO_SHORT = "the answer was too short to draft for"
_ROUNDS_ACTIVATIONS = (
    "the model quantises its activations, which would turn a wider pass's rounding into other tokens; "
    "quantise only the weights"
)
_KEEPS_COMPILING = "{}, and drafts without compiling could be slower than compiled steps; use the default cache"
_AHEAD = 128  # tokens that an arena has room for at least, if so many are to come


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
        self._graphs = cuda_graph.wanted(model.device) and not self.kernels.native
        self._no_graphs: str | None = None  # why, though they were asked for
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
        if self._graphs or self._original.device.type != "cpu":
            return [*filter(None, [verifier.slowed_by or self._why_eager(verifier)])]
        causes = [self.kernels.why_none, *self.kernels.left_out.values()]
        causes += [formats.why_unread(name) for name in sorted(self._ops.unread)]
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
        return Segment(PlainVerifier(self._state(ids), self._compiled), tokens, FAR, reason)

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

        windows, horizon, no_tree = rules.for_trees(state, cache, self._limits, length, self._ops.on_trees)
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
                verdicts[kind] = self._probe(state, cache, tree, no_tree, width)
        verdict = verdicts[kind]
        room = min(room, horizon - length) if verdict.no_tree is None else room
        if self._graphs or self._compiled:
            cause = verdict.no_tree or verdict.no_fixed or self._open_fixed(state, cache, tree, kind, room, left)
            if isinstance(cause, Segment):
                return cause
            if self._compiled:
                return self.open_plain(ids, min(room, left), _KEEPS_COMPILING.format(cause))
            self._no_graphs = cause
        if verdict.no_tree is None:
            verifier = tree(state, room=min(room, left + self._widest))
            if verifier.cache.can_describe:
                pool, key, weights = self._plans((kind, verifier.layout))
                verifier.replayer = Replayer(pool, key, weights, self._patched.users_code, self.kernels)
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

    def _why_eager(self, verifier: PlainVerifier) -> str | None:
        if verifier.fixed or verifier.backend == "compiled":
            return None
        if self._graphs:
            return f"no CUDA graphs, as {self._no_graphs or 'the call decodes plainly'}"
        cure = "set ANPD_CUDA_GRAPHS=1" if self._original.device.type == "cuda" else "only CUDA has graphs"
        return f"every pass runs the model's Python; {cure}"

    def _open_fixed(
        self, state: State, cache: KVCache, tree: Callable[..., TreeVerifier], kind: Hashable, room: int, left: int
    ) -> Segment | str:
        """A segment whose passes have fixed shapes, or why there can be none."""
        spare = max(self._widest, FIXED_WIDTHS[-1])
        if (tokens := min(left, room - self._widest)) < 1:
            return "the model's positions are nearly used up"
        # A graph is quickly made again for a larger arena. A compilation is not.
        capacity = cuda_graph.capacity_for(cache.entered + spare + (min(tokens, _AHEAD) if self._graphs else tokens))
        tokens, like = min(tokens, capacity - cache.entered - spare), cache.keys_and_values
        if self._graphs:
            pool, key, weights = self._plans((kind, capacity, tuple(part.shape[:2] for part in like)))
        try:
            arena = (pool.borrow(key) if self._graphs else None) or Arena(like, capacity, stacked=self._graphs)
        except torch.OutOfMemoryError:
            return "there is no memory for a second copy of the KV cache"
        verifier = tree(state, room=tokens, arena=arena, compiled=None if self._graphs else self._compiled)
        if self._graphs:
            verifier.replayer = GraphReplayer(pool, key, weights, self._patched.users_code, arena, verifier.layout)
        else:
            for buffer in arena.buffers:
                torch._dynamo.mark_static_address(buffer)
        return Segment(verifier, tokens, tokens + self._widest, None)

    def _plans(self, kind: Hashable) -> tuple[PlanPool, Hashable, dict[int, Any]]:
        """The pool, the key in it and the weights. The fingerprint is taken now, as a prefill may change a model."""
        summary = Fingerprinter()
        pool = self.runner.plans(summary.of_model(self._original, self._ops.code_of))
        torchs = torch.get_num_threads(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
        modes = probe.precision(self._original), compat.attention_function(self._original), self._hidden is None
        return pool, (kind, torchs, modes), summary.storages

    def _kind_of_call(self, state: State, length: int) -> Any:
        """Everything that a verdict may depend on."""
        model = self._original
        bounds = (*self._limits.switches, *self._limits.localities.values())
        return (
            self._patched.structure,
            (model.dtype, model.device, compat.attention_name(model), self.kernels.key),
            (type(self.cache), *(type(layer) for layer in kv_cache.decoder_cache(self.cache).layers)),
            frozenset(name for name, value in self._kwargs.items() if value is not None),
            tuple(length >= bound for bound in bounds),
            (len(state.ids) > 1, self._suspect_rng, self._hidden is None, self._compiled is None, self._graphs),
        )

    def _probe(
        self, state: State, cache: KVCache, tree: Callable[..., TreeVerifier], no_tree: str | None, room: int
    ) -> Verdict:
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
            no_tree = no_tree or check.why_no_tree(functools.partial(tree, room=room))
            if no_tree or not (self._graphs or self._compiled):
                return Verdict(no_tree, no_tree and check.why_no_chain())
            if cache.recurrent:
                return Verdict(None, None, "a recurrent layer's passes have no fixed shapes")
            if self._hidden and not self._graphs:
                return Verdict(None, None, "a compiled pass does not show its hidden states")
            arena = functools.partial(Arena, cache.keys_and_values, cache.entered + 2 * room, stacked=False)
            return Verdict(None, None, check.why_no_tree(lambda own: tree(own, room=room, arena=arena())))
        finally:
            quiet.close()


def _random_state(device: torch.device) -> Tensor:
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state()
    return torch.cat((torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)))
