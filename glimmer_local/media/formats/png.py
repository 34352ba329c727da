"""A PNG is shown to Pillow without its metadata, whose size would otherwise decide whether the pixels can be read.

Pillow's own limits on text are the process's, and so the host program's to set. It also reaches the tags that follow
the pixels only by decoding those.
"""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from PIL import Image, PngImagePlugin

from glimmer_local.media.formats.header import open_header
from glimmer_local.media.snapshot import Reader, Snapshot

SIGNATURE_BYTES = 8
CHUNK_HEAD_BYTES = 8  # its length and its type
CHECKSUM_BYTES = 4
PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
TAG_CHUNKS = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")
ORIENTATION_KEYS = ("exif", "Raw profile type exif", "XML:com.adobe.xmp")  # Pillow looks for it under these.
MAX_CHUNKS = 200_000  # libpng writes chunks of 8 KiB, so the largest file has a third as many.
MAX_STORED_BYTES_PER_PIXEL = 10  # 16-bit RGBA that does not compress takes 8, and a little for each row and chunk.
MAX_RUNS = 1000
MAX_TAG_CHUNKS = 64
MAX_TAG_BYTES = 1 << 20
MAX_PROFILE_BYTES = 16 << 20


def open_png(source: Snapshot) -> Image.Image:
    file = source.rewound()
    file.seek(SIGNATURE_BYTES)
    runs = [range(SIGNATURE_BYTES)]  # the stretches of the file that Pillow sees
    tag_chunks: list[tuple[bytes, int, int]] = []
    profile_chunk = None
    for kind, start, length in _chunks(file):
        if kind in PIXEL_CHUNKS:
            first = start - CHUNK_HEAD_BYTES
            if runs[-1].stop == first:
                first = runs.pop().start
            runs.append(range(first, min(start + length + CHECKSUM_BYTES, source.size)))
        elif kind == b"iCCP":
            profile_chunk = (start, length)
        elif kind in TAG_CHUNKS and length <= MAX_TAG_BYTES and (kind == b"eXIf" or len(tag_chunks) < MAX_TAG_CHUNKS):
            tag_chunks.append((kind, start, length))
        if len(runs) > MAX_RUNS or len(tag_chunks) > 2 * MAX_TAG_CHUNKS:
            raise ValueError("its chunks are out of order")
    image = open_header(Reader(source, runs), ["PNG"])
    if sum(map(len, runs)) > MAX_STORED_BYTES_PER_PIXEL * image.width * image.height + MAX_TAG_BYTES:
        raise ValueError("it has more data than its pixels can use")  # Pillow would read the surplus at once.
    for chunk in tag_chunks:
        image.info.update(_read_orientation_tags(file, *chunk))
    if profile_chunk:
        image.info["icc_profile"] = _read_profile(file, *profile_chunk)
    return image


def _chunks(file: IO[bytes]) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's type, and the start and length of its data. Whether they are all there is left to the decoder."""
    stream = PngImagePlugin.ChunkStream(file)
    for _ in range(MAX_CHUNKS):
        try:
            kind, start, length = stream.read()
        except (SyntaxError, struct.error):
            return
        yield kind, start, length
        if kind == b"IEND":
            return
        file.seek(start + length + CHECKSUM_BYTES)
    raise ValueError(f"it has over {MAX_CHUNKS:,} chunks")


def _read_orientation_tags(file: IO[bytes], kind: bytes, start: int, length: int) -> dict[str, Any]:
    stream = PngImagePlugin.PngStream(file)
    file.seek(start)
    with suppress(ValueError, SyntaxError, OSError):  # It is too long or broken, and a viewer would skip it.
        stream.call(kind, start, length)
    return {key: stream.im_info[key] for key in ORIENTATION_KEYS if key in stream.im_info}


def _read_profile(file: IO[bytes], start: int, length: int) -> bytes | None:
    """The chunk is a name, a zero, a byte for the method of compression and then the profile."""
    file.seek(start)
    _, _, rest = file.read(min(length, MAX_PROFILE_BYTES)).partition(b"\0")
    try:
        return zlib.decompressobj().decompress(rest[1:], MAX_PROFILE_BYTES)
    except zlib.error:
        return None
