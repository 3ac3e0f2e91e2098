"""The decoding loop: the prefill, then one segment after another, each a run of steps."""

import dataclasses
import functools
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anpd import ngram
from anpd.decode import sizer
from anpd.decode.drafting import RowDrafting
from anpd.decode.pacing import InStep, RunAhead
from anpd.decode.request import Request
from anpd.decode.sampler import Sampler
from anpd.decode.scores import Guesses, Scores, score
from anpd.decode.sequence import Sequence, contexts
from anpd.decode.stats import Stats
from anpd.decode.step import step
from anpd.model import compat
from anpd.model.replay.backend import Report
from anpd.model.verify.call import ModelCall
from anpd.model.verify.choice import TOO_SHORT, Segment
from anpd.model.verify.verifier import Output

_MODES = ("plain", "chain", "tree")
_PROMPT_GUESSES = 96  # The drafter is shown the model's guesses at up to this many last positions of the prompt.
_SPARE_LOGITS = 5 << 20  # At most this many logits are held for those guesses, or for rows that run ahead.
_BRIEF = 10  # Once drafts have run, a segment this short in a lesser mode, as at a limit, is left out of the stats.
_LEAD = 128  # A row may run this many columns ahead.
_STATE_LEAD = 24  # The lead is shorter with recurrent layers, which step through it again in every pass.


def decode(
    request: Request,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    streamer: Any = None,
    **kwargs: Any,
) -> Any:
    """What `GenerationMixin._sample` returns, in fewer passes."""
    ngram.compile_all()
    sampler = Sampler(input_ids, logits_processor, stopping_criteria, generation_config, streamer)
    sequences = [Sequence(request, context) for context in contexts(request, input_ids, generation_config, kwargs)]
    widest = sizer.WIDTHS[-1] if request.draft_tokens is None else request.draft_tokens + 1
    call = ModelCall(request.model, generation_config, kwargs, widest, sequences[0].wants_hidden_state)
    cache_is_seen = generation_config.return_dict_in_generate or compat.is_users(call.cache)
    loop = _Loop(request, call, sampler, sequences, cache_is_seen)
    try:
        loop.prefill(ids_are_prompt=kwargs.get("inputs_embeds") is None)
        if call.has_hooks and not sampler.done:  # One plain step reveals a hook that steers only single steps.
            loop.run(call.open_single_step(sampler.ids))
        while not sampler.done:
            loop.run(call.open(sampler.ids, max(sampler.left, 1)))
    finally:
        call.close()
        for sequence in sequences:
            sequence.close()
        request.stats = loop.stats()
    for sequence, emitted in zip(sequences, sampler.tokens):
        sequence.finish(emitted)
    return sampler.finish(generation_config, request.model.config.is_encoder_decoder, call.cache)


