"""Verify one chain for each row, with the model's own masks and positions. All rows keep the same number of tokens."""

from collections.abc import Sequence

from anpd.draft import DraftTree
from anpd.model import compat
from anpd.model.replay.backend import Backend, Report
from anpd.model.verify.verifier import NodePaths, Output, RollbackVerifier, State, extended


class ChainVerifier(RollbackVerifier):
    mode = "chain"

    def __init__(self, state: State, backend: Backend) -> None:
        super().__init__(state, backend)
        self._past = state.ids[:, :-1]
        self._cache.open(len(state.ids), backend.work.tokens, backend.work.kernels)

    def run(self, trees: Sequence[DraftTree], width: int) -> Output:
        self._fed = extended(self._past, trees, width)
        self._kwargs_after = [self.kwargs]  # Entry n holds the arguments to go on with if n tokens are kept.
        for _ in range(width):
            self._kwargs_after.append(compat.one_token_on(self._state.model, self._kwargs_after[-1]))
        self._cache.prepare(width)
        inputs = self._state.inputs(self._fed, self._kwargs_after[-2], width)
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = width
        logits = self.backend.forward(**inputs, return_dict=True).logits[:, -width:]
        return Output.of_rows(logits, [*map(len, trees)], Report(self.backend.name))

    def keep(self, paths: NodePaths) -> None:
        kept = min(map(len, paths))  # The paths differ only if Ctrl-C came while they were being filled in.
        self._cache.keep([range(kept)] * len(paths))
        self._past, self.kwargs = self._fed[:, : self._past.shape[1] + kept], self._kwargs_after[kept]

    def close(self, tokens: int | None) -> None:
        self._cache.close(None if tokens is None else min(self._cache.lengths))
