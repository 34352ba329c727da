"""Where glimmer writes."""

import os
from pathlib import Path

from glimmer_local.errors import InputError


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
