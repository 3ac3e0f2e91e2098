"""Use a tool's JSON schema to give a call's arguments their types and their order."""

import json
import urllib.parse
from collections.abc import Iterator
from typing import Any

from anpd.frontend.models import as_list

Schema = dict[str, Any]
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # Some chat templates print values in this way.
_TYPES = {
    dict: {"object"}, list: {"array"}, str: {"string"}, bool: {"boolean"}, type(None): {"null"},
    int: {"integer", "number"}, float: {"number"},
}  # fmt: skip


def typed(arguments: dict[str, str], parameters: Any) -> dict[str, Any]:
    """Read arguments that were written as bare text. A text stays as it is, unless the schema allows what it spells.

    transformers' own casting follows no `$ref`, and would turn "007" into 7 where a string is allowed too.
    """
    schemas = list(_branches(parameters, parameters))
    return {key: _value(text, _types(_of_key(schemas, key, parameters))) for key, text in arguments.items()}


def keys_of(parameters: Any) -> set[str]:
    return {key for schema in _branches(parameters, parameters) for key in _properties(schema)}


def ordered(value: Any, schemas: list[Any], root: Any) -> Any:
    """`value`, with the keys of each object in the order of its schema. A grammar accepts only that order."""
    branches = [branch for schema in schemas for branch in _branches(schema, root)]
    if isinstance(value, list):
        return [ordered(item, [branch.get("items") for branch in branches], root) for item in value]
    if not isinstance(value, dict):
        return value
    keys = [key for branch in branches for key in _properties(branch) if key in value]
    return {key: ordered(value[key], _of_key(branches, key, root), root) for key in dict.fromkeys([*keys, *value])}


def referred_to(schema: Schema, root: Any) -> Any:
    """The part of `root` to which the `$ref` of `schema` points, or None."""
    if not (isinstance(reference := schema.get("$ref"), str) and reference[:2] in ("#", "#/")):
        return None
    target = root
    for step in urllib.parse.unquote(reference).split("/")[1:]:
        try:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
    return target


def _value(text: str, types: set[str]) -> Any:
    try:
        value = _PYTHON_CONSTANTS[text.strip()] if text.strip() in _PYTHON_CONSTANTS else json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    if "string" in types and isinstance(value, float) and repr(value) != text.strip():  # such as the version 1.10
        return text
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return int(value)
    return value if not isinstance(value, str) and (not types or types & _TYPES[type(value)]) else text


def _types(schemas: list[Schema]) -> set[str]:
    """The types that any of `schemas` names, or that its constants have."""
    types = set[str]()
    for schema in schemas:
        types.update(name for name in as_list(schema.get("type")) if isinstance(name, str))
        for constant in as_list(schema.get("enum")) + ([schema["const"]] if "const" in schema else []):
            types |= _TYPES[type(constant)]
        if schema.get("nullable"):
            types.add("null")
    return types


def _of_key(schemas: list[Schema], key: str, root: Any) -> list[Schema]:
    own = (_properties(schema).get(key, schema.get("additionalProperties")) for schema in schemas)
    return [branch for schema in own for branch in _branches(schema, root)]


def _branches(schema: Any, root: Any) -> Iterator[Schema]:
    """`schema`, and each one that it refers to or combines."""
    waiting, seen = [schema], set[int]()
    for branch in waiting:
        if isinstance(branch, dict) and id(branch) not in seen:
            seen.add(id(branch))
            yield branch
            waiting.append(referred_to(branch, root))
            waiting.extend(part for keyword in ("anyOf", "oneOf", "allOf") for part in as_list(branch.get(keyword)))


def _properties(schema: Schema) -> dict[str, Any]:
    return schema["properties"] if isinstance(schema.get("properties"), dict) else {}
