"""Private copies of the grammar libraries' matchers, behind one interface. No library is imported here."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]  # [at least the highest allowed id + 1]
FEW = 32  # Where a grammar allows at most this many tokens, it is taken to force text.

_HOPS = 3  # To see whether one token covers another, the grammar is followed for this many tokens.
_token_lengths: dict[int, list[int]] = {}  # The key is the id of a live CompiledGrammar, which has no hash.


class Matcher(Protocol):
    """A place in a grammar. Moving it never moves the processor that it was copied from."""

    def push(self, token: int) -> bool:
        """Go past `token` and return True, or return False if the grammar forbids it."""

    def pop(self, count: int) -> None:
        """Take back the last `count` tokens."""

    def allowed(self) -> Mask | None:
        """The tokens that may follow; None once the grammar has ended."""

    def lengths(self, tokens: list[int]) -> list[int]:
        """A number for each of these allowed tokens. A token that covers more text gets a larger one."""


Source = Callable[[], list[Callable[[], Matcher]]]  # It gives, for each row, a function that copies the matcher.


def source_of(processor: Any) -> Source | None:
    """The source of a processor's matchers, if it has any. Most processors make them in their first call."""
    libraries: list[tuple[str, str, Callable[[Any], Matcher]]] = [
        ("xgrammar", "GrammarMatcher", lambda matcher: _XGrammar(matcher, processor)),
        ("llguidance", "LLMatcher", _LLGuidance),
        ("outlines_core", "Guide", functools.partial(_Outlines, processor, {}, {})),
    ]
    # Lists are looked at first. A single matcher beside a list is likely the template that the rows were copied from.
    attributes = sorted(_attributes(processor), key=lambda item: not isinstance(item[1], list | tuple))
    for library, class_name, copy in libraries:
        if cls := getattr(sys.modules.get(library), class_name, None):
            for name, value in attributes:
                if (rows := _listed(value)) and all(isinstance(row, cls) for row in rows):
                    return functools.partial(_copiers, processor, name, copy)
    if (library := type(processor).__module__.partition(".")[0]) in ("xgrammar", "outlines"):
        raise LookupError(f"{library}'s {type(processor).__name__} holds no matcher that anpd knows")
    return None


def _copiers(processor: Any, name: str, copy: Callable[[Any], Matcher]) -> list[Callable[[], Matcher]]:
    return [functools.partial(copy, matcher) for matcher in _listed(getattr(processor, name))]


def _attributes(processor: Any) -> Iterator[tuple[str, Any]]:
    yield from getattr(processor, "__dict__", {}).items()
    for name in getattr(processor, "__slots__", ()):
        yield name, getattr(processor, name, None)


def _listed(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else [value]


def _unpacked(bits: Any) -> Mask:
    return np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little").view(bool)


class _XGrammar:
    def __init__(self, matcher: Any, processor: Any) -> None:
        self._matcher = matcher.fork()
        cls = sys.modules["xgrammar"].CompiledGrammar
        held = (item for _, value in _attributes(processor) for item in _listed(value)[:1])
        if (compiled := next((item for item in held if isinstance(item, cls)), None)) is None:
            raise LookupError("the processor keeps no CompiledGrammar beside its matchers")
        self._compiled = compiled
        self._size = compiled.tokenizer_info.vocab_size

    def push(self, token: int) -> bool:
        return token < self._size and not self._matcher.is_terminated() and bool(self._matcher.accept_token(token))

    def pop(self, count: int) -> None:
        self._matcher.rollback(count)

    def allowed(self) -> Mask | None:
        if self._matcher.is_terminated():
            return None
        bits = sys.modules["xgrammar"].allocate_token_bitmask(1, self._size)
        self._matcher.fill_next_token_bitmask(bits)
        return _unpacked(bits.numpy())[: self._size]

    def lengths(self, tokens: list[int]) -> list[int]:
        if (known := _token_lengths.get(key := id(self._compiled))) is None:
            weakref.finalize(self._compiled, _token_lengths.pop, key, None)
            known = _token_lengths[key] = [*map(len, self._compiled.tokenizer_info.decoded_vocab)]
        return [known[token] if token < len(known) else 0 for token in tokens]


class _LLGuidance:
    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher.deep_copy()

    def push(self, token: int) -> bool:
        # `consume_token` would put the matcher in a lasting error state on a forbidden token.
        return not self._matcher.is_stopped() and bool(self._matcher.try_consume_tokens([token]))

    def pop(self, count: int) -> None:
        if not self._matcher.rollback(count):
            raise RuntimeError(self._matcher.get_error())

    def allowed(self) -> Mask | None:
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise RuntimeError(self._matcher.get_error())
        return _unpacked(bits)

    def lengths(self, tokens: list[int]) -> list[int]:
        return [1] * len(tokens)  # Within forced text, llguidance allows only one token anyway.


class _Outlines:
    """outlines' index is a constant table, so a place in it is just a state. All rows share `bits` and `successors`."""

    def __init__(self, processor: Any, bits: dict[int, Any], successors: dict[int, set[int]], guide: Any) -> None:
        self._index, self._bits, self._successors = processor.index, bits, successors
        self._states = [guide.get_state()]

    def push(self, token: int) -> bool:
        if (state := self._index.get_next_state(self._states[-1], token)) is not None:
            self._states.append(state)
        return state is not None

    def pop(self, count: int) -> None:
        del self._states[-count:]

    def allowed(self) -> Mask | None:
        return self._mask(self._states[-1])

    def lengths(self, tokens: list[int]) -> list[int]:
        """The index keeps no text. But a token is longer than another if its end state is reached from the other's."""
        ends = [self._index.get_next_state(self._states[-1], token) for token in tokens]
        onward = [self._reached(end) - {end} for end in set(ends) - {None}]
        return [1 + sum(end in states for states in onward) for end in ends]

    def _mask(self, state: int) -> Mask:
        if state not in self._bits:
            tokens = np.array(self._index.get_allowed_tokens(state) or [], np.int64)
            mask = np.zeros(tokens.max(initial=0) + 1, bool)
            mask[tokens] = True
            self._bits[state] = np.packbits(mask, bitorder="little")
        return _unpacked(self._bits[state])

    def _reached(self, state: int) -> set[int]:
        reached = {state}
        for _ in range(_HOPS):
            reached = reached.union(*map(self._next_states, reached))
        return reached

    def _next_states(self, state: int) -> set[int]:
        if state not in self._successors:
            tokens = np.flatnonzero(self._mask(state))
            few = tokens.tolist() if len(tokens) <= FEW else []
            self._successors[state] = {self._index.get_next_state(state, token) for token in few} - {None}
        return self._successors[state]
