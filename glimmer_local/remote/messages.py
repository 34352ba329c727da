"""Puts the command line's messages into JSON, though their attachments are opened files."""

import base64
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any

from glimmer_local.errors import GlimmerError, InputError
from glimmer_local.remote.wire import Json


def portable_messages(messages: Sequence[Mapping[str, Any]], folder: Path | None) -> list[Json]:
    """This user's own server reads files from a private `folder`, whatever their size. Any other is sent base64."""
    portable = []
    for message in messages:
        content = message["content"]
        if not isinstance(content, str):
            content = [_portable_part(part, folder) for part in content]
        portable.append({**message, "content": content})
    return portable


def _portable_part(part: Mapping[str, Any], folder: Path | None) -> Mapping[str, Any]:
    kind = part["type"]
    if kind == "text":
        return part
    attachment = part[kind]
    if kind == "video":
        if folder is None:
            raise InputError("Only a server that you run on this machine takes a video. Use --server none.")
        return {"type": "video", "video": str(attachment.path)}
    # These are its bytes as they were when it was attached. Its own file may have changed, or be a pipe.
    contents = attachment.source.rewound()
    data = _copy_into(folder, contents) if folder else f"data:;base64,{base64.b64encode(contents.read()).decode()}"
    pages = attachment.selection if kind == "file" else None
    return {"type": "file", "file": {"file_data": data, "filename": attachment.name}, "pages": pages}


def _copy_into(folder: Path, contents: IO[bytes]) -> str:
    try:
        with NamedTemporaryFile(dir=folder, delete=False) as copy:
            shutil.copyfileobj(contents, copy)
    except OSError as error:
        raise GlimmerError(f"Cannot hand a file to the server: {error.strerror}. Make room in TMPDIR.") from error
    return copy.name
