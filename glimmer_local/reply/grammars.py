"""Grammars, in llguidance's Lark, for the body of one message: an answer in JSON, or a call to one tool.

For a tool `f` with a required string `a` and an optional integer `b`, the grammar is, in outline:

    start: "<atem:function_calls>..." p0 p1? "</atem:invoke>..."
    p0: "<atem:parameter name=\\"a\\">" (S0) "\\n"
    S0: (LENGTH & NO_CLOSING_TAG) "</atem:parameter>"
    p1: "<atem:parameter name=\\"b\\">" j1 "</atem:parameter>" "\\n"
    j1: %json {...}

A bare string and its closing tag are one terminal, since the lexer could not otherwise tell where the string ends.
"""

import json
import re
from typing import Any, NamedTuple

from glimmer_local.errors import InputError
from glimmer_local.options import Schema
from glimmer_local.prompt.schemas import (
    allowed_types,
    allowed_values,
    as_list,
    conjuncts,
    depth_through_references,
    make_standalone,
    resolve,
)
from glimmer_local.prompt.tools import Tool

PARAMETER_END = "</atem:parameter>"
NO_CLOSING_TAG = r"~/(?s:.*<\/atem:parameter>.*)/"
ANY_TEXT = "(?s:.*)"
# With free whitespace, a model that does not know what to write could go on for ever.
JSON_STYLE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}

# llguidance follows references by recursion. On a stack of 8 MB it survived a depth of 2,048 and crashed at 4,096.
MAX_DEPTH_THROUGH_REFERENCES = 1500

# The keywords that bear on a string.
STRING_KEYWORDS = {"type", "const", "enum", "pattern", "minLength", "maxLength", "anyOf", "oneOf", "not", "if"}
# The keywords that tie an object's properties together, which a rule for each parameter cannot express.
CROSS_PARAMETER_KEYWORDS = {
    "allOf",
    "anyOf",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "if",
    "maxProperties",
    "minProperties",
    "not",
    "oneOf",
}


class Fragment(NamedTuple):
    """An expression in Lark, and the rules that it refers to."""

    expression: str
    rules: list[str]


def answer_grammar(schema: Schema, optional_prefix: str = "") -> str:
    start = f"{json.dumps(optional_prefix)}? answer" if optional_prefix else "answer"
    return f"start: {start}\nanswer: {_json_expression(schema)}\n"


def call_grammar(tool: Tool) -> str:
    opening = json.dumps(f'<atem:function_calls>\n<atem:invoke name="{tool.name}">\n')
    closing = json.dumps("</atem:invoke>\n</atem:function_calls>")
    parameters = _parameters_fragment(tool)
    return "\n".join([f"start: {opening} {parameters.expression} {closing}", *parameters.rules, ""])


def _parameters_fragment(tool: Tool) -> Fragment:
    """Parameters come in the schema's order, as the template would write them."""
    root = tool.parameters
    schema = resolve(root, root)
    if tying := schema.keys() & CROSS_PARAMETER_KEYWORDS:
        raise InputError(f"The schema of {tool.name} cannot be enforced: {min(tying)} ties its parameters together.")
    required = schema.get("required", [])
    if not isinstance(required, list):
        raise InputError(f"The schema of {tool.name} cannot be enforced: it must be an object with listed properties.")
    properties = tool.properties
    for key in required:
        if isinstance(key, str):
            properties.setdefault(key, {})

    additional = schema.get("additionalProperties", False)
    if not properties and additional is not False:
        value = _value_fragment(additional, root, "0")
        rule = rf'any: "<atem:parameter name=\"" /[^"<>\n]+/ "\">" {value.expression} "\n"'
        return Fragment("any*", [rule, *value.rules])

    sequence = []
    rules = []
    for index, (key, property_schema) in enumerate(properties.items()):
        opening = json.dumps(f'<atem:parameter name="{key}">')
        value = _value_fragment(property_schema, root, str(index))
        rules += [rf'p{index}: {opening} {value.expression} "\n"', *value.rules]
        sequence.append(f"p{index}" if key in required else f"p{index}?")
    return Fragment(" ".join(sequence), rules)


