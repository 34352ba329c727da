"""Messages in OpenAI's shape, checked and put in the form that chat templates expect.

Templates drop what they do not know without a word, so anything that cannot be passed on is refused here.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from glimmer_local.errors import InputError
from glimmer_local.prompt.picture import Picture
from glimmer_local.prompt.video import Video

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def normalize(messages: object, as_text: Callable[[str], str]) -> tuple[list[dict[str, Any]], list[Picture | Video]]:
    """The messages with all of their text passed through `as_text`, and their images and videos in order."""
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise InputError('messages must be a list of one or more, such as [{"role": "user", "content": "Hello"}].')
    pictures: list[Picture | Video] = []

    def text(value: object, what: str) -> str:
        if not isinstance(value, str):
            raise InputError(f"{what} must be a string, not {type(value).__name__}.")
        return as_text(value)

    def content(value: object, where: str) -> str | list[dict[str, str]]:
        if not isinstance(value, list | tuple):
            return text("" if value is None else value, f"The content of {where}")
        parts = []
        for part in value:
            kind = part.get("type") if isinstance(part, Mapping) else None
            if kind == "text":
                parts.append({"type": "text", "text": text(part.get("text"), f"A text part of {where}")})
            elif kind in ("image", "image_url"):
                source = part.get(kind, part.get("path", part.get("url")))
                pictures.append(Picture.open(source.get("url") if isinstance(source, Mapping) else source))
                parts.append({"type": "image"})
            elif kind == "video":
                pictures.append(Video.open(part.get("video", part.get("path"))))
                parts.append({"type": "video"})
            else:
                raise InputError(f"A part of {where} has the type {kind!r}. Use text, image, image_url or video.")
        # Text-only templates take nothing but strings.
        return parts if any("text" not in part for part in parts) else "".join(part["text"] for part in parts)

    normalized = []
    for number, message in enumerate(messages, start=1):
        where = f"message {number}"
        role = message.get("role") if isinstance(message, Mapping) else None
        if not isinstance(role, str) or role not in ROLES:
            raise InputError(f"The role of {where} is {role!r}. Use {', '.join(ROLES)}.")
        if message.get("tool_calls"):
            raise InputError(f"Tool calls, as in {where}, are not supported.")
        entry: dict[str, Any] = {"role": ROLES[role], "content": content(message.get("content"), where)}
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            entry["reasoning_content"] = text(reasoning, f"The reasoning of {where}")
        normalized.append(entry)
    return normalized, pictures
