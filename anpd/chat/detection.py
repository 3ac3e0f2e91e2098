"""Find out from a chat template how its model writes tool calls and reasoning. The model's type is never asked."""

from collections.abc import Collection
from typing import Any

import regex

from anpd.chat import calls, reasoning
from anpd.chat.calls import CallForm, Syntax
from anpd.chat.reasoning import REASONING_KEYS, ReasoningForm
from anpd.chat.reply import ParsedCall, parsed
from anpd.frontend.models import as_list

MARK = "anpd_mark"  # A template supports a feature if this word appears in a trial prompt that uses the feature.
QUESTION = {"role": "user", "content": "a"}
TOOL = {
    "type": "function",
    "function": {
        "name": "anpd_tool",
        "description": "a",
        "parameters": {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": []},
    },
}
_CALL = ParsedCall("anpd_tool", {"a": "b"})
_CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00000", "type": "function", "function": _CALL._asdict()}],
}
_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"


class Probe:
    """Renders trial prompts. `variables` are those that the template gets by default."""

    def __init__(self, tokenizer: Any, variables: dict[str, Any]) -> None:
        self._tokenizer, self._variables = tokenizer, variables
        self._vocabulary: Collection[str] = tokenizer.get_added_vocab()
        # A tokenizer may say how its replies are parsed. That counts only where the chat template shows no known form.
        self._declared = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
        self._instructions = self.prompt(QUESTION, tools=[TOOL])

    def prompt(self, *messages: dict[str, Any], **options: Any) -> str:
        """The prompt for `messages`, which is empty if the template refuses them."""
        try:
            return self._tokenizer.apply_chat_template(list(messages), tokenize=False, **self._variables, **options)
        except Exception:  # A template may raise any error.
            return ""

    def call_form(self) -> CallForm | None:
        """The form of a sample call, or else the form that the instructions or the vocabulary point to."""
        sample = self.prompt(QUESTION, _CALLING, tools=[TOOL])
        if form := next((form for form in calls.FORMS if _is_in(form.syntaxes[0], sample)), None):
            return form
        if form := self._json_in(sample) or self._declared_calls():
            return form
        if sample.count(_CALL.name) > self._instructions.count(_CALL.name):
            return None  # The template prints calls in a form that we cannot read.
        places = self._instructions, self._vocabulary
        return next((form for place in places for form in calls.FORMS if form.sign and form.sign in place), None)

    def lists_tools(self) -> bool:
        return _CALL.name in self._instructions

    def marks_results(self) -> bool:
        """False if a tool's result looks just like a user's message. A model then often calls the tool again."""
        as_result, as_user = (self.prompt(QUESTION, _CALLING, QUESTION | {"role": role}) for role in ("tool", "user"))
        return not as_result or as_result != as_user

    def reasoning_form(self) -> ReasoningForm | None:
        places = str(self._tokenizer.chat_template), self._vocabulary
        if form := next((form for place in places for form in reasoning.FORMS if form.sign in place), None):
            return form
        field: dict[str, Any] = next((self._declared[key] for key in REASONING_KEYS if key in self._declared), {})
        opening, closing = field.get("open"), field.get("close")
        if isinstance(opening, str) and isinstance(closing, str):
            return ReasoningForm(opening, closing, closing, is_first=False)
        return None

    def reasoning_key(self) -> str | None:
        """The key of a message from which the template prints earlier reasoning."""
        for key in REASONING_KEYS:
            for message in (_CALLING, {"role": "assistant", "content": "b"}):
                if MARK in self.prompt(QUESTION, message | {key: MARK}):
                    return key
        return None

    def _json_in(self, sample: str) -> CallForm | None:
        """The form of a call that is JSON between tags of any name, or between none."""
        before, mark, after = self.prompt(QUESTION, {"role": "assistant", "content": MARK}, tools=[TOOL]).partition(
            MARK
        )
        if not (mark and sample.startswith(before)):
            return None
        written = sample.removeprefix(before).removesuffix(after)
        for found in regex.finditer(calls.brackets(), written, overlapped=True):
            start, end = found.span("brackets")
            if parsed(calls.BARE, written[start:end]) == [_CALL] and '"' not in written[:start]:
                closing = regex.match(rf"\s*(?:{_TAG})|", written[end:])
                key = "parameters" if '"parameters"' in found[0] else "arguments"
                return calls.json_between(written[:start], closing[0] if closing else "", key, written[start] == "[")
        return None

    def _declared_calls(self) -> CallForm | None:
        field = self._declared.get("tool_calls", {})
        if not (opening := _pattern(field, "open")):
            return None
        keys = "content", "content_args", "transform", "transform_each"
        parsing = {key: field[key] for key in keys if key in field}
        # Values in tags are text, unless the field says how each is parsed.
        are_text = field.get("content") == "xml-inline" and field.get("content_args", {}).keys() == {"tag_pattern"}
        syntax = Syntax(opening, ".*?", _pattern(field, "close") or r"\Z", "", parsing, has_text_values=are_text)
        return CallForm("the tokenizer's response template", (syntax,), calls.PLAIN_JSON.write)


def _is_in(syntax: Syntax, sample: str) -> bool:
    heads = regex.finditer(rf"{syntax.opening}(?={syntax.begins}){syntax.body}", sample, flags=regex.DOTALL)
    return not syntax.is_bare and any(parsed(syntax, head[0]) == [_CALL] for head in heads)


def _pattern(field: dict[str, Any], key: str) -> str | None:
    """The pattern of a response template's delimiter, which may be given as one literal, several, or a pattern."""
    pattern = field.get(f"{key}_pattern") or "|".join(map(regex.escape, as_list(field.get(key))))
    return f"(?:{pattern})" if pattern else None
