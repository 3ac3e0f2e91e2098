"""Run a draft model along a text that grows and is cut back."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, GenerationConfig, GenerationMixin
from transformers.modeling_outputs import BaseModelOutput

from anpd.draft import DraftTree
from anpd.model import compat
from anpd.model.prefill.prompt_cache import PromptCache
from anpd.model.prefill.reader import read_all
from anpd.model.replay.backend import StandIn
from anpd.model.users_code import inspect_model
from anpd.model.verify import probe
from anpd.model.verify.call import ModelCall
from anpd.model.verify.choice import Segment
from anpd.model.verify.limits import Limits
from anpd.model.verify.reuse import Reuse

_WIDEST = 64  # At most this many tokens are fed in one pass.
_LONGEST = 1 << 15  # This is the context of a model whose config names no limit.


class CannotDraft(Exception):
    pass


class DraftRunner:
    """Runs the draft model only when it is asked for logits, and then catches up with the text.

    `source` is one row's input for an encoder. A draft model without an encoder reads `encoded`, the output of the
    main model's encoder.
    """

    def __init__(
        self, model: Any, source: Tensor | None, encoded: Tensor | None = None, prompt_cache: PromptCache | None = None
    ) -> None:
        self._encoded, self._prompt_cache = encoded, prompt_cache
        model = getattr(model, "_orig_mod", model)  # torch.compile wraps it.
        self._model = model if isinstance(model, GenerationMixin) else model.get_base_model()  # peft wraps it.
        self._source, self._ids = source, compat.embedded_ids(self._model)
        self._window = min(Limits.of(model.config).switches, default=_LONGEST)
        self._open: tuple[ModelCall, Segment] | None = None
        self._start = self._entered = 0  # the places in the text where the context and the segment begin
        self._settled = 0  # the earliest place in the text to which the cache can still be cut back
        self._fed: list[int] = []  # the text, as far as the cache holds it

    def logits(self, text: list[int], settled: int) -> Tensor:
        """The logits after `text`. Its first `settled` tokens are not expected to change."""
        if len(text) < 2:  # The prefill needs a token of its own.
            text = [0, 0, *text][-2:]
        held = min(_shared(self._fed, text), len(text) - 1)
        if self._open is None or not self._can_resume(held, len(text)):
            device = self._model.device  # In training mode, the model draws numbers before the probe refuses it.
            others: dict[str, Any] = {} if device.type == "cpu" else {"device_type": device.type}
            with torch.random.fork_rng([device] if others else [], **others):
                self._open = self._begin(text, max(1, min(settled, len(text)) - 1))
            held = self._entered
        verifier = self._open[1].verifier
        if verifier.mode == "tree":
            verifier.rewind(0, held - self._entered)
        keepable = len(text) if verifier.mode == "tree" else settled  # A chain cannot rewind, so it refeeds the rest.
        while True:
            end = min(len(text), held + _WIDEST)
            tokens = self._known(text[held:end])
            chain, width = [DraftTree.chain(tokens[0], tokens[1:])], verifier.backend.rounded(len(tokens), 1)
            if kept := len(tokens) if end < len(text) else max(0, min(keepable, end) - held):
                output = verifier.run(chain, width)
                verifier.keep([range(kept)])
            else:  # Not every recurrent layer can undo a whole pass.
                with verifier.branch(StandIn(self._open[0].model)) as branch:
                    output = branch.run(chain, width)
            held += kept
            self._settled = max(self._settled, min(held, settled - 1))
            verifier.settle(self._settled - self._entered)
            if end == len(text):
                self._fed = text[:held]
                return output.of_row(0)[-1]

    def close(self) -> None:
        if self._open:
            (call, segment), self._open = self._open, None
            call.end(segment, None)
            call.close()

    def _can_resume(self, held: int, length: int) -> bool:
        assert self._open is not None
        segment = self._open[1]
        floor = self._settled if segment.verifier.mode == "tree" else len(self._fed)
        return held >= floor and length - self._entered <= segment.tokens

    def _begin(self, text: list[int], length: int) -> tuple[ModelCall, Segment]:
        """Prefill up to `length`. Near the model's last position, go on with the latter half of the text."""
        self.close()
        if len(text) - self._start > self._window - 2 * probe.ROOM or self._start >= length:
            self._start = max(0, min(len(text) - self._window // 2, length - 1))
        ids = torch.tensor([self._known(text[self._start : length + 1])], device=self._model.device)
        config, kwargs = self._prepared(ids[:, :-1])
        call = ModelCall(self._model, inspect_model(self._model, compat.cache_in(kwargs)), config, kwargs, _WIDEST)
        try:
            read_all(call.prefill(ids[:, :-1], 1, Reuse(self._prompt_cache)))
            segment = call.open(ids, self._window)
            if segment.verifier.mode == "plain":
                raise CannotDraft(segment.reason)
        except BaseException:
            call.close()
            raise
        self._entered = self._settled = length
        if len(text) - length > segment.tokens:
            self._open = call, segment
            raise CannotDraft(f"its {self._window} positions are too few")
        return call, segment

    def _prepared(self, ids: Tensor) -> tuple[Any, dict[str, Any]]:
        """Have `generate` make the cache, positions and encoder output, and hand them over unused."""
        model = self._model
        inputs: dict[str, Any] = {"inputs": ids, "attention_mask": torch.ones_like(ids)}
        if model.config.is_encoder_decoder:
            if self._source is None:
                raise CannotDraft("it has an encoder, and the main model has no source to give it")
            source = self._source.to(model.device)
            source = (
                source.to(model.dtype)
                if source.is_floating_point()
                else source[:, : self._window].clamp(max=self._ids - 1)
            )
            inputs = {"inputs": source, "decoder_input_ids": ids}
        elif self._encoded is not None and "encoder_outputs" in inspect.signature(model.forward).parameters:
            inputs["encoder_outputs"] = BaseModelOutput(self._encoded.to(model.device, model.dtype))
            inputs[compat.CACHE_NAME] = EncoderDecoderCache(DynamicCache(), DynamicCache())
        elif self._source is not None and self._source.is_floating_point():
            raise CannotDraft("it cannot see the main model's audio or image; give one with an encoder")
        bare, first = copy.copy(model), int(ids[0, 0])  # The model's own generation config must not apply.
        bare.generation_config = GenerationConfig(use_cache=True, pad_token_id=0, decoder_start_token_id=first)
        return GenerationMixin.generate(bare, **inputs, max_new_tokens=1, custom_generate=_handed_over)

    def _known(self, tokens: list[int]) -> list[int]:
        return [token if token < self._ids else 0 for token in tokens]


def _handed_over(
    model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **kwargs: Any
) -> tuple[Any, dict[str, Any]]:
    return generation_config, kwargs


def _shared(one: list[int], other: list[int]) -> int:
    """The length of two texts' common prefix. They nearly always differ only near the end."""
    length = min(len(one), len(other))
    alike = max(0, length - _WIDEST)
    alike = alike if one[:alike] == other[:alike] else 0
    return next((at for at in range(alike, length) if one[at] != other[at]), length)
