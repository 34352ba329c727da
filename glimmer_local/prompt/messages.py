"""Checks messages in OpenAI's shape, and puts them in the form that chat templates expect.

A template silently drops what it does not know, so anything that cannot be passed on is refused here.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from glimmer_local.errors import InputError
from glimmer_local.media.picture import Picture
from glimmer_local.media.video import Video
from glimmer_local.options import checked_object
from glimmer_local.prompt.schemas import parse_json
from glimmer_local.prompt.tools import check_tool_name

# Each role that a request may use, and the template's name for it.
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}

Message = dict[str, Any]
Escape = Callable[[str], str]  # keeps a text from being encoded as control tokens


def normalize(messages: object, escape: Escape) -> tuple[list[Message], list[Picture | Video]]:
    """The messages with all of their text escaped, and their images and videos in order."""
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise InputError('messages must be a list of one or more, such as [{"role": "user", "content": "Hello"}].')
    reader = _MessageReader(escape)
    normalized = [reader.read(message, f"message {number}") for number, message in enumerate(messages, start=1)]
    return normalized, reader.media


def escape_json(value: Any, escape: Escape) -> Any:
    """A copy of a JSON value with each of its keys and strings escaped."""
    if isinstance(value, dict):
        return {escape(key): escape_json(inner, escape) for key, inner in value.items()}
    if isinstance(value, list):
        return [escape_json(inner, escape) for inner in value]
    return escape(value) if isinstance(value, str) else value


class _MessageReader:
    """Reads one request's messages in order. In each method, `where` names the place for an error message."""

    def __init__(self, escape: Escape) -> None:
        self.media: list[Picture | Video] = []
        self._escape = escape
        self._tool_by_call_id: dict[str, str] = {}
        self._unanswered: list[str] = []  # the tools of the latest calls that have no result yet

    def read(self, message: object, where: str) -> Message:
        role = message.get("role") if isinstance(message, Mapping) else None
        if not isinstance(message, Mapping) or not isinstance(role, str) or role not in ROLES:
            raise InputError(f"The role of {where} is {role!r:.40}. Use {', '.join(ROLES)}.")
        entry: Message = {"role": ROLES[role], "content": self._read_content(message.get("content"), where)}
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            entry["reasoning_content"] = self._read_text(reasoning, f"The reasoning of {where}")
        if calls := message.get("tool_calls"):
            if role != "assistant" or not isinstance(calls, list | tuple):
                raise InputError(f"The tool_calls of {where} must be a list, in an assistant's message.")
            entry["tool_calls"] = [self._read_call(call, f"a call in {where}") for call in calls]
            self._unanswered = [call["function"]["name"] for call in entry["tool_calls"]]
        if role == "tool":
            entry["name"] = self._match_result(message, where)
        return entry

    def _read_text(self, value: object, what: str) -> str:
        if not isinstance(value, str):
            raise InputError(f"{what} must be a string, not {type(value).__name__}.")
        return self._escape(value)

    def _read_content(self, content: object, where: str) -> str | list[dict[str, str]]:
        if content is None:
            content = ""
        if not isinstance(content, list | tuple):
            return self._read_text(content, f"The content of {where}")
        parts = [self._read_part(part, where) for part in content]
        if all("text" in part for part in parts):  # a text-only template takes nothing but strings
            return "".join(part["text"] for part in parts)
        return parts

    def _read_part(self, part: Any, where: str) -> dict[str, str]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind == "text":
            return {"type": "text", "text": self._read_text(part.get("text"), f"A text part of {where}")}
        if kind in ("image", "image_url"):
            source = part.get(kind, part.get("path", part.get("url")))
            if isinstance(source, Mapping):
                source = source.get("url")
            self.media.append(Picture.open(source))
            return {"type": "image"}
        if kind == "video":
            self.media.append(Video.open(part.get("video", part.get("path"))))
            return {"type": "video"}
        raise InputError(f"A part of {where} has the type {kind!r:.40}. Use text, image, image_url or video.")

    def _read_call(self, call: object, where: str) -> Message:
        """A call has OpenAI's shape, or that of `Reply.tool_calls`, which has no `function` around it."""
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(call, Mapping) or not isinstance(function, Mapping):
            raise InputError(f"There is {where} that is not an object with a name and arguments.")
        name = check_tool_name(function.get("name"), where)
        arguments = _read_arguments(function.get("arguments"), f"The input of {where}")
        if isinstance(call.get("id"), str):
            self._tool_by_call_id[call["id"]] = name
        return {"type": "function", "function": {"name": name, "arguments": escape_json(arguments, self._escape)}}

    def _match_result(self, result: Mapping[str, Any], where: str) -> str:
        """The tool that a result is from: by its call's id, else by its `name`, else by the order of the calls."""
        call_id = result.get("tool_call_id")
        if isinstance(call_id, str) and call_id in self._tool_by_call_id:
            name = self._tool_by_call_id[call_id]
        elif result.get("name"):
            name = result["name"]
        elif self._unanswered:
            name = self._unanswered[0]
        else:
            raise InputError(f"The tool result in {where} answers no earlier call. Send the call with it.")
        if name in self._unanswered:
            self._unanswered.remove(name)
        return check_tool_name(name, f"the tool in {where}")


def _read_arguments(arguments: object, what: str) -> dict[str, Any]:
    """A call's arguments are an object, or its JSON as a string. Clients write "none" in several ways."""
    if not arguments:
        return {}
    if isinstance(arguments, str):
        if arguments.strip() in ("", "null"):
            return {}
        arguments = parse_json(arguments, what)
    return checked_object(arguments, what)
