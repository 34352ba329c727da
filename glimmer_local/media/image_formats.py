"""The image formats that glimmer opens, what decoding each costs, and the messages for a file that is none of them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, UnidentifiedImageError

from glimmer_local.errors import GlimmerError, InputError
from glimmer_local.media.snapshot import Snapshot

MAX_PIXELS = 128_000_000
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
JPEG_COEFFICIENT_BYTES = 2  # A progressive JPEG is also held as one coefficient a channel and pixel, until it ends.
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")
PDF_HEADER_BYTES = 1024
FILE_TYPE_BOX_BYTES = 32  # This much of a HEIF or AVIF file holds its brands.


@contextmanager
def open_image(name: str, source: Snapshot | Image.Image) -> Iterator[Image.Image]:
    """Reads only the header. An error in the block, where the pixels may be decoded, is blamed on the file too."""
    with blaming_file(name):
        if isinstance(source, Image.Image):
            yield source
            return
        Image.init()
        if "HEIF" not in Image.OPEN and _is_heif(source):
            _register_heif(name)
        formats = [format for format in DECODE_BYTES_PER_PIXEL if format in Image.OPEN]
        with source.locked() as file:
            with warnings.catch_warnings(action="ignore"):  # Pillow warns of odd metadata, and of sizes that we allow.
                image = Image.open(file, formats=formats)
            with image:
                yield image


@contextmanager
def blaming_file(name: str) -> Iterator[None]:
    """Turns what Pillow raises into a refusal of the file."""
    try:
        yield
    except UnidentifiedImageError as error:
        raise InputError(f"{name} is not an image that glimmer can read. Save it as PNG, JPEG or WebP.") from error
    except Image.DecompressionBombError as error:
        raise too_many_pixels_error(name) from error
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


def seek_frame(image: Image.Image, frame: int) -> None:
    """Only a TIFF has pages. In other formats, the frame that Pillow opens is the one that a viewer shows."""
    if image.format == "TIFF" and image.tell() != frame:
        with warnings.catch_warnings(action="ignore"):
            image.info.pop("icc_profile", None)  # Pillow would keep another page's.
            image.seek(frame)


def format_of(image: Image.Image) -> str:
    if image.format == "MPO":  # This is a phone's JPEG with a depth or gain map.
        return "JPEG"
    return image.format or ""


def decode_bytes_per_pixel(image: Image.Image) -> int:
    nbytes = DECODE_BYTES_PER_PIXEL[format_of(image)]
    if image.info.get("progressive"):
        nbytes += JPEG_COEFFICIENT_BYTES * len(image.getbands())
    return nbytes


def can_decode_smaller(image: Image.Image) -> bool:
    """Only a baseline JPEG saves memory by being decoded at a fraction of its size."""
    return format_of(image) == "JPEG" and not image.info.get("progressive")


def too_many_pixels_error(name: str) -> InputError:
    return InputError(f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down.")


def _is_heif(source: Snapshot) -> bool:
    """AVIF has the same container, and may have the same major brand."""
    start = source.rewound().read(FILE_TYPE_BOX_BYTES)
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
