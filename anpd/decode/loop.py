"""The decoding loop."""

import dataclasses
import functools
from typing import Any

import numpy as np
from torch import Tensor

from anpd.decode import sizer as sizing
from anpd.decode import walks
from anpd.decode.request import Request
from anpd.decode.sampler import Output
from anpd.decode.sequence import Row, Seen, contexts
from anpd.decode.stats import Stats
from anpd.decode.step import Stepper, Tally, look
from anpd.model import compat
from anpd.model.call import TOO_SHORT, Session
from anpd.model.verifiers import TreeVerifier

_MODES = ("plain", "chain", "tree")
_PROMPT_GUESSES = 96  # positions at the prompt's end whose logits are worth computing for the drafter
_SPARE_LOGITS = 5 << 20  # numbers that we will hold for that, or for rows that are ahead
_BRIEF = 10  # So few tokens in a lesser mode, as at a limit, are not worth a reason once drafts have run.
_LEAD = 128  # columns that a row may be ahead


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
    output = Output(input_ids, logits_processor, stopping_criteria, generation_config, streamer)
    rows = [Row(request, context) for context in contexts(request, input_ids, generation_config, kwargs)]
    widest = sizing.WIDTHS[-1] if request.draft_tokens is None else request.draft_tokens + 1
    session = Session(request.model, generation_config, kwargs, widest, tapped=rows[0].wants_hidden_state)
    cache_is_seen = generation_config.return_dict_in_generate or compat.is_users(session.cache)
    loop = _Loop(request, session, output, rows, cache_is_seen)
    try:
        loop.prefill(ids_are_prompt=kwargs.get("inputs_embeds") is None)
        while not output.done:
            loop.stretch()
    finally:
        session.close()
        for row in rows:
            row.close()
        request.stats = loop.stats()
    for row in rows:
        row.finish()
    return output.finish(generation_config, request.model.config.is_encoder_decoder, session.cache)


class _Loop:
    def __init__(
        self, request: Request, session: Session, output: Output, rows: list[Row], cache_is_seen: bool
    ) -> None:
        self._request, self._session, self._output, self._rows = request, session, output, rows
        self._cache_is_seen = cache_is_seen
        self._foreseeable = len(rows) > 1 and not output.sampling
        self._tally = Tally()
        self._mode = "plain"
        self._reason: str | None = None
        text = request.model.config.get_text_config(decoder=True)
        self._spare_positions = _SPARE_LOGITS // (len(rows) * (getattr(text, "vocab_size", None) or 1 << 16))

    def stats(self) -> Stats:
        mode, reason = self._mode, self._reason
        if self._request.draft_tokens == 0:
            mode, reason = "plain", "draft_tokens=0"
        elif mode != "plain" and (given_up := [row.costly.reason for row in self._rows if row.costly]) and given_up[0]:
            mode, reason = mode if self._tally.drafted else "plain", given_up[0]
        elif mode == "tree" and self._request.chains_only:
            mode, reason = "chain", "this assistant drafts one chain"
        elif mode == "plain" and reason is None:
            reason = TOO_SHORT
        return Stats(self._output.tokens, **vars(self._tally), mode=mode, reason=reason)

    def prefill(self, ids_are_prompt: bool) -> None:
        output, rows, wanted = self._output, self._rows, 1
        if (
            ids_are_prompt
            and rows[0].top_guesses
            and self._request.draft_tokens != 0
            and rows[0].context.temperature <= 1
        ):
            wanted = max(1, min(_PROMPT_GUESSES, self._spare_positions, output.left))
        self._tally.passes += 1
        logits = self._session.prefill(output.ids, wanted)
        seen = look(self._session, logits, rows)
        column = output.emit(output.pick(logits[:, -1]) if output.needs_logits else [s.ids.item(-1, 0) for s in seen])
        for row, token, shown in zip(rows, column, seen):
            row.observe_prompt(token, shown)

    def stretch(self) -> None:
        output, start = self._output, len(self._output.columns)
        stretch = self._session.open(output.ids, max(output.left, 1))
        try:
            mode = stretch.runner.mode
            if _MODES.index(mode) >= _MODES.index(self._mode) or stretch.tokens > _BRIEF:
                self._reason = stretch.reason
            self._mode = max(self._mode, mode, key=_MODES.index)
            stepper = functools.partial(Stepper, self._request, self._session, stretch, self._rows, self._tally)
            if self._foreseeable and isinstance(stretch.runner, TreeVerifier):
                lead = min(_LEAD, max(8, self._spare_positions)) if output.needs_logits else _LEAD
                pads_matter = self._cache_is_seen or output.needs_logits or stretch.tokens < output.left
                if not walks.each_ahead(stepper(together=False), stretch.runner, output, lead, pads_matter):
                    self._give_up_foreseeing()
            else:
                walks.together(stepper(together=True), output)
        finally:
            needed = self._cache_is_seen or not output.done
            self._session.end(stretch, output.steps - start if needed else None)

    def _give_up_foreseeing(self) -> None:
        """A processor overruled a row. The drafters have seen text that is not to be, so they start afresh."""
        self._foreseeable = False
        for index, row in enumerate(self._rows):
            *earlier, last = (column[index] for column in self._output.columns)
            prompt = np.concatenate((row.context.prompt, np.array(earlier, np.int64)))
            row.close()
            self._rows[index] = row = Row(self._request, dataclasses.replace(row.context, prompt=prompt))
            nothing = np.zeros((1, row.top_guesses), np.float32)
            row.observe_prompt(last, Seen(nothing.astype(np.int64), nothing))
