"""The model's side of one `generate` call: the prefill, and then segments of trees, chains or plain steps."""

import functools
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from anpd import jit
from anpd.kernels import launch
from anpd.kernels.selection import Kernels
from anpd.model import compat, packed
from anpd.model.cache import kv_cache
from anpd.model.cache.checkpoint import Checkpoint
from anpd.model.compat import Kwargs
from anpd.model.patch import formats
from anpd.model.patch.patched import PatchedModel
from anpd.model.patch.site import Context, WeightsOf
from anpd.model.prefill.equal_rows import EqualRows
from anpd.model.prefill.reader import Chunks
from anpd.model.replay import lowering
from anpd.model.replay.backend import Forward, Report, StandIn
from anpd.model.replay.eager import Eager
from anpd.model.users_code import Findings
from anpd.model.verify import choice, probe
from anpd.model.verify.choice import Segment
from anpd.model.verify.reuse import Reuse, can_resume
from anpd.model.verify.setup import Setup
from anpd.model.verify.verifier import Output, State

_PROBED_AGAIN = "every call spends a few passes on a probe, because the user's code may have changed"


class ModelCall:
    def __init__(
        self, model: Any, findings: Findings, config: Any, kwargs: Kwargs, widest: int, hidden_states: bool = False
    ) -> None:
        """A pass has at most `widest` nodes a row. With `hidden_states`, it keeps what the output layer read."""
        self._config, self._kwargs = config, kwargs
        self._checkpoint: Checkpoint | None = None  # This is the user's own cache, as it last was between segments.
        self.reuse = Reuse()
        self._set_up(Setup(model, findings, compat.compiled_call(model, config, kwargs), widest, hidden_states))

    @property
    def cache(self) -> Any:
        return compat.cache_in(self._kwargs)

    @property
    def has_hooks(self) -> bool:
        return self._setup.patched.hook() is not None

    @property
    def reads_all_weights(self) -> bool:
        """Whether our kernels do most products, and a pass reads the same weights at any width, unlike with experts."""
        context = self._setup.context
        return "linear" in self.kernels and context.on_kernels > context.in_torch and not context.has_experts

    def keeps_state_in_the_model(self, mode: str) -> bool:
        """Whether a pass may leave something in the model's modules that another call's pass would disturb.

        In tree or chain mode, the probe has shown that rolling the cache back undoes a pass.
        """
        if self._setup.limits.dynamic_rope_from is not None or mode != "plain":
            return self._setup.limits.dynamic_rope_from is not None
        self._setup.patched.sync()
        held = (x for module in self._setup.patched.python_modules() for x in vars(module).values())
        is_held = any(isinstance(x, Tensor) and x.dim() > 1 and x.is_floating_point() for x in held)
        return is_held or not getattr(kv_cache.decoder_cache(self.cache), "layers", None)

    def hidden_states(self, output: Output) -> Tensor | None:
        """What the output layer read in the last pass, [rows, width, hidden], if the call keeps that."""
        hidden = self._setup.hidden
        return hidden.last(len(output.logits) // len(output.spans)) if hidden else None

    def stand_in(self, name: Hashable, weights_of: WeightsOf, storages: dict[int, Any]) -> StandIn:
        """The model with the weights that `weights_of` puts in. The user's hooks do not fire on it."""
        if name not in self._stand_ins:
            model = self._setup.original
            context = Context(model, Kernels(model.device, model.dtype), weights_of)
            self._stand_ins[name] = PatchedModel(model, context, muted=True)
        return StandIn(self._stand_ins[name].model, name, storages)

    def slowed_by(self, segment: Segment | None, report: Report) -> list[str]:
        """What kept a segment, or with None the prefill, from full speed. `report` is that of its last pass."""
        setup, causes = self._setup, list[str | None]()
        if setup.backends[0].uses_kernels or jit.DISABLED:
            causes += self.kernels.slowed_by()
            causes += map(formats.why_unread, sorted(setup.context.unread))
        causes.append(packed.why_expanded(setup.original))
        if segment and segment.verifier.mode != "tree" and report.backend == Eager.name:
            causes.append(f"passes are not replayed in {segment.verifier.mode} mode")
        causes += [segment.passed_over if segment else None, report.slowed_by, setup.prefill_verdict]
        causes.append(_PROBED_AGAIN if setup.own_verdicts else None)
        return list(dict.fromkeys(filter(None, causes)))

    def prefill(self, ids: Tensor, wanted: int, reuse: Reuse) -> Chunks[Output]:
        """Return the logits of up to `wanted` last positions."""
        setup, state = self._setup, self._state(ids)
        context, model, self.reuse = setup.context, setup.original, reuse
        self._check_kernels(state)
        self._take_checkpoint()
        whole, equal = self._kwargs, self._equal_rows(state)
        if equal:
            ids, self._kwargs, reuse.rows = equal.ids, equal.kwargs, equal.rows
            state = self._state(ids)
        in_parts = self.reuse.open(setup, state, self._config)
        if setup.hidden:
            setup.hidden.open()
        context.prefilling, context.enabled = True, setup.prefill_verdict is None
        lowers, kwargs = context.enabled and setup.lowers(state), self._kwargs

        def lowered(forward: Forward, positions: int) -> Forward:
            is_lowered = lowers and not context.leaves_to_torch(positions)
            return lowering.Lowered(forward, self.kernels, at_once=False) if is_lowered else forward

        if in_parts:
            outputs, logits = yield from self.reuse.read(functools.partial(lowered, self.model), wanted)
        else:
            positions = (ids if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]).shape[1]
            outputs, kwargs = self._prefill_whole(lowered(compat.prefill, positions), ids, wanted)
            logits = outputs.logits[:, -wanted:]
        context.prefilling, context.enabled, setup.patched.prefilled = False, True, True
        setup.patched.sync()
        self._kwargs = compat.one_token_on(model, whole if equal else kwargs, outputs)
        if equal:
            equal.spread(self.cache, bool(self._config.return_dict_in_generate))
            logits = logits[equal.rows]
        self._take_checkpoint()
        setup.vocabulary = min(logits.shape[-1], setup.vocabulary)
        return Output.of_rows(logits, [logits.shape[1]] * len(logits), Report(Eager.name))

    def keep_answer(self, ids: Tensor, tokens: list[int], is_replayed: bool) -> None:
        """Add each row's new `tokens` to the prompt cache, unless a prefill would give them other bits."""
        state = self._state(ids)
        if is_replayed or not self._setup.lowers(state):
            self.reuse.keep_answer(state, tokens)

    def open(self, ids: Tensor, left: int) -> Segment:
        """Begin the fastest segment that is proved safe after `ids`, for at most `left` more tokens."""
        self._setup.patched.observing = False
        return choice.fastest(self._setup, self._state(ids), left, self._config.max_length)

    def open_single_step(self, ids: Tensor) -> Segment:
        return choice.plain(self._setup, self._state(ids), 1, choice.TOO_SHORT)

    def open_unpatched(self, ids: Tensor, left: int, reason: str) -> Segment:
        self._setup.patched.sync()  # The user's model goes on from any state that passes left in our copy.
        return choice.unpatched(self._setup, self._state(ids), left, reason)

    def end(self, segment: Segment, tokens: int | None) -> None:
        """Close a segment that added `tokens`. Give None if nobody will use the cache again."""
        if segment.verifier.is_intact:  # Otherwise an exception is on its way, and `roll_back` follows.
            segment.verifier.close(tokens)
            self._kwargs = segment.verifier.kwargs
            self._take_checkpoint()
        segment.verifier.backend.close()

    def renew(self, ids: Tensor, findings: Findings) -> None:
        """Between segments, start afresh from the user's model, which has changed."""
        old = self._setup
        self.close()
        self._set_up(Setup(old.original, findings, old.compiled, old.widest, old.hidden is not None))
        self._setup.vocabulary, self._setup.patched.prefilled = old.vocabulary, True
        if self._setup.hidden:
            self._setup.hidden.open()
        self._check_kernels(self._state(ids))

    def roll_back(self) -> None:
        """After an exception, leave the user's cache as it was when a prefill or a segment last ended in order."""
        if self._checkpoint:
            self._checkpoint.restore()

    def close(self) -> None:
        """This may be called again if it was interrupted."""
        if self._setup.hidden:
            self._setup.hidden.close()
        self._setup.patched.sync()
        for patched in (self._setup.patched, *self._stand_ins.values()):
            patched.close()
        launch.release_scratch()

    def _equal_rows(self, state: State) -> EqualRows | None:
        """Equal prompts are read once if no code would notice, and if the cache holds all that the prefill leaves."""
        setup = self._setup
        if setup.hidden or self._config.prefill_chunk_size or not (equal := EqualRows.of(state.ids, state.kwargs)):
            return None
        if not self.model.config.is_encoder_decoder:
            return equal if can_resume(setup, state, self._config) else None
        is_plain = setup.is_stable and not (self.has_hooks or setup.patched.rounds_activations or self.model.training)
        return equal if is_plain and not setup.prefill_verdict else None

    def _prefill_whole(self, prefill: Forward, ids: Tensor, wanted: int) -> tuple[Any, Kwargs]:
        """The outputs of transformers' own prefill, and the arguments as it leaves them."""
        setup, kwargs = self._setup, dict(self._kwargs)
        if kwargs.get("logits_to_keep") == 1 and self._config.prefill_chunk_size is None:
            kwargs["logits_to_keep"] = 1 if setup.patched.rounds_activations or self.has_hooks else wanted
        self.reuse.progress(0, ids.shape[1])
        outputs = prefill(setup.original if setup.compiled else self.model, ids, self._config, kwargs)
        self.reuse.progress(ids.shape[1], ids.shape[1])
        if "logits_to_keep" in kwargs:
            kwargs["logits_to_keep"] = self._kwargs["logits_to_keep"]
        return outputs, kwargs

    def _set_up(self, setup: Setup) -> None:
        self._setup, self._stand_ins = setup, dict[Hashable, PatchedModel]()
        self.model, self.runner, self.kernels = setup.model, setup.runner, setup.kernels
        self.may_draft = setup.may_draft

    def _take_checkpoint(self) -> None:
        if self.cache is not None and compat.is_users(self.cache):
            self._checkpoint = Checkpoint(self.cache)

    def _state(self, ids: Tensor) -> State:
        return State(self.model, ids, self._kwargs)

    def _check_kernels(self, state: State) -> None:
        """The prefill decides the first token and cannot be undone, so our kernels are checked before it."""
        setup = self._setup
        if self.kernels.why_none or self.model is setup.original:
            return
        if not setup.is_stable:  # The user's code may remember its first input, which must be the prompt.
            setup.prefill_verdict = probe.UNPROVED
            return
        if (key := setup.key) not in (verdicts := setup.runner.verdicts):
            forward = setup.lowered(state)
            verdicts[key] = probe.why_no_kernels(state, setup.patched, forward, setup.sample_tokens())
            if verdicts[key] is None and isinstance(forward, lowering.Lowered) and not forward.mattered:
                setup.runner.needs_no_lowering.add(key)
        setup.prefill_verdict = verdicts[key]
        if setup.prefill_verdict and setup.prefill_verdict != probe.UNPROVED:
            self.kernels.switch_off(setup.prefill_verdict)
