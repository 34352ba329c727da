"""TIFF's pages, and the layouts and sample types among its many that Pillow needs help with."""

import warnings
from itertools import count

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

from glimmer_local.errors import InputError

Tag = ExifTags.Base

MAX_FRAMES = 2000  # Pillow finds a frame by walking all those before it.
NOT_A_PAGE = 0b101  # NewSubfileType's bits for a thumbnail and for a transparency mask
OLD_THUMBNAIL = 2  # SubfileType's value for one


def page_frames(name: str, image: Image.Image) -> list[int]:
    """The frames that are pages. Any other format has one, since an animation is taken as its first frame."""
    if not isinstance(image, TiffImageFile):
        return [0]
    frames = []
    for frame in count():
        try:
            with warnings.catch_warnings(action="ignore"):
                image.seek(frame)
        except EOFError:
            break
        if frame == MAX_FRAMES:
            raise InputError(f"{name} is over the limit of {MAX_FRAMES:,} pages for a TIFF. Split it.")
        if _is_page(image):
            frames.append(frame)
    return frames or [0]


def _is_page(image: TiffImageFile) -> bool:
    tags = image.tag_v2
    return not tags.get(Tag.NewSubfileType, 0) & NOT_A_PAGE and tags.get(Tag.SubfileType) != OLD_THUMBNAIL
