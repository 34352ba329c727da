"""JSON as requests carry it: schemas of tools and answers, and a call's arguments."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from glimmer_local.errors import InputError

MAX_DEPTH = 64  # of objects and lists inside one another. A schema spends two on each level of what it describes.
TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
Schema = Mapping[str, Any]


def checked_json(value: object, what: str, depth: int = 0) -> Any:
    """A copy made of JSON's own types."""
    if depth > MAX_DEPTH:
        raise InputError(f"{what} is nested more than {MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: checked_json(inner, what, depth + 1) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [checked_json(inner, what, depth + 1) for inner in value]
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise InputError(f"{what} holds {value!r:.40}, which is not JSON.")


def checked_object(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{what} must be a JSON object, not {type(value).__name__}.")
    checked: dict[str, Any] = checked_json(value, what)
    return checked


def parsed_json(text: str, what: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON: {error}.") from error
    return checked_json(value, what)


def type_of(value: object) -> str:
    return TYPES.get(type(value), "null")


def is_one_of(value: object, types: set[str]) -> bool:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return "number" in types or ("integer" in types and value % 1 == 0)
    return type_of(value) in types


def resolved(schema: object, root: Schema) -> Schema:
    """What a schema's `$ref` points to within `root`, if it has one."""
    for _ in range(MAX_DEPTH):
        if not isinstance(schema, Mapping) or not isinstance(reference := schema.get("$ref"), str):
            break
        schema = _target(reference, root)
    return schema if isinstance(schema, Mapping) else {}


def _target(reference: str, root: Schema) -> object:
    """None if it is no pointer to a part of `root`."""
    document, *steps = unquote(reference).split("/")
    found: object = root if document == "#" else None
    for step in steps:
        if isinstance(found, list):
            found = {str(number): inner for number, inner in enumerate(found)}
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, Mapping) else None
    return found


def _required_target(reference: str, root: Schema) -> object:
    if (found := _target(reference, root)) is None:
        raise InputError(f"A schema cannot be enforced: its $ref {reference!r:.100} points to no part of it.")
    return found


def standalone(schema: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema by itself, with a copy of just those other parts that it refers to."""
    numbers: dict[str, int] = {}
    targets: list[object] = []

    def copied(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(copied, value))
        if not isinstance(value, Mapping):
            return value
        rebasing = [key for key in ("$id", "$schema") if isinstance(value.get(key), str)]
        copy = {key: copied(inner) for key, inner in value.items() if key not in rebasing}
        if isinstance(reference := copy.get("$ref"), str):
            if numbers.setdefault(reference, len(targets)) == len(targets):
                targets.append(_required_target(reference, root))
            copy["$ref"] = f"#/$defs/{numbers[reference]}"
        return copy

    whole: dict[str, Any] = copied(schema)
    return whole | {"$defs": {str(number): copied(target) for number, target in enumerate(targets)}}  # as it grows


def conjuncts(schema: object, root: Schema) -> Iterator[Schema]:
    """A schema and those that must hold with it, by `$ref` or `allOf`, each once."""
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(one := waiting.pop(), Mapping) and id(one) not in seen:
            seen.add(id(one))
            yield one
            waiting += listed(one.get("allOf"))
            if isinstance(reference := one.get("$ref"), str):
                waiting.append(_required_target(reference, root))


def branches(schema: object, root: Schema) -> Iterator[Schema]:
    """A schema and those that it is combined from, each once."""
    waiting, seen = [schema], {}
    while waiting:
        if id(branch := resolved(waiting.pop(), root)) not in seen:
            seen[id(branch)] = branch
            yield branch
            waiting += (inner for key in ("anyOf", "oneOf", "allOf") for inner in listed(branch.get(key)))


def types_of(schema: object, root: Schema) -> set[str]:
    """The types that a schema names. None at all if it does not say."""
    found: set[str] = set()
    for branch in branches(schema, root):
        found |= {name for name in listed(branch.get("type")) if isinstance(name, str)}
        found |= set(map(type_of, [branch["const"]] if "const" in branch else listed(branch.get("enum"))))
        found |= {"null"} if found and branch.get("nullable") is True else set()  # OpenAPI's spelling
    return found


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
