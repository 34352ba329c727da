"""Grammars, in llguidance's Lark, for the body of one message: an answer in JSON, or a call to one tool."""

import json
import re
from collections.abc import Mapping
from typing import Any

from glimmer_local.errors import InputError
from glimmer_local.prompt.schemas import Schema, conjuncts, listed, resolved, standalone, types_of
from glimmer_local.prompt.tools import Tool

CLOSE = "</atem:parameter>"
# Free whitespace lets a model that does not know what to write go on for ever.
STYLE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}
OF_A_STRING = {"type", "const", "enum", "pattern", "minLength", "maxLength", "anyOf", "oneOf", "not", "if"}
ACROSS_PARAMETERS = {"anyOf", "oneOf", "allOf", "not", "if", "minProperties", "maxProperties"}
ACROSS_PARAMETERS |= {"dependencies", "dependentRequired", "dependentSchemas"}
Piece = tuple[str, list[str]]  # a value with its closing tag, and the rules that it needs


def answer_grammar(schema: Schema, lead: str = "") -> str:
    return f"start: {f'{json.dumps(lead)}? ' * bool(lead)}answer\nanswer: {_json(schema)}\n"


def call_grammar(tool: Tool) -> str:
    """Parameters come in the schema's order, as the template would write them."""
    schema = resolved(tool.parameters, tool.parameters)
    required, properties = schema.get("required", []), tool.properties
    if across := schema.keys() & ACROSS_PARAMETERS:
        raise InputError(f"The schema of {tool.name} cannot be enforced: {min(across)} ties its parameters together.")
    if not isinstance(required, list):
        raise InputError(f"The schema of {tool.name} cannot be enforced: it must be an object with listed properties.")
    properties |= {key: {} for key in required if isinstance(key, str) and key not in properties}
    rules, names = [], []
    for number, (key, value) in enumerate(properties.items()):
        opening, (body, more) = (
            json.dumps(f'<atem:parameter name="{key}">'),
            _value(value, tool.parameters, str(number)),
        )
        rules += [f'p{number}: {opening} {body} "\\n"', *more]
        names.append(f"p{number}" + "?" * (key not in required))
    if not properties and (others := schema.get("additionalProperties", False)) is not False:
        body, more = _value(others, tool.parameters, "0")
        rules, names = [f'any: "<atem:parameter name=\\"" /[^"<>\\n]+/ "\\">" {body} "\\n"', *more], ["any*"]
    opening = json.dumps(f'<atem:function_calls>\n<atem:invoke name="{tool.name}">\n')
    return "\n".join([f'start: {opening} {" ".join(names)} "</atem:invoke>\\n</atem:function_calls>"', *rules, ""])


def _value(schema: object, root: Schema, number: str, shared: Schema | None = None) -> Piece:
    """A string is written bare, and all else as JSON. `shared` is what stands beside the choice that this is one of."""
    if (types := types_of(schema, root)) and "string" not in types:
        return _as_json([schema, *[shared] * bool(shared)], root, number)
    flat = _flattened({"allOf": [schema, shared]}, root)
    if "not" in flat or "if" in flat or len(keys := flat.keys() & {"anyOf", "oneOf"}) + (shared is not None) > 1:
        raise InputError("A parameter's schema cannot be enforced: a string has not, if, or a choice within a choice.")
    if choices := [flat["const"]] if "const" in flat else listed(flat.get("enum")):
        texts = (choice if isinstance(choice, str) else json.dumps(choice, ensure_ascii=False) for choice in choices)
        made: list[Piece] = [(json.dumps(text + CLOSE, ensure_ascii=False), []) for text in texts]
    elif keys and (options := listed(flat.pop(keys.pop()))):
        made = [_value(option, root, f"{number}_{n}", flat) for n, option in enumerate(options)]
    else:
        made = [(f"S{number}", [f'S{number}: ({" & ".join(_conditions(flat))}) "{CLOSE}"'])]
        if others := sorted(types_of(flat, root) - {"string"}):
            made.append(_as_json([schema, {"type": others}], root, number))
    return f"({' | '.join(body for body, _ in made)})", [rule for _, more in made for rule in more]


def _as_json(schemas: list[Any], root: Schema, number: str) -> Piece:
    return f'j{number} "{CLOSE}"', [f"j{number}: {_json(standalone({'allOf': schemas}, root))}"]


def _flattened(schema: object, root: Schema) -> dict[str, Any]:
    """All that bears on a string, wherever in the schema it is said."""
    flat: dict[str, Any] = {}
    for part in conjuncts(schema, root):
        for key in part.keys() & OF_A_STRING:
            if key == "type":
                flat[key] = [kind for kind in listed(part[key]) if kind in flat.get(key, [kind])]
            elif flat.setdefault(key, part[key]) != part[key]:
                raise InputError(f"A parameter's schema cannot be enforced: it gives one string's {key} twice.")
    return flat


def _conditions(schema: Schema) -> list[str]:
    length = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
    conditions = [length, "~/(?s:.*<\\/atem:parameter>.*)/"]
    if isinstance(pattern := schema.get("pattern"), str):
        pieces = re.findall(r"(?s)\\?.", pattern)  # a character with its escape
        starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        inside = "".join("\\/" if piece == "/" else piece for piece in pieces[starts : len(pieces) - ends])
        conditions.append(f"/{'(?s:.*)' * (not starts)}(?:{inside}){'(?s:.*)' * (not ends)}/")
    return conditions


def _json(schema: Mapping[str, object]) -> str:
    return f"%json {json.dumps({**schema, **STYLE})}"
