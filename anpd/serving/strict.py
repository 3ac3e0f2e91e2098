"""Keep the promise of `strict` for a call that the model makes of its own accord.

The model writes freely until it has begun a call to a strict tool. From there the tool's schema masks its tokens, until
the arguments are whole.
"""

import json
from collections.abc import Sequence

import regex
from llguidance import LLMatcher

from anpd.chat import arguments
from anpd.chat.calls import Syntax
from anpd.serving import tools, wire
from anpd.serving.grammar import Grammars
from anpd.serving.job import Call

_LONGEST_OPENING = 1024  # bytes


class StrictCalls:
    """Follows one answer. `unused` is a matcher for a call to any of the `strict` tools, in our JSON form."""

    def __init__(
        self, unused: LLMatcher, strict: list[tools.Tool], grammars: Grammars, syntaxes: Sequence[Syntax]
    ) -> None:
        self._unused, self._tools, self._grammars = unused, {tools.name_of(tool): tool for tool in strict}, grammars
        self._openings = {each: regex.compile(each.before_json.encode()) for each in syntaxes if each.before_json}
        self.matcher: LLMatcher | None = None  # what the next token must fit, if a call is under way
        self._recent, self._name, self._arguments, self._encloses = b"", "", b"", False
        self._written: list[Call] = []  # the calls that were written under the matcher, until the reader finds them

    def read(self, token: int, is_reasoning: bool, may_be_bare: bool) -> None:
        """Take in a token. A call within the reasoning is left alone, and so is bare JSON unless it `may_be_bare`."""
        spelling = self._grammars.spell(token)
        if self.matcher is not None:
            self.matcher.consume_token(token)
            self._arguments += spelling
        else:
            self._recent = b"" if is_reasoning else self._recent[-_LONGEST_OPENING:] + spelling
            for syntax, opening in self._openings.items():
                if (may_be_bare or not syntax.is_bare) and (found := opening.search(self._recent)):
                    self._begin(found, syntax.encloses)
        if self.matcher is not None and self.matcher.is_accepting():
            text = self._arguments.decode(errors="replace").lstrip()
            self._written.append(Call(self._name, text.removesuffix("}") if self._encloses else text))
            self.matcher = None

    def vouched(self, call: Call) -> Call:
        """Return the call that the reader found, with arguments that fit. Raise ValueError if they do not fit."""
        if call.name not in self._tools:
            return call
        for written in self._written:
            if written.name == call.name and wire.dumps(json.loads(written.arguments)) == call.arguments:
                self._written.remove(written)
                return written
        schema = tools.arguments_schema(self._tools[call.name]).content
        in_order = wire.dumps(arguments.ordered(json.loads(call.arguments), [schema], schema))
        if self._grammars.after(self._unused, f"{tools.opening(call.name)}{in_order}}}".encode()) is None:
            raise ValueError(
                f"The model called the strict tool {call.name[:64]!r} in a form that cannot be steered, and the "
                'arguments do not fit its schema. Ask again with tool_choice "required", or set strict to false.'
            )
        return call

    def _begin(self, found: regex.Match[bytes], encloses: bool) -> None:
        name, self._recent = found["name"].decode(errors="replace"), b""
        if name not in self._tools:
            return
        # The token that ended the opening may already hold the first characters of the arguments.
        rest = found.string[found.end() :]
        self._name, self._encloses, self._arguments = name, encloses, rest.lstrip()
        if encloses:  # The model writes the space after the colon itself, usually within the token for the brace.
            opening = tools.opening(name).encode()
            unused, so_far = self._unused, opening + self._arguments if rest else opening.rstrip()
        else:  # No brace closes such a call, so the arguments need a matcher of their own.
            unused, so_far = self._grammars.matcher([tools.arguments_schema(self._tools[name])]), self._arguments
        self.matcher = self._grammars.after(unused, so_far)
