"""A PDF's pages as pictures. Each is drawn when its pixels are wanted, by a child process that is held to limits."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from math import sqrt

from PIL import Image

from glimmer_local.errors import GlimmerError, InputError
from glimmer_local.media.pdf import worker
from glimmer_local.media.pdf.worker import MAX_PAGES, Status
from glimmer_local.media.picture import Picture
from glimmer_local.media.snapshot import Snapshot

POINTS_PER_INCH = 72
# This is four of Muse Glimmer's tokens an inch. Type of 10 points is 16 pixels tall, and US Letter is 34 by 44 tokens.
PIXELS_PER_INCH = 112
MIN_LONGER_SIDE = 672  # A label or a cropped figure is drawn larger, as a viewer would zoom in on it.
MAX_LONGER_SIDE = 16_384
MAX_PAGE_PIXELS = 4096 * 28**2  # This is the most that Muse Glimmer takes of an image.

WORKER_BYTES = 100 * 10**6  # With its overshoot and its answer, this is within what every plan leaves for decoding.
STREAM_COPIES = 2  # PDFium holds an image's compressed data as it decodes, and a scanned page may have many MB.
MAX_STREAM_BYTES = 100 * 10**6
OVERSHOOT_BYTES = 12 * 10**6  # The worker may take this much more before it notices.
MAX_WORKER_SECONDS = 30
CHANNELS = 3

PageSizes = list[tuple[float, float] | None]  # Each page's width and height in points, or None if it is damaged.


@dataclass(frozen=True)
class PdfPage(Picture):
    max_worker_bytes: int = WORKER_BYTES

    @property
    def decode_bytes(self) -> int:
        """The worker's memory and its answer. It has ended before the strips are made, which take less."""
        return self.max_worker_bytes + OVERSHOOT_BYTES + CHANNELS * self.height * self.width

    def _decode(self) -> Image.Image:
        assert isinstance(self.source, Snapshot)
        pixels = _run_worker(self.name, self.source, self.max_worker_bytes, self.frame, self.height, self.width)
        return Image.frombytes("RGB", (self.width, self.height), pixels)


def read_page_sizes(name: str, source: Snapshot) -> PageSizes:
    return [size and tuple(size) for size in json.loads(_run_worker(name, source, WORKER_BYTES))]


def open_page(name: str, source: Snapshot, index: int, sizes: PageSizes) -> PdfPage:
    size = sizes[index]
    if size is None or not all(0 < side < float("inf") for side in size):
        raise _worker_error(name, Status.DAMAGED)
    width, height = size
    longer_side = max(width, height)
    scale = max(PIXELS_PER_INCH / POINTS_PER_INCH, MIN_LONGER_SIDE / longer_side)
    scale = min(scale, MAX_LONGER_SIDE / longer_side, sqrt(MAX_PAGE_PIXELS / (width * height)))
    rows = max(1, round(height * scale))
    columns = max(1, round(width * scale))
    return PdfPage(name, source, rows, columns, frame=index, max_worker_bytes=_max_worker_bytes(source, len(sizes)))


def _max_worker_bytes(source: Snapshot, page_count: int) -> int:
    """Only drawing a page tells what it takes, so the allowance goes by the file's size for each page, in whole MB."""
    stream_bytes = min(source.size // page_count, MAX_STREAM_BYTES)
    return WORKER_BYTES + STREAM_COPIES * (stream_bytes - stream_bytes % 10**6)


def _run_worker(name: str, source: Snapshot, max_bytes: int, *page: int) -> bytes:
    arguments = [str(number) for number in (max_bytes, MAX_WORKER_SECONDS, *page)]
    # The worker finds its packages where this process does, and -P keeps its own folder from hiding any.
    command = [sys.executable, "-P", worker.__file__, *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
    try:
        with source.descriptor() as descriptor:
            finished = subprocess.run(
                command,
                stdin=descriptor,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,  # or Ctrl-C would reach it, and look like a crash
                timeout=2 * MAX_WORKER_SECONDS,
            )
    except subprocess.TimeoutExpired as error:
        raise _worker_error(name, Status.TOO_SLOW) from error
    except OSError as error:
        raise GlimmerError(f"Cannot start the process that reads PDFs: {error.strerror}.") from error
    if finished.returncode != Status.OK:
        raise _worker_error(name, finished.returncode, max_bytes)
    return finished.stdout


def _worker_error(name: str, status: int, max_bytes: int = WORKER_BYTES) -> GlimmerError:
    instead = "Save the pages that you need as images."
    match status:
        case Status.CANNOT_START:
            return GlimmerError("The process that reads PDFs failed. Install PDFium again: pip install -U pypdfium2")
        case Status.ENCRYPTED:
            return InputError(f"{name} is encrypted. Open it with its password, and save a copy that has none.")
        case Status.TOO_MANY_PAGES:
            return InputError(f"{name} is over the limit of {MAX_PAGES:,} pages. Split it.")
        case Status.TOO_MUCH_MEMORY:
            return InputError(f"{name} takes over the limit of {max_bytes // 10**6} MB to draw. {instead}")
        case Status.TOO_SLOW:
            return InputError(f"{name} takes over the limit of {MAX_WORKER_SECONDS} seconds to draw. {instead}")
        case _:
            return InputError(f"{name} is damaged or incomplete. Save or download the PDF again.")
