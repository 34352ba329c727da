"""An icon is decoded as Pillow opens it, at the size that its embedded image states and its directory does not."""

from PIL import IcoImagePlugin, Image

from glimmer_local.errors import InputError
from glimmer_local.media.formats.header import open_header, reading_header
from glimmer_local.media.snapshot import Reader, Snapshot

MAX_SIDE = 2048  # The format's own limit is 256. A bitmap's height counts its mask too.


def open_ico(name: str, source: Snapshot) -> Image.Image:
    reader = Reader(source)
    with reading_header(reader):
        largest = IcoImagePlugin.IcoFile(reader).entry[0]
    embedded = open_header(Reader(source, [range(largest.offset, source.size)]), ["PNG", "DIB"])
    if max(embedded.size) > MAX_SIDE:
        raise InputError(f"{name} is over the limit of {MAX_SIDE:,} pixels a side for an icon. Save it as PNG.")
    return open_header(Reader(source), ["ICO"])
