"""Opens a file of any kind as a part of a message."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from cli.chat.dragged import MEDIA_SUFFIX
from glimmer_local import AttachmentKind, DoesNotFitError, InputError, attachment

MEDIA_KINDS: tuple[AttachmentKind, ...] = ("image", "video")


def is_named_as_media(path: Path) -> bool:
    return MEDIA_SUFFIX.search(path.name) is not None


def open_part(path: Path, pages: str | None, text_only: bool) -> dict[str, Any]:
    name = str(path.absolute() if str(path).startswith(("~", "data:")) else path)  # or those would have a meaning
    try:
        size = path.stat().st_size
        if path.is_dir():
            raise InputError(f"Cannot list the folder {path}. Check its permissions.")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if size == 0:
        raise InputError(f"{path} is empty. Save or download it again.")

    if suffix := MEDIA_SUFFIX.search(path.name):
        # A PDF is opened as an image is, so that a damaged one is never taken for text.
        part = attachment("video" if suffix.lastgroup == "video" else "image", name, pages)
    else:
        part = _open_by_contents(name, pages)
    if text_only and part["type"] != "text":
        raise InputError(f"{path} needs the vision weights. Leave out --text-only.")
    return part


def _open_by_contents(name: str, pages: str | None) -> dict[str, Any]:
    try:
        return attachment("file", name, pages)
    except (InputError, DoesNotFitError) as error:
        for kind in MEDIA_KINDS:
            with suppress(InputError):
                return attachment(kind, name, pages)
        raise InputError(f"{error} Nor is it an image or a video that glimmer can read.") from error
