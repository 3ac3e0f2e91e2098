"""The decoding loop: the prefill, then one segment after another, each a run of steps."""

import dataclasses
import functools
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anpd import machine, ngram
from anpd.decode import fallback, sizer
from anpd.decode.callbacks import Callbacks
from anpd.decode.drafting import RowDrafting
from anpd.decode.pacing import InStep, RunAhead
from anpd.decode.request import Request
from anpd.decode.sampler import Sampler
from anpd.decode.scores import Guesses, Scores, score
from anpd.decode.sequence import Sequence, contexts
from anpd.decode.stats import Stats
from anpd.decode.turn import Turn, Turns
from anpd.model import compat
from anpd.model.ranks import Ranks
from anpd.model.replay.backend import Report
from anpd.model.replay.cpu import Replay
from anpd.model.users_code import Findings, inspect_model
from anpd.model.verify import logits
from anpd.model.verify.call import ModelCall
from anpd.model.verify.choice import TOO_SHORT, Segment
from anpd.model.verify.reuse import Reuse
from anpd.model.verify.verifier import Output

_MODES = ("plain", "chain", "tree")
_PROMPT_GUESSES = 96  # The drafter is shown the model's guesses at up to this many last positions of the prompt.
_SPARE_LOGITS = 5 << 20  # At most this many logits are held for those guesses, or for rows that run ahead.
_BRIEF = 10  # Once drafts have run, a segment this short in a lesser mode, as at a limit, is left out of the stats.
_LEAD = 128  # A row may run this many columns ahead.
_STATE_LEAD = 24  # The lead is shorter with recurrent layers, which step through it again in every pass.
_NARROW = 8  # If memory holds passes below this width, the stats say so.
_NARROWED = "drafts have a size of at most {}, to keep the batch's logits small; give a number as draft_tokens for more"
# Each change to the model in mid-answer costs a new probe and new plans. Drafts go on after this many changes, and
# after one more for so many tokens.
_CHANGES, _TOKENS_A_CHANGE = 2, 64
_KEEPS_CHANGING = "a logits processor, stopping criterion or streamer keeps changing the model"


def decode(
    request: Request,
    findings: Findings,
    ranks: Ranks,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    streamer: Any = None,
    **kwargs: Any,
) -> Turns:
    """Yield each pass, and return what `GenerationMixin._sample` returns."""
    ngram.compile_all()
    model = request.model
    # A scheduler's callbacks never change the model, and the other calls' passes could look as if they had.
    watched = [] if request.scheduled else [logits_processor, stopping_criteria, streamer]
    callbacks = Callbacks(model, findings, ranks, watched)
    generator = request.scheduled.generator if request.scheduled else None
    sampler = Sampler(input_ids, logits_processor, stopping_criteria, generation_config, streamer, callbacks, generator)
    sequences = [Sequence(request, context) for context in contexts(request, input_ids, generation_config, kwargs)]
    widest = ranks.first(_widest(request, len(input_ids)))
    call = ModelCall(model, findings, generation_config, kwargs, widest, sequences[0].wants_hidden_state)
    cache_is_seen = generation_config.return_dict_in_generate or compat.is_users(call.cache)
    loop = _Loop(request, call, sampler, sequences, callbacks, ranks, cache_is_seen)
    try:
        yield from loop.prefill(kwargs.get("inputs_embeds") is None, streamer)
        while not sampler.done:
            yield from loop.run(loop.next_segment())
        loop.keep_answer()
        loop.close()
    except BaseException:
        call.roll_back()
        loop.close()
        raise
    for sequence, emitted in zip(sequences, sampler.tokens):
        sequence.finish(emitted)
    return sampler.finish(generation_config, model.config.is_encoder_decoder, call.cache)


def _widest(request: Request, rows: int) -> int:
    if request.draft_tokens is not None:
        return request.draft_tokens + 1
    most = logits.widest(request.model, rows, sizer.WIDTHS[-1])
    return max(width for width in sizer.WIDTHS if width <= most)