def _value_fragment(schema: object, root: Schema, label: str, shared: Schema | None = None) -> Fragment:
    """A parameter's value and its closing tag. A string is written bare, and any other value as JSON.

    `label` makes the names of the rules unique. If `schema` is one option of a choice (`anyOf` or `oneOf`), `shared`
    holds the keywords beside that choice, which apply to every option.
    """
    types = allowed_types(schema, root)
    if types and "string" not in types:
        return _json_fragment([schema, shared] if shared else [schema], root, label)

    keywords = _gather_string_keywords({"allOf": [schema, shared]}, root)
    choices = keywords.keys() & {"anyOf", "oneOf"}
    choices_allowed = 1 if shared is None else 0
    if "not" in keywords or "if" in keywords or len(choices) > choices_allowed:
        raise InputError("A parameter's schema cannot be enforced: a string has not, if, or a choice within a choice.")
    options = as_list(keywords.pop(choices.pop())) if choices else []

    if values := allowed_values(keywords):
        return _any_of([_literal_fragment(value) for value in values])
    if options:
        return _any_of(
            [_value_fragment(option, root, f"{label}_{index}", keywords) for index, option in enumerate(options)]
        )
    alternatives = [_string_fragment(keywords, label)]
    if other_types := sorted(allowed_types(keywords, root) - {"string"}):
        alternatives.append(_json_fragment([schema, {"type": other_types}], root, label))
    return _any_of(alternatives)


def _any_of(alternatives: list[Fragment]) -> Fragment:
    expression = " | ".join(alternative.expression for alternative in alternatives)
    rules = [rule for alternative in alternatives for rule in alternative.rules]
    return Fragment(f"({expression})", rules)


def _literal_fragment(value: object) -> Fragment:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return Fragment(json.dumps(text + PARAMETER_END, ensure_ascii=False), [])


def _json_fragment(schemas: list[Any], root: Schema, label: str) -> Fragment:
    """A value in JSON that satisfies all of `schemas`."""
    schema = make_standalone({"allOf": schemas}, root)
    return Fragment(f'j{label} "{PARAMETER_END}"', [f"j{label}: {_json_expression(schema)}"])


def _json_expression(schema: Schema) -> str:
    if (depth := depth_through_references(schema)) > MAX_DEPTH_THROUGH_REFERENCES:
        raise InputError(
            f"A schema cannot be enforced: its references could nest {depth:,} deep, and the limit is "
            f"{MAX_DEPTH_THROUGH_REFERENCES:,}. Use fewer definitions."
        )
    return f"%json {json.dumps({**schema, **JSON_STYLE})}"


def _string_fragment(keywords: Schema, label: str) -> Fragment:
    shortest = keywords.get("minLength", 0)
    longest = keywords.get("maxLength", "")
    regexes = [f"/(?s:.{{{shortest},{longest}}})/", NO_CLOSING_TAG]
    if isinstance(keywords.get("pattern"), str):
        regexes.append(_translate_pattern(keywords["pattern"]))
    return Fragment(f"S{label}", [f'S{label}: ({" & ".join(regexes)}) "{PARAMETER_END}"'])


def _translate_pattern(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it is anchored, but a regex in Lark matches the whole string."""
    characters = re.findall(r"(?s)\\?.", pattern)  # each with its backslash, if it has one
    before = after = ANY_TEXT
    if characters[:1] == ["^"]:
        before = ""
        del characters[0]
    if characters[-1:] == ["$"]:
        after = ""
        del characters[-1]
    inside = "".join(r"\/" if character == "/" else character for character in characters)
    return f"/{before}(?:{inside}){after}/"


def _gather_string_keywords(schema: object, root: Schema) -> dict[str, Any]:
    """All that bears on a string as one flat schema, from wherever `$ref` and `allOf` lead."""
    keywords: dict[str, Any] = {}
    for conjunct in conjuncts(schema, root):
        for key in conjunct.keys() & STRING_KEYWORDS:
            value = conjunct[key]
            if key == "type":  # only the types that every conjunct allows remain
                types = as_list(value)
                keywords[key] = [name for name in types if name in keywords.get(key, types)]
            elif keywords.setdefault(key, value) != value:
                raise InputError(f"A parameter's schema cannot be enforced: it gives one string's {key} twice.")
    return keywords
