"""How a row names its file, and when two names are of one file."""

import os
import re
import unicodedata
from contextlib import suppress
from pathlib import Path

# Control characters, and the lone surrogates by which Python holds the bytes of a name that is not UTF-8.
UNWRITABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
ESCAPED_BYTES = range(0xDC80, 0xDD00)


def row_name(path: Path, output_folder: Path) -> str:
    """A relative path is made relative to the output, so that it means the same from any working folder."""
    if not path.is_absolute():
        path = Path(os.path.realpath(path.parent), path.name) if ".." in path.parts else path.absolute()
        with suppress(ValueError):  # On Windows they may be on different drives.
            path = Path(os.path.relpath(path, output_folder))
    return _spelled_out(path.as_posix())


def file_key(name: str, output_folder: Path) -> str:
    """The same for each `row_name` of one file, through whatever links."""
    real_path = os.path.realpath(output_folder / _spelled_out(name))
    return _spelled_out(os.path.normcase(_composed(real_path)))


def _composed(path: str) -> str:
    """An accent may be one character or two, and a copy from macOS may change which. Rarely they name two files."""
    composed = unicodedata.normalize("NFC", path)
    with suppress(OSError):
        if composed != path and not Path(composed).samefile(path):
            return path
    return composed


def _spelled_out(name: str) -> str:
    return UNWRITABLE.sub(lambda match: _escape(ord(match[0])), name)


def _escape(code: int) -> str:
    if code < 0x80 or code in ESCAPED_BYTES:
        return f"\\x{code & 0xFF:02x}"
    return f"\\u{code:04x}"
