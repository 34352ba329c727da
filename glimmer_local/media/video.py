"""A video file: how many frames it has, and any of them, upright. It is read where it lies, and never held."""

import hashlib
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

MAX_FRAME_PIXELS = 7680 * 4320
PIXEL_BYTES = 40  # while decoding: the codec's reference frames, and one frame as it is converted
# Not playlists, which would have FFmpeg open other files and addresses.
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
    turns: int  # counterclockwise
    times: Sequence[int]  # of each frame, in the stream's unit; empty if some frame has none
    key_times: Sequence[int]

    @property
    def name(self) -> str:
        return str(self.path)

    @classmethod
    def open(cls, source: object) -> "Video":
        if isinstance(source, Video):
            return source
        if not isinstance(source, str | PathLike) or "://" in str(source):
            raise InputError("A video must be the path of a file. glimmer fetches nothing.")
        path = Path(source).expanduser().absolute()
        with _opened(path) as (container, stream):
            if stream.width * stream.height > MAX_FRAME_PIXELS:
                raise InputError(f"{path} is over the limit of 8K for a video. Scale it down.")
            times, key_times, count, listed = array("q"), array("q"), 0, 0
            for packet in container.demux(stream):
                listed += bool(packet.size)
                if packet.size and not packet.is_discard:
                    count += 1
                    times.extend([] if packet.pts is None else [packet.pts])
                    key_times.extend([packet.pts] if packet.is_keyframe and packet.pts is not None else [])
            if listed < stream.frames and "mov" in container.format.name:  # only its count can be trusted
                raise ValueError(f"it has {listed} of its {stream.frames} frames")
            fps = float(stream.average_rate or stream.guessed_rate or 24)
        with _opened(path) as (container, stream):
            if (first := next(container.decode(stream), None)) is None:
                raise ValueError("it has no frames")
            turns = round(first.rotation / 90) % 4
            size = (first.width, first.height) if turns % 2 else (first.height, first.width)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        in_order = array("q", sorted(times) if len(times) == count else [])
        return cls(path, digest, path.stat().st_mtime_ns, count, fps, *size, turns, in_order, sorted(key_times))

    def frames(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        """uint8 [height, width, 3] for each of these rising frame numbers, skipping to key frames between them."""
        with _opened(self.path) as (container, stream):
            if self.path.stat().st_mtime_ns != self.modified_ns:
                raise InputError(f"{self.path} has changed since it was attached. Attach it again.")
            can_seek = bool(self.times) and "mpeg" not in container.format.name  # those have no index
            decoded, frame, reached = container.decode(stream), None, -(2**63) if self.times else -1
            for number in numbers:
                wanted = self.times[number] if self.times else number
                key = bisect_right(self.key_times, wanted) - 1
                if can_seek and key > 0 and self.key_times[key] > reached:
                    container.seek(self.key_times[key], stream=stream)
                    decoded = container.decode(stream)
                while reached < wanted:
                    if (following := next(decoded, None)) is None:
                        if frame is None or number < self.frame_count - 1:  # a last packet need not give a frame
                            raise ValueError("it ends too soon")
                        break
                    frame, reached = following, following.pts or 0 if self.times else reached + 1
                assert frame is not None
                yield np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), self.turns))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    try:
        import av
    except ImportError as error:
        raise InputError('Video needs the media extra. Install it from the clone: pip install ".[media]"') from error
    try:
        file = path.open("rb")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the video {path}: {getattr(error, 'strerror', error)}.") from error
    try:
        with file, av.open(file, "r", options={"format_whitelist": CONTAINERS}, metadata_errors="ignore") as container:
            if (stream := container.streams.best("video")) is None:
                raise ValueError("it has no picture")
            yield container, stream
    except GlimmerError:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"{path} is not a video that glimmer can read ({reason}). Save it as MP4.") from error
