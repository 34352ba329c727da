"""Follows a schema's `$ref` to the part of that schema which it names."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

LIST_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")


def find_target(reference: str, root: Mapping[str, Any]) -> object:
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
