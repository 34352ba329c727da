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


class Snapshot:
    def __init__(self, name: str, stream: IO[bytes]) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        contents = hashlib.sha256()
        while piece := stream.read(IN_MEMORY_BYTES):
            contents.update(piece)
            self._file.write(piece)
            if self._file.tell() > MAX_FILE_BYTES:
                raise _too_large(name)
        self.digest = contents.digest()

    @classmethod
    def of(cls, source: object) -> tuple[str, "Snapshot"]:
        """From a path, a data URL or bytes, with what to call it in messages."""
        if isinstance(source, str) and source.startswith("data:"):
            try:
                source = base64.b64decode(source.partition(";base64,")[2])
            except ValueError as error:
                raise InputError("An image's data URL is not valid base64.") from error
        if isinstance(source, bytes | bytearray | memoryview):
            return "The image", cls("The image", io.BytesIO(source))
        if isinstance(source, str) and source.startswith(("http://", "https://")):
            raise InputError(f"glimmer does not fetch {source}. Download the image and give its path.")
        if not isinstance(source, str | PathLike):
            kind = type(source).__name__
            raise InputError(f"An image must be a path, a data URL, bytes or a PIL image, not {kind}.")
        try:
            path = Path(source).expanduser()
            if path.stat().st_size > MAX_FILE_BYTES:
                raise _too_large(str(source))
            with path.open("rb") as file:
                return str(source), cls(str(source), file)
        except InputError:
            raise
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"Cannot read the image {source}: {getattr(error, 'strerror', error)}.") from error

    def rewound(self) -> IO[bytes]:
        self._file.seek(0)
        return self._file


def _too_large(name: str) -> InputError:
    return InputError(f"{name} is over the limit of {MAX_FILE_BYTES // 10**6} MB for an image. Scale it down.")
