"""The forms in which models write tool calls. A form is data: regular expressions, and a response template's field.

The expressions are those of the `regex` package, with which transformers compiles a response template.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import regex

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_GEMMA_QUOTE = '<|"|>'
_GEMMA_STRING = r'(?><\|"\|>.*?<\|"\|>)'
_PYTHON_STRING = r"'(?:[^'\\]++|\\.)*+'"
_NAMED = {"transform": {"name": "{name}", "arguments": "{content}"}}  # for a call whose name is in its opening
_UP_TO_ARGUMENTS = (
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?P<name>[^"]{1,256})"\s*,\s*"(?:arguments|parameters)"\s*:'
)


def brackets(*strings: str) -> str:
    """A pattern for a JSON object or list. It skips strings, so a bracket or a closing tag within one ends nothing."""
    inside = "|".join((*strings, _STRING, "(?&brackets)", r"""[^{}\[\]"'<]++"""))
    return rf"\s*(?P<brackets>[{{\[](?:{inside})*+[}}\]])"


@dataclass(frozen=True, eq=False)
class Syntax:
    """One way to write a call. The call's text matches `opening`, `body` and `closing`, in that order."""

    opening: str
    body: str = brackets()
    closing: str = ""
    begins: str = r"\s*\{"  # The text after `opening` must begin like this, or it is no call of this syntax.
    # The keys of a response template's field that turn the body into a call, or into a list of calls.
    parsing: dict[str, Any] = field(default_factory=lambda: {"content": "json"} | _NAMED)
    has_text_values: bool = False  # whether parsing gives each argument as text, whatever its type
    mending: tuple[str, str] | None = None  # a substitution that is made before the call is parsed
    # If the arguments may be JSON, a schema can steer them. This pattern then finds the text just before them, with the
    # group `name`. It is searched for in the text since the last call's arguments.
    before_json: str | None = None
    encloses: bool = False  # whether a brace follows the arguments, as in {"name": ..., "arguments": ...}
    is_bare: bool = False  # With no marker, a call counts only if it names a tool and the answer holds nothing else.

    def has_marker(self, spelling: str) -> bool:
        """Whether the patterns spell out this token."""
        return spelling in (self.opening + self.body + self.closing).replace("\\", "")


@dataclass(frozen=True, eq=False)
class CallForm:
    """A family's syntaxes, the first of which is its usual one. `write` makes a call's text from name and arguments."""

    name: str
    syntaxes: tuple[Syntax, ...]
    write: Callable[[str, Any], str]
    sign: str | None = None  # Instructions or a vocabulary that hold this marker belong to this form.


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _named(opening: str, closing: str = "") -> Syntax:
    """The syntax in which `opening` names the tool, and the arguments follow as JSON."""
    return Syntax(opening, closing=closing, before_json=opening)


def _or_the_end(tag: str) -> str:
    return rf"\s*(?:{regex.escape(tag)}|\Z)" if tag else ""


def _enclosed(opening: str, closing: str, begins: str = r"\s*\[?\s*\{", is_bare: bool = False) -> Syntax:
    """The syntax in which a JSON object, or each in a list, holds the name and the arguments."""
    return Syntax(
        opening, closing=closing, begins=begins, parsing={"content": "json"}, is_bare=is_bare,
        before_json=rf"(?:{opening}\s*(?:\[\s*)?|\A\s*,\s*){_UP_TO_ARGUMENTS}", encloses=True,
    )  # fmt: skip


_BEGINS_BARE = rf"(?:\[\s*)?{_UP_TO_ARGUMENTS}"
BARE = _enclosed(r"(?:<\|python_tag\|>)?", ";?", _BEGINS_BARE, is_bare=True)
FENCED = _enclosed(r"```(?:json)?\s*", _or_the_end("```"), _BEGINS_BARE, is_bare=True)


