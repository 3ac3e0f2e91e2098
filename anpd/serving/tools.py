"""A request's tools, and the JSON form of a call that is forced."""

import json
from typing import Any, NamedTuple

from anpd.chat.template import Tool
from anpd.serving.schemas import Schema, relocated
from anpd.warn import warn_once

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_DEFINED_BY_CLIENT = "custom", "namespace"  # Every other type of tool but "function" is one of OpenAI's own.


class Offer(NamedTuple):
    tools: list[Tool]  # the functions that the model may call
    must_call: bool
    withheld: frozenset[str]  # the names of the request's other functions


def offered(body: dict[str, Any]) -> Offer:
    given, choice = body.get("tools", []), body.get("tool_choice", "auto")
    tools = [_nested(tool) for tool in given if _is_function(tool)]
    every = frozenset(map(name_of, tools))
    if isinstance(choice, dict):
        allowed = choice.get("allowed_tools", choice)
        named, choice = (
            (allowed["tools"], allowed["mode"]) if choice.get("type") == "allowed_tools" else ([choice], "required")
        )
        names = {name_of(_nested(tool)) for tool in named if _is_function(tool)}
        if missing := sorted(names - every):
            raise ValueError(f"tool_choice names {missing[0][:64]!r}, which is not in tools. Add it there.")
        tools = [tool for tool in tools if name_of(tool) in names]
    if choice not in ("auto", "none", "required"):
        raise ValueError(f'The mode in tool_choice is {json.dumps(choice)[:60]}. Give "auto" or "required".')
    if choice == "required" and not tools:
        raise ValueError(
            "tool_choice asks for a call, but there are no tools of the type function to choose from. "
            'Add some, or set tool_choice to "auto".'
        )
    tools = [] if choice == "none" else tools
    return Offer(tools, choice == "required", every.difference(map(name_of, tools)))


def name_of(tool: Tool) -> str:
    return tool["function"]["name"]


def is_strict(tool: Tool) -> bool:
    return bool(tool["function"].get("strict"))


def arguments_schema(tool: Tool) -> Schema:
    place, parameters = f"the tool {name_of(tool)[:64]!r}", tool["function"].get("parameters") or _NO_ARGUMENTS
    if not isinstance(parameters, dict):
        raise ValueError(f"The parameters of {place} are not an object. Give a JSON schema.")
    return Schema(place, {"type": "object"} | parameters, is_strict(tool))


def call_schema(tool: Tool) -> Schema:
    arguments = arguments_schema(tool)
    properties = {"name": {"const": name_of(tool)}, "arguments": relocated(arguments.content, "/properties/arguments")}
    content = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return arguments._replace(content=content)


def opening(name: str) -> str:
    """The text of a call up to its arguments, such as `{"name": "book", "arguments": `."""
    return json.dumps({"name": name, "arguments": None}, ensure_ascii=False).removesuffix("null}")


def _is_function(tool: dict[str, Any]) -> bool:
    if tool.get("type") in _DEFINED_BY_CLIENT:
        raise ValueError(f"tools of the type {tool['type']!r} are not supported. Give each tool as a function.")
    if not (is_function := tool.get("type", "function") == "function"):
        warn_once("OpenAI's built-in tools are not supported, and are left out")
    return is_function


def _nested(tool: dict[str, Any]) -> Tool:
    """Bring a tool into the chat API's form. The Responses API puts the function's fields at the top level."""
    function = tool.get("function", {key: value for key, value in tool.items() if key != "type"})
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError('A tool has no name. Give {"type": "function", "function": {"name": "..."}}.')
    return {"type": "function", "function": function}
