"""Split a model's reply into its reasoning, its text and its tool calls, while the tokens arrive.

transformers' `ResponseParser` does this in two steps. Take the reply `<think>Hm.</think>Wait. <tool_call>{...}
</tool_call>`. The first step streams "Hm." as reasoning and "Wait." as text, and holds the call back until all of it
has come. The second step parses the call's text. If that fails, the text is still there, and is passed on as text.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import regex
from transformers.utils.chat_parsing import ResponseParser, parse_response

from anpd.chat import arguments
from anpd.chat.calls import Syntax
from anpd.chat.reasoning import ReasoningForm
from anpd.frontend.text_stream import TextStream

_MARKER = regex.compile(r"\s*(?:<[^<>\s]+>|\[[A-Z_]+\]|to=functions)")
_PARAMETER_LINE = regex.compile(r"^<parameter=([^>\n]+)>$", regex.MULTILINE)
# The parser reads a call from its start whenever it is fed. So that a long call does not take quadratic time, the
# parser is fed only once the call has grown by this share.
_GROWTH = 1 / 256
_REASONING, _TEXT = "reasoning", "text"


class ParsedCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Part(NamedTuple):
    """A piece of the reasoning or of the answer. If it has `calls`, then `text` is how the model wrote them."""

    text: str
    is_reasoning: bool = False
    calls: Sequence[ParsedCall] = ()
    is_bare: bool = False  # Such calls count only if no text follows them.


class Tools(NamedTuple):
    """The calls that a reply may hold."""

    syntaxes: Sequence[Syntax] = ()
    parameters: Mapping[str, Any] = {}  # the schema of each tool that the model was offered, by name
    withheld: Collection[str] = ()  # the names of the tools that the model may not call


class Specials(NamedTuple):
    """The special tokens, which a `TextStream` leaves out. The parser gets the markers, and all within a call."""

    spellings: Mapping[int, str] = {}
    markers: Collection[int] = ()


class Reply:
    """Reads one reply. With no `reasoning` and no `tools`, all of it is text.

    `begun` is what the prompt has already written of the reply, such as `<think>`.
    """

    def __init__(
        self,
        stream: TextStream,
        reasoning: ReasoningForm | None = None,
        begun: str = "",
        tools: Tools | None = None,
        specials: Specials | None = None,
    ) -> None:
        self._stream, self._tools, self._specials = stream, tools or Tools(), specials or Specials()
        self._syntaxes = {f"call {number}": syntax for number, syntax in enumerate(self._tools.syntaxes)}
        self._fields: dict[str, Any] = {name: _whole_call(syntax) for name, syntax in self._syntaxes.items()}
        # The parser leaves out whatever closes the text, and then goes on with the text.
        self._fields[_TEXT] = {"close_pattern": reasoning.headers} if reasoning and reasoning.headers else {}
        if reasoning:
            self._fields[_REASONING] = reasoning.field()
        self._reasoning, self._has_calls = list[str](), False
        self._unfed, self._call_length = "", 0
        self.has_text = False  # whether the answer has had anything but calls and white space
        self.latest = ""  # the text of the latest token, markers included
        self._restart()
        self._parts(self._parser.feed(begun))

    @property
    def is_reasoning(self) -> bool:
        return self._field == _REASONING

    def read(self, token: int) -> list[Part]:
        self.latest, in_call = self._stream.add(token), self._field in self._syntaxes
        if in_call or token in self._specials.markers:
            self.latest += self._specials.spellings.get(token, "")
        self._unfed += self.latest
        self._call_length = self._call_length + len(self.latest) if in_call else 0
        if len(self._unfed) < _GROWTH * self._call_length:
            return []
        text, self._unfed = self._unfed, ""
        return self._parts(self._parser.feed(text))

    def end(self, cut_short: bool) -> list[Part]:
        """The rest of the reply. If that was `cut_short` within a call, the call is left out, as it lacks arguments."""
        parts = self._parts(self._parser.feed(self._unfed + self._stream.held_back()))
        events = self._parser.finalize()[1]
        parts += self._parts([event for event in events if not (cut_short and self._is_unfinished(event))])
        return parts if cut_short or self.has_text or self._has_calls else parts + self._calls_in_reasoning()

    def _restart(self) -> None:
        self._parser, self._field = ResponseParser(_template(self._fields), prefix=""), _TEXT

    def _is_unfinished(self, event: dict[str, Any]) -> bool:
        """Whether this event, from the reply's end, has the first part of a call."""
        if event["type"] != "region_chunk" or event["field"] == _REASONING:
            return False
        if not (syntax := self._syntaxes.get(event["field"])):
            return bool(_MARKER.match(event["text"]))  # The parser held this text, as it begins like a call.
        return not syntax.is_bare or self._may_be_bare(regex.search(syntax.begins, event["text"])["name"])

    def _may_be_bare(self, name: str) -> bool:
        return not self.has_text and name in self._tools.parameters

    def _parts(self, events: list[dict[str, Any]]) -> list[Part]:
        parts = []
        for event in events:
            field, closes = event["field"], event["type"] == "region_close"
            syntax, self._field = self._syntaxes.get(field), _TEXT if closes else field
            if event["type"] == "region_chunk":
                part = Part(event["text"], self.is_reasoning)
                if syntax:  # The parser holds a call until it is whole, so this text cannot become one.
                    self._restart()
            elif closes and field == _REASONING:
                part = Part("", is_reasoning=True)
            elif closes and syntax and event["value"]["written"]:
                calls = self._calls(syntax, event["value"]["head"])
                part = Part(event["value"]["written"], calls=calls, is_bare=syntax.is_bare)
            else:
                continue
            if part.is_reasoning:
                self._reasoning.append(part.text)
            self._has_calls |= bool(part.calls)
            self.has_text |= bool(part.text.strip()) and not (part.is_reasoning or part.calls)
            parts.append(part)
        return parts

    def _calls(self, syntax: Syntax, head: str) -> list[ParsedCall]:
        """The calls in `head`. The list is empty if `head` is to count as text."""
        calls, parameters = parsed(syntax, head), self._tools.parameters
        if any(name in self._tools.withheld or (syntax.is_bare and not self._may_be_bare(name)) for name, _ in calls):
            return []
        if not syntax.has_text_values:
            return calls
        # If a closing tag is missing, one value swallows the parameters after it.
        swallowed = {key for call in calls for text in call.arguments.values() for key in _PARAMETER_LINE.findall(text)}
        if swallowed and any(swallowed & arguments.keys_of(schema) for schema in parameters.values()):
            return []
        return [ParsedCall(name, arguments.typed(texts, parameters.get(name))) for name, texts in calls]

    def _calls_in_reasoning(self) -> list[Part]:
        """A model may forget to close its reasoning before it calls. Return any calls with which the reasoning ends."""
        marked = [syntax for syntax in self._tools.syntaxes if not syntax.is_bare]
        if not (marked and self._reasoning):
            return []
        again = Reply(self._stream, tools=self._tools._replace(syntaxes=marked))
        parts = again._parts(again._parser.feed("".join(self._reasoning)) + again._parser.finalize()[1])
        last_text = max((i for i, part in enumerate(parts) if part.text.strip() and not part.calls), default=-1)
        return [part for part in parts[last_text + 1 :] if part.calls]


