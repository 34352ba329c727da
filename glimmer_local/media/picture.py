"""An image as people save it, turned into upright sRGB pixels on white.

Opening reads only the header. Decoding waits until the pixels are needed, and converts a strip at a time, so that
a photograph is in memory at full size only once.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

import numpy as np
from PIL import Image

from glimmer_local.errors import InputError
from glimmer_local.media import image_formats
from glimmer_local.media.colour import srgb_transform, to_rgb_on_white
from glimmer_local.media.image_formats import DECODE_BYTES_PER_PIXEL, MAX_PIXELS, open_image
from glimmer_local.media.orientation import SIDEWAYS, UPRIGHT, read_orientation, stored_box, turn_upright
from glimmer_local.media.snapshot import UNNAMED, Snapshot

STRIP_PIXELS = 1 << 20
STRIP_BYTES_PER_PIXEL = 24  # This covers a strip, and its copies as it is converted and turned.
STRIP_BYTES = STRIP_BYTES_PER_PIXEL * STRIP_PIXELS
ORDINARY_PIXELS = 25_000_000  # Every plan leaves enough memory to decode a JPEG or PNG of this size.
ORDINARY_DECODE_BYTES = DECODE_BYTES_PER_PIXEL["JPEG"] * ORDINARY_PIXELS + STRIP_BYTES
MAX_CHECK_BYTES = 400 << 20  # This is less than any budget, so it can be spent before there is a plan.
SHRINK_FACTORS = (2, 4, 8)  # libjpeg can decode at these fractions of the size.
MIN_SHRUNK_SIDE = 8


@dataclass(frozen=True)
class Picture:
    name: str  # What messages call it.
    source: Snapshot | Image.Image
    height: int  # when upright
    width: int
    frame: int = 0  # Which of the file's images it is.
    orientation: int = UPRIGHT  # EXIF's
    pixel_bytes: int = 0  # The memory that decoding takes for each pixel.
    can_shrink: bool = False
    shrink: int = 1  # It is decoded with each side divided by this.

    @classmethod
    def open(cls, source: object) -> "Picture":
        """Reads the header of an image that is given as a path, a data URL, a file's bytes or a PIL image."""
        if isinstance(source, Picture):
            return source
        contents = _capture(source)
        name = contents.name if isinstance(contents, Snapshot) else UNNAMED
        with open_image(name, contents) as image:
            return cls.of_frame(name, contents, image, image.tell())

    @classmethod
    def of_frame(cls, name: str, source: Snapshot | Image.Image, image: Image.Image, frame: int) -> "Picture":
        """Reads one frame's header from an image that `open_image` has opened from `source`."""
        image_formats.seek_frame(image, frame)
        width, height = image.size
        if width * height == 0:
            raise InputError(f"{name} has no pixels.")
        if width * height > MAX_PIXELS:
            raise image_formats.too_many_pixels_error(name)
        orientation = read_orientation(image, source)
        if orientation in SIDEWAYS:
            width, height = height, width
        picture = cls(name, source, height, width, frame, orientation)
        if not isinstance(source, Snapshot):
            return picture
        return replace(
            picture,
            pixel_bytes=image_formats.decode_bytes_per_pixel(image),
            can_shrink=image_formats.can_decode_smaller(image),
        )

    @cached_property
    def digest(self) -> bytes:
        """Two pictures have the same digest only if they have the same contents."""
        if isinstance(self.source, Snapshot) and self.frame == 0:
            return self.source.digest
        if isinstance(self.source, Snapshot):
            return hashlib.blake2s(self.source.digest + f"frame {self.frame}".encode()).digest()
        hasher = hashlib.sha256(f"{self.height} {self.width}".encode())
        for strip in self.strips():
            hasher.update(strip.data)
        return hasher.digest()

    @property
    def decoded_size(self) -> tuple[int, int]:
        """The height and width of the pixels that `strips` gives."""
        return ceil(self.height / self.shrink), ceil(self.width / self.shrink)

    @property
    def decode_bytes(self) -> int:
        """The most memory that `strips` takes."""
        height, width = self.decoded_size
        pixels = height * width
        return self.pixel_bytes * pixels + STRIP_BYTES_PER_PIXEL * min(pixels, STRIP_PIXELS)

    def shrunk(self) -> list["Picture"]:
        """The same picture at each smaller size at which it can be decoded, largest first."""
        if not self.can_shrink:
            return []
        shorter_side = min(self.height, self.width)
        return [replace(self, shrink=factor) for factor in SHRINK_FACTORS if shorter_side >= MIN_SHRUNK_SIDE * factor]

    def check(self) -> None:
        """Decodes the pixels and discards them, to find damage before minutes go into loading a model."""
        smallest = [self, *self.shrunk()][-1]
        if smallest.decode_bytes <= MAX_CHECK_BYTES:
            smallest._decode()

    def strips(self) -> Iterator[np.ndarray]:
        """Yields uint8 [rows, width, 3], from top to bottom."""
        height, width = self.decoded_size
        strip_rows = max(1, STRIP_PIXELS // width)
        image = self._decode()
        with image_formats.blaming_file(self.name):
            to_srgb = srgb_transform(image)
            for top in range(0, height, strip_rows):
                bottom = min(top + strip_rows, height)
                strip = image.crop(stored_box(self.orientation, top, bottom, height, width))
                strip = to_rgb_on_white(strip, to_srgb)
                yield np.array(turn_upright(strip, self.orientation))

    def _decode(self) -> Image.Image:
        with open_image(self.name, self.source) as image:
            image_formats.seek_frame(image, self.frame)
            if self.shrink > 1:
                image.draft(None, (image.width // self.shrink, image.height // self.shrink))
            image.load()
        return image


def _capture(source: object) -> Snapshot | Image.Image:
    """A PIL image that was only opened is taken as its file, so that it is decoded within the budget and not kept."""
    if not isinstance(source, Image.Image):
        return Snapshot.take(source)
    file = getattr(source, "fp", None)
    is_undecoded = getattr(source, "tile", None)  # Pillow empties this list as it decodes.
    if not is_undecoded or not file or file.closed:
        return source
    is_first_frame = source.tell() == 0
    if not is_first_frame or image_formats.format_of(source) not in DECODE_BYTES_PER_PIXEL:
        return source
    if source.format == "TIFF" and getattr(source, "is_animated", False):  # Its file would stand for all its pages.
        return source
    file.seek(0)
    return Snapshot(UNNAMED, file)
