"""Keep the promise of `strict` for a call that the model makes of its own accord.

The model writes freely until it has begun a call to a strict tool. From there the tool's schema masks its tokens, until
the arguments are whole.
"""

import json
import re

from llguidance import LLMatcher

from anpd.serving import tools, wire
from anpd.serving.grammar import Grammars
from anpd.serving.job import Call

_LONGEST_OPENING = 1024  # bytes
_JSON_OPENING = re.compile(rb'\{\s*"name"\s*:\s*"(?P<name>[^"]+)"\s*,\s*"arguments"\s*:')
# Qwen3.5 and Gemma 4 name the function in a tag, and the arguments follow directly.
_TAG_OPENING = re.compile(rb"(?:<tool_call>\s*<function=|<\|tool_call>call:)(?P<name>[^>{\n]+)(?:>|(?=\{))")


class StrictCalls:
    """Follows one answer. `unused` is a matcher for a call to any of the `strict` tools, in our JSON form."""

    def __init__(self, unused: LLMatcher, strict: list[tools.Tool], grammars: Grammars) -> None:
        self._unused, self._tools, self._grammars = unused, {tools.name_of(tool): tool for tool in strict}, grammars
        self.matcher: LLMatcher | None = None  # what the next token must fit, if a call is under way
        self._recent, self._name, self._arguments, self._is_tagged = b"", "", b"", False
        self._written: list[Call] = []  # the calls that were written under the matcher, until the reader finds them

    def read(self, token: int, in_call: bool) -> None:
        """Take in a token. `in_call` is the reader's view; JSON elsewhere, as in reasoning, is left alone."""
        spelling = self._grammars.spell(token)
        if self.matcher is not None:
            self.matcher.consume_token(token)
            self._arguments += spelling
        else:
            self._recent = (self._recent[-_LONGEST_OPENING:] if in_call else b"") + spelling
            if in_call and (found := _JSON_OPENING.search(self._recent) or _TAG_OPENING.search(self._recent)):
                self._begin(found)
        if self.matcher is not None and self.matcher.is_accepting():
            text = self._arguments.decode(errors="replace").lstrip()
            self._written.append(Call(self._name, text if self._is_tagged else text.removesuffix("}")))
            self.matcher = None

    def vouched(self, call: Call, last: bool) -> Call:
        """Return the call that the reader found, with arguments that fit. Raise ValueError if they may not fit.

        `last` says that the answer has ended. A call that was cut short there keeps its incomplete arguments.
        """
        if call.name not in self._tools:
            return call
        for written in self._written:
            # The reader cannot find arguments in JSON where it expects the model's own tags.
            if written.name == call.name and (self._is_tagged or _same_json(written.arguments, call.arguments)):
                self._written.remove(written)
                return written
        if last and self.matcher is not None and self._name == call.name:
            return Call(call.name, self._arguments.decode(errors="replace").lstrip())
        matcher = self._grammars.after(self._unused, f"{tools.opening(call.name)}{call.arguments}}}".encode())
        if matcher is None:
            raise ValueError(
                f"The model called the strict tool {call.name[:64]!r} in a form that cannot be steered, and the "
                'arguments do not fit its schema. Ask again with tool_choice "required", or set strict to false.'
            )
        return call

    def _begin(self, found: re.Match[bytes]) -> None:
        name, self._recent = found["name"].decode(errors="replace"), b""
        if name not in self._tools:
            return
        # The token that ended the opening may already hold the first characters of the arguments.
        rest = found.string[found.end() :]
        self._name, self._is_tagged, self._arguments = name, found.re is _TAG_OPENING, rest.lstrip()
        if self._is_tagged:  # No brace closes such a call, so the arguments need a matcher of their own.
            unused, so_far = self._grammars.matcher([tools.arguments_schema(self._tools[name])]), self._arguments
        else:  # The model writes the space after the colon itself, usually within the token for the brace.
            opening = tools.opening(name).encode()
            unused, so_far = self._unused, opening + self._arguments if rest else opening.rstrip()
        self.matcher = self._grammars.after(unused, so_far)


def _same_json(first: str, second: str) -> bool:
    try:
        return wire.dumps(json.loads(first)) == wire.dumps(json.loads(second))
    except ValueError:
        return False
