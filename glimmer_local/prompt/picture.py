"""An image as people save it, turned into upright sRGB pixels on white.

Opening reads only the header. Decoding waits until the pixels are needed, and converts a strip at a time, so that
a photograph is in memory at full size only once.
"""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from glimmer_local.errors import GlimmerError, InputError

MAX_PIXELS = 128_000_000
MAX_FILE_BYTES = 512 * 10**6
STRIP_PIXELS = 1 << 20
# Not EPS, for which Pillow runs Ghostscript, nor the dozens of rare formats.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "ICO", "PPM", "JPEG2000")

_Turn = Image.Transpose
UPRIGHT = {
    2: _Turn.FLIP_LEFT_RIGHT,
    3: _Turn.ROTATE_180,
    4: _Turn.FLIP_TOP_BOTTOM,
    5: _Turn.TRANSPOSE,
    6: _Turn.ROTATE_270,
    7: _Turn.TRANSVERSE,
    8: _Turn.ROTATE_90,
}


@dataclass(frozen=True)
class Picture:
    name: str
    source: bytes | Image.Image
    orientation: int  # EXIF's
    height: int  # when upright
    width: int

    @classmethod
    def open(cls, source: object) -> "Picture":
        """From a path, a data URL, a file's bytes or a PIL image."""
        if isinstance(source, Picture):
            return source
        name, data = _read(source)
        with _opened(name, data) as image:
            (width, height), orientation = image.size, _orientation(image, data)
        if not 0 < width * height <= MAX_PIXELS:
            raise _too_large(name) if width * height else InputError(f"{name} has no pixels.")
        return cls(name, data, orientation, *((width, height) if orientation >= 5 else (height, width)))

    def check(self) -> None:
        """Decode and discard, to find damage before minutes go into loading a model."""
        with _opened(self.name, self.source) as image:
            image.draft(None, (1, 1))  # a JPEG is then read in full but kept at an eighth of its size
            image.load()

    def strips(self) -> Iterator[np.ndarray]:
        """uint8 [rows, width, 3], from top to bottom."""
        with _opened(self.name, self.source) as image:
            image.load()
            to_srgb = _colour_transform(image)
            step = max(1, STRIP_PIXELS // self.width)
            for top in range(0, self.height, step):
                first, last = top, min(top + step, self.height)
                if self.orientation in (3, 4, 7, 8):  # the stored lines run the other way
                    first, last = self.height - last, self.height - first
                box = (first, 0, last, self.width) if self.orientation >= 5 else (0, first, self.width, last)
                strip = _flatten(image.crop(box), to_srgb)
                yield np.array(strip.transpose(UPRIGHT[self.orientation]) if self.orientation > 1 else strip)


def _read(source: object) -> tuple[str, bytes | Image.Image]:
    if isinstance(source, Image.Image):
        return "The image", source
    if isinstance(source, bytes | bytearray | memoryview):
        return "The image", bytes(source)
    if isinstance(source, str) and source.startswith("data:"):
        try:
            return "The image", base64.b64decode(source.partition(";base64,")[2])
        except ValueError as error:
            raise InputError("An image's data URL is not valid base64.") from error
    if isinstance(source, str) and source.startswith(("http://", "https://")):
        raise InputError(f"glimmer does not fetch {source}. Download the image and give its path.")
    if not isinstance(source, str | PathLike):
        raise InputError(f"An image must be a path, a data URL, bytes or a PIL image, not {type(source).__name__}.")
    try:
        path = Path(source).expanduser()
        with path.open("rb") as file:
            size = path.stat().st_size  # 0 for a pipe
            data = file.read(size or MAX_FILE_BYTES + 1) if size <= MAX_FILE_BYTES else None
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot read the image {source}: {getattr(error, 'strerror', error)}.") from error
    if data is None or len(data) > MAX_FILE_BYTES:
        raise InputError(f"{source} is over the limit of {MAX_FILE_BYTES // 10**6} MB for an image. Scale it down.")
    return str(source), data


@contextmanager
def _opened(name: str, source: bytes | Image.Image) -> Iterator[Image.Image]:
    try:
        if isinstance(source, Image.Image):
            yield source.copy() if getattr(source, "tile", None) else source  # a copy, if it has yet to be decoded
            return
        Image.init()
        with warnings.catch_warnings(action="ignore"):  # of size and of odd metadata; we have our own limit
            image = Image.open(io.BytesIO(source), formats=[kind for kind in FORMATS if kind in Image.OPEN])
        with image:
            yield image
    except UnidentifiedImageError as error:
        raise InputError(f"{name} is not an image that glimmer can read. Save it as PNG, JPEG or WebP.") from error
    except Image.DecompressionBombError as error:
        raise _too_large(name) from error
    except (GlimmerError, MemoryError):
        raise
    except Exception as error:  # each decoder has errors of its own
        raise InputError(f"{name} is damaged or incomplete ({error}). Save or download it again.") from error


def _too_large(name: str) -> InputError:
    return InputError(f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down.")


def _orientation(image: Image.Image, source: bytes | Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    if image.format == "PNG" and isinstance(source, bytes):
        # The tags may follow the pixels, and Pillow would decode those to reach them.
        at = 8
        while at < len(source):
            length = int.from_bytes(source[at : at + 4])
            if source[at + 4 : at + 8] == b"eXIf":
                image.info["exif"] = source[at + 8 : at + 8 + length]
            at += 12 + length
    with warnings.catch_warnings(action="ignore"), suppress(SyntaxError, ValueError, OSError):  # broken tags are common
        if (orientation := Image.Image.getexif(image).get(ExifTags.Base.Orientation)) in UPRIGHT:
            return int(orientation)
    return 1


def _colour_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    with suppress(ImageCms.PyCMSError, OSError):  # viewers, too, show an image whose profile is broken
        if data := image.info.get("icc_profile"):
            profile = ImageCms.ImageCmsProfile(io.BytesIO(data))
            if "srgb" not in ImageCms.getProfileDescription(profile).lower():
                mode = {"CMYK": "CMYK", "GRAY": "L"}.get(profile.profile.xcolor_space.strip(), "RGB")
                return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None


def _flatten(strip: Image.Image, to_srgb: ImageCms.ImageCmsTransform | None) -> Image.Image:
    if strip.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        strip = Image.fromarray((np.asarray(strip).clip(0, 65535) / np.float32(257)).round().astype(np.uint8))
    alpha = None
    if strip.has_transparency_data:
        strip = strip.convert("RGBA")
        alpha = strip.getchannel("A")
    colours = to_srgb.apply(strip.convert(to_srgb.input_mode)) if to_srgb else strip.convert("RGB")
    return Image.composite(colours, Image.new("RGB", strip.size, "white"), alpha) if alpha else colours
