"""Opens a saved memory profile."""

import json
from os import PathLike
from pathlib import Path

from glimmer_local.errors import InputError
from glimmer_local.profiling.reader import MALFORMED, Profile, parse_profile

__all__ = ["Profile", "read_profile"]

MAX_FILE_MB = 16


def read_profile(path: str | PathLike[str]) -> Profile:
    """Reads what `--memory-profile` wrote. Each string in the result is printable, but a page must still escape it."""
    remedy = "Write one with `glimmer chat --memory-profile FILE`."
    max_bytes = MAX_FILE_MB * 10**6
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    try:
        if len(data) > max_bytes:
            raise ValueError(f"it is over {MAX_FILE_MB} MB")
        return parse_profile(json.loads(data))
    except KeyError as error:
        raise InputError(f"{path} is not a memory profile: it has no {error}. {remedy}") from error
    except MALFORMED as error:
        raise InputError(f"{path} is not a memory profile that this glimmer can read: {error}. {remedy}") from error
