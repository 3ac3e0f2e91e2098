"""Run a call's logits processors, stopping criteria and streamer, and notice if they change the model."""

from collections.abc import Callable
from typing import Any

from anpd.model.ranks import Ranks
from anpd.model.users_code import Findings, are_from_libraries
from anpd.model.watch import Watch

_GRAMMARS = {"llguidance", "outlines", "outlines_core", "xgrammar"}


class Callbacks:
    """A library's callbacks never change the model, so a call with no others is not watched."""

    def __init__(self, model: Any, findings: Findings, ranks: Ranks, callbacks: list[Any]) -> None:
        is_watched = any(ranks.gather(not are_from_libraries(callbacks, _GRAMMARS)))
        self._watch, self._ranks = Watch(model, findings.functions, callbacks) if is_watched else None, ranks

    def after_a_pass(self) -> None:
        if self._watch:
            self._watch.begin()

    def run(self, callback: Callable[..., Any], *args: Any) -> Any:
        return self._watch.run(callback, *args) if self._watch else callback(*args)

    def changed_the_model(self) -> bool:
        """Whether the model now differs, on any rank, from the one that made the last pass."""
        return self._watch is not None and any(self._ranks.gather(self._watch.saw_a_change()))

    def follow(self, findings: Findings) -> None:
        """Watch the model as it is after a change, with the hooks and patches that it has now."""
        if self._watch:
            self._watch.functions = findings.functions
            self._watch.begin()

    def stop_watching(self) -> None:
        self._watch = None
