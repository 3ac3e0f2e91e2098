"""Plain decoding as a verifier: one token a pass on the user's own cache, just as `generate` does it."""

from collections.abc import Sequence

from anpd.draft import DraftTree
from anpd.model import compat
from anpd.model.replay.backend import Backend, Report
from anpd.model.verify.verifier import NodePaths, Output, State, Verifier, extended


class PlainVerifier(Verifier):
    mode = "plain"

    def __init__(self, state: State, backend: Backend) -> None:
        self._state, self.backend = state, backend
        self._past, self.kwargs = state.ids[:, :-1], state.kwargs
        self._is_running = False

    @property
    def is_intact(self) -> bool:
        return not self._is_running

    def run(self, trees: Sequence[DraftTree], width: int) -> Output:
        self._past, self._is_running = extended(self._past, trees, 1), True
        outputs = self.backend.forward(**self._state.inputs(self._past, self.kwargs, 1), return_dict=True)
        self.kwargs = compat.one_token_on(self._state.model, self.kwargs, outputs)
        self._is_running = False
        return Output.of_rows(outputs.logits[:, -1:], [1] * len(trees), Report(self.backend.name))

    def keep(self, paths: NodePaths) -> None:
        """The root is always kept, and the model has already put it in the cache."""

    def close(self, tokens: int | None) -> None:
        """The cache and `kwargs` are always up to date."""
