"""The tools of a request, checked."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from glimmer_local.errors import InputError
from glimmer_local.prompt.schemas import Schema, branches, checked_object

MAX_TOOLS = 1024
NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")  # a name stands bare in a header, and between quotes in a call
RESERVED = ("self", "user")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool  # its arguments are held to the schema even where the model chooses to call it

    @property
    def properties(self) -> dict[str, object]:
        listed = (branch.get("properties") for branch in branches(self.parameters, self.parameters))
        return {key: schema for some in listed if isinstance(some, Mapping) for key, schema in some.items()}

    def as_json(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


def read_tools(tools: object) -> dict[str, Tool]:
    """From OpenAI's shape, or from the bare functions inside it."""
    if tools is None:
        return {}
    if not isinstance(tools, Sequence) or isinstance(tools, str) or len(tools) > MAX_TOOLS:
        raise InputError(f"tools must be a list of at most {MAX_TOOLS:,}.")
    found: dict[str, Tool] = {}
    for number, entry in enumerate(tools, start=1):
        function = entry.get("function", entry) if isinstance(entry, Mapping) else None
        if not isinstance(function, Mapping) or entry.get("type", "function") != "function":
            raise InputError(f'Tool {number} must be a function: {{"type": "function", "function": {{"name": ...}}}}.')
        if (name := checked_name(function.get("name"), f"tool {number}")) in found:
            raise InputError(f"Two tools are named {name}. Rename one.")
        if not isinstance(description := function.get("description") or "", str):
            raise InputError(f"The description of {name} must be a string.")
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        found[name] = Tool(
            name, description, checked_object(parameters, f"The schema of {name}"), bool(function.get("strict"))
        )
    return found


def checked_name(name: object, whose: str) -> str:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise InputError(f"The name of {whose} is {name!r:.140}. Use up to 128 letters, digits and _ . : / -")
    if name in RESERVED:
        raise InputError(f"A tool cannot be named {name}, which is how the model addresses its own messages.")
    return name
