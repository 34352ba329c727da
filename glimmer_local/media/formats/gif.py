"""A GIF's first frame, opened without the work that Pillow does for the frames after it."""

from PIL import Image
from PIL.GifImagePlugin import GifImageFile

from glimmer_local.media.formats.header import quietly
from glimmer_local.media.snapshot import Reader, Snapshot

MAX_HEADER_BYTES = 4 * 10**6  # Pillow joins a comment's pieces one at a time, copying all that it has so far.


class _FirstFrame(GifImageFile):
    """As it opens a file, Pillow would fill a whole frame with the background that replaces the first."""

    @property
    def disposal_method(self) -> int:
        return 0

    @disposal_method.setter
    def disposal_method(self, method: int) -> None:
        pass


def open_gif(source: Snapshot) -> Image.Image:
    reader = Reader(source)
    with reader.limited(MAX_HEADER_BYTES), quietly():
        return _FirstFrame(reader)
