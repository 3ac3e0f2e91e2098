"""Emit tokens one column at a time, doing for each exactly what plain decoding does, and only once.

A column is one new token for every row of the batch.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from anpd.decode.accept import Proposal, after_proposal
from anpd.decode.callbacks import Callbacks
from anpd.decode.grammar import Grammar
from anpd.decode.noise import Noise
from anpd.model import compat

# The result of these processors depends only on one row's tokens, so a row may run them ahead of time.
_PURE = {
    "ExponentialDecayLengthPenalty", "ForcedBOSTokenLogitsProcessor", "ForcedEOSTokenLogitsProcessor",
    "InfNanRemoveLogitsProcessor", "MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor",
    "NoBadWordsLogitsProcessor", "NoRepeatNGramLogitsProcessor", "RepetitionPenaltyLogitsProcessor",
    "SequenceBiasLogitsProcessor", "SuppressTokensAtBeginLogitsProcessor", "SuppressTokensLogitsProcessor",
    "EpsilonLogitsWarper", "EtaLogitsWarper", "MinPLogitsWarper", "TemperatureLogitsWarper", "TopHLogitsWarper",
    "TopKLogitsWarper", "TopPLogitsWarper", "TypicalLogitsWarper",
}  # fmt: skip


def _is_pure(processor: Any) -> bool:
    return type(processor).__name__ in _PURE and type(processor).__module__.startswith("transformers.")


def _for_row(processor: Any, row: int) -> Any:
    own = copy.copy(processor)
    if isinstance(getattr(own, "prompt_ignore_length", None), Tensor):  # It has an entry for each row.
        own.prompt_ignore_length = own.prompt_ignore_length[row : row + 1]
    return own


class Sampler:
    def __init__(
        self, ids: Tensor, processors: Any, criteria: Any, config: Any, streamer: Any, callbacks: Callbacks,
        generator: torch.Generator | None = None,
    ) -> None:  # fmt: skip
        self._ids, self._processors, self._criteria, self._streamer = ids, processors, criteria, streamer
        self.sampling, self._callbacks, self._generator = bool(config.do_sample), callbacks, generator
        self.model_changed = False  # If this is True, the rest of the last pass comes from a model that is gone.
        self._scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self._logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self.needs_logits = bool(self.sampling or processors or self._scores is not None or self._logits is not None)
        self.noise = Noise(generator, ids.device, len(ids))
        # While this is True, what `foresee` gives is what `pick` would work out, and nobody is shown that work.
        self.is_foreseen = all(map(_is_pure, processors)) and self._scores is None and self._logits is None
        self._pure = [[_for_row(p, row) for p in processors if _is_pure(p)] for row in range(len(ids))]
        # Rows that have ended are padded only if there is an end-of-text token.
        self.pad = compat.pad_id(config) if any(hasattr(c, "eos_token_id") for c in criteria) else None

        self.prompt_length = ids.shape[1]
        limits = [c.max_length for c in criteria if type(c) is transformers.MaxLengthCriteria]
        self._most = max(1, min(limits, default=compat.UNLIMITED) - self.prompt_length)
        # The two usual criteria are checked in Python, which saves waiting for a GPU once for every token.
        endings = [c for c in criteria if type(c) is transformers.EosTokenCriteria]
        self._endings = {token for c in endings for token in c.eos_token_id.flatten().tolist()}
        self._usual_criteria = len(limits) + len(endings) == len(criteria)

        self.columns: list[list[int]] = []
        self.live = [True] * len(ids)
        self.tokens = [0] * len(ids)  # how many tokens each row has emitted, without padding
        self.steps = 0  # how often plain decoding would have run the model, even if a processor raised afterwards
        self.grammar = Grammar(processors, self.columns, self._endings)

    @property
    def done(self) -> bool:
        return not any(self.live)

    @property
    def left(self) -> int:
        return self._most - len(self.columns)

    @property
    def length(self) -> int:
        return self.prompt_length + len(self.columns)

    @property
    def ids(self) -> Tensor:
        if new := self.columns[self._ids.shape[1] - self.prompt_length :]:
            self._ids = torch.cat((self._ids, torch.tensor(new, device=self._ids.device).T), dim=1)
        return self._ids

    def is_padding(self, row: int) -> bool:
        return self.pad is not None and not self.live[row]

    def is_ending(self, token: int) -> bool:
        return token in self._endings

    def foresee(self, row: int, ahead: list[int], logits: Tensor) -> Tensor | None:
        """The scores that a row will likely get after the tokens `ahead`, or None if they are just the logits.

        This runs only transformers' pure processors and a copy of a grammar's matcher, so it has no side effects.
        """
        allowed = self.grammar.allowed(row, ahead) if self.live[row] else None
        if not (self._pure[row] or self.sampling or allowed is not None):
            return None
        ids = torch.cat((self.ids[row], self.ids.new_tensor(ahead)))[None]
        scores = logits[None].to(ids.device, torch.float32, copy=True)
        if allowed is not None:
            known = torch.from_numpy(allowed[: len(logits)]).to(ids.device)
            scores[0, : len(known)].masked_fill_(~known, -torch.inf)
            scores[0, len(known) :] = -torch.inf
        for processor in self._pure[row]:
            scores = processor(ids, scores)
        return scores[0]

    def foresee_pick(self, row: int, ahead: list[int], logits: Tensor) -> int | None:
        """The token that a row will likely get after `ahead`, or None if that is the logits' own best."""
        if (scores := self.foresee(row, ahead, logits)) is None or not self.sampling:
            return None if scores is None else int(scores.argmax())
        best, token = (scores.softmax(-1) / self.noise.after(len(ahead), len(scores))[row]).max(-1)
        self.is_foreseen &= not best.isnan()  # `pick` then raises torch's own error, if the column is ever reached.
        return int(token)

    def skip_pick(self) -> bool:
        """Spend the next column's random numbers, if its foreseen tokens stand with no `pick`. Return whether so."""
        self.is_foreseen = self.is_foreseen and (not self.sampling or self.noise.spend())
        return self.is_foreseen

    def pick(self, logits: Tensor, proposals: Sequence[Proposal | None] = ()) -> list[int]:
        """The tokens for these logits, [rows, vocabulary], given what each row's drafter drew."""
        ids, self.steps = self.ids, len(self.columns) + 1
        logits = logits.to(ids.device, torch.float32, copy=True)
        scores = self._callbacks.run(self._processors, ids, logits)
        if self._scores is not None:
            self._scores += (scores,)
        if self._logits is not None:
            self._logits += (logits,)
        if self.sampling:
            chances = scores.softmax(-1)
            for row, proposal in enumerate(proposals):
                if proposal is not None:
                    chances[row] = after_proposal(chances[row], proposal)
            picks = torch.multinomial(chances, num_samples=1, generator=self._generator)
            self.noise.follow_a_draw()
            return picks[:, 0].tolist()
        return scores.argmax(-1).tolist()

    def emit(self, picks: Sequence[int], drafted: bool = False) -> list[int]:
        """Append a column, and return it as appended.

        `drafted` says that the draft held these picks. A streamer that has `put_drafted` gets such a column there
        and not in `put`. The answer's last column always goes to `put`, since the stats do not count it as accepted.
        """
        column = [pick if live or self.pad is None else self.pad for pick, live in zip(picks, self.live)]
        self.columns.append(column)
        self.steps = len(self.columns)
        self.tokens = [count + (not self.is_padding(row)) for row, count in enumerate(self.tokens)]
        if self._usual_criteria:
            ended = [token in self._endings or self.left <= 0 for token in column]
        else:
            ended = self._callbacks.run(self._criteria, self.ids, self._scores).expand(len(column)).tolist()
        self.live = [live and not end for live, end in zip(self.live, ended)]
        if self._streamer is not None:
            put_drafted = getattr(self._streamer, "put_drafted", None) if drafted and not self.done else None
            self._callbacks.run(put_drafted or self._streamer.put, torch.tensor(column, device="cpu"))
        self.model_changed = self._callbacks.changed_the_model()
        return column

    def finish(self, config: Any, encoder_decoder: bool, cache: Any) -> Any:
        if self._streamer is not None:
            self._streamer.end()
        if not config.return_dict_in_generate:
            return self.ids
        fields = {"sequences": self.ids, "scores": self._scores, "logits": self._logits}
        return compat.generate_output(encoder_decoder, cache, **fields)
