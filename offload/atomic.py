"""Files that appear whole or not at all, even if the power fails."""

import os
import secrets
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def written_whole(path: Path, unless: Callable[[], bool] = lambda: False) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the block ends well. It is dropped if `unless()` is then true.

    A file that is replaced keeps its mode, and a symbolic link to it stays a link.
    """
    if path.exists() and not path.is_file():  # It is a pipe or a device, which must not be replaced.
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve()
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    # It starts private, since whoever opened it before it had the old file's mode could go on reading it.
    mode = 0o600 if path.exists() else 0o666
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            copy_access(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not unless():
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def copy_access(old: Path, new: Path) -> None:
    """Gives `new` the mode of `old` if that exists, and its group and owner where that is allowed."""
    try:
        status = old.stat()
    except FileNotFoundError:
        return
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)  # Only root may give a file away.
    with suppress(OSError):  # Some file systems, such as FAT, have no modes.
        new.chmod(stat.S_IMODE(status.st_mode))
