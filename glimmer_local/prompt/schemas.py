"""Reading JSON Schema: following references, and finding the types that a schema allows.

In every function, `root` is the whole schema that a `$ref` is resolved in. A schema comes from a request, so any part
of it may be malformed, and its references may form a cycle.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from glimmer_local.errors import InputError
from glimmer_local.options import MAX_DEPTH, Schema, checked_json

JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
LIST_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")


def parse_json(text: str, what: str) -> Any:
    """`what` names the text in the error."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON: {error}.") from error
    return checked_json(value, what)


def as_list(value: object) -> list[Any]:
    """The items of a keyword that may hold a list, hold a single value, or be missing."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def json_type(value: object) -> str:
    return JSON_TYPES.get(type(value), "null")


def has_type(value: object, types: set[str]) -> bool:
    """Whether a value has one of these types. As in JSON Schema, 1 is a number and 1.0 is an integer."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return "number" in types or ("integer" in types and value % 1 == 0)
    return json_type(value) in types


def allowed_values(schema: Schema) -> list[Any]:
    """The values that `const` or `enum` lists. There are none if the schema has neither."""
    return [schema["const"]] if "const" in schema else as_list(schema.get("enum"))


def allowed_types(schema: object, root: Schema) -> set[str]:
    """The types that a schema or any of its branches names. The set is empty if none of them says."""
    types: set[str] = set()
    for branch in branches(schema, root):
        types.update(name for name in as_list(branch.get("type")) if isinstance(name, str))
        types.update(json_type(value) for value in allowed_values(branch))
        if types and branch.get("nullable") is True:  # OpenAPI's spelling
            types.add("null")
    return types


def resolve(schema: object, root: Schema) -> Schema:
    """Follows a chain of `$ref` to its end. Whatever is not a schema becomes the empty one."""
    for _ in range(MAX_DEPTH):
        reference = schema.get("$ref") if isinstance(schema, Mapping) else None
        if not isinstance(reference, str):
            break
        schema = find_target(reference, root)
    return schema if isinstance(schema, Mapping) else {}


def branches(schema: object, root: Schema) -> Iterator[Schema]:
    """A schema and all those that it refers to or combines by `anyOf`, `oneOf` or `allOf`, each once."""
    return _reachable(schema, root, ("anyOf", "oneOf", "allOf"))


def conjuncts(schema: object, root: Schema) -> Iterator[Schema]:
    """A schema and all those that must hold with it, by `$ref` or `allOf`, each once."""
    return _reachable(schema, root, ("allOf",))


def _reachable(schema: object, root: Schema, keywords: tuple[str, ...]) -> Iterator[Schema]:
    pending = [schema]
    seen: set[int] = set()
    while pending:
        part = pending.pop()
        if not isinstance(part, Mapping) or id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        for keyword in keywords:
            pending += as_list(part.get(keyword))
        if isinstance(reference := part.get("$ref"), str):
            pending.append(find_target(reference, root))


def objects_in(schema: Schema) -> Iterator[tuple[Schema, int]]:
    """Every JSON object in a schema, with how deep it lies. No reference is followed."""
    pending: list[tuple[object, int]] = [(schema, 0)]
    while pending:
        value, depth = pending.pop()
        if isinstance(value, Mapping):
            yield value, depth
            value = list(value.values())
        if isinstance(value, list):
            pending += [(item, depth + 1) for item in value if isinstance(item, list | Mapping)]


def depth_through_references(schema: Schema) -> int:
    """A bound on how deep a reader goes if it follows references, and follows none twice on its way down.

    It needs no reference to be resolved, so it holds for every kind of them, and for cycles.
    """
    deepest_use: dict[str, int] = {}  # of each reference
    for part, depth in objects_in(schema):
        if isinstance(reference := part.get("$ref"), str):
            deepest_use[reference] = max(depth, deepest_use.get(reference, 0))
    return sum(deepest_use.values())


def find_target(reference: str, root: Schema) -> object:
    """The part of `root` that a JSON Pointer (RFC 6901) names, or None."""
    document, *steps = unquote(reference).split("/")
    if document != "#":
        return None
    target: object = root
    for step in steps:
        if isinstance(target, Mapping):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and LIST_INDEX.fullmatch(step) and int(step) < len(target):
            target = target[int(step)]
        else:
            return None
    return target
