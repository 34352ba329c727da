"""The image formats that glimmer opens, what decoding each costs, and the messages for a file that is none of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from PIL import Image, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from glimmer_local.errors import GlimmerError, InputError
from glimmer_local.media.formats import gif, ico, jpeg, png, tiff
from glimmer_local.media.formats.header import open_header, quietly
from glimmer_local.media.snapshot import Reader, ReadLimitError, Snapshot

MAX_PIXELS = 128_000_000
MAX_SIDE = 250_000  # Decoders and filters also take memory for each row and each column.
# The bytes that decoding takes for each pixel, as measured with Pillow 13. These are all the formats that glimmer
# reads: not EPS, for which Pillow runs Ghostscript, nor the dozens of rare ones.
DECODE_BYTES_PER_PIXEL = {
    "JPEG": 4,
    "PNG": 4,
    "WEBP": 17,
    "AVIF": 18,
    "GIF": 4,
    "BMP": 4,
    "TIFF": 12,
    "ICO": 8,
    "PPM": 8,
    "JPEG2000": 26,
    "HEIF": 18,
}
HEADER_COPIES = 2  # Pillow holds what it has read, and a decoder or a parsed form holds it again.
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")
PDF_HEADER_BYTES = 1024
FILE_TYPE_BOX_BYTES = 32  # This much of a HEIF or AVIF file holds its brands.


@dataclass(frozen=True)
class DecodeCost:
    pixel_bytes: int = 0  # for each pixel that is decoded
    fixed_bytes: int = 0  # for metadata, and for buffers that do not depend on the image's size
    can_shrink: bool = False  # Only a JPEG of one scan saves memory by being decoded at a fraction of its size.


@contextmanager
def open_image(name: str, source: Snapshot | Image.Image) -> Iterator[Image.Image]:
    """Reads only the header. An error in the block, where the pixels may be decoded, is blamed on the file too."""
    with blaming_file(name):
        if isinstance(source, Image.Image):
            yield source
            return
        with source.locked(), _open_file(name, source) as image:  # libtiff moves the file's own position.
            yield image


def decode(name: str, source: Snapshot | Image.Image, frame: int, cost: DecodeCost, shrink: int) -> Image.Image:
    """Decodes a frame, with each side divided by `shrink`."""
    with open_image(name, source) as image:
        if isinstance(source, Snapshot) and format_of(image) == "JPEG" and not cost.can_shrink:
            return jpeg.decode_scans(source)
        select_frame(name, image, frame)
        if shrink > 1:
            image.draft(None, (image.width // shrink, image.height // shrink))
        if isinstance(image, TiffImageFile):
            with quietly():  # It reads more tags as it ends.
                image.load()
        image.load()
    return image


@contextmanager
def blaming_file(name: str) -> Iterator[None]:
    """Turns what Pillow raises into a refusal of the file."""
    try:
        yield
    except UnidentifiedImageError as error:
        raise InputError(f"{name} is not an image that glimmer can read. Save it as PNG, JPEG or WebP.") from error
    except ReadLimitError as error:
        raise InputError(
            f"{name} is over the limit of {error.max_bytes // 10**6} MB for an image's metadata, or for all of a "
            "WebP, AVIF or HEIC file. Save it as PNG or JPEG."
        ) from error
    except Image.DecompressionBombError as error:
        raise _too_many_pixels_error(name) from error
    except (GlimmerError, MemoryError):
        raise
    except Exception as error:  # Each decoder has errors of its own.
        raise InputError(f"{name} is damaged or incomplete ({error}). Save or download it again.") from error


def is_pdf(source: Snapshot) -> bool:
    """Viewers accept a header that follows some stray bytes. An image's metadata may also hold one that early."""
    start = source.rewound().read(PDF_HEADER_BYTES)
    if b"%PDF-" not in start:
        return False
    try:
        with open_image(source.name, source):
            return False
    except InputError:
        return True


def select_frame(name: str, image: Image.Image, frame: int) -> None:
    """Only a TIFF has pages. In other formats, the frame that Pillow opens is the one that a viewer shows."""
    if isinstance(image, TiffImageFile):
        tiff.select_frame(name, image, frame)


def format_of(image: Image.Image) -> str:
    if image.format == "MPO":  # This is a phone's JPEG with a depth or gain map.
        return "JPEG"
    return image.format or ""


def decode_cost(source: Snapshot | Image.Image, image: Image.Image) -> DecodeCost:
    """What it takes to decode an image that `open_image` has opened from `source`."""
    if not isinstance(source, Snapshot):
        return DecodeCost()
    kind = format_of(image)
    pixel_bytes = DECODE_BYTES_PER_PIXEL[kind]
    if kind in ("WEBP", "AVIF", "HEIF"):
        return DecodeCost(pixel_bytes, HEADER_COPIES * source.size)
    reader = getattr(image, "fp", None)
    bytes_read = reader.bytes_read if isinstance(reader, Reader) else 0
    header_bytes = HEADER_COPIES * (bytes_read + len(image.info.get("icc_profile") or b""))
    if kind == "JPEG":
        coefficient_bytes = jpeg.coefficient_bytes_per_pixel(source, image)
        return DecodeCost(pixel_bytes + coefficient_bytes, header_bytes, can_shrink=not coefficient_bytes)
    if kind == "JPEG2000":  # OpenJPEG reads a tile's data whole, and most files are one tile.
        return DecodeCost(pixel_bytes, header_bytes + source.size)
    if isinstance(image, TiffImageFile):
        return DecodeCost(pixel_bytes, header_bytes + tiff.buffer_bytes(image, source.size))
    return DecodeCost(pixel_bytes, header_bytes)


def check_size(name: str, width: int, height: int) -> None:
    if width * height == 0:
        raise InputError(f"{name} has no pixels.")
    if width * height > MAX_PIXELS:
        raise _too_many_pixels_error(name)
    if max(width, height) > MAX_SIDE:
        raise InputError(f"{name} is over the limit of {MAX_SIDE:,} pixels a side. Scale it down or cut it up.")


def _too_many_pixels_error(name: str) -> InputError:
    return InputError(f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down.")


def _open_file(name: str, source: Snapshot) -> Image.Image:
    start = source.rewound().read(FILE_TYPE_BOX_BYTES)
    Image.init()
    if _pillow_takes_for("PNG", start):
        return png.open_png(source)
    if _pillow_takes_for("JPEG", start):
        return jpeg.open_jpeg(source)
    if _pillow_takes_for("GIF", start):
        return gif.open_gif(source)
    if _pillow_takes_for("ICO", start):
        return ico.open_ico(name, source)
    if "HEIF" not in Image.OPEN and _is_heif(start):
        _register_heif(name)
    try:
        return open_header(Reader(source), [format for format in DECODE_BYTES_PER_PIXEL if format in Image.OPEN])
    except UnidentifiedImageError as error:
        if _pillow_takes_for("TIFF", start):
            raise tiff.unknown_layout_error(name) from error
        raise


def _pillow_takes_for(format: str, start: bytes) -> bool:
    _, accepts = Image.OPEN[format]
    return bool(accepts and accepts(start))


def _is_heif(start: bytes) -> bool:
    """AVIF has the same container, and may have the same major brand."""
    box_type = start[4:8]
    major_brand = start[8:12]
    return box_type == b"ftyp" and major_brand in HEIF_BRANDS and b"avif" not in start


def _register_heif(name: str) -> None:
    try:
        import pillow_heif
    except ImportError as error:
        raise InputError(
            f'{name} is HEIC, which needs the media extra. From the clone: pip install ".[media]"'
        ) from error
    pillow_heif.register_heif_opener()
