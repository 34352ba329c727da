"""A video file, and any of its frames as a player shows them. It is read where it lies, and never held."""

import errno
import hashlib
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from glimmer_local.errors import GlimmerError, GlimmerWarning, InputError
from glimmer_local.media.timeline import Timeline
from glimmer_local.reserve import RAISE_BUDGET, Reserve, reserve_freely

MAX_FRAME_PIXELS = 7680 * 4320  # 8K
MAX_GROWN_PIXELS = 1920 * 1080  # A recorded call starts small and grows, so there is always room for this.
PADDING = 1.15  # Decoders count a frame's pixels with its rows padded.
HELD_FRAMES = 17  # H.264 and HEVC keep up to 16 for reference, beside the one being decoded.
CONVERT_BYTES_PER_PIXEL = 14  # This covers the codec's tables, and one frame as it is converted and turned.
LEAST_FRAME_BITS = 12  # for each pixel of 8-bit 4:2:0
MAX_STRETCH = 4  # A pixel's stated shape is taken as a mistake beyond this.
# Playlists are left out, since they would have FFmpeg open other files and addresses.
CONTAINERS = "mov,matroska,avi,gif,mpegts,mpeg,flv,ogg,asf"


@dataclass(frozen=True)
class FrameShape:
    height: int  # as shown: upright, and in square pixels
    width: int
    turns: int  # The quarter turns, counterclockwise, that make a frame upright.
    is_mirrored: bool  # It is flipped from top to bottom before it is turned.
    stored_aspect: float  # The first frame's columns over its rows.
    max_pixels: int  # The decoder refuses a larger frame.
    frame_bits: int  # for each pixel of a frame that the decoder holds


@dataclass(frozen=True)
class Video:
    path: Path
    digest: bytes
    modified_ns: int
    timeline: Timeline = field(compare=False)
    shape: FrameShape

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def frame_count(self) -> int:
        return self.timeline.frame_count

    @property
    def fps(self) -> float:
        return self.timeline.fps

    @property
    def height(self) -> int:
        return self.shape.height

    @property
    def width(self) -> int:
        return self.shape.width

    @property
    def decode_bytes(self) -> int:
        """The most memory that `frames` takes."""
        shape = self.shape
        return _decode_bytes(shape.max_pixels, shape.frame_bits, shown_pixels=shape.height * shape.width)

    @classmethod
    def open(cls, source: object, reserve: Reserve = reserve_freely) -> "Video":
        """Reads through the whole file, and decodes only its first frame."""
        if isinstance(source, Video):
            return source
        if not isinstance(source, str | PathLike) or "://" in str(source):
            raise InputError("A video must be the path of a file. glimmer fetches nothing.")
        path = Path(source).expanduser().absolute()
        max_pixels = max(_read_stated_pixels(path), MAX_GROWN_PIXELS)
        if max_pixels > MAX_FRAME_PIXELS:
            raise InputError(f"{path} is over the limit of 8K for a video. Scale it down.")
        try:
            timeline, shape = _survey(path, max_pixels, reserve)
        except InputError as error:
            # A decoder gives EINVAL for a frame over its limit. The headers then stated too small a size, or none.
            if getattr(error.__cause__, "errno", None) != errno.EINVAL:
                raise
            timeline, shape = _survey(path, MAX_FRAME_PIXELS, reserve)
        if timeline.damage:
            message = f"{path} is incomplete: {timeline.damage}. The model sees only what is there."
            warnings.warn(message, GlimmerWarning, stacklevel=2)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        return cls(path, digest, path.stat().st_mtime_ns, timeline, shape)

    def frames(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        """Yields uint8 [height, width, 3] for each of these rising frame numbers, and seeks past what lies between."""
        times = self.timeline.times
        key_times = self.timeline.key_times
        has_times = len(times) > 0
        with _open_stream(self.path, self.shape.max_pixels) as (container, stream):
            if self.path.stat().st_mtime_ns != self.modified_ns:
                raise InputError(f"{self.path} has changed since it was attached. Attach it again.")
            can_seek = has_times and "mpeg" not in container.format.name  # MPEG streams have no index.
            decoder = self._decode(container, stream)
            frame = None
            # A position is a frame's time or, in a video without times, its number. This one is before any frame.
            position = -math.inf if has_times else -1
            for number in numbers:
                target = int(times[number]) if has_times else number
                key_frame = np.searchsorted(key_times, target, side="right") - 1  # the last one at or before the target
                if can_seek and key_frame > 0 and key_times[key_frame] > position:
                    container.seek(int(key_times[key_frame]), stream=stream)
                    decoder = self._decode(container, stream)
                while position < target:
                    next_frame = next(decoder, None)
                    if next_frame is None:
                        break
                    frame = next_frame
                    position = (frame.pts or 0) if has_times else position + 1
                # The last packet need not give a frame, nor need a damaged one. The frame before it then stands in.
                may_be_missing = number >= self.frame_count - 1 or self.timeline.damage
                if frame is None or (position < target and not may_be_missing):
                    raise ValueError("it ends too soon")
                yield _show(frame, self.shape)

    def _decode(self, container: Any, stream: Any) -> Iterator[Any]:
        import av

        for packet in container.demux(stream):
            try:
                yield from packet.decode()
            except av.FFmpegError as error:
                if not packet.is_corrupt:  # The warning as it was opened has told of those.
                    raise ValueError(
                        "a frame is damaged, or is larger than both the first and 1920 by 1080 pixels"
                    ) from error


def _show(frame: Any, shape: FrameShape) -> np.ndarray:
    """uint8 [height, width, 3]. A frame of another shape than the first is fitted between black bars."""
    height, width = (shape.width, shape.height) if shape.turns % 2 else (shape.height, shape.width)
    widening = frame.width / frame.height / shape.stored_aspect
    rows = max(1, round(height / max(1, widening)))
    columns = max(1, round(width * min(1, widening)))
    pixels = frame.to_ndarray(format="rgb24", width=columns, height=rows)
    if (rows, columns) != (height, width):
        top = (height - rows) // 2
        left = (width - columns) // 2
        pixels = np.pad(pixels, ((top, height - rows - top), (left, width - columns - left), (0, 0)))
    if shape.is_mirrored:
        pixels = pixels[::-1]
    return np.ascontiguousarray(np.rot90(pixels, shape.turns))


def _decode_bytes(max_pixels: int, frame_bits: int, shown_pixels: int = 0) -> int:
    held_bytes = HELD_FRAMES * frame_bits * max_pixels // 8
    return held_bytes + CONVERT_BYTES_PER_PIXEL * max(max_pixels, shown_pixels)


def _read_stated_pixels(path: Path) -> int:
    """A frame's size by the file's headers, or 0 if they give none. Nothing is decoded."""
    with _open_stream(path, MAX_FRAME_PIXELS, may_decode=False) as (_, stream):
        return int(stream.codec_context.width * stream.codec_context.height)


def _survey(path: Path, max_pixels: int, reserve: Reserve) -> tuple[Timeline, FrameShape]:
    # This is the least that playing it will take, and is more than one frame takes in any pixel format.
    reserve(_decode_bytes(max_pixels, LEAST_FRAME_BITS), f"{path}: opening it", f"{RAISE_BUDGET}, or scale it down")
    with _open_stream(path, max_pixels) as (container, stream):
        timeline = Timeline.read(str(path), container, stream)
    return timeline, _read_frame_shape(path, max_pixels)


def _read_frame_shape(path: Path, max_pixels: int) -> FrameShape:
    with _open_stream(path, max_pixels) as (container, stream):
        frame = next(container.decode(stream), None)
        if frame is None:
            raise ValueError("it has no frames")
        pixel_aspect = stream.sample_aspect_ratio or 1
        if not 1 / MAX_STRETCH <= pixel_aspect <= MAX_STRETCH:
            pixel_aspect = 1
        height = frame.height
        width = max(1, round(frame.width * pixel_aspect))
        turns = round(frame.rotation / 90) % 4
        if turns % 2:
            height, width = width, height
        return FrameShape(
            height=height,
            width=width,
            turns=turns,
            is_mirrored=_is_mirrored(frame),
            stored_aspect=frame.width / frame.height,
            max_pixels=max(frame.width * frame.height, MAX_GROWN_PIXELS),
            frame_bits=max(frame.format.padded_bits_per_pixel, LEAST_FRAME_BITS),
        )


def _is_mirrored(frame: Any) -> bool:
    """PyAV's `rotation` is only the angle of the display matrix, which mirrors if its determinant is negative."""
    try:
        matrix = frame.side_data.get("DISPLAYMATRIX")
    except ValueError:  # The frame has side data of a kind that PyAV has no name for.
        return False
    if matrix is None:
        return False
    return bool(np.linalg.det(np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]) < 0)


