"""Rewrite a conversation, as little as possible, so that a chat template prints all of it and in order.

Templates refuse or drop all sorts of things: two calls in one message, a later system message, two turns of one role.
So each rewriting is tried on a skeleton of the conversation, in which every text is a mark that can be looked for. If
a template prints only the first of two calls, the second mark is missing, and the next rewriting gives each call a
message of its own. The first rewriting that shows every mark is then applied to the real conversation.

A message has a `role` and a string as its `content`. It may have `reasoning`, `tool_calls`, `tool_call_id` and `name`.
"""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from anpd.chat.calls import CallForm
from anpd.chat.reasoning import REASONING_KEYS, ReasoningForm

Message = dict[str, Any]
Rewrite = Callable[[list[Message]], list[Message]]
ROLES = "system", "developer", "user", "assistant", "tool"
INSTRUCTING = "system", "developer"
# A mark holds its message's number and a letter: "s" for instructions, "r" for reasoning and "t" for any other text.
_MARK = re.compile(r"anpd(\d+)([srt])\d*x")
_END = 8  # of the assistant's replies, at either end of a long conversation
# Without these sentences, a small model often calls the same function again and again.
_AFTER_RESULTS = "Now answer the question in plain words. Call another function only if something is still missing."


@dataclass(frozen=True)
class Rewriter:
    """`reasoning_key` is the key from which the template prints reasoning, if there is one."""

    calls: CallForm
    reasoning: ReasoningForm | None
    reasoning_key: str | None

    def fitted(
        self, messages: list[Message], render: Callable[[list[Message]], str], knows_tools: bool
    ) -> list[Message]:
        """Unless the template `knows_tools`, calls and results become text, even if it would print their roles."""
        messages = _with_results_in_order(messages)
        skeleton = _skeleton(messages)
        rewrite, prompt = self._search(self._with_reasoning(skeleton), render, knows_tools)
        # A template may drop the reasoning of earlier turns, as its model was trained without it. But the model needs
        # the reasoning behind the calls of this turn.
        shown = {int(number) for number, letter in _MARK.findall(prompt) if letter == "r"}
        if lost := {i for i in range(_turn_start(messages), len(messages)) if "reasoning" in messages[i]} - shown:
            rewrite, _ = self._search(self._with_reasoning(skeleton, lost), render, knows_tools)
        return rewrite(self._with_reasoning(messages, lost))

    def _search(
        self, skeleton: list[Message], render: Callable[[list[Message]], str], knows_tools: bool
    ) -> tuple[Rewrite, str]:
        """The first rewriting under which the template prints all of `skeleton`, and the prompt for it."""
        tried, ends = list[list[Message]](), _ends(skeleton)
        for rewrite in self._rewrites(knows_tools):
            if (candidate := rewrite(skeleton)) in tried:
                continue
            tried.append(candidate)
            try:
                if ends:
                    _whole_prompt(rewrite(ends), render)
                return rewrite, _whole_prompt(candidate, render)
            except Exception as error:  # A template may raise any error.
                failure = error
        raise failure

    def _rewrites(self, knows_tools: bool) -> Iterator[Rewrite]:
        """Yield the rewritings, from the one that changes least to the one that changes most."""

        def without_tools(messages: list[Message]) -> list[Message]:
            return _results_as_text(self._calls_as_text(messages))

        def thinking_aloud(messages: list[Message]) -> list[Message]:
            return _one_call_each(self._text_as_reasoning(messages))

        for_tools: list[Rewrite] = [list, thinking_aloud, _one_call_each, self._calls_as_text] if knows_tools else []
        for_turns: list[Rewrite] = [list, _alternating, functools.partial(_alternating, has_system=False)]
        pairs = [*itertools.product([*for_tools, without_tools], for_turns), (without_tools, _one_turn)]
        return (functools.partial(_in_turn, *pair) for pair in pairs)

    def _with_reasoning(self, messages: list[Message], as_text: Collection[int] = ()) -> list[Message]:
        """Put each reasoning where the template prints it. In the messages `as_text`, it gets no markers."""
        placed = []
        for number, message in enumerate(map(dict, messages)):
            if reasoning := message.pop("reasoning", None):
                if number in as_text or not (self.reasoning_key or self.reasoning):
                    message["content"] = _joined(reasoning, message["content"])
                elif self.reasoning_key:
                    message[self.reasoning_key] = reasoning
                elif self.reasoning:
                    message["content"] = self.reasoning.write(reasoning) + message["content"]
            placed.append(message)
        return placed

    def _text_as_reasoning(self, messages: list[Message]) -> list[Message]:
        """Add the text beside each of this turn's calls to its reasoning. As a message, it would end the turn."""
        rewritten = list(map(dict, messages))
        for message in rewritten[_turn_start(messages) :]:
            if (key := self.reasoning_key) and message["content"] and "tool_calls" in message:
                message |= {key: _joined(message.get(key, ""), message["content"]), "content": ""}
        return rewritten

    def _calls_as_text(self, messages: list[Message]) -> list[Message]:
        rewritten = list(map(dict, messages))
        for message in rewritten:
            if functions := [call["function"] for call in message.pop("tool_calls", ())]:
                written = "\n".join(self.calls.write(each["name"], each["arguments"]) for each in functions)
                is_apart = not message["content"] or message["content"].endswith("\n")
                message["content"] += written if is_apart else f"\n{written}"
        return rewritten


