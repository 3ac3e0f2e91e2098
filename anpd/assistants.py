"""The classes that users pass as `assistant=`."""

import copy
import functools
from collections.abc import Callable
from numbers import Integral
from typing import Any, Literal

from anpd.decode.request import Request
from anpd.decode.stats import Reports, Stats
from anpd.defaults import DRAFT_BITS, MOST_DRAFT_TOKENS
from anpd.draft import Drafter
from anpd.drafters.calibration import Margins
from anpd.drafters.ngram import NGramDrafter, PaperDrafter
from anpd.locks import IMPORTING
from anpd.model.prefill.prompt_cache import PromptCache
from anpd.ngram.memory import Memory, corpus_of
from anpd.ngram.text import Texts
from anpd.signals import uninterrupted

DraftTokens = int | Literal["auto"]
PromptCacheSetting = PromptCache | bool | None


class Assistant:
    """Speeds up `generate` with any drafter. `make_drafter` is called once for each row of each call.

    An assistant keeps no state of a call, so one assistant can serve many calls, models and threads.
    """

    def __init__(
        self,
        make_drafter: Callable[[], Drafter],
        *,
        draft_tokens: DraftTokens = "auto",
        trust_hooks: bool = False,
        prompt_cache: PromptCacheSetting = False,
    ) -> None:
        if not callable(make_drafter):
            raise TypeError(
                f"Assistant needs a way to make drafters, not a {type(make_drafter).__name__}. "
                "Pass the drafter's class, or a function that returns a new one."
            )
        self._make_drafter = make_drafter
        self._chains_only = False
        self.draft_tokens, self.trust_hooks = draft_tokens, trust_hooks
        self._prompt_cache: PromptCache | None = None
        self.prompt_cache = prompt_cache
        self._reports = Reports()

    @property
    def draft_tokens(self) -> DraftTokens:
        """The most drafted tokens that a pass checks for each row. "auto" chooses by the passes' measured costs."""
        return self._draft_tokens

    @draft_tokens.setter
    def draft_tokens(self, value: DraftTokens) -> None:
        whole = isinstance(value, Integral) and not isinstance(value, bool)
        if not (0 <= int(value) <= MOST_DRAFT_TOKENS if whole else isinstance(value, str) and value == "auto"):
            error = ValueError if whole or isinstance(value, str) else TypeError
            raise error(f'draft_tokens is {value!r}. Give "auto", or a whole number from 0 to {MOST_DRAFT_TOKENS}.')
        self._draft_tokens: DraftTokens = int(value) if whole else "auto"

    @property
    def trust_hooks(self) -> bool:
        """Whether to draft although a pass runs the user's hooks or patches, which then see drafted tokens too."""
        return self._trust_hooks

    @trust_hooks.setter
    def trust_hooks(self, value: bool) -> None:
        if not isinstance(value, bool):
            raise TypeError(f"trust_hooks is {value!r}. Give True or False.")
        self._trust_hooks = value

    @property
    def prompt_cache(self) -> PromptCache | None:
        """The cache that saves reading a prefix again, or None. Setting True makes one, unless there is one already."""
        return self._prompt_cache

    @prompt_cache.setter
    def prompt_cache(self, value: PromptCacheSetting) -> None:
        if not isinstance(value, PromptCacheSetting):
            raise TypeError(f"prompt_cache is {value!r}. Give True, False or anpd.PromptCache(megabytes=...).")
        self._prompt_cache = (self._prompt_cache or PromptCache()) if value is True else value or None

    @property
    def stats(self) -> Stats:
        """The stats of this thread's last call, or of a later call whose thread has ended.

        A thread that made no call is shown the latest call on any thread.
        """
        return self._reports.read()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(draft_tokens={self.draft_tokens!r})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reports": copy.copy(self._reports)}  # A copy of the assistant has stats of its own.

    def _drafter_maker(self) -> Callable[[], Drafter]:
        """Check the settings, which may have changed since the last call, and return a maker of drafters."""
        return self._make_drafter


