"""What every dialect needs to build a message's content in the Python API's shape.

Nothing is refused here. What cannot be translated becomes an unreadable part, which the Python API refuses in the new
message and replaces with a note in the history. So too with the text of a part, which is whatever the body held.
"""

import math
from typing import Any

from glimmer_local.prompt.messages import UNDECODED_BYTE, UNREADABLE

MAX_ATTACHMENTS = 100
ATTACHMENTS_DROPPED_AT_ONCE = 25  # Dropping one more at each turn would change the prefix each time.
MAX_DATA_URL_HEADER = 200  # characters, before the base64 begins
MAX_NAME_CHARACTERS = 200
# Claude Code opens its system prompt with a line that differs in each request, which would defeat prefix reuse.
BILLING_HEADER = "x-anthropic-billing-header:"

Part = dict[str, Any]


def text_part(text: object) -> Part:
    if isinstance(text, str):  # In JSON these are halves of emoji, which the Python API would take for stray bytes.
        text = UNDECODED_BYTE.sub("\N{REPLACEMENT CHARACTER}", text)
    return {"type": "text", "text": text}


def unreadable_part(reason: str) -> Part:
    return {"type": UNREADABLE, "reason": reason}


def unknown_part(part: object) -> Part:
    kind = part.get("type") if isinstance(part, dict) else None
    kind = kind if isinstance(kind, str) else None
    return unreadable_part(
        f"glimmer cannot read a part of type {kind!r:.40} in this form. Send text, an image or a PDF."
    )


def url_part(url: object, name: object = None) -> Part:
    """An image or a PDF. Only a data URL is passed on, since the Python API would open a path."""
    if not isinstance(url, str) or not url.startswith("data:") or ";base64," not in url[:MAX_DATA_URL_HEADER]:
        return unreadable_part("An image or a PDF must be sent as base64. The server reads no file and fetches no URL.")
    filename = name[:MAX_NAME_CHARACTERS] if isinstance(name, str) else None
    return {"type": "file", "file": {"file_data": url, "filename": filename}}


def base64_part(data: object, name: object = None) -> Part:
    """An image or a PDF, as bare base64 or as a data URL."""
    if isinstance(data, str) and not data.startswith("data:"):
        data = f"data:;base64,{data}"
    return url_part(data, name)


def limit_attachments(messages: list[dict[str, Any]]) -> None:
    """Makes the oldest unreadable if there are too many. The last message loses some only if it alone has too many."""
    attached = [part for message in messages for part in _attachments_of(message)]
    excess = len(attached) - MAX_ATTACHMENTS
    if excess <= 0:
        return
    rounded = ATTACHMENTS_DROPPED_AT_ONCE * math.ceil(excess / ATTACHMENTS_DROPPED_AT_ONCE)
    earlier = len(attached) - len(_attachments_of(messages[-1]))
    for part in attached[: max(excess, min(rounded, earlier))]:
        part.update(unreadable_part(f"A request can show at most {MAX_ATTACHMENTS} images and PDFs."))


def _attachments_of(message: dict[str, Any]) -> list[Part]:
    return [part for part in message["content"] if part["type"] == "file"]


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
