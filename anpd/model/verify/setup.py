"""What one call works with from start to end: the patched model, its kernels and back ends, and the verdicts on it."""

from collections.abc import Hashable
from typing import Any

from anpd.kernels.selection import Kernels
from anpd.model import compat, modes
from anpd.model.packed import is_packed
from anpd.model.patch import formats
from anpd.model.patch.hidden_states import HiddenStates
from anpd.model.patch.patched import PatchedModel, is_compiled
from anpd.model.patch.site import Context
from anpd.model.replay import cuda_graph, lowering
from anpd.model.replay.backend import Backend, Forward
from anpd.model.replay.cpu import Replay
from anpd.model.replay.eager import Compiled, Eager
from anpd.model.runner import ModelRunner
from anpd.model.users_code import Findings
from anpd.model.verify import probe, rules
from anpd.model.verify.keys import ModelKey
from anpd.model.verify.limits import Limits
from anpd.model.verify.verifier import State


class Setup:
    def __init__(
        self, model: Any, findings: Findings, compiled: Forward | None, widest: int, hidden_states: bool
    ) -> None:
        self.original, self.findings, self.widest = model, findings, widest
        self.runner, self.limits = ModelRunner.of(model), Limits.of(model.config)
        self.kernels, on_cpu = Kernels(model.device, model.dtype, is_packed(model)), model.device.type == "cpu"
        if missing := modes.why_missing(modes.FOR_KERNELS):
            self.kernels.switch_off(missing)
        # On a CPU, our kernels are faster than a model that the user compiled.
        self.compiled = compiled or (model if not on_cpu and is_compiled(model) else None)
        graphs = cuda_graph.wanted(model.device) or not on_cpu
        # These are tried in order. Drafts in eager passes could be slower than the compiled steps that they replace.
        self.backends: list[type[Backend]] = [cuda_graph.CudaGraph if graphs else Replay, Eager]
        if self.compiled:
            self.backends = [cuda_graph.CudaGraph, Compiled] if cuda_graph.wanted(model.device) else [Compiled]
        self.context = Context(model, self.kernels)
        self.hidden = HiddenStates(model, widest) if hidden_states else None
        self.patched = PatchedModel(model, self.context, wrap=self.hidden.wrap if self.hidden else None)
        self.model = model if self.patched.rounds_activations else self.patched.model
        self.vocabulary = compat.embedded_ids(model)  # After the prefill, this is at most the number of logits.
        self.pad = getattr(model.config.get_text_config(decoder=True), "pad_token_id", None)
        self.prefill_verdict: str | None = None  # This says why the check before the prefill kept it off our kernels.
        layouts = tuple(formats.layout_of(module._parameters.get("weight")) for module in self.patched.python_modules())
        self._settings = self.context.fingerprinter.of_settings(self.patched.modules, model.config), hash(layouts)
        self.own_verdicts: dict[Hashable, str | None] = {}

    @property
    def is_stable(self) -> bool:
        """Whether a pass does the same in every call with an equal `key`, so that a verdict on it may be kept."""
        return self.findings.is_stable and not self.patched.steered

    def users_code(self) -> str | None:
        """The name of some code that a pass would run now, and that a replay would leave out."""
        return self.patched.users_code() or self.findings.users

    @property
    def verdicts(self) -> dict[Hashable, str | None]:
        """The verdicts that hold for this call. One on code that might change is not kept for the next call."""
        return self.runner.verdicts if self.is_stable else self.own_verdicts

    @property
    def key(self) -> ModelKey:
        model = self.original
        return ModelKey(
            code=self.findings.identity,
            settings=self._settings,
            dtype=model.dtype,
            precision=probe.precision(model),
            device=model.device,
            kernels=self.kernels.key,
            has_users_code=bool(self.users_code()),
        )

    def may_draft(self, token: int) -> bool:
        return 0 <= token < self.vocabulary and token not in self.limits.placeholders

    def sample_tokens(self) -> list[list[int]]:
        # Before the prefill the vocabulary may be unknown, so only its first tokens are drawn from.
        vocabulary = min(self.vocabulary, compat.vocabulary_of(self.original) or 256)
        return probe.sample_tokens(vocabulary, lambda token: self.may_draft(token) and token != self.pad)

    def lowers(self, state: State) -> bool:
        """Whether the prefill and single steps must be lowered, so that they round as the replayed passes will."""
        if not self.backends[0].uses_kernels or self.kernels.why_none or self.model is self.original:
            return False
        if self.key in self.runner.needs_no_lowering:  # Lowering costs some 30 microseconds for every torch call.
            return False
        return not self.users_code() and rules.may_take_trees(state, self.limits, self.context.fused)

    def lowered(self, state: State) -> Forward:
        return lowering.Lowered(self.model, self.kernels) if self.lowers(state) else self.model