def json_between(opening: str, closing: str, key: str = "arguments", is_list: bool = False) -> CallForm:
    """The form that writes {"name": ..., key: ...} between two texts, either of which may be empty."""

    def write(name: str, arguments: Any) -> str:
        call = {"name": name, key: arguments}
        return opening + _json([call] if is_list else call) + closing

    if not (tag := opening.strip()):
        return CallForm("bare JSON", (BARE,), write)
    return CallForm(f"JSON after {tag}", (_enclosed(regex.escape(tag), _or_the_end(closing.strip())),), write, tag)


def _parameters(template: str, arguments: Any) -> str:
    """Write each argument into `template`, with a string as it is and any other value as JSON."""
    if not isinstance(arguments, dict):
        return str(arguments)
    return "".join(template.format(key, x if isinstance(x, str) else _json(x)) for key, x in arguments.items())


def _write_xml(name: str, arguments: Any) -> str:
    parameters = _parameters("<parameter={}>\n{}\n</parameter>\n", arguments)
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def _write_pairs(name: str, arguments: Any) -> str:
    pairs = _parameters("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n", arguments)
    return f"<tool_call>{name}\n{pairs}</tool_call>"


def _write_python(name: str, arguments: Any) -> str:
    is_object = isinstance(arguments, dict)
    listed = ", ".join(f"{key}={_json(value)}" for key, value in arguments.items()) if is_object else arguments
    return f"<|tool_call_start|>[{name}({listed})]<|tool_call_end|>"


def _tags(pattern: str) -> dict[str, Any]:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}} | _NAMED


