"""An attachment's bytes as they were when it was given. A large one is kept in a temporary file, not in memory."""

import base64
import hashlib
import io
import tempfile
import weakref
from os import PathLike
from pathlib import Path
from typing import IO

from glimmer_local.errors import InputError

MAX_FILE_BYTES = 512 * 10**6
IN_MEMORY_BYTES = 1 << 18
UNNAMED = "The image"  # Messages say this for an image that did not come from a path.


class Snapshot:
    def __init__(self, name: str, stream: IO[bytes]) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        hasher = hashlib.sha256()
        while piece := stream.read(IN_MEMORY_BYTES):
            hasher.update(piece)
            self._file.write(piece)
            if self._file.tell() > MAX_FILE_BYTES:
                raise _too_large_error(name)
        self.name = name  # What messages call it.
        self.digest = hasher.digest()

    @classmethod
    def take(cls, source: object) -> "Snapshot":
        """Copies an image from a path, a data URL or bytes."""
        if isinstance(source, bytes | bytearray | memoryview):
            return cls(UNNAMED, io.BytesIO(source))
        if isinstance(source, str) and source.startswith("data:"):
            return cls(UNNAMED, io.BytesIO(_decode_data_url(source)))
        if isinstance(source, str) and source.startswith(("http://", "https://")):
            raise InputError(f"glimmer does not fetch {source}. Download the image and give its path.")
        if isinstance(source, str | PathLike):
            return cls._from_path(source)
        raise InputError(f"An image must be a path, a data URL, bytes or a PIL image, not {type(source).__name__}.")

    @classmethod
    def _from_path(cls, source: str | PathLike[str]) -> "Snapshot":
        try:
            path = Path(source).expanduser()
            if path.stat().st_size > MAX_FILE_BYTES:
                raise _too_large_error(str(source))
            with path.open("rb") as file:
                return cls(str(source), file)
        except InputError:  # It is a ValueError too, and already says what is wrong.
            raise
        except (OSError, ValueError, RuntimeError) as error:
            reason = getattr(error, "strerror", error)
            raise InputError(f"Cannot read the image {source}: {reason}.") from error

    def rewound(self) -> IO[bytes]:
        """The bytes as a file at its start. It is shared, so it must not be closed."""
        self._file.seek(0)
        return self._file


def _decode_data_url(url: str) -> bytes:
    _, _, encoded = url.partition(";base64,")
    try:
        return base64.b64decode(encoded)
    except ValueError as error:
        raise InputError("An image's data URL is not valid base64.") from error


def _too_large_error(name: str) -> InputError:
    return InputError(f"{name} is over the limit of {MAX_FILE_BYTES // 10**6} MB for an image. Scale it down.")