def _in_turn(first: Rewrite, second: Rewrite, messages: list[Message]) -> list[Message]:
    return second(first(messages))


def _turn_start(messages: list[Message]) -> int:
    """The place of the user's last message."""
    return max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)


def _skeleton(messages: list[Message]) -> list[Message]:
    skeleton = list(map(dict, messages))
    for number, message in enumerate(skeleton):
        if message["content"].strip():
            message["content"] = f"anpd{number}{'s' if message['role'] in INSTRUCTING else 't'}x"
        if "reasoning" in message:
            message["reasoning"] = f"anpd{number}rx"
        for place, call in enumerate(message.pop("tool_calls", ())):
            function, mark = call["function"], f"anpd{number}t{place}x"
            arguments = {"a": mark} if isinstance(function["arguments"], dict) else mark
            message.setdefault("tool_calls", []).append(call | {"function": function | {"arguments": arguments}})
    return skeleton


def _ends(messages: list[Message]) -> list[Message]:
    """A long conversation without its middle, or nothing if it is short.

    Some templates take quadratic time. Most rewritings that fail already fail on this part, and much sooner.
    """
    replies = [i for i in range(1, len(messages)) if messages[i]["role"] == "assistant" != messages[i - 1]["role"]]
    return messages[: replies[_END]] + messages[replies[-_END] :] if len(replies) > 4 * _END else []


def _whole_prompt(skeleton: list[Message], render: Callable[[list[Message]], str]) -> str:
    """The prompt, or ValueError if it lacks a message or has one out of order. Instructions may stand anywhere."""
    prompt, at = render(skeleton), 0
    for message in skeleton:
        for mark in _MARK.finditer(str([message.get(key) for key in (*REASONING_KEYS, "content", "tool_calls")])):
            if mark[2] == "t":
                at = prompt.find(mark[0], at)
            if at < 0 or (mark[2] == "s" and mark[0] not in prompt):
                role = message["role"]
                cure = "Use another template" if role in ROLES else f"Use one of {', '.join(ROLES)}"
                raise ValueError(f"The chat template leaves out messages with the role {role[:60]!r}. {cure}.")
    return prompt


def _exchanges(messages: list[Message]) -> Iterator[tuple[Message, list[tuple[int, Message]]]]:
    """Yield each message with the results of its calls. Each result comes with the place of its call."""
    at = 0
    while at < len(messages):
        message, results, at = messages[at], list[tuple[int, Message]](), at + 1
        ids = [call.get("id") for call in message.get("tool_calls", ())]
        places = {name: place for place, name in enumerate(ids)} if len(set(ids)) == len(ids) else {}
        while ids and at < len(messages) and messages[at]["role"] == "tool":
            results.append(
                (places.get(messages[at].get("tool_call_id"), min(len(results), len(ids) - 1)), messages[at])
            )
            at += 1
        yield message, sorted(results, key=lambda result: result[0])


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Most templates print no ids, so only its place or its tool's name can say to which call a result belongs."""
    ordered = []
    for message, results in _exchanges(messages):
        ordered.append(message)
        ordered += [{"name": message["tool_calls"][place]["function"]["name"]} | each for place, each in results]
    return ordered


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Give each call a message of its own, with no text, its result next, and an id as short as Mistral's."""
    rewritten: list[Message] = []
    for message, results in _exchanges(messages):
        if "tool_calls" not in message:
            rewritten.append(message)
            continue
        if message["content"]:
            rewritten.append({"role": message["role"], "content": message["content"]})
        by_place = {place: list(own) for place, own in itertools.groupby(results, key=lambda result: result[0])}
        for place, call in enumerate(message["tool_calls"]):
            name, rest = f"call{len(rewritten):05}", {"role": message["role"]} if place else message
            rewritten.append(rest | {"content": "", "tool_calls": [call | {"id": name}]})
            rewritten += [result | {"tool_call_id": name} for _, result in by_place.get(place, ())]
    return rewritten


def _results_as_text(messages: list[Message]) -> list[Message]:
    rewritten: list[Message] = []
    for is_result, run in itertools.groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"{each.get('name', 'The function')} returned: {each['content']}" for each in run)
            rewritten.append({"role": "user", "content": _joined(*results, _AFTER_RESULTS)})
        else:
            rewritten += run
    return rewritten


def _alternating(messages: list[Message], has_system: bool = True) -> list[Message]:
    """Make a user speak first, and join turns of one role. Instructions become the user's, unless they come first."""
    leading = int(has_system and messages[0]["role"] in INSTRUCTING)
    turns: list[Message] = [{"role": "user", "content": ""}]
    for message in messages[leading:]:
        role, last = "user" if message["role"] in INSTRUCTING else message["role"], turns[-1]
        if role == last["role"] != "tool" and "tool_calls" not in last | message:
            turns[-1] = last | message | {"role": role, "content": _joined(last["content"], message["content"])}
        elif role != "assistant" or any(value for key, value in message.items() if key != "role"):
            turns.append(message | {"role": role})
    return messages[:leading] + turns


def _one_turn(messages: list[Message]) -> list[Message]:
    """Write the whole conversation into one message, for a template that prints only one."""
    if any(message["role"] not in ROLES for message in messages):
        return messages
    return [{"role": "user", "content": _joined(*(f"{each['role']}: {each['content']}" for each in messages))}]


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
