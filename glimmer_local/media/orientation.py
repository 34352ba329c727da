"""EXIF's orientation tag, which says how a camera's stored pixels must be turned to stand upright."""

import io
import warnings
from contextlib import suppress
from typing import IO

from PIL import ExifTags, Image

from glimmer_local.media.snapshot import Snapshot

UPRIGHT = 1
# What turns each of the other orientations upright.
TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)  # The upright image's rows are stored as columns.
BOTTOM_FIRST = (3, 4, 7, 8)  # The upright image's last row is stored first.

PNG_SIGNATURE_BYTES = 8
PNG_FIELD_BYTES = 4  # A chunk's length and type come before its data, and a checksum after it. Each is this long.
MAX_EXIF_BYTES = 1 << 20


def read_orientation(image: Image.Image, source: Snapshot | Image.Image) -> int:
    """Reads the tag of an image that was opened from `source`, without decoding any pixels."""
    if image.format in ("TIFF", "HEIF"):  # Their decoders turn these upright.
        return UPRIGHT
    if image.format == "PNG" and isinstance(source, Snapshot):
        exif = _find_png_exif(source.rewound())
        if exif is not None:
            image.info["exif"] = exif
    # Broken tags are common. The base class's method is called because PNG's own decodes the pixels.
    with warnings.catch_warnings(action="ignore"), suppress(SyntaxError, ValueError, OSError):
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if orientation in TRANSPOSES:
            return int(orientation)
    return UPRIGHT


def stored_box(orientation: int, top: int, bottom: int, height: int, width: int) -> tuple[int, int, int, int]:
    """Where rows `top` to `bottom` of an upright image of this size are stored, as (left, top, right, bottom)."""
    if orientation in BOTTOM_FIRST:
        top, bottom = height - bottom, height - top
    if orientation in SIDEWAYS:
        return top, 0, bottom, width
    return 0, top, width, bottom


def turn_upright(image: Image.Image, orientation: int) -> Image.Image:
    return image if orientation == UPRIGHT else image.transpose(TRANSPOSES[orientation])


def _find_png_exif(file: IO[bytes]) -> bytes | None:
    """The tags may follow the pixels, and Pillow would decode those to reach them."""
    file.seek(PNG_SIGNATURE_BYTES)
    while True:
        length = int.from_bytes(file.read(PNG_FIELD_BYTES), "big")
        chunk_type = file.read(PNG_FIELD_BYTES)
        if len(chunk_type) < PNG_FIELD_BYTES:
            return None
        if chunk_type == b"eXIf":
            return file.read(min(length, MAX_EXIF_BYTES))
        file.seek(length + PNG_FIELD_BYTES, io.SEEK_CUR)
