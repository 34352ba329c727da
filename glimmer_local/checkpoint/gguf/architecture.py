"""A GGUF file's architecture alone, which takes neither torch nor the whole header."""

import struct
from pathlib import Path

KEY = b"general.architecture"
STRING_TYPE = 8
SEARCHED_BYTES = 1 << 16  # llama.cpp's writers put the key first.


def has_architecture(path: Path, architecture: str) -> bool:
    """It is false for a file that cannot be read."""
    entry = KEY + struct.pack("<IQ", STRING_TYPE, len(architecture)) + architecture.encode()
    try:
        with path.open("rb") as file:
            return entry in file.read(SEARCHED_BYTES)
    except OSError:
        return False
