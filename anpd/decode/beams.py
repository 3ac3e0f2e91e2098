"""Beam search: transformers' own search, over our passes and with no drafts."""

import functools
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor
from transformers import DynamicCache

from anpd.decode import fallback
from anpd.decode.callbacks import Callbacks
from anpd.decode.request import Request
from anpd.decode.stats import Stats, length_of, plain_stats
from anpd.draft import DraftTree
from anpd.kernels.selection import Kernels
from anpd.model import compat, modes
from anpd.model.cache.kv_cache import decoder_cache
from anpd.model.prefill.reader import read_all
from anpd.model.ranks import Ranks
from anpd.model.replay.backend import Report
from anpd.model.users_code import Findings, inspect_model
from anpd.model.verify import probe
from anpd.model.verify.call import ModelCall
from anpd.model.verify.choice import Segment
from anpd.model.verify.reuse import Reuse

NO_DRAFTS = "beam search takes no drafts; pass num_beams=1 for those"
_CHANGED = "a logits processor or stopping criterion changed the model"


def search(request: Request, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What `stock`, which is `GenerationMixin._beam_search`, returns."""
    model, cache = request.model, compat.cache_in(kwargs)
    findings, skipped = inspect_model(model, cache), length_of(args[0] if args else None)
    if cause := _why_not(request, findings, args, kwargs):
        stats = plain_stats(result := stock(model, *args, **kwargs), skipped, NO_DRAFTS)
        request.note_plain(stats, f"the search runs on the model's own passes, as {cause}")
        return result
    with modes.restored():
        searcher = _Searcher(request, findings, kwargs)
        try:
            result = stock(searcher, *args, **kwargs | searcher.callbacks)
        finally:
            searcher.close()
    request.stats = searcher.stats(plain_stats(result, skipped, NO_DRAFTS).tokens)
    return result


def _why_not(request: Request, findings: Findings, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    model, cache, ranks = request.model, compat.cache_in(kwargs), Ranks(request.model)
    if cause := fallback.why_plain(model, args, kwargs) or Kernels(model.device, model.dtype).why_none:
        return cause
    if ranks.are_several:
        return "the model is spread over several processes"
    if findings.users:
        return f"they go through {findings.users}"
    if type(decoder_cache(cache)) is not DynamicCache or compat.is_users(cache) or hasattr(model, "_reorder_cache"):
        return "the call or the model has a cache of its own"
    return None


class _Searcher:
    """Stands for the model in transformers' search, and takes over the methods that run it and reorder its cache."""

    def __init__(self, request: Request, findings: Findings, kwargs: dict[str, Any]) -> None:
        self._request, self._config = request, kwargs["generation_config"]
        names = "logits_processor", "stopping_criteria"
        self._watched = Callbacks(request.model, findings, Ranks(request.model), [kwargs[name] for name in names])
        self.callbacks = {name: functools.partial(self._watched.run, kwargs[name]) for name in names}
        inputs = {name: x for name, x in kwargs.items() if name not in (*names, "generation_config", "synced_gpus")}
        self._call = ModelCall(request.model, findings, self._config, inputs, 1)
        self._segment: Segment | None = None
        self._fed, self._takes_trees, self._has_changed = 0, True, False  # `_fed` counts the open segment's tokens.
        self._backends, self._slowed_by = Counter[str](), list[str]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request.model, name)

    def _prefill(self, input_ids: Tensor, *_: Any, **__: Any) -> Any:
        output = read_all(self._call.prefill(input_ids, 1, Reuse(self._request.prompt_cache)))
        self._request.note_a_token()
        self._watched.after_a_pass()
        # For each beam, this holds the row that computed its prompt, and then the row that computed each later token.
        self._origins = np.arange(len(input_ids))[:, None]
        return SimpleNamespace(logits=output.logits[:, None])

    def _update_model_kwargs_for_generation(self, outputs: Any, kwargs: dict[str, Any], **_: Any) -> dict[str, Any]:
        return compat.with_cache(kwargs, self._call.cache)

    def prepare_inputs_for_generation(self, input_ids: Tensor, **_: Any) -> dict[str, Tensor]:
        return {"ids": input_ids}

    def __call__(self, ids: Tensor, **_: Any) -> Any:
        if self._watched.changed_the_model():
            self._watched.stop_watching()
            self._end_segment()
            self._has_changed = True
        segment = self._segment = self._segment or self._open(ids)
        output = segment.verifier.run([DraftTree.chain(token) for token in ids[:, -1].tolist()], 1)
        segment.verifier.keep([[0]] * len(ids))
        self._fed, self._origins = self._fed + 1, np.column_stack((self._origins, np.arange(len(ids))))
        segment.verifier.settle(self._fed)
        self._note(segment, output.report)
        logits = output.logits[:, None].clone()  # The end of a segment wipes its plans' buffers.
        if self._fed == segment.tokens or segment.verifier.mode == "plain":  # A plain verifier's ids are not reordered.
            self._end_segment()
        return SimpleNamespace(logits=logits)

    def _reorder_cache(self, cache: Any, rows: Tensor) -> Any:
        """Beams stay within their prompt, so only the tokens since they parted are copied, and no encoder's."""
        before, self._origins = self._origins, self._origins[rows.numpy()]
        differing = np.flatnonzero((before != self._origins).any(0))
        if len(differing) and self._segment:
            self._segment.verifier.reorder(rows.long(), before.shape[1] - int(differing[0]))
        elif len(differing):
            decoder_cache(cache).reorder_cache(rows)
        return cache

    def close(self) -> None:
        try:
            self._end_segment()
        finally:
            self._call.close()

    def stats(self, tokens: int) -> Stats:
        backend, reuse = max(self._backends, key=self._backends.__getitem__, default="eager"), self._call.reuse
        slowed_by, passes = (*reuse.slowed_by, *self._slowed_by), 1 + self._backends.total()
        # `prompt_tokens` counts each prompt once, so the copies for the other beams do not count as cached.
        cached = max(0, reuse.cached_tokens - (self._config.num_beams - 1) * self._request.prompt_tokens)
        return Stats(tokens, passes, 0, 0, "plain", NO_DRAFTS, backend, slowed_by, cached_tokens=cached)

    def _open(self, ids: Tensor) -> Segment:
        if self._has_changed:
            return self._call.open_unpatched(ids, 1, _CHANGED)
        if not self._takes_trees:
            return self._call.open_single_step(ids)
        segment = self._call.open(ids, self._config.max_length - ids.shape[1])
        if segment.verifier.mode == "tree" or segment.tokens == 1:
            return segment
        if segment.tokens > probe.ROOM:  # A shorter segment only leads up to a limit, and trees may follow that.
            self._takes_trees, self._slowed_by = False, [f"passes are not replayed, as {segment.reason}"]
        self._call.end(segment, 0)
        return self._call.open_single_step(ids)

    def _note(self, segment: Segment, report: Report) -> None:
        self._backends[report.backend] += 1
        if report.backend != "replay" or not report.steady:
            self._watched.after_a_pass()
        if segment.verifier.mode == "tree":
            self._slowed_by = self._call.slowed_by(segment, report)
        elif self._has_changed:
            self._slowed_by = [_CHANGED]

    def _end_segment(self) -> None:
        segment, self._segment, fed, self._fed = self._segment, None, self._fed, 0
        if segment:
            self._call.end(segment, fed)
