"""The tool calls in a history, and which of them each result answers. No fault in one is a reason to refuse it."""

import json
import re
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from glimmer_local.errors import InputError
from glimmer_local.options import checked_object
from glimmer_local.prompt.control_tokens import SELF, USER
from glimmer_local.prompt.tools import TOOL_NAME

MAX_NAME_CHARACTERS = 128
UNKNOWN_TOOL = "unknown_tool"
MALFORMED_ARGUMENTS = "malformed_arguments"  # the one parameter of a call whose arguments are not a JSON object


class PastCalls:
    def __init__(self) -> None:
        self._tool_by_call_id: dict[str, str] = {}
        self._in_order: deque[str] = deque()  # the tools of the latest message's calls
        self._answered: Counter[str] = Counter()  # how many in `_in_order` have had a result, for each tool

    def read(self, calls: Sequence[object]) -> list[dict[str, Any]]:
        """One message's calls, as a template takes them."""
        functions = [self._read_call(call) for call in calls]
        self._in_order = deque(function["name"] for function in functions)
        self._answered.clear()
        return [{"type": "function", "function": function} for function in functions]

    def tool_of(self, result: Mapping[str, Any]) -> str:
        """The tool that a result is from: by its call's id, else by its `name`, else by the order of the calls."""
        call_id = result.get("tool_call_id")
        if isinstance(call_id, str) and call_id in self._tool_by_call_id:
            name = self._tool_by_call_id[call_id]
        elif result.get("name"):
            name = _safe_name(result["name"])
        else:
            return self._next_unanswered()
        self._answered[name] += 1
        return name

    def _next_unanswered(self) -> str:
        while self._in_order:
            name = self._in_order.popleft()
            if not self._answered[name]:
                return name
            self._answered[name] -= 1
        return UNKNOWN_TOOL

    def _read_call(self, call: object) -> dict[str, Any]:
        """A call has OpenAI's shape, or that of `Reply.tool_calls`, which has no `function` around it."""
        function = call.get("function", call) if isinstance(call, Mapping) else call
        if not isinstance(function, Mapping):
            function = {"arguments": function}
        name = _safe_name(function.get("name"))
        if isinstance(call, Mapping) and isinstance(call.get("id"), str):
            self._tool_by_call_id[call["id"]] = name
        return {"name": name, "arguments": _read_arguments(function.get("arguments"))}


def _safe_name(name: object) -> str:
    """The name goes into a message's header unescaped, so only the characters that a tool's name may have are kept."""
    if not isinstance(name, str):
        return UNKNOWN_TOOL
    safe = "_".join(TOOL_NAME.findall(name[:MAX_NAME_CHARACTERS])) or UNKNOWN_TOOL
    return f"{safe}_tool" if safe in (SELF, USER) else safe


def _read_arguments(arguments: object) -> dict[str, Any]:
    """A call's arguments are an object, or its JSON as a string. Clients write "none" in several ways."""
    if not arguments or (isinstance(arguments, str) and re.fullmatch(r"\s*(null\s*)?", arguments)):
        return {}
    with suppress(InputError, ValueError, RecursionError):
        return checked_object(json.loads(arguments) if isinstance(arguments, str) else arguments, "The arguments")
    if isinstance(arguments, str):
        return {MALFORMED_ARGUMENTS: arguments}
    try:
        return {MALFORMED_ARGUMENTS: json.dumps(arguments, ensure_ascii=False, default=str)}
    except (TypeError, ValueError, RecursionError):
        return {MALFORMED_ARGUMENTS: "They cannot be shown."}
