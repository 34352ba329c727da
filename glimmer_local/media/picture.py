"""An image as people save it, turned into upright sRGB pixels on white.

Opening reads only the header. Decoding waits until the pixels are needed, and converts a strip at a time, so that
a photograph is in memory at full size only once.
"""

import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from glimmer_local.errors import GlimmerError, InputError
from glimmer_local.media.snapshot import Snapshot

MAX_PIXELS = 128_000_000
STRIP_PIXELS = 1 << 20
STRIP_BYTES = 24 * STRIP_PIXELS  # a strip, and its copies as it is converted and turned
ORDINARY_DECODE_BYTES = 4 * 25_000_000 + STRIP_BYTES  # what every plan has room for: a 25-megapixel JPEG or PNG
CHECK_BYTES = 400 << 20  # less than any budget, so that it can be spent before there is a plan
# The bytes that decoding takes for each pixel, after measurements of Pillow 13. These are all the formats that we
# read: not EPS, for which Pillow runs Ghostscript, nor the dozens of rare ones.
FORMATS = dict(JPEG=4, PNG=4, WEBP=17, AVIF=18, GIF=4, BMP=4, TIFF=12, ICO=8, PPM=8, JPEG2000=26, HEIF=18)
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")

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
    source: Snapshot | Image.Image
    orientation: int  # EXIF's
    height: int  # when upright
    width: int
    pixel_bytes: int  # while decoding
    can_shrink: bool  # a plain JPEG can be decoded at a half, a quarter or an eighth of its size
    shrink: int = 1

    @classmethod
    def open(cls, source: object) -> "Picture":
        """From a path, a data URL, a file's bytes or a PIL image."""
        if isinstance(source, Picture):
            return source
        name, data = (
            ("The image", _undecoded(source) or source) if isinstance(source, Image.Image) else Snapshot.of(source)
        )
        with _opened(name, data) as image:
            (width, height), orientation = image.size, _orientation(image, data)
            # A progressive JPEG is held as coefficients, two bytes a channel, until its last scan.
            kind, coefficients = _format(image), 2 * len(image.getbands()) * bool(image.info.get("progressive"))
        if not 0 < width * height <= MAX_PIXELS:
            raise _too_large(name) if width * height else InputError(f"{name} has no pixels.")
        size = (width, height) if orientation >= 5 else (height, width)
        if isinstance(data, Image.Image):
            return cls(name, data, orientation, *size, pixel_bytes=0, can_shrink=False)
        return cls(name, data, orientation, *size, FORMATS[kind] + coefficients, kind == "JPEG" and not coefficients)

    @cached_property
    def digest(self) -> bytes:
        """Equal only for equal contents."""
        if isinstance(self.source, Snapshot):
            return self.source.digest
        contents = hashlib.sha256(f"{self.height} {self.width}".encode())
        for strip in self.strips():
            contents.update(strip.data)
        return contents.digest()

    @property
    def decoded_size(self) -> tuple[int, int]:
        return -(-self.height // self.shrink), -(-self.width // self.shrink)

    @property
    def decode_bytes(self) -> int:
        height, width = self.decoded_size
        return self.pixel_bytes * height * width + STRIP_BYTES * min(height * width, STRIP_PIXELS) // STRIP_PIXELS

    def shrunk(self) -> list["Picture"]:
        """The smaller sizes that it can be decoded at, largest first."""
        factors = (2, 4, 8) if self.can_shrink else ()
        return [replace(self, shrink=factor) for factor in factors if min(self.height, self.width) >= 8 * factor]

    def check(self) -> None:
        """Decode and discard, to find damage before minutes go into loading a model."""
        smallest = [self, *self.shrunk()][-1]
        if smallest.decode_bytes <= CHECK_BYTES:
            with smallest._decoded():
                pass

    def strips(self) -> Iterator[np.ndarray]:
        """uint8 [rows, width, 3], from top to bottom."""
        height, width = self.decoded_size
        with self._decoded() as image:
            to_srgb = _colour_transform(image)
            step = max(1, STRIP_PIXELS // width)
            for top in range(0, height, step):
                first, last = top, min(top + step, height)
                if self.orientation in (3, 4, 7, 8):  # the stored lines run the other way
                    first, last = height - last, height - first
                box = (first, 0, last, width) if self.orientation >= 5 else (0, first, width, last)
                strip = _flatten(image.crop(box), to_srgb)
                yield np.array(strip.transpose(UPRIGHT[self.orientation]) if self.orientation > 1 else strip)

    @contextmanager
    def _decoded(self) -> Iterator[Image.Image]:
        with _opened(self.name, self.source) as image:
            if self.shrink > 1:
                image.draft(None, (image.width // self.shrink, image.height // self.shrink))
            image.load()
            yield image


@contextmanager
def _opened(name: str, source: Snapshot | Image.Image) -> Iterator[Image.Image]:
    try:
        if isinstance(source, Image.Image):
            yield source
            return
        Image.init()
        _prepare_for_heif(name, source.rewound().read(32))
        with warnings.catch_warnings(action="ignore"):  # of size and of odd metadata; we have our own limit
            image = Image.open(source.rewound(), formats=[kind for kind in FORMATS if kind in Image.OPEN])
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


def _prepare_for_heif(name: str, start: bytes) -> None:
    if start[4:8] == b"ftyp" and start[8:12] in HEIF_BRANDS and b"avif" not in start and "HEIF" not in Image.OPEN:
        try:
            import pillow_heif
        except ImportError as error:
            raise InputError(
                f'{name} is HEIC, which needs the media extra. From the clone: pip install ".[media]"'
            ) from error
        pillow_heif.register_heif_opener()


def _undecoded(image: Image.Image) -> Snapshot | None:
    """The file of an image that was only opened, so that we decode it within the budget and do not keep the pixels."""
    file = getattr(image, "fp", None)
    if not getattr(image, "tile", None) or not file or file.closed or image.tell() or _format(image) not in FORMATS:
        return None
    file.seek(0)
    return Snapshot("The image", file)


def _format(image: Image.Image) -> str:
    return "JPEG" if image.format == "MPO" else image.format or ""  # a phone's JPEG with a depth or gain map


def _too_large(name: str) -> InputError:
    return InputError(f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down.")


def _orientation(image: Image.Image, source: Snapshot | Image.Image) -> int:
    if image.format in ("TIFF", "HEIF"):  # their decoders turn these
        return 1
    if image.format == "PNG" and isinstance(source, Snapshot):
        # The tags may follow the pixels, and Pillow would decode those to reach them.
        file = source.rewound()
        file.seek(8)
        while len(start := file.read(8)) == 8:
            length = int.from_bytes(start[:4])
            if start[4:] == b"eXIf":
                image.info["exif"] = file.read(min(length, 1 << 20))
                break
            file.seek(length + 4, io.SEEK_CUR)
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
