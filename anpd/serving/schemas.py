"""A JSON schema that an answer must fit, and the limits on such schemas."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from anpd.chat.arguments import referred_to
from anpd.serving import wire

_MOST_BYTES = 2 << 20  # for all schemas of one request together
_MOST_PROPERTIES = 10_000  # for all schemas of one request together
_MOST_OPTIONAL = 2000  # in one object, since the time to compile an object grows as the square of this number
_MOST_LEVELS = 100
_MOST_NESTING = 120  # of lists and objects; llguidance reads 128 levels, and `any_of` adds a few
_LONGEST_PATTERN = 10_000  # characters

# These keywords hold schemas by name. Those of `$defs` count only where a `$ref` leads to them.
_NAMED = "properties", "patternProperties", "dependentSchemas"
_NESTED = (
    "items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "additionalProperties", "propertyNames",
    "unevaluatedProperties", "allOf", "anyOf", "oneOf", "not", "if", "then", "else",
)  # fmt: skip


class Schema(NamedTuple):
    place: str  # names the schema in error messages, as in "the tool 'book'"
    content: dict[str, Any]
    strict: bool  # whether a keyword that cannot be enforced is an error


def check_limits(schemas: list[Schema]) -> None:
    """Raise ValueError if `schemas` are too large or too deep. Whether they are valid is llguidance's question."""
    if len(json.dumps([schema.content for schema in schemas])) > _MOST_BYTES:
        raise ValueError(f"The schemas are larger than {_MOST_BYTES >> 20} MiB. Shorten them.")
    count = 0
    for schema in schemas:
        if wire.is_deeper_than(schema.content, _MOST_NESTING):
            raise ValueError(
                f"The schema of {schema.place} has lists and objects nested more than {_MOST_NESTING} deep. Flatten it."
            )
        for part in _parts(schema):
            names, required = _of_type(part, "properties", dict), _of_type(part, "required", list)
            count += len(names)
            if (optional := len(names.keys() - {name for name in required if isinstance(name, str)})) > _MOST_OPTIONAL:
                raise ValueError(
                    f"The schema of {schema.place} has an object with {optional} optional properties, and the limit is "
                    f"{_MOST_OPTIONAL}. List more of them in required, or split the object."
                )
            patterns = _of_type(part, "pattern", str), *_of_type(part, "patternProperties", dict)
            if max(map(len, patterns)) > _LONGEST_PATTERN:
                raise ValueError(
                    f"The schema of {schema.place} has a pattern of over {_LONGEST_PATTERN} characters. Shorten it."
                )
    if count > _MOST_PROPERTIES:
        raise ValueError(f"The schemas have {count} properties, and the limit is {_MOST_PROPERTIES}. Leave some out.")


def any_of(schemas: list[Schema]) -> dict[str, Any]:
    if len(schemas) == 1:
        return schemas[0].content
    parts = {str(i): relocated(schema.content, f"/$defs/{i}") for i, schema in enumerate(schemas)}
    return {"anyOf": [{"$ref": f"#/$defs/{i}"} for i in parts], "$defs": parts}


def relocated(schema: Any, path: str) -> Any:
    """A copy of `schema` whose references stay correct when it is placed at `path` within a larger schema."""
    if isinstance(schema, list):
        return [relocated(item, path) for item in schema]
    # References under an $id are relative to it, so they stay correct.
    if not isinstance(schema, dict) or isinstance(schema.get("$id"), str):
        return schema
    result = {key: relocated(value, path) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target[:2] in ("#", "#/"):
        result["$ref"] = f"#{path}{target[1:]}"
    return result


def _parts(schema: Schema) -> Iterator[dict[str, Any]]:
    """Yield each schema within `schema` once, level by level. So a recursive schema is as deep as one turn of it."""
    level, seen = [schema.content], {id(schema.content)}
    for _ in range(_MOST_LEVELS):
        yield from level
        children = (child for part in level for child in _children(part, schema.content))
        level = list({id(child): child for child in children if type(child) is dict and id(child) not in seen}.values())
        seen.update(map(id, level))
    if level:
        raise ValueError(
            f"The schema of {schema.place} is more than {_MOST_LEVELS} levels deep, where each $ref counts as a level. "
            "Flatten it."
        )


def _children(part: dict[str, Any], root: dict[str, Any]) -> Iterator[Any]:
    for keyword in _NAMED:
        yield from _of_type(part, keyword, dict).values()
    for keyword in part.keys() & _NESTED:
        yield from part[keyword] if isinstance(part[keyword], list) else [part[keyword]]
    yield referred_to(part, root)


def _of_type(part: dict[str, Any], keyword: str, cls: type) -> Any:
    """The keyword's value, or an empty one if it is missing or is not a `cls`."""
    return value if isinstance(value := part.get(keyword), cls) else cls()
