"""The files that a command line or a conversation attaches."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from glimmer_local import AttachmentKind, InputError, attachment, parse_pages
from glimmer_local.reserve import Reserve, reserve_freely

FILE_FLAGS = ("--image", "--video", "--file")
TEXT_ONLY_REMEDY = "Leave out --text-only, or give --no-text-only if it is in your settings."


def repeat_file_flags(words: Sequence[str]) -> list[str]:
    """A shell expands `--image *.png` to one flag and several names. This gives each further file the same flag."""
    repeated: list[str] = []
    for index, word in enumerate(words):
        if word == "--":  # What follows it is the prompt, whatever it names.
            return [*repeated, *words[index:]]
        follows_a_file = len(repeated) >= 2 and repeated[-2] in FILE_FLAGS
        if follows_a_file and not word.startswith("-") and os.path.isfile(word):  # noqa: PTH113 (pathlib may raise)
            repeated.append(repeated[-2])
        repeated.append(word)
    return repeated


def in_order_given(
    given_flags: list[str], paths: dict[AttachmentKind, list[str] | None]
) -> list[tuple[AttachmentKind, str]]:
    """Merges the lists of --image, --video and --file back into the order of the command line."""
    remaining = {kind: list(kind_paths or ()) for kind, kind_paths in paths.items()}
    files = []
    for flag in given_flags:
        for kind, kind_paths in remaining.items():
            if flag == f"--{kind}" and kind_paths:
                files.append((kind, kind_paths.pop(0)))
    return files


def open_attachments(
    files: Sequence[tuple[AttachmentKind, str]], pages: str | None, text_only: bool, reserve: Reserve = reserve_freely
) -> list[Mapping[str, Any]]:
    """The message's parts. `pages` applies to each file that has pages."""
    if pages is not None:
        parse_pages(pages)
    if text_only and any(kind != "file" for kind, _ in files):
        raise InputError(f"Images and videos need the vision weights. {TEXT_ONLY_REMEDY}")
    parts: list[Mapping[str, Any]] = [attachment(kind, path, pages, reserve) for kind, path in files]
    documents = [part["file"] for part in parts if part["type"] == "file"]
    if pages is not None and not documents:
        raise InputError("--pages needs a PDF or a TIFF of several pages. Attach one with --file, or leave it out.")
    if text_only and any(part["type"] != "text" for part in parts):
        raise InputError(f"The pages of a PDF or a TIFF are images, and need the vision weights. {TEXT_ONLY_REMEDY}")
    return parts


def needs_vision(messages: Sequence[Mapping[str, Any]]) -> bool:
    questions = [message["content"] for message in messages if message["role"] == "user"]
    return any(part["type"] != "text" for question in questions for part in question)


def describe_size(part: Mapping[str, Any]) -> str:
    attached = part[part["type"]]
    if part["type"] == "text":
        return f"{len(attached):,} characters"
    if part["type"] != "file":
        return f"{attached.width} x {attached.height}"
    pages = "1 page" if attached.page_count == 1 else f"{attached.page_count:,} pages"
    return pages if len(attached.pages) == attached.page_count else f"{len(attached.pages):,} of {pages}"
