"""What the web thread hands to the generating thread, and what comes back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anpd.chat.reply import Reply

# The most tokens in one reply, which is held in memory. Each alternative of `top_logprobs` counts as a token.
MOST_REPLY_TOKENS = 1 << 21


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class Scored(NamedTuple):
    """A token and its log-probability. `top` holds the likeliest tokens at that position, each with its own."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass(slots=True)
class Delta:
    """The next part of one choice. Only a choice's last part has a `finish` reason."""

    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    scores: list[Scored] = field(default_factory=list)
    finish: str | None = None
    choice: int = 0

    def __bool__(self) -> bool:
        return bool(self.text or self.reasoning or self.calls or self.scores or self.finish)

    def add(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.calls += later.calls
        self.scores += later.scores
        self.finish = later.finish


@dataclass(slots=True)
class Job:
    """A checked request: `n` choices for each of its prompts."""

    prompts: list[list[int]]
    n: int
    most_tokens: int | None
    options: dict[str, Any]  # arguments for `generate`
    seed: int | None
    stops: list[str]
    biases: dict[int, float]
    frequency_penalty: float
    presence_penalty: float
    cache_key: str | None
    top_logprobs: int | None = None  # None if no log-probabilities are wanted
    prediction: list[int] | None = None
    matcher: Any = None  # an unused `llguidance.LLMatcher`; each choice works on a copy
    strict_calls: Callable[[], Any] | None = None  # makes a `StrictCalls` for each choice, if there is no `matcher`
    new_reply: Callable[[], Reply] | None = None  # makes the reader of each choice of a chat
    must_call: bool = False  # whether the answer must be a tool call
    one_call: bool = False  # whether the answer ends after its first tool call
    may_cache: bool = True  # whether the prompt cache may keep this request

    # The generating thread fills these in.
    answers: list[list[int]] = field(default_factory=list)
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))

    @property
    def completion_tokens(self) -> int:
        return sum(map(len, self.answers))

    @property
    def cache_usage(self) -> dict[str, int]:
        return {"cached_tokens": self.cached_tokens, "cache_write_tokens": self.cache_write_tokens}

    def check_size(self, tokens: int) -> None:
        """Raise ValueError if a reply with this many tokens would be too large."""
        if tokens * (1 + (self.top_logprobs or 0)) > MOST_REPLY_TOKENS:
            raise ValueError(
                f"The reply would have more than {MOST_REPLY_TOKENS} tokens, with all its choices and top_logprobs. "
                "Lower n, max_tokens or top_logprobs, or split the request."
            )
