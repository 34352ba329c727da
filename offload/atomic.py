"""Files that appear whole or not at all, even if the power fails."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def written_whole(path: Path, unless: Callable[[], bool] = lambda: False) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the block ends well. It is dropped if `unless()` is then true."""
    if path.exists() and not path.is_file():  # It is a pipe or a device, which must not be replaced.
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve()
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not unless():
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