class NGramAssistant(Assistant):
    """Drafts from an n-gram table of the prompt and the answer so far. It needs no second model.

    `prediction` is what the answer will probably look like: token ids, text, or a list with one for each row.
    Text needs `tokenizer`, given here, to `generate` or to the memory. Without `memory` and `prompt_cache`, no
    text outlives a call.
    """

    def __init__(
        self,
        *,
        draft_tokens: DraftTokens = "auto",
        prediction: Any = None,
        memory: Memory | None = None,
        tokenizer: Any = None,
        trust_hooks: bool = False,
        prompt_cache: PromptCacheSetting = False,
    ) -> None:
        super().__init__(NGramDrafter, draft_tokens=draft_tokens, trust_hooks=trust_hooks, prompt_cache=prompt_cache)
        self.prediction, self.memory, self.tokenizer = prediction, memory, tokenizer
        self._drafter_maker()  # Check the settings now, so that a wrong one fails before the first call.

    @classmethod
    def paper(cls) -> "NGramAssistant":
        """The method as the ANPD paper describes it: one chain of 7 tokens, from the counts of 2-grams to 5-grams."""
        assistant = cls(draft_tokens=7)
        assistant._chains_only = True
        return assistant

    def _drafter_maker(self) -> Callable[[], Drafter]:
        if self._chains_only:
            if self.prediction is not None or self.memory is not None:
                raise ValueError("The paper's drafter has no prediction or memory. Use NGramAssistant() for those.")
            return PaperDrafter
        Texts.check_tokenizer(self.tokenizer)
        if self.memory is not None:
            if not isinstance(self.memory, Memory):
                given = type(self.memory).__name__
                raise TypeError(f"memory must be a Memory, not {given}. Pass Memory() or Memory.load(path).")
            corpus_of(self.memory).bind(self.tokenizer)
        return functools.partial(NGramDrafter, Texts("prediction", self.prediction), self.memory, self.tokenizer)


class QuantizedAssistant(NGramAssistant):
    """On a CPU, drafts with a copy of the model's weights in 4, 6 or 8 `bits`. N-grams in turn draft for the copy.

    The output is still that of the full model. The copy is made on first use, and is freed with the model.
    """

    def __init__(
        self,
        bits: int | Literal["auto"] = "auto",
        *,
        draft_tokens: DraftTokens = "auto",
        prediction: Any = None,
        memory: Memory | None = None,
        tokenizer: Any = None,
        trust_hooks: bool = False,
        prompt_cache: PromptCacheSetting = False,
    ) -> None:
        self.bits, self._margins = bits, Margins()
        super().__init__(
            draft_tokens=draft_tokens,
            prediction=prediction,
            memory=memory,
            tokenizer=tokenizer,
            trust_hooks=trust_hooks,
            prompt_cache=prompt_cache,
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(bits={self.bits!r}, draft_tokens={self.draft_tokens!r})"

    def _drafter_maker(self) -> Callable[[], Drafter]:
        if not isinstance(self.bits, Integral | str) or self.bits not in DRAFT_BITS:
            raise ValueError(f'bits is {self.bits!r}. Give 4, 6 or 8, or "auto" to have it chosen.')
        ngrams: Any = super()._drafter_maker()
        if self.draft_tokens == 0 or self._chains_only:
            return ngrams
        # With "auto", what was learnt about the copy's accuracy is kept between calls. A fixed size starts afresh,
        # so that the same call always gives the same drafts.
        margins = self._margins if self.draft_tokens == "auto" else Margins()
        # This import is late so that an unsupported transformers cannot break `import anpd`.
        with IMPORTING, uninterrupted():
            from anpd.drafters.quantized import QuantizedDrafter

        return lambda: QuantizedDrafter(ngrams(), None if self.bits == "auto" else int(self.bits), margins)


def assistant_for(bits: Any, **settings: Any) -> NGramAssistant:
    """The assistant for a command's `--draft-bits`. If `bits` is None, only n-grams draft."""
    return NGramAssistant(**settings) if bits is None else QuantizedAssistant(bits, **settings)


def request_for(assistant: object) -> Request:
    """Turn the value of `assistant=` into the request for one call. Raise TypeError if it is not an assistant."""
    if not isinstance(assistant, Assistant):
        cure = "Pass assistant=anpd.NGramAssistant()."
        if isinstance(assistant, type) and issubclass(assistant, Assistant):
            given, cure = f"the class {assistant.__name__}", f"Call it: assistant={assistant.__name__}()."
        else:
            given = f"a {type(assistant).__name__}"
        if hasattr(assistant, "generate"):
            cure += " A draft model goes in anpd.DraftModelAssistant(model)."
        elif hasattr(assistant, "draft"):
            cure = "Wrap a drafter's class: assistant=anpd.Assistant(YourDrafter)."
        raise TypeError(f"assistant= takes an anpd assistant, not {given}. {cure}")
    size = None if assistant.draft_tokens == "auto" else assistant.draft_tokens
    settings = size, assistant._chains_only, assistant.trust_hooks, assistant.prompt_cache
    return Request(assistant._drafter_maker(), *settings, assistant._reports.add)
