"""What both dialects need to build a message's content in the Python API's shape.

The text of a part is whatever the body held. The Python API checks later that it is a string.
"""

from typing import Any

from glimmer_local.errors import InputError

MAX_IMAGES = 100
MAX_DATA_URL_HEADER = 200  # characters, before the base64 begins
# Claude Code opens its system prompt with a line that differs in each request, which would defeat prefix reuse.
BILLING_HEADER = "x-anthropic-billing-header:"

Part = dict[str, Any]


class ImageParts:
    """Makes and counts one request's images. Only a data URL is passed on, since the Python API would open a path."""

    def __init__(self) -> None:
        self._count = 0

    def make(self, url: object) -> Part:
        if not isinstance(url, str) or not url.startswith("data:") or ";base64," not in url[:MAX_DATA_URL_HEADER]:
            raise InputError("An image must be sent as base64. The server reads no file and fetches no URL.")
        self._count += 1
        if self._count > MAX_IMAGES:
            raise InputError(f"A request can have at most {MAX_IMAGES} images. Leave out the older ones.")
        return {"type": "image", "image": url}


def text_part(text: object) -> Part:
    return {"type": "text", "text": text}


def separate_texts(parts: list[Part]) -> list[Part]:
    """Puts a blank line between texts that the template would otherwise run together."""
    separated: list[Part] = []
    for part in parts:
        if separated and _would_touch(separated[-1].get("text"), part.get("text")):
            separated.append(text_part("\n\n"))
        separated.append(part)
    return separated


def system_messages(parts: list[Part]) -> list[dict[str, Any]]:
    """A list of one system message without its billing line, or an empty list if nothing else is left of it."""
    first_text = parts[0].get("text") if parts else None
    if isinstance(first_text, str) and first_text.startswith(BILLING_HEADER):
        _, _, rest = first_text.partition("\n")
        parts = [text_part(rest), *parts[1:]]
    parts = [part for part in parts if part.get("text") != ""]
    if not parts:
        return []
    return [{"role": "system", "content": separate_texts(parts)}]


def _would_touch(before: object, after: object) -> bool:
    """Whether both are texts, with no whitespace where they meet."""
    if not (isinstance(before, str) and before and isinstance(after, str) and after):
        return False
    return not before[-1].isspace() and not after[0].isspace()