def _too_many_threads(model: Any) -> list[str]:
    """A note for `slowed_by`, if torch has more threads than can run. They spin while they wait for each other."""
    threads, limit = torch.get_num_threads(), machine.thread_limit()
    if threads <= limit or model.device.type != "cpu":
        return []
    cure = f"give {limit} to torch.set_num_threads, OMP_NUM_THREADS or a command's --threads"
    return [f"torch runs {threads} threads, but the CPU quota or affinity mask allows {limit}; {cure}"]


class _Loop:
    def __init__(
        self, request: Request, call: ModelCall, sampler: Sampler, sequences: list[Sequence], callbacks: Callbacks,
        ranks: Ranks, cache_is_seen: bool,
    ) -> None:  # fmt: skip
        self._request, self._call, self._sampler, self._sequences = request, call, sampler, sequences
        self._callbacks, self._ranks, self._cache_is_seen = callbacks, ranks, cache_is_seen
        self._changes = 0  # how often the user's callbacks have changed the model
        self._hooks_are_new = True
        self._is_replayed = True  # whether all passes so far were replayed, or rounded as if they were
        draws = any(sequence.costly and sequence.costly.samples for sequence in sequences)
        self._foreseeable = len(sequences) > 1 and (not sampler.sampling or (sampler.noise.is_known and not draws))
        guesses = max(sequence.top_guesses for sequence in sequences)
        self._score = functools.partial(score, call, guesses, sequences[0].context.temperature)
        self._passes = self._drafted = self._accepted = 0
        self._backends, self._report = Counter[str](), Report("eager")  # The report is that of the last pass.
        self._mode, self._slowed_by = "plain", list[str]()
        self._reason: str | None = None
        self._spare_positions = _SPARE_LOGITS // (len(sequences) * (compat.vocabulary_of(request.model) or 1 << 16))

    def prefill(self, ids_are_prompt: bool, streamer: Any) -> Turns:
        sampler, first, wanted = self._sampler, self._sequences[0], 1
        if ids_are_prompt and first.top_guesses and self._request.draft_tokens != 0 and first.context.temperature <= 1:
            wanted = max(1, min(_PROMPT_GUESSES, self._spare_positions, sampler.left))
        self._passes += 1
        request, scheduled = self._request, self._request.scheduled
        reuse = Reuse(request.prompt_cache, streamer, bool(scheduled), scheduled.digests if scheduled else {})
        scores = self._score((yield from self._call.prefill(sampler.ids, self._ranks.first(wanted), reuse)))
        self._request.note_a_token()
        self._callbacks.after_a_pass()
        greedy = [scores.best(row, -1) for row in range(len(self._sequences))]
        column = sampler.emit(
            sampler.pick(torch.stack([own[-1] for own in scores.logits])) if sampler.needs_logits else greedy
        )
        self._slowed_by = self._call.slowed_by(None, scores.report)
        for sequence, token, guesses in zip(self._sequences, column, scores.rows):
            sequence.observe_prompt(token, guesses)

    def next_segment(self) -> Segment:
        call, sampler, left = self._call, self._sampler, max(self._sampler.left, 1)
        if sampler.model_changed:
            sampler.model_changed, self._changes, self._hooks_are_new = False, self._changes + 1, True
            findings = inspect_model(self._request.model, call.cache)
            reason = fallback.why_untrusted(self._request, findings, self._ranks)
            if reason or self._changes > _CHANGES + len(sampler.columns) // _TOKENS_A_CHANGE:
                self._callbacks.stop_watching()
                return call.open_unpatched(sampler.ids, left, reason or _KEEPS_CHANGING)
            call.renew(sampler.ids, findings)
            self._callbacks.follow(findings)
        hooks_are_new, self._hooks_are_new = self._hooks_are_new, False
        if hooks_are_new and any(self._ranks.gather(call.has_hooks)):
            return call.open_single_step(sampler.ids)  # One plain step reveals a hook that steers only single steps.
        return call.open(sampler.ids, left)

    def run(self, segment: Segment) -> Turns:
        sampler, start, mode = self._sampler, len(self._sampler.columns), segment.verifier.mode
        work = segment.verifier.backend.work
        try:
            pacing = self._pacing(segment)
            together = type(pacing) is InStep
            drafting = RowDrafting(
                self._request, self._call, segment, sampler, self._sequences, self._score, self._ranks, together
            )
            try:
                while not pacing.done:
                    yield Turn(
                        drafting, segment.verifier, self._score_pass, pacing, self._call, segment.tokens > _BRIEF
                    )
            finally:
                self._drafted, self._accepted = self._drafted + drafting.drafted, self._accepted + pacing.accepted
        finally:
            needed = self._cache_is_seen or not sampler.done or self._call.reuse.keeps
            self._call.end(segment, sampler.steps - start if needed else None)
            self._is_replayed &= self._report.backend == Replay.name or segment.is_lowered
            if _MODES.index(mode) >= _MODES.index(self._mode) or segment.tokens > _BRIEF:
                self._reason, self._slowed_by = segment.reason, self._call.slowed_by(segment, self._report)
                if self._request.draft_tokens is None and mode != "plain" and work.widest < _NARROW:
                    self._slowed_by.append(_NARROWED.format(work.widest - 1))
            self._mode = max(self._mode, mode, key=_MODES.index)
        if pacing.overruled:
            self._stop_foreseeing()

    def keep_answer(self) -> None:
        """Give the answer to the prompt cache, unless a callback has changed the model or written to the ids."""
        sampler = self._sampler
        if not self._call.reuse.keeps or self._changes or sampler.model_changed:
            return
        if sampler.ids[:, sampler.prompt_length :].T.tolist() == sampler.columns:
            self._call.keep_answer(sampler.ids, sampler.tokens, self._is_replayed)

    def close(self) -> None:
        """This may be called again if it was interrupted."""
        self._call.close()
        for sequence in self._sequences:
            sequence.close()
        self._request.stats = self._stats()

    def _stats(self) -> Stats:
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
        reuse, threads = self._call.reuse, _too_many_threads(self._request.model)
        slowed_by = *reuse.slowed_by, *threads, *self._sampler.grammar.troubles, *self._slowed_by
        return Stats(*counts, mode, reason, backend, slowed_by, cached_tokens=reuse.cached_tokens)

    def _pacing(self, segment: Segment) -> InStep:
        sampler = self._sampler
        if not (self._foreseeable and segment.verifier.mode == "tree"):
            return InStep(sampler, self._sequences, segment.tokens)
        least = min(_NARROW, segment.verifier.backend.work.widest + 1)
        lead = min(_LEAD, max(least, self._spare_positions)) if sampler.needs_logits else _LEAD
        lead = min(lead, _STATE_LEAD) if segment.verifier.backend.work.has_recurrent_layers else lead
        pads_matter = self._cache_is_seen or not sampler.is_foreseen or segment.tokens < sampler.left
        return RunAhead(sampler, self._sequences, segment.tokens, lead, pads_matter)

    def _score_pass(self, output: Output) -> Scores:
        self._passes, self._report = self._passes + 1, output.report
        self._backends[output.report.backend] += 1
        # A steady replay runs none of the model's Python, so it changes nothing.
        if output.report.backend != Replay.name or not output.report.steady:
            self._callbacks.after_a_pass()
        return self._score(output)

    def _stop_foreseeing(self) -> None:
        """The rows' foreseen tokens were dropped. The drafters have seen those tokens, so they start afresh."""
        self._foreseeable = False
        for row, old in enumerate(self._sequences):
            *earlier, last = (column[row] for column in self._sampler.columns)
            prompt = np.concatenate((old.context.prompt, np.array(earlier, np.int64)))
            old.close()
            self._sequences[row] = new = Sequence(
                self._request, dataclasses.replace(old.context, prompt=prompt, siblings={})
            )
            new.observed = len(earlier)
            nothing = np.zeros((1, new.top_guesses), np.float32)
            new.observe_prompt(last, Guesses(nothing.astype(np.int64), nothing))
