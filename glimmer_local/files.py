"""Where glimmer writes, and text as people save and pipe it."""

import codecs
import os
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from glimmer_local.errors import DoesNotFitError, InputError
from offload.atomic import written_whole

__all__ = ["cache_folder", "read_text", "read_text_file", "writable", "written_whole"]

MAX_BYTES = 16 * 10**6


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "glimmer"
    return Path(os.environ.get("GLIMMER_CACHE") or usual)


def writable(name: str | os.PathLike[str], flag: str) -> Path:
    """Checked before the work is done, not when its result is ready."""
    path = Path(name).expanduser().absolute()
    if path.is_dir():
        raise InputError(f"{flag} needs a file's name, and {name} is a folder.")
    if not os.access(path if path.exists() else path.parent, os.W_OK) or not path.parent.is_dir():
        raise InputError(f"Cannot write {name} for {flag}. Choose a folder that exists and that you can write to.")
    return path


def read_text(stream: BinaryIO, name: str, remedy: str = "Save it as UTF-8.") -> str:
    if len(data := stream.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise DoesNotFitError(
            f"{name} is over {MAX_BYTES // 10**6} MB, far more than a context holds. Use a part of it."
        )
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # what Windows PowerShell writes
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := data.decode("utf-16" if utf16 else "utf-8-sig")):
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{name} is not UTF-8 or UTF-16 text. {remedy}")


def read_text_file(path: str | PathLike[str]) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            return read_text(file, str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
