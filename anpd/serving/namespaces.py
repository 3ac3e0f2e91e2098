"""The Responses API groups tools in namespaces. A model knows only functions, so it sees `namespace__name`."""

from typing import Any

from anpd.serving.checks import MOST_TOOLS, is_list_of
from anpd.serving.completions import Json


def flat_name(item: Json) -> str:
    """The name that the model knows for a call, or for the tool that `tool_choice` names."""
    return f"{item['namespace']}__{item['name']}" if item.get("namespace") else item["name"]


def flattened(body: Json) -> tuple[Json, dict[str, Json]]:
    """Return `body` without namespaces, and the `namespace` and `name` that each flat name stands for."""
    tools, names = [], dict[str, Json]()
    for tool in body.get("tools", ()):
        if tool.get("type") != "namespace":
            tools.append(tool)
            continue
        members: Any = tool.get("tools")
        if not (
            members and is_list_of(members, dict) and all(isinstance(x.get("name"), str) for x in [tool, *members])
        ):
            raise ValueError(
                "A tool of the type 'namespace' lacks a name or tools. Give each of its tools as a function."
            )
        for member in members:
            own = {"namespace": tool["name"], "name": member["name"]}
            names[name := flat_name(own)] = own
            # The namespace's description may be long, so only its first tool gets it.
            described = (tool, member) if member is members[0] else (member,)
            description = " ".join(str(each["description"]) for each in described if each.get("description"))
            tools.append(member | {"name": name, "description": description})
    if len(tools) > MOST_TOOLS:
        raise ValueError(f"There are {len(tools)} tools with those in namespaces. Give up to {MOST_TOOLS}.")
    if len(flat := [x["name"] for x in tools if str(x.get("name")) in names]) > len(names):
        raise ValueError(
            f"Two tools are both called {max(flat, key=flat.count)[:64]!r} with their namespaces. Rename one."
        )
    return body | {"tools": tools, "tool_choice": _choice(body.get("tool_choice", "auto"))}, names


def _choice(choice: Any) -> Any:
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        return choice | {"tools": list(map(_choice, choice["tools"]))}
    return choice | {"name": flat_name(choice)} if isinstance(choice, dict) and "name" in choice else choice
