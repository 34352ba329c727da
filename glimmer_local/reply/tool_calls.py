"""Parses the tool calls in one message of a reply. Their format, ATEM, looks like XML, but nothing in it is escaped:

    <atem:function_calls>
    <atem:invoke name="NAME">
    <atem:parameter name="KEY">VALUE</atem:parameter>
    </atem:invoke>
    </atem:function_calls>

So a closing tag counts only where what follows it could follow a value, and only a schema can tell "007" from a number.
"""

import re
from collections.abc import Mapping
from typing import Any

from glimmer_local.errors import InputError
from glimmer_local.events import ToolCall
from glimmer_local.prompt.control_tokens import MESSAGE
from glimmer_local.prompt.schemas import allowed_types, as_list, branches, has_type, parse_json
from glimmer_local.prompt.tools import Tool

CALL_OPENING = "<atem:"
_WRAPPER_END = "</atem:function_calls>"
_WRAPPER = re.compile(r"(?:\s|</?atem:function_calls>)*")
# The model may echo its header here, and put `<|message|>` inside the name or in the place of the closing `">`.
_INVOKE = re.compile(r'<atem:invoke\s+name="((?:[^"<>\s]|<\|message\|>)*)(?:"\s*>|(?<=\|>))')
_PARAMETER = re.compile(r'\s*<atem:parameter\s+name="([^"]*)"\s*>')
_VALUE_END = re.compile(
    r"</atem:parameter>(?=\s*(?:<atem:(?:parameter|invoke)\s|</atem:(?:invoke|function_calls)>|\Z))"
)
_INVOKE_END = re.compile(r"\s*</atem:invoke>")
_AFTER_UNCLOSED_INVOKE = re.compile(r"\s*(?:<atem:invoke\s|</atem:function_calls>|\Z)")
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}


def parse_calls(body: str, recipient: str, tools: Mapping[str, Tool], whole: bool) -> tuple[list[ToolCall], str]:
    """The calls that open a message, and the rest of it as text. `whole` is false if a limit cut the message short."""
    calls: list[ToolCall] = []
    position = 0
    while parsed := _parse_invoke(body, _skip_wrapper(body, position), recipient, tools, whole):
        call, end = parsed
        calls.append(call)
        position = _skip_wrapper(body, end)
    rest = body[position:]
    if calls and _WRAPPER_END.startswith(rest):  # the last tag was cut short
        rest = ""
    return calls, rest


def _skip_wrapper(body: str, position: int) -> int:
    wrapper = _WRAPPER.match(body, position)
    return wrapper.end() if wrapper else position


def _parse_invoke(
    body: str, position: int, recipient: str, tools: Mapping[str, Tool], whole: bool
) -> tuple[ToolCall, int] | None:
    """The call at `position` and where it ends, or None if no complete call to a known tool is there."""
    opening = _INVOKE.match(body, position)
    if not opening:
        return None
    name = opening[1].replace(MESSAGE, "") or recipient
    tool, joined_parameter = _find_tool(name, tools)
    if tool is None:
        return None
    if tool.strict and tool.name != recipient:  # only a message that is addressed to it was held to its schema
        return None

    parsed = _parse_parameters(body, opening.end(), joined_parameter)
    if parsed is None:
        return None
    texts, position = parsed
    if joined_parameter and not texts:
        return None

    if closing := _INVOKE_END.match(body, position):
        position = closing.end()
    elif not (whole and texts and _AFTER_UNCLOSED_INVOKE.match(body, position)):
        # A missing closing tag is forgiven only if the model itself moved on, after at least one whole parameter.
        return None
    arguments = {key: _convert_value(text, key, tool) for key, text in texts.items()}
    return ToolCall(tool.name, arguments), position


def _parse_parameters(body: str, position: int, joined_parameter: str) -> tuple[dict[str, str], int] | None:
    """The text of each parameter by name, and where the last one ends. It is None if a value is never closed."""
    texts = {}
    if joined_parameter and not (_PARAMETER.match(body, position) or _INVOKE_END.match(body, position)):
        # In `name="read.path">VALUE</atem:parameter>`, the first parameter has no opening tag of its own.
        closing = _VALUE_END.search(body, position)
        if not closing:
            return None
        texts[joined_parameter] = body[position : closing.start()]
        position = closing.end()
    while opening := _PARAMETER.match(body, position):
        closing = _VALUE_END.search(body, opening.end())
        if not closing:
            return None
        texts[opening[1]] = body[opening.end() : closing.start()]
        position = closing.end()
    return texts, position


def _find_tool(name: str, tools: Mapping[str, Tool]) -> tuple[Tool | None, str]:
    """The tool that a name means, and the parameter whose name was joined to the tool's, if any.

    The template offers a tool `read` as the recipient `read.*`, which invites `read.read` and `read.path`. Apart from
    `functions.read`, no other guess is made: calling the wrong tool is worse than calling none.
    """
    if name in tools:
        return tools[name], ""
    head, _, tail = name.rpartition(".")
    if head in tools and tail in tools[head].properties:
        return tools[head], tail
    if head in tools and tail in (head, "*"):
        return tools[head], ""
    return tools.get(name.removeprefix("functions.")), ""


def _convert_value(text: str, key: str, tool: Tool) -> Any:
    """A parameter's value, of the type that its schema gives it.

    A value that does not have that type stays text, so that the caller can tell the model what it got.
    """
    schema = tool.properties.get(key, tool.parameters.get("additionalProperties"))
    for branch in branches(schema, tool.parameters):
        if text == branch.get("const") or text in as_list(branch.get("enum")):
            return text

    types = allowed_types(schema, tool.parameters)
    may_be_string = not types or "string" in types
    json_text = text if may_be_string else _PYTHON_LITERALS.get(text.strip(), text)
    try:
        value = parse_json(json_text, key)
    except InputError:
        return text
    if isinstance(value, str):  # strings are written bare, so these quotes are part of the value
        return text
    if value is None and not may_be_string:  # this is how a model leaves out what is optional
        return None
    return value if not types or has_type(value, types) else text
