"""The properties of a schema, which are a CSV's columns."""

from collections.abc import Mapping

from glimmer_local.json_pointer import find_target
from glimmer_local.options import Schema


def top_level_properties(root: Schema) -> list[str]:
    """Their names in order, with those of the schemas that the root refers to or combines."""
    names: dict[str, None] = {}
    pending: list[object] = [root]
    seen: set[int] = set()
    while pending:
        schema = pending.pop(0)
        if not isinstance(schema, Mapping) or id(schema) in seen:
            continue
        seen.add(id(schema))
        if isinstance(properties := schema.get("properties"), Mapping):
            names |= dict.fromkeys(properties)
        if isinstance(reference := schema.get("$ref"), str):
            pending.append(find_target(reference, root))
        for keyword in ("allOf", "anyOf", "oneOf"):
            if isinstance(branches := schema.get(keyword), list):
                pending += branches
    return list(names)
