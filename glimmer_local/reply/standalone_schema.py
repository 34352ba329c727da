"""Reduces a schema to what a grammar needs, so that what is measured is exactly what llguidance is given.

Annotations, unused definitions and llguidance's own options are left out. Every `$ref` becomes `#/$defs/NUMBER`.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from glimmer_local.errors import InputError
from glimmer_local.json_pointer import find_target
from glimmer_local.options import Schema
from glimmer_local.prompt.schemas import objects_in

# Keywords whose value is a schema or a list of them, and those whose value has a schema under each name.
SCHEMA_KEYWORDS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
NAMED_SCHEMA_KEYWORDS = {"properties", "patternProperties", "dependentSchemas", "dependencies"}
COUNT_KEYWORDS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
# Some of these, and of those above, cannot be enforced. They are kept so that llguidance refuses them by name.
VALUE_KEYWORDS = {
    *("type", "nullable", "const", "enum", "pattern", "format", "required", "dependentRequired"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("uniqueItems", "minContains", "maxContains", "$dynamicRef", "$recursiveRef"),
}
MAX_COUNT = 2**31 - 1  # No reply is this long, so a higher maximum is the same as none.
MAX_COPIED_SCHEMAS = 10_000


def make_standalone(schema: object, root: Schema) -> Schema:
    """A part of `root` as a schema by itself. Its `$defs` hold a copy of each other part that it refers to."""
    copier = _Copier(root)
    standalone: Schema = copier.copy(schema)
    definitions = {}
    for index, target in enumerate(copier.targets):  # copying a target may append further ones
        definitions[str(index)] = copier.copy(target)
    return {**standalone, "$defs": definitions}


class _Copier:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._copied = 0
        self._indices: dict[int, int] = {}  # in `targets`, by each target's id
        self.targets: list[object] = []

    def copy(self, schema: object) -> Any:
        self._copied += 1
        if self._copied > MAX_COPIED_SCHEMAS:
            raise InputError(f"A schema cannot be enforced: it has over {MAX_COPIED_SCHEMAS:,} subschemas. Use fewer.")
        if isinstance(schema, list):
            return [self.copy(item) for item in schema]
        if not isinstance(schema, Mapping):
            return schema
        copied: dict[str, Any] = {}
        for keyword, value in schema.items():
            if keyword in NAMED_SCHEMA_KEYWORDS and isinstance(value, Mapping):
                copied[keyword] = {name: self.copy(inner) for name, inner in value.items()}
            elif keyword in SCHEMA_KEYWORDS or keyword in NAMED_SCHEMA_KEYWORDS:
                copied[keyword] = self.copy(value)
            elif keyword in VALUE_KEYWORDS:
                copied[keyword] = value
            elif keyword in COUNT_KEYWORDS:
                count = _read_count(keyword, value)
                if count <= MAX_COUNT or keyword.startswith("min"):
                    copied[keyword] = count
            elif keyword == "$ref":
                copied[keyword] = f"#/$defs/{self._index_of(value)}"
        if "discriminator" in schema and "oneOf" in copied and "anyOf" not in copied:
            # It says that the options cannot overlap, which llguidance cannot prove through references.
            copied["anyOf"] = copied.pop("oneOf")
        return copied

    def _index_of(self, reference: object) -> int:
        target = self._find(reference) if isinstance(reference, str) else None
        if not isinstance(target, Mapping | bool):
            raise InputError(f"A schema cannot be enforced: its $ref {reference!r:.100} points to no part of it.")
        if id(target) not in self._indices:
            self._indices[id(target)] = len(self.targets)
            self.targets.append(target)
        return self._indices[id(target)]

    def _find(self, reference: str) -> object:
        """A reference is a JSON Pointer, an `$anchor`, an `$id`, or an `$id` and then a pointer."""
        document, _, pointer = reference.partition("#")
        if pointer and not pointer.startswith("/"):
            return self._named.get(f"#{pointer}")
        root = self._named.get(document) if document else self._root
        return None if root is None else find_target(f"#{pointer}", root)

    @cached_property
    def _named(self) -> dict[str, Schema]:
        named = {}
        for schema, _ in objects_in(self._root):
            if isinstance(name := schema.get("$id"), str):
                named[name.removesuffix("#")] = schema
            if isinstance(name := schema.get("$anchor"), str):
                named[f"#{name}"] = schema
        return named


def _read_count(keyword: str, value: object) -> int:
    """A count may be written into a grammar's text, so it must be nothing but a number."""
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0 or value % 1:
        raise InputError(f"A schema cannot be enforced: its {keyword} is {value!r:.40}. Use a whole number.")
    return int(value)
