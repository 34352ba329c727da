"""Reads the tool calls in one message of a reply. ATEM looks like XML, but nothing in it is escaped:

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
from glimmer_local.prompt.schemas import branches, is_one_of, listed, parsed_json, types_of
from glimmer_local.prompt.tools import Tool

OPENING = "<atem:"
BODY = "<|message|>"
_WRAPPER = re.compile(r"(?:\s|</?atem:function_calls>)*")
# The model may echo its header, and put the token that ends one inside the name or in the place of its closing.
_INVOKE = re.compile(r'<atem:invoke\s+name="((?:[^"<>\s]|<\|message\|>)*)(?:"\s*>|(?<=\|>))')
_PARAMETER = re.compile(r'\s*<atem:parameter\s+name="([^"]*)"\s*>')
_VALUE_END = re.compile(
    r"</atem:parameter>(?=\s*(?:<atem:(?:parameter|invoke)\s|</atem:(?:invoke|function_calls)>|\Z))"
)
_INVOKE_END = re.compile(r"\s*</atem:invoke>")
_LEFT_OPEN = re.compile(r"\s*(?:<atem:invoke\s|</atem:function_calls>|\Z)")
_PYTHON = {"True": "true", "False": "false", "None": "null"}


def read_calls(body: str, recipient: str, tools: Mapping[str, Tool], whole: bool) -> tuple[list[ToolCall], str]:
    """The calls that open a message, and the rest of it as text. `whole` is false if a limit cut the message short."""
    calls: list[ToolCall] = []
    at = 0
    while found := _invoke(body, _past_wrapper(body, at), recipient, tools, whole):
        calls.append(found[0])
        at = _past_wrapper(body, found[1])
    return calls, "" if calls and "</atem:function_calls>".startswith(body[at:]) else body[at:]


def _past_wrapper(body: str, at: int) -> int:
    return found.end() if (found := _WRAPPER.match(body, at)) else at


def _invoke(body: str, at: int, recipient: str, tools: Mapping[str, Tool], whole: bool) -> tuple[ToolCall, int] | None:
    if not (opening := _INVOKE.match(body, at)):
        return None
    tool, fused = _tool_named(opening[1].replace(BODY, "") or recipient, tools)
    if tool is None or (tool.strict and tool.name != recipient):  # only its own message is held to its schema
        return None
    values, at = {}, opening.end()
    if fused and not (_PARAMETER.match(body, at) or _INVOKE_END.match(body, at)):
        # name="read.path">VALUE</atem:parameter>: the parameter's own tag was swallowed.
        if not (end := _VALUE_END.search(body, at)):
            return None
        values[fused], at = body[at : end.start()], end.end()
    while parameter := _PARAMETER.match(body, at):
        if not (end := _VALUE_END.search(body, parameter.end())):
            return None
        values[parameter[1]], at = body[parameter.end() : end.start()], end.end()
    if closing := _INVOKE_END.match(body, at):
        at = closing.end()
    elif not (whole and values and _LEFT_OPEN.match(body, at)):
        return None
    if fused and not values:
        return None
    return ToolCall(tool.name, {key: _typed(text, key, tool) for key, text in values.items()}), at


def _tool_named(name: str, tools: Mapping[str, Tool]) -> tuple[Tool | None, str]:
    """The tool, and the parameter whose name was joined to its own, if any.

    The template offers a tool `read` as the recipient `read.*`, which invites `read.read` and `read.path`. No other
    guess is made: calling the wrong tool is worse than calling none.
    """
    if name in tools:
        return tools[name], ""
    head, _, tail = name.rpartition(".")
    if head in tools and tail in tools[head].properties:
        return tools[head], tail
    if head in tools and tail in (head, "*"):
        return tools[head], ""
    return tools.get(name.removeprefix("functions.")), ""


def _typed(text: str, key: str, tool: Tool) -> Any:
    """A value that is not what its schema says stays text, so that the caller can tell the model what it got."""
    schema = tool.properties.get(key, tool.parameters.get("additionalProperties"))
    if any(text in (one.get("const"), *listed(one.get("enum"))) for one in branches(schema, tool.parameters)):
        return text
    types = types_of(schema, tool.parameters)
    try:
        value = parsed_json(text if "string" in types or not types else _PYTHON.get(text.strip(), text), key)
    except InputError:
        return text
    if isinstance(value, str):
        return text
    omitted = value is None and "string" not in types  # how a model leaves out what is optional
    return value if not types or omitted or is_one_of(value, types) else text