_FUNCTION = r"(?:<tool_call>\s*)?<function=(?P<name>[^>\n]+)>"
_XML = Syntax(
    _FUNCTION,
    body=r"(?:\s*<parameter=[^>\n]+>.*?</parameter>)?",
    closing=r"\s*</function>(?:\s*</tool_call>|\s*\Z|(?=\s*<function=))",
    begins=r"\s*<",
    has_text_values=True,
    # The template puts one line break on either side of a value. All other white space belongs to the value.
    parsing=_tags(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))"),
)
# A strict tool's arguments are steered as JSON, and the model then closes whichever tags it believes to be open.
_JSON_IN_XML = _named(_FUNCTION, r"\s*(?:</parameter>\s*)?(?:</function>)?" + _or_the_end("</tool_call>"))
_PAIRS = Syntax(
    r"<tool_call>(?P<name>[\w.-]+)",
    body=r"(?:\s*<arg_key>.*?</arg_value>)?",
    closing=r"\s*</tool_call>",
    begins=r"\s*<",
    has_text_values=True,
    parsing=_tags(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>(?=\s*(?:<arg_key>|\Z))"),
)
_GEMMA_OPENING = r"<\|tool_call>call:(?P<name>[^{\s]+)(?=\{)"
_GEMMA = Syntax(
    _GEMMA_OPENING,
    body=brackets(_GEMMA_STRING),
    closing=_or_the_end("<tool_call|>"),
    parsing={"content": "json", "content_args": {"string_delims": [[_GEMMA_QUOTE] * 2]}} | _NAMED,
    # This quotes the keys. transformers' `unquoted_keys` would miss one such as file-name.
    mending=(rf'(?:{_GEMMA_STRING}|{_STRING})(*SKIP)(*FAIL)|(?<=[{{,])\s*([^\s"<{{}}\[\],:]+)\s*:', r'"\1":'),
    before_json=_GEMMA_OPENING,
)
_PYTHON = Syntax(
    r"<\|tool_call_start\|>",
    body=brackets(_PYTHON_STRING),
    closing=_or_the_end("<|tool_call_end|>"),
    begins=r"\s*\[\s*\w",
    parsing={"content": "python-call-list"},
)
# gpt-oss names the recipient either before or after the channel.
_RECIPIENT = r" to=functions\.(?P<name>[^\s<]+)"
_CHANNEL = _named(
    rf"(?:<\|start\|>assistant)?(?:{_RECIPIENT}<\|channel\|>\w+|<\|channel\|>\w+{_RECIPIENT})"
    r"(?: ?(?:<\|constrain\|>)? ?\w+)? ?<\|message\|>"
)
_DEEPSEEK_CALLS, _DEEPSEEK_CALL, _DEEPSEEK_NAME, _DEEPSEEK_END, _DEEPSEEK_ALL_END = (
    f"<\uff5ctool\u2581{word}\uff5c>".replace(" ", "\u2581")
    for word in ("calls begin", "call begin", "sep", "call end", "calls end")
)
_DEEPSEEK_OPENING = f"(?:{_DEEPSEEK_CALLS})?{_DEEPSEEK_CALL}"
_DEEPSEEK_CLOSING = rf"\s*(?:```)?{_DEEPSEEK_END}\s*(?:{_DEEPSEEK_ALL_END}|(?={_DEEPSEEK_CALL})|\Z)"

# With one of these tokens a model waits for its tools' results. Not every generation config lists it as an end token.
WAITING_TOKENS = "<|call|>", "<|tool_response>", "<|eom_id|>", "<|observation|>"

TAGGED_JSON = json_between("<tool_call>\n", "\n</tool_call>")
_MISTRAL_LIST = json_between("[TOOL_CALLS]", "", is_list=True)
# A model with no form of its own is asked for bare JSON. Many such models have also learnt the tags.
PLAIN_JSON = CallForm("bare JSON", (BARE, *TAGGED_JSON.syntaxes), json_between("", "").write)

# A form whose sign another form also has comes before that one.
FORMS = (
    CallForm(
        "Qwen's XML",
        (_XML, _JSON_IN_XML, *TAGGED_JSON.syntaxes),
        _write_xml,
        "<parameter=",
    ),
    CallForm("GLM's keys and values", (_PAIRS, *TAGGED_JSON.syntaxes), _write_pairs, "<arg_key>"),
    CallForm(
        "Mistral's markers",
        (_named(r"\[TOOL_CALLS\](?P<name>[^\s\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]"), *_MISTRAL_LIST.syntaxes),
        lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{_json(arguments)}",
        "[ARGS]",
    ),
    _MISTRAL_LIST,
    CallForm(
        "gpt-oss's channels",
        (_CHANNEL,),
        lambda name, arguments: f"<|channel|>commentary to=functions.{name} json<|message|>{_json(arguments)}",
        "<|channel|>",
    ),
    CallForm(
        "Gemma's markers",
        (_GEMMA,),
        lambda name, arguments: f"<|tool_call>call:{name}{_json(arguments)}<tool_call|>",
        "<|tool_call>",
    ),
    CallForm(
        "LFM2's Python calls",
        (_PYTHON, *json_between("<|tool_call_start|>", "<|tool_call_end|>").syntaxes),
        _write_python,
        "<|tool_call_start|>",
    ),
    CallForm(
        "DeepSeek's markers",
        (
            _named(rf"{_DEEPSEEK_OPENING}function{_DEEPSEEK_NAME}(?P<name>[^\s{{]+)\s*```json", _DEEPSEEK_CLOSING),
            _named(rf"{_DEEPSEEK_OPENING}(?!function<)(?P<name>[^\s<]+){_DEEPSEEK_NAME}", _DEEPSEEK_CLOSING),
        ),
        lambda name, arguments: (
            f"{_DEEPSEEK_CALLS}{_DEEPSEEK_CALL}function{_DEEPSEEK_NAME}{name}\n```json\n{_json(arguments)}\n```"
            f"{_DEEPSEEK_END}{_DEEPSEEK_ALL_END}"
        ),
        _DEEPSEEK_CALLS,
    ),
    TAGGED_JSON,
    CallForm("Llama's bare JSON", (BARE,), json_between("", "", "parameters").write, "<|python_tag|>"),
)
