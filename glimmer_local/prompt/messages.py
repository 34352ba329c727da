"""Messages in OpenAI's shape, checked and put in the form that chat templates expect.

Templates drop what they do not know without a word, so anything that cannot be passed on is refused here.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from glimmer_local.errors import InputError
from glimmer_local.media.picture import Picture
from glimmer_local.media.video import Video
from glimmer_local.prompt.schemas import checked_object, parsed_json
from glimmer_local.prompt.tools import checked_name

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
Message = dict[str, Any]


def normalize(messages: object, as_text: Callable[[str], str]) -> tuple[list[Message], list[Picture | Video]]:
    """The messages with all of their text passed through `as_text`, and their images and videos in order."""
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise InputError('messages must be a list of one or more, such as [{"role": "user", "content": "Hello"}].')
    reader = _Reader(as_text)
    return [reader.message(one, f"message {number}") for number, one in enumerate(messages, start=1)], reader.pictures


def all_as_text(value: Any, as_text: Callable[[str], str]) -> Any:
    """JSON with each of its keys and strings passed through `as_text`."""
    if isinstance(value, dict):
        return {as_text(key): all_as_text(inner, as_text) for key, inner in value.items()}
    if isinstance(value, list):
        return [all_as_text(inner, as_text) for inner in value]
    return as_text(value) if isinstance(value, str) else value


class _Reader:
    def __init__(self, as_text: Callable[[str], str]) -> None:
        self._as_text = as_text
        self.pictures: list[Picture | Video] = []
        self._names: dict[str, str] = {}  # of the tool that each call so far was to, by the call's id
        self._unanswered: list[str] = []

    def message(self, message: object, where: str) -> Message:
        role = message.get("role") if isinstance(message, Mapping) else None
        if not isinstance(message, Mapping) or not isinstance(role, str) or role not in ROLES:
            raise InputError(f"The role of {where} is {role!r:.40}. Use {', '.join(ROLES)}.")
        entry: Message = {"role": ROLES[role], "content": self._content(message.get("content"), where)}
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            entry["reasoning_content"] = self._text(reasoning, f"The reasoning of {where}")
        if calls := message.get("tool_calls"):
            if role != "assistant" or not isinstance(calls, list | tuple):
                raise InputError(f"The tool_calls of {where} must be a list, in an assistant's message.")
            entry["tool_calls"] = [self._call(call, f"a call in {where}") for call in calls]
            self._unanswered = [call["function"]["name"] for call in entry["tool_calls"]]
        if role == "tool":
            entry["name"] = self._answered(message, where)
        return entry

    def _text(self, value: object, what: str) -> str:
        if not isinstance(value, str):
            raise InputError(f"{what} must be a string, not {type(value).__name__}.")
        return self._as_text(value)

    def _content(self, value: object, where: str) -> str | list[dict[str, str]]:
        if not isinstance(value, list | tuple):
            return self._text("" if value is None else value, f"The content of {where}")
        parts = []
        for part in value:
            kind = part.get("type") if isinstance(part, Mapping) else None
            if kind == "text":
                parts.append({"type": "text", "text": self._text(part.get("text"), f"A text part of {where}")})
            elif kind in ("image", "image_url"):
                source = part.get(kind, part.get("path", part.get("url")))
                self.pictures.append(Picture.open(source.get("url") if isinstance(source, Mapping) else source))
                parts.append({"type": "image"})
            elif kind == "video":
                self.pictures.append(Video.open(part.get("video", part.get("path"))))
                parts.append({"type": "video"})
            else:
                raise InputError(f"A part of {where} has the type {kind!r:.40}. Use text, image, image_url or video.")
        # Text-only templates take nothing but strings.
        return parts if any("text" not in part for part in parts) else "".join(part["text"] for part in parts)

    def _call(self, call: object, where: str) -> Message:
        """OpenAI's shape, or a reply's own, which has no `function` around it."""
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(call, Mapping) or not isinstance(function, Mapping):
            raise InputError(f"There is {where} that is not an object with a name and arguments.")
        name, arguments = checked_name(function.get("name"), where), function.get("arguments") or {}
        what = f"The input of {where}"
        if isinstance(arguments, str):
            arguments = parsed_json(arguments, what) if arguments.strip() not in ("", "null") else {}
        arguments = checked_object(arguments, what)
        if isinstance(call.get("id"), str):
            self._names[call["id"]] = name
        return {"type": "function", "function": {"name": name, "arguments": all_as_text(arguments, self._as_text)}}

    def _answered(self, message: Mapping[str, Any], where: str) -> str:
        """The tool that a result is from: by its call's id, by its own word, or by the order of the calls."""
        call_id = message.get("tool_call_id")
        name = (self._names.get(call_id) if isinstance(call_id, str) else None) or message.get("name")
        if not (name := name or next(iter(self._unanswered), None)):
            raise InputError(f"The tool result in {where} answers no earlier call. Send the call with it.")
        if name in self._unanswered:
            self._unanswered.remove(name)
        return checked_name(name, f"the tool in {where}")
