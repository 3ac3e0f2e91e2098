"""Split a model's reply into its reasoning, its text and its tool calls, while the tokens arrive.

transformers' `ResponseParser` does this in two steps. The first finds where each part begins and ends, and keeps a
call's text whole. The second parses that text. So a call that turns out to be malformed can still be passed on as text.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import regex
from transformers.utils.chat_parsing import ResponseParser, parse_response

from anpd.chat import arguments
from anpd.chat.calls import Syntax
from anpd.chat.reasoning import ReasoningForm
from anpd.frontend.text_stream import TextStream

_MARKER = regex.compile(r"\s*(?:<[^<>\s]+>|\[[A-Z_]+\])")
_REASONING, _TEXT = "reasoning", "text"


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Part(NamedTuple):
    """A piece of the reasoning or of the answer. If it has `calls`, then `text` is how the model wrote them."""

    text: str
    is_reasoning: bool = False
    calls: Sequence[Call] = ()
    is_bare: bool = False  # See `Syntax.is_bare`.


class Reply:
    """Reads one reply. With no `reasoning` and no `syntaxes`, all of it is text.

    `begun` is what the prompt has written of the reply. `specials` has the spelling of each special token, which
    `stream` leaves out. `parameters` has the schema of each tool that the model was offered, by name.
    """

    def __init__(
        self,
        stream: TextStream,
        reasoning: ReasoningForm | None = None,
        syntaxes: Sequence[Syntax] = (),
        begun: str = "",
        specials: Mapping[int, str] = {},
        parameters: Mapping[str, Any] = {},
    ) -> None:
        self._stream, self._specials, self._parameters = stream, specials, parameters
        self._syntaxes = {f"call {number}": syntax for number, syntax in enumerate(syntaxes)}
        self._fields: dict[str, Any] = {name: _whole_call(syntax) for name, syntax in self._syntaxes.items()}
        if reasoning:
            self._fields[_REASONING] = reasoning.field()
        self._fields[_TEXT] = _without(reasoning.headers, syntaxes) if reasoning and reasoning.headers else {}
        patterns = (text for field in self._fields.values() for key, text in field.items() if key.endswith("pattern"))
        self._markers = " ".join(patterns).replace("\\", "")
        self._parser, self._field = ResponseParser(_template(self._fields), prefix=""), _TEXT
        self._parts(self._parser.feed(begun))
        self.latest = ""  # the text of the latest token, markers included

    @property
    def is_reasoning(self) -> bool:
        return self._field == _REASONING

    def read(self, token: int) -> list[Part]:
        self.latest = self._stream.add(token)
        if (spelling := self._specials.get(token)) and (self._field in self._syntaxes or spelling in self._markers):
            self.latest += spelling
        return self._parts(self._parser.feed(self.latest))

    def end(self, cut_short: bool) -> list[Part]:
        """The rest of the reply. If that was `cut_short` within a call, the call is left out, as it lacks arguments."""
        parts = self._parts(self._parser.feed(self._stream.held_back()))
        events = self._parser.finalize()[1]
        return parts + self._parts([event for event in events if not (cut_short and self._is_unfinished(event))])

    def _is_unfinished(self, event: dict[str, Any]) -> bool:
        if event["type"] != "region_chunk" or event["field"] == _REASONING:
            return False
        if not (syntax := self._syntaxes.get(event["field"])):
            return bool(_MARKER.match(event["text"]))  # The parser held this text, as it begins like a call.
        named = regex.search(syntax.begins, event["text"]) if syntax.is_bare else None
        return named is None or named["name"] in self._parameters

    def _parts(self, events: list[dict[str, Any]]) -> list[Part]:
        parts = []
        for event in events:
            field, closes = event["field"], event["type"] == "region_close"
            syntax, self._field = self._syntaxes.get(field), _TEXT if closes else field
            if event["type"] == "region_chunk":
                parts.append(Part(event["text"], self.is_reasoning))
                if syntax:  # The parser holds a call until it is whole, so this text cannot become one.
                    self._parser, self._field = ResponseParser(_template(self._fields), prefix=""), _TEXT
            elif closes and field == _REASONING:
                parts.append(Part("", is_reasoning=True))
            elif closes and syntax and event["value"]["written"]:
                found = self._calls(syntax, event["value"]["head"])
                parts.append(Part(event["value"]["written"], calls=found, is_bare=syntax.is_bare))
        return parts

    def _calls(self, syntax: Syntax, head: str) -> list[Call]:
        calls = parsed(syntax, head)
        if syntax.is_bare and not all(call.name in self._parameters for call in calls):
            return []
        if syntax.parsing.get("content") == "xml-inline" and syntax.parsing["content_args"].keys() == {"tag_pattern"}:
            return [Call(name, arguments.typed(texts, self._parameters.get(name))) for name, texts in calls]
        return calls


def parsed(syntax: Syntax, head: str) -> list[Call]:
    """The calls in `head`, which is the opening and the body of a call. The list is empty if any is malformed."""
    text = regex.sub(*syntax.mending, head, flags=regex.DOTALL) if syntax.mending else head
    field = syntax.parsing | {"open_pattern": rf"\A{syntax.opening}"}
    try:
        found = parse_response(text, _template({"calls": field}), prefix="")["calls"]
        return [_call(each.get("function", each)) for each in (found if isinstance(found, list) else [found])]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return []


def _call(found: dict[str, Any]) -> Call:
    name, given = found["name"], found.get("arguments", found.get("parameters"))
    if given is None and found.keys() <= {"name", "arguments", "parameters", "id", "type"}:
        given = {}
    given = json.loads(given) if isinstance(given, str) else given
    if not (isinstance(name, str) and isinstance(given, dict)):
        raise TypeError("A call has a name, and an object of arguments.")
    json.dumps(given, allow_nan=False)
    return Call(name, given)


def _whole_call(syntax: Syntax) -> dict[str, Any]:
    """A field that opens just before a call, and whose closing pattern is the whole call.

    The parser holds back whatever may become a closing pattern. If the call never becomes whole, its text comes out as
    the field's body, and the two groups keep their empty values from the opening pattern.
    """
    return {
        "open_pattern": rf"(?P<written>)(?P<head>)(?=\s{{0,16}}{syntax.opening}{syntax.begins})",
        "close_pattern": rf"\G(?P<written>\s*(?P<head>{syntax.opening}{syntax.body}){syntax.closing})",
        "transform": {"written": "{written}", "head": "{head}"},
    }


def _without(headers: str, syntaxes: Sequence[Syntax]) -> dict[str, Any]:
    """A field for the text that leaves out each header, unless it opens a call. The text goes on after it closes."""
    no_call = "".join(f"(?!{syntax.opening}{syntax.begins})" for syntax in syntaxes)
    return {"close_pattern": f"{no_call}(?:{headers})", "transform": "{content}"}


def _template(fields: dict[str, Any]) -> dict[str, Any]:
    return {"start_anchor_pattern": r"\A", "fields": fields}
