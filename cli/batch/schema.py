"""What a batch needs to know of its schema before there is a model."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from glimmer_local import InputError
from glimmer_local.options import Schema

COUNT_KEYWORDS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
MAX_COUNT = 2**31 - 1  # llguidance reads no higher one.
SHOWN_CHARACTERS = 200  # of llguidance's reason


def check_schema(schema: Schema, name: str) -> None:
    """Refuses what llguidance cannot compile. The model has further limits, which stop the run at its first file."""
    try:
        from llguidance import LLMatcher
    except ImportError:  # The model may be a server's. If it is not, it says what to install.
        return
    lenient = json.loads(json.dumps(schema), object_hook=_as_the_model_reads)
    lenient["x-guidance"] = {"coerce_one_of": True}
    if fault := LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(lenient)):
        reason = " ".join(fault.split())[:SHOWN_CHARACTERS]
        raise InputError(f"The schema in {name} cannot be enforced: {reason}. Correct that part, or leave it out.")


def _as_the_model_reads(keywords: dict[str, Any]) -> dict[str, Any]:
    """The model ignores a schema's dialect, and takes 5.0 or 10**12 for a count. llguidance alone does neither."""
    if isinstance(keywords.get("$schema"), str):
        del keywords["$schema"]
    for keyword in COUNT_KEYWORDS:
        if isinstance(count := keywords.get(keyword), int | float):
            keywords[keyword] = min(int(count), MAX_COUNT)
    return keywords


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
            pending.append(_find_target(reference, root))
        for keyword in ("allOf", "anyOf", "oneOf"):
            if isinstance(branches := schema.get(keyword), list):
                pending += branches
    return list(names)


def _find_target(reference: str, root: Schema) -> object:
    """What a JSON pointer such as #/$defs/Receipt names, or None."""
    target: object = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, Mapping) else None
    return target