class _Loop:
    def __init__(
        self, request: Request, call: ModelCall, sampler: Sampler, sequences: list[Sequence], cache_is_seen: bool
    ) -> None:
        self._request, self._call, self._sampler, self._sequences = request, call, sampler, sequences
        self._cache_is_seen = cache_is_seen
        self._foreseeable = len(sequences) > 1 and not sampler.sampling
        guesses = max(sequence.top_guesses for sequence in sequences)
        self._score = functools.partial(score, call, guesses, sequences[0].context.temperature)
        self._passes = self._drafted = self._accepted = 0
        self._backends, self._report = Counter[str](), Report("eager")  # The report is that of the last pass.
        self._mode, self._slowed_by = "plain", list[str]()
        self._reason: str | None = None
        text = request.model.config.get_text_config(decoder=True)
        self._spare_positions = _SPARE_LOGITS // (len(sequences) * (getattr(text, "vocab_size", None) or 1 << 16))

    def prefill(self, ids_are_prompt: bool) -> None:
        sampler, first, wanted = self._sampler, self._sequences[0], 1
        if ids_are_prompt and first.top_guesses and self._request.draft_tokens != 0 and first.context.temperature <= 1:
            wanted = max(1, min(_PROMPT_GUESSES, self._spare_positions, sampler.left))
        self._passes += 1
        scores = self._score(self._call.prefill(sampler.ids, wanted))
        greedy = [scores.best(row, -1) for row in range(len(self._sequences))]
        column = sampler.emit(
            sampler.pick(torch.stack([own[-1] for own in scores.logits])) if sampler.needs_logits else greedy
        )
        self._slowed_by = self._call.slowed_by(None, scores.report)
        for sequence, token, guesses in zip(self._sequences, column, scores.rows):
            sequence.observe_prompt(token, guesses)

    def run(self, segment: Segment) -> None:
        sampler, start, mode = self._sampler, len(self._sampler.columns), segment.verifier.mode
        try:
            pacing = self._pacing(segment)
            together = type(pacing) is InStep
            drafting = RowDrafting(self._request, self._call, segment, sampler, self._sequences, self._score, together)
            try:
                while not pacing.done:
                    step(drafting, segment.verifier, self._score_pass, pacing)
            finally:
                self._drafted, self._accepted = self._drafted + drafting.drafted, self._accepted + pacing.accepted
        finally:
            needed = self._cache_is_seen or not sampler.done
            self._call.end(segment, sampler.steps - start if needed else None)
            if _MODES.index(mode) >= _MODES.index(self._mode) or segment.tokens > _BRIEF:
                self._reason, self._slowed_by = segment.reason, self._call.slowed_by(segment, self._report)
            self._mode = max(self._mode, mode, key=_MODES.index)
        if pacing.overruled:
            self._stop_foreseeing()

    def stats(self) -> Stats:
        mode, reason, drafter = self._mode, self._reason, self._sequences[0].costly
        if self._request.draft_tokens == 0:
            mode, reason = "plain", "draft_tokens=0"
        elif mode != "plain" and drafter and drafter.reason:
            mode, reason = mode if self._drafted else "plain", drafter.reason
        elif mode == "tree" and self._request.chains_only:
            mode, reason = "chain", "this assistant drafts one chain"
        elif mode == "plain" and reason is None:
            reason = TOO_SHORT
        backend = max(self._backends, key=self._backends.__getitem__, default="eager")
        counts = sum(self._sampler.tokens), self._passes, self._drafted, self._accepted
        return Stats(*counts, mode, reason, backend, (*self._sampler.grammar.troubles, *self._slowed_by))

    def _pacing(self, segment: Segment) -> InStep:
        sampler = self._sampler
        if not (self._foreseeable and segment.verifier.mode == "tree"):
            return InStep(sampler, self._sequences, segment.tokens)
        lead = min(_LEAD, max(8, self._spare_positions)) if sampler.needs_logits else _LEAD
        lead = min(lead, _STATE_LEAD) if segment.verifier.backend.work.has_recurrent_layers else lead
        pads_matter = self._cache_is_seen or sampler.needs_logits or segment.tokens < sampler.left
        return RunAhead(sampler, self._sequences, segment.tokens, lead, pads_matter)

    def _score_pass(self, output: Output) -> Scores:
        self._passes, self._report = self._passes + 1, output.report
        self._backends[output.report.backend] += 1
        return self._score(output)

    def _stop_foreseeing(self) -> None:
        """A processor overruled a row. The drafters have seen tokens that were never emitted, so they start afresh."""
        self._foreseeable = False
        for row, old in enumerate(self._sequences):
            *earlier, last = (column[row] for column in self._sampler.columns)
            prompt = np.concatenate((old.context.prompt, np.array(earlier, np.int64)))
            old.close()
            self._sequences[row] = new = Sequence(self._request, dataclasses.replace(old.context, prompt=prompt))
            new.observed = len(earlier)
            nothing = np.zeros((1, new.top_guesses), np.float32)
            new.observe_prompt(last, Guesses(nothing.astype(np.int64), nothing))