def parsed(syntax: Syntax, head: str) -> list[ParsedCall]:
    """The calls in `head`, which is the opening and the body of a call. The list is empty if any is malformed."""
    text = regex.sub(*syntax.mending, head, flags=regex.DOTALL) if syntax.mending else head
    field = syntax.parsing | {"open_pattern": rf"\A{syntax.opening}"}
    try:
        found = parse_response(text, _template({"calls": field}), prefix="")["calls"]
        return [_call(each.get("function", each)) for each in (found if isinstance(found, list) else [found])]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return []


def _call(found: dict[str, Any]) -> ParsedCall:
    name, given = found["name"], found.get("arguments", found.get("parameters"))
    if given is None and found.keys() <= {"name", "arguments", "parameters", "id", "type"}:
        given = {}
    given = json.loads(given) if isinstance(given, str) else given
    if not (isinstance(name, str) and isinstance(given, dict)):
        raise TypeError("A call has a name, and an object of arguments.")
    json.dumps(given, allow_nan=False)
    return ParsedCall(name, given)


def _whole_call(syntax: Syntax) -> dict[str, Any]:
    """A field that opens just before a call, and whose closing pattern is the whole call.

    The parser holds back whatever may become a closing pattern, and gives the pattern's groups as the field's value.
    If the call never becomes whole, its text comes out as the field's body instead. The value must then still have both
    groups, so the opening pattern defines them too, as empty.
    """
    # A bare call stands at the start of the reply, after a marker, or after another call.
    place = r"(?<=(?:\A|[>\]};`])\s{0,16})" if syntax.is_bare else ""
    return {
        "open_pattern": rf"(?P<written>)(?P<head>){place}(?=\s{{0,16}}{syntax.opening}{syntax.begins})",
        "close_pattern": rf"\G(?P<written>\s*(?P<head>{syntax.opening}{syntax.body}){syntax.closing})",
        "transform": {"written": "{written}", "head": "{head}"},
    }


def _template(fields: dict[str, Any]) -> dict[str, Any]:
    return {"start_anchor_pattern": r"\A", "fields": fields}
