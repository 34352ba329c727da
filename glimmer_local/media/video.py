"""A video file: how many frames it has, and any of them, upright. It is read where it lies, and never held."""

import hashlib
import math
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from glimmer_local.errors import GlimmerError, InputError

MAX_FRAME_PIXELS = 7680 * 4320  # 8K
DECODE_BYTES_PER_PIXEL = 40  # This covers the codec's reference frames, and one frame as it is converted.
DEFAULT_FPS = 24  # This is assumed for a stream that gives no rate.
# Playlists are left out, since they would have FFmpeg open other files and addresses.
CONTAINERS = "mov,matroska,avi,gif,mpegts,mpeg,flv,ogg,asf"


@dataclass(frozen=True)
class Video:
    path: Path
    digest: bytes
    modified_ns: int
    frame_count: int
    fps: float
    height: int  # when upright
    width: int
    turns: int  # The quarter turns, counterclockwise, that make a frame upright.
    times: Sequence[int]  # Each frame's time, rising, in the stream's unit. It is empty if some frame has none.
    key_times: Sequence[int]  # The times of the key frames, at which decoding can start.

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def decode_bytes(self) -> int:
        """The most memory that `frames` takes."""
        return DECODE_BYTES_PER_PIXEL * self.height * self.width

    @classmethod
    def open(cls, source: object) -> "Video":
        """Reads through the whole file, and decodes only its first frame."""
        if isinstance(source, Video):
            return source
        if not isinstance(source, str | PathLike) or "://" in str(source):
            raise InputError("A video must be the path of a file. glimmer fetches nothing.")
        path = Path(source).expanduser().absolute()
        with _open_stream(path) as (container, stream):
            if stream.width * stream.height > MAX_FRAME_PIXELS:
                raise InputError(f"{path} is over the limit of 8K for a video. Scale it down.")
            frame_count, times, key_times = _index_frames(container, stream)
            fps = float(stream.average_rate or stream.guessed_rate or DEFAULT_FPS)
        height, width, turns = _read_frame_shape(path)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        return cls(path, digest, path.stat().st_mtime_ns, frame_count, fps, height, width, turns, times, key_times)

    def frames(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        """Yields uint8 [height, width, 3] for each of these rising frame numbers, and seeks past what lies between."""
        with _open_stream(self.path) as (container, stream):
            if self.path.stat().st_mtime_ns != self.modified_ns:
                raise InputError(f"{self.path} has changed since it was attached. Attach it again.")
            can_seek = bool(self.times) and "mpeg" not in container.format.name  # MPEG streams have no index.
            decoder = container.decode(stream)
            frame = None
            # A position is a frame's time or, in a video without times, its number. This one is before any frame.
            position = -math.inf if self.times else -1
            for number in numbers:
                target = self.times[number] if self.times else number
                key_frame = bisect_right(self.key_times, target) - 1  # the last one at or before the target
                if can_seek and key_frame > 0 and self.key_times[key_frame] > position:
                    container.seek(self.key_times[key_frame], stream=stream)
                    decoder = container.decode(stream)
                while position < target:
                    next_frame = next(decoder, None)
                    if next_frame is None:
                        break
                    frame = next_frame
                    position = (frame.pts or 0) if self.times else position + 1
                # The last packet need not give a frame, and the frame before it then stands in.
                is_last = number >= self.frame_count - 1
                if frame is None or (position < target and not is_last):
                    raise ValueError("it ends too soon")
                pixels = frame.to_ndarray(format="rgb24")
                yield np.ascontiguousarray(np.rot90(pixels, self.turns))


def _index_frames(container: Any, stream: Any) -> tuple[int, Sequence[int], Sequence[int]]:
    """The number of frames, their times and the key frames' times, from the packets and without decoding them."""
    packet_count = 0
    frame_count = 0
    times = array("q")
    key_times = array("q")
    for packet in container.demux(stream):
        if not packet.size:
            continue
        packet_count += 1
        if packet.is_discard:
            continue
        frame_count += 1
        if packet.pts is not None:
            times.append(packet.pts)
            if packet.is_keyframe:
                key_times.append(packet.pts)
    # Of all the containers, only MOV and MP4 state a count of frames that can be trusted.
    if packet_count < stream.frames and "mov" in container.format.name:
        raise ValueError(f"it has {packet_count} of its {stream.frames} frames")
    if len(times) < frame_count:
        times = array("q")
    return frame_count, array("q", sorted(times)), sorted(key_times)


def _read_frame_shape(path: Path) -> tuple[int, int, int]:
    """The upright height and width, and the quarter turns that make a frame upright."""
    with _open_stream(path) as (container, stream):
        frame = next(container.decode(stream), None)
        if frame is None:
            raise ValueError("it has no frames")
        turns = round(frame.rotation / 90) % 4
        if turns % 2:
            return frame.width, frame.height, turns
        return frame.height, frame.width, turns


@contextmanager
def _open_stream(path: Path) -> Iterator[tuple[Any, Any]]:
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
    # Before release 19, PyAV refuses a file whose tags are not UTF-8 unless it is given this, which 19 does not take.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        with file, av.open(file, "r", options={"format_whitelist": CONTAINERS}, **lenient) as container:
            stream = container.streams.best("video")
            if stream is None:
                raise ValueError("it has no picture")
            yield container, stream
    except GlimmerError:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"{path} is not a video that glimmer can read ({reason}). Save it as MP4.") from error
