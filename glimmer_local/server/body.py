"""A request's body, which waits in a temporary file, and the memory that parsing it will take."""

import json
import tempfile
import threading
from contextlib import suppress

from glimmer_local.errors import InputError
from glimmer_local.server.errors import ApiError

IN_MEMORY_BYTES = 1 << 15

# An ASCII body is at its largest as an image is decoded: the string, its data URL, the base64 twice, and the bytes.
ASCII_COPIES = 5
# One emoji makes Python keep a whole string at four bytes a character: the body's text, and a value that is growing.
WIDE_COPIES = 11
# A value may be two bytes of JSON, and become a dict in the dialect, another in the prompt, and a note about its fault.
VALUE_BYTES = 2048
QUOTED_VALUE_BYTES = 200  # A call's arguments are JSON inside a string, and are parsed and copied twice.
VALUE_MARKS = (b",", b":", b"[", b"{")  # One of these comes before every value and key.


class Body:
    """The event loop writes and closes it, and other threads parse it."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        self._copies = ASCII_COPIES
        self._values_bytes = 0
        self._in_string = False  # These two carry the scan from one piece to the next.
        self._open_escape = b""

    @property
    def parsing_bytes(self) -> int:
        """The most memory that it takes to parse what has been written, and to read that as messages."""
        return self._copies * self.nbytes + self._values_bytes

    def write(self, piece: bytes) -> None:
        try:
            self._file.write(piece)
            self._file.flush()
        except OSError as error:
            raise ApiError(
                507, f"The server cannot store the body: {error.strerror}. Make room in its TMPDIR."
            ) from error
        self.nbytes += len(piece)
        self._scan(piece)

    def parse(self) -> object:
        try:
            return json.loads(self._read().decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            reason = "it is not UTF-8" if isinstance(error, UnicodeError) else error
            raise InputError(f"The body is not valid JSON: {reason}.") from None

    def close(self) -> None:
        with self._lock, suppress(OSError):  # Closing tries again to write what a full disk refused.
            self._file.close()

    def _read(self) -> bytes:
        with self._lock:
            self._file.seek(0)
            return self._file.read()

    def _scan(self, piece: bytes) -> None:
        """Counts the values in the next piece without parsing it."""
        piece = (self._open_escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if piece.endswith(b"\\") else b""
        if not piece.isascii() or b"\\u" in piece:
            self._copies = WIDE_COPIES
        spans = piece.split(b'"')  # outside and inside of strings, by turns
        first_outside = 1 if self._in_string else 0
        marks = _count_marks(b"".join(spans[first_outside::2]))
        self._values_bytes += VALUE_BYTES * marks + QUOTED_VALUE_BYTES * (_count_marks(piece) - marks)
        if len(spans) % 2 == 0:
            self._in_string = not self._in_string


def _count_marks(data: bytes) -> int:
    return sum(map(data.count, VALUE_MARKS))
