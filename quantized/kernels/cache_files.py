"""Files that only save time. Each appears whole or not at all, and one that is damaged reads as missing."""

import hashlib
import secrets
from contextlib import suppress
from pathlib import Path


def file_name(identity: object, suffix: str) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32] + suffix


def read_cached(path: Path) -> bytes | None:
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return content if checksum == _checksum(content) else None


def write_cached(path: Path, content: bytes) -> bool:
    """Whether it was written. The file's first line is a checksum of the rest."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_checksum(content) + b"\n" + content)
        partial.replace(path)
    except OSError:
        with suppress(OSError):
            partial.unlink()
        return False
    return True


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
