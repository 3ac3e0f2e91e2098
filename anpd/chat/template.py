"""A model's chat template: it turns messages and tools into a prompt, and tells how the reply is to be read."""

import contextlib
import functools
import inspect
import itertools
import json
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from anpd.chat import calls, detection
from anpd.chat.detection import MARK, QUESTION, Probe
from anpd.chat.history import INSTRUCTING, Message, Rewriter
from anpd.chat.reply import Reply, Specials, Tools
from anpd.frontend.text_stream import TextStream
from anpd.warn import warn_once

Tool = dict[str, Any]  # {"type": "function", "function": {"name": ..., "parameters": ...}}
NO_THINKING = {"enable_thinking": False, "thinking": False}  # Templates know this switch by either name.
# Variables are passed to `apply_chat_template`, so they must not set that method's own parameters. With
# `chat_template`, for example, a server's client could run any template.
RESERVED = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "processor_kwargs", "messages"}
_MOST_SECONDS = 10.0  # of processor time, for one prompt


class Template:
    """`variables` are the template's defaults, such as `enable_thinking`. `end_tokens` are the ids that end a reply."""

    def __init__(
        self, tokenizer: Any, variables: dict[str, Any] | None = None, end_tokens: Collection[int] = ()
    ) -> None:
        self._tokenizer, self._variables, self._text = tokenizer, variables or {}, str(tokenizer.chat_template)
        probe = Probe(tokenizer, self._variables)
        form, self.reasoning = probe.call_form(), probe.reasoning_form()
        self.calls = form or calls.PLAIN_JSON
        self._knows_tools = form is not None and probe.lists_tools()
        self._marks_results = probe.marks_results()
        # A model of any family may forget its markers, as SmolLM3 does at times after it has reasoned.
        self.syntaxes = tuple(dict.fromkeys((*self.calls.syntaxes, calls.BARE, calls.FENCED)))
        self._rewriter = Rewriter(self.calls, self.reasoning, probe.reasoning_key())
        # Many templates print any role that they are given. But the model was only trained on the roles that its
        # template names.
        developer = {"role": "developer", "content": MARK}
        self._has_developer = self.mentions("developer") and MARK in probe.prompt(developer, QUESTION)
        added = tokenizer.added_tokens_decoder.items()
        self.waiting_tokens = [number for number, token in added if token.content in calls.WAITING_TOKENS]
        ends = {*end_tokens, *self.waiting_tokens, tokenizer.eos_token_id}
        self._specials = {number: token.content for number, token in added if token.special and number not in ends}
        self._call_markers, self._reasoning_markers = (
            {number for number, spelling in self._specials.items() if any(x.has_marker(spelling) for x in forms)}
            for forms in (self.syntaxes, [self.reasoning] if self.reasoning else [])
        )

    def mentions(self, word: str) -> bool:
        """Whether the template's source has this word, such as a variable's name."""
        return word in self._text

    def render(
        self, messages: list[Message], tools: Sequence[Tool] = (), variables: dict[str, Any] | None = None
    ) -> str:
        """The prompt that asks for the next reply. `history.py` describes the messages."""
        variables = self._variables | (variables or {})
        if not self._has_developer:
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        with _time_limit():
            prompt = self._with_tools(messages, list(tools), variables)
        if self.reasoning and variables.get("enable_thinking") is False:
            # A template may have no such switch. Its model then finds that its reasoning is already over.
            thinks = self.mentions(self.reasoning.opening.strip()) and not self.mentions("enable_thinking")
            return self._past_reasoning(prompt, skips=thinks)
        return prompt

    def before_answer(self, prompt: str) -> str:
        """Extend `prompt` to where the answer itself begins. That is for an answer that a grammar steers throughout."""
        return self._past_reasoning(prompt, skips=False) + self.reasoning.before_answer if self.reasoning else prompt

    def reply(
        self, prompt: str, tools: Sequence[Tool] = (), withheld: Collection[str] = (), is_json: bool = False
    ) -> Reply:
        """A reader for one reply to `prompt`. A call to a `withheld` tool is text, with its markers.

        A reply that `is_json` has no reasoning, and its calls are bare.
        """
        reasoning, syntaxes = (None, (calls.BARE,)) if is_json else (self.reasoning, self.syntaxes)
        parameters = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        markers = self._reasoning_markers | (self._call_markers if tools or withheld else set())
        return Reply(
            TextStream(self._tokenizer),
            reasoning,
            reasoning.left_by(prompt) if reasoning else "",
            Tools(syntaxes if tools else (), parameters, withheld),
            Specials(self._specials, markers),
        )

    def _past_reasoning(self, prompt: str, skips: bool) -> str:
        """Close the reasoning if `prompt` has opened it. With `skips`, write an empty one if `prompt` has none."""
        assert self.reasoning
        begun = self.reasoning.left_by(prompt)
        if begun == self.reasoning.opening:
            return prompt + self.reasoning.closing
        return prompt + self.reasoning.write("") if skips and not begun else prompt

    def _with_tools(self, messages: list[Message], tools: list[Tool], variables: dict[str, Any]) -> str:
        if not tools:
            return self._prompt(messages, None, variables, self._knows_tools)
        if self._knows_tools:
            # Some templates need the fields that OpenAI's API lets a client leave out.
            defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
            for listed in (tools, [tool | {"function": defaults | tool["function"]} for tool in tools]):
                with contextlib.suppress(Exception):
                    prompt, name = self._prompt(messages, listed, variables, True), tools[0]["function"]["name"]
                    if name in prompt or json.dumps(name) in prompt:
                        return prompt
        at = _leading_instructions(messages)
        described = [*messages[:at], {"role": "system", "content": self._description(tools)}, *messages[at:]]
        prompt = self._prompt(described, None, variables, knows_tools=False)
        if self._knows_tools:
            warn_once("the chat template fails on a request's tools or drops them, so they go in the system message")
        return prompt

    def _prompt(
        self, messages: list[Message], tools: list[Tool] | None, variables: dict[str, Any], knows_tools: bool
    ) -> str:
        if (leading := _leading_instructions(messages)) > 1:  # A template takes at most one system message.
            text = "\n\n".join(message["content"] for message in messages[:leading])
            messages = [messages[leading - 1] | {"content": text}, *messages[leading:]]
        apply = functools.partial(
            self._tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False, **variables
        )
        trial = functools.partial(apply, tools=tools and [detection.TOOL])
        return apply(self._rewriter.fitted(messages, trial, knows_tools and self._marks_results), tools=tools)

    def _description(self, tools: list[Tool]) -> str:
        """Instructions for the system message, for a template that has no place for tools."""
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.calls.write("function_name", {"argument1": "value1", "argument2": "value2"})
        return (
            f"You can call these functions:\n{listed}\n"
            f"If you need one, answer with nothing but a call such as {example}\nOtherwise answer in plain words."
        )


def _leading_instructions(messages: list[Message]) -> int:
    return next((i for i, message in enumerate(messages) if message["role"] not in INSTRUCTING), len(messages))


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """Raise ValueError at the first Python call after the time is up. Some templates take quadratic time."""
    deadline, earlier, calls = time.thread_time() + _MOST_SECONDS, sys.gettrace(), itertools.count()

    def check(*_: object) -> None:
        if next(calls) % 64 == 0 and time.thread_time() > deadline:
            raise _TimeIsUp

    sys.settrace(check)
    try:
        yield
    except _TimeIsUp:
        raise ValueError(
            f"The chat template needs more than {_MOST_SECONDS:g} seconds for this prompt. "
            "Send fewer messages or tools."
        ) from None
    finally:
        sys.settrace(earlier)


class _TimeIsUp(BaseException):
    """This is no `Exception`, since Jinja catches those in places."""