@contextmanager
def _open_stream(path: Path, max_pixels: int, may_decode: bool = True) -> Iterator[tuple[Any, Any]]:
    """Yields PyAV's container and its video stream. A ValueError in the block becomes the reason for a refusal."""
    try:
        import av
    except ImportError as error:
        raise InputError('Video needs the media extra. Install it from the clone: pip install ".[media]"') from error
    try:
        file = path.open("rb")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"Cannot read the video {path}: {reason}.") from error
    # A decoder checks each frame against `max_pixels` before it allocates. AV1's would hold a frame for each core.
    decoder_options = {"max_pixels": str(int(PADDING * max_pixels)), "max_frame_delay": "1"}
    keywords = _open_keywords(av.__version__, decoder_options)
    if not may_decode:  # FFmpeg decodes some frames as it opens a file, unless no decoder is allowed.
        keywords["container_options"]["codec_whitelist"] = "none"
    try:
        with file, av.open(file, "r", **keywords) as container:
            stream = container.streams.best("video")
            if stream is None:
                raise ValueError("it has no picture")
            if stream.codec_context is None:
                raise ValueError("its codec is unknown")
            if stream.codec_context.name != "libdav1d":  # PyAV warns of an option that a decoder does not have.
                del decoder_options["max_frame_delay"]
            stream.codec_context.options = decoder_options
            yield container, stream
    except GlimmerError:
        raise
    except (av.FFmpegError, ValueError, OSError, IndexError) as error:  # The last is for a stream that starts late.
        reason = getattr(error, "strerror", error)
        raise InputError(f"{path} is not a video that glimmer can read ({reason}). Save it as MP4.") from error


def _open_keywords(av_version: str, decoder_options: dict[str, str]) -> dict[str, Any]:
    release = int(av_version.partition(".")[0])
    # With no protocol allowed, nothing in the file can lead to another.
    keywords: dict[str, Any] = {"container_options": {"format_whitelist": CONTAINERS, "protocol_whitelist": "none"}}
    # These reach the decoders that FFmpeg tries as it opens a file. Older releases crash if that finds a stream.
    if release >= 18:
        keywords["options"] = decoder_options
    # Before release 19, PyAV refuses a file whose tags are not UTF-8 unless it is given this, which 19 does not take.
    if release < 19:
        keywords["metadata_errors"] = "ignore"
    return keywords
