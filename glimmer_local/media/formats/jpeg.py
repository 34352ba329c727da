"""A JPEG whose end marker is missing is read, as viewers read it, and one whose pixels are missing is not.

Pillow's own option, LOAD_TRUNCATED_IMAGES, is the process's, and would paint the missing part grey without a word.
"""

import io
import zlib
from dataclasses import dataclass

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from glimmer_local.media.formats.header import open_header, reading_header
from glimmer_local.media.snapshot import Reader, Snapshot

START_OF_SCAN = b"\xff\xda"
END_OF_IMAGE = b"\xff\xd9"
READ_AHEAD = bytes(8)  # libjpeg waits for this much beyond the last pixel, unless it meets a marker.
FILLER = bytes(range(1, 255)) * 4  # It holds no marker, so a decoder that still wants data takes it as such.
MAX_SCANS = 100  # Each is a pass over the whole image. Encoders write about 10, and libtiff has the same limit.
SCAN_HEADER_BYTES = 8  # with its marker
SCAN_CHANNEL_BYTES = 2  # The header has this much more for each channel.
PIECE_BYTES = 1 << 18
COEFFICIENT_BYTES = 2
COMPARED_ROWS = 16


@dataclass(frozen=True)
class Scans:
    count: int
    is_interleaved: bool  # The first scan has every channel.
    has_end_marker: bool


def open_jpeg(source: Snapshot) -> Image.Image:
    return _open(source, READ_AHEAD)


def coefficient_bytes_per_pixel(source: Snapshot, image: Image.Image) -> int:
    """A JPEG of several scans, such as a progressive one, is held as a coefficient a channel and pixel to its end."""
    scans = _count_scans(source)
    if scans.count > MAX_SCANS:
        raise ValueError(f"it has over {MAX_SCANS} scans")
    if scans.is_interleaved and not image.info.get("progressive"):
        return 0
    return COEFFICIENT_BYTES * len(image.getbands())


def decode_scans(source: Snapshot) -> Image.Image:
    """Decodes a JPEG of several scans, which gives no pixels until its end marker.

    If that is missing, the image is whole when what is put in its place makes no difference to the pixels.
    """
    image = _open(source, END_OF_IMAGE)
    if not _count_scans(source).has_end_marker:
        with_filler = _checksum(_open(source, FILLER + END_OF_IMAGE))
        if _checksum(image) != with_filler:
            raise OSError("image file is truncated")
    image.load()
    return image


def _open(source: Snapshot, ending: bytes) -> Image.Image:
    return open_header(Reader(source, ending=ending), ["JPEG"])


def _count_scans(source: Snapshot) -> Scans:
    reader = Reader(source)
    with reading_header(reader):
        image = JpegImageFile(reader)  # This leaves the reader at the first scan's data, past any thumbnail's markers.
    header_bytes = SCAN_HEADER_BYTES + SCAN_CHANNEL_BYTES * len(image.getbands())
    reader.seek(-header_bytes, io.SEEK_CUR)
    is_interleaved = reader.read(header_bytes).startswith(START_OF_SCAN)
    count = 1
    last_byte = b""
    while piece := reader.read(PIECE_BYTES):
        data, end_marker, _ = (last_byte + piece).partition(END_OF_IMAGE)
        count += data.count(START_OF_SCAN)
        if end_marker:
            return Scans(count, is_interleaved, has_end_marker=True)
        last_byte = piece[-1:]
    return Scans(count, is_interleaved, has_end_marker=False)


def _checksum(image: Image.Image) -> int:
    checksum = 0
    for top in range(0, image.height, COMPARED_ROWS):
        checksum = zlib.crc32(image.crop((0, top, image.width, top + COMPARED_ROWS)).tobytes(), checksum)
    return checksum
