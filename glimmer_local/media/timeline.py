"""When each of a video's frames is shown, found from its packets and without decoding them."""

from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np

from glimmer_local.errors import InputError

MAX_FRAMES = 1_000_000  # This is over nine hours at 30 a second.
DEFAULT_FPS = 24  # This is assumed for a stream that gives no rate.
JITTER_SECONDS = 0.05  # Timestamps are shown in tenths of a second, so a frame this near its place is on time.
SHORTFALL_SECONDS = 0.5  # A whole file's packets end within this of its stated length.
MICROSECONDS = 10**6  # A container's length is in these.


@dataclass(frozen=True)
class Timeline:
    fps: float  # on average
    seconds: np.ndarray  # float64 [frames], rising from 0: when each frame appears
    duration: float  # in seconds, to the end of the last frame
    is_constant_rate: bool
    times: np.ndarray  # int64 [frames], rising, in the stream's unit. It is empty if frames cannot be found by time.
    key_times: np.ndarray  # The times of the key frames, at which decoding can start.
    damage: str | None  # What shows that part of the file is missing.

    @classmethod
    def read(cls, name: str, container: Any, stream: Any) -> "Timeline":
        packets = _Packets(name, container, stream)
        count = packets.frame_count
        if not count:
            raise ValueError("it has no frames")
        # Of all the containers, only MOV and MP4 state a count of frames that can be trusted.
        if packets.count < stream.frames and "mov" in container.format.name:
            raise ValueError(f"it has {packets.count} of its {stream.frames} frames")
        fps = float(stream.average_rate or stream.guessed_rate or DEFAULT_FPS)
        steady_seconds = np.arange(count) / fps
        has_times = len(packets.times) == count and not packets.clock_restarts
        times = np.sort(packets.times) if has_times else np.empty(0, np.int64)
        if has_times:
            seconds = (times - times[0]) * float(stream.time_base)
        elif len(packets.decode_times) == count:
            seconds = _seconds_from_steps(packets.decode_times, float(stream.time_base), 1 / fps)
        else:
            seconds = steady_seconds
        duration = float(seconds[-1]) + (packets.last_frame_seconds or 1 / fps)
        is_on_time = np.abs(seconds - steady_seconds).max() <= JITTER_SECONDS
        ends_on_time = duration - count / fps <= 1 / fps + JITTER_SECONDS
        is_constant_rate = bool(is_on_time and ends_on_time)
        return cls(
            fps=fps,
            seconds=steady_seconds if is_constant_rate else seconds,
            duration=duration,
            is_constant_rate=is_constant_rate,
            times=times,
            key_times=np.sort(packets.key_times),
            damage=_find_damage(container, stream, packets, 1 / fps),
        )

    @property
    def frame_count(self) -> int:
        return len(self.seconds)

    def frames_at(self, moments: np.ndarray) -> list[int]:
        """The number of the frame that is on the screen at each of these times, in seconds."""
        numbers: list[int] = (np.searchsorted(self.seconds, moments, side="right") - 1).tolist()
        return numbers


class _Packets:
    """What one pass over the file finds. Times are in the stream's unit and in the file's order."""

    def __init__(self, name: str, container: Any, stream: Any) -> None:
        self.count = 0
        self.frame_count = 0
        self.times = array("q")
        self.decode_times = array("q")
        self.key_times = array("q")
        self.clock_restarts = False  # as where two recordings were joined
        self.last_frame_seconds = 0.0  # how long the last frame is shown
        self.end_seconds = 0.0  # of all the streams, since the sound may outlast the picture
        self.has_corrupt_frame = False
        self._latest_time: int | None = None
        for packet in container.demux():
            if not packet.size:
                continue
            time = packet.dts if packet.pts is None else packet.pts
            if time is not None and packet.time_base:
                self.end_seconds = max(self.end_seconds, float((time + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index == stream.index:
                self._add_frame(packet, time)
            if self.count > MAX_FRAMES:
                raise InputError(f"{name} is over the limit of {MAX_FRAMES:,} frames for a video. Cut it shorter.")

    def _add_frame(self, packet: Any, time: int | None) -> None:
        self.count += 1
        self.has_corrupt_frame |= packet.is_corrupt
        if packet.is_discard:
            return
        self.frame_count += 1
        if packet.dts is not None:
            self.clock_restarts |= bool(self.decode_times) and packet.dts < self.decode_times[-1]
            self.decode_times.append(packet.dts)
        if packet.pts is not None:
            self.times.append(packet.pts)
            if packet.is_keyframe:
                self.key_times.append(packet.pts)
        if time is not None and (self._latest_time is None or time > self._latest_time):
            self._latest_time = time
            self.last_frame_seconds = float((packet.duration or 0) * packet.time_base)


def _seconds_from_steps(times: "array[int]", unit_seconds: float, frame_seconds: float) -> np.ndarray:
    """Where the clock goes back, a player goes on with the next frame."""
    steps = np.diff(times) * unit_seconds
    steps[steps < 0] = frame_seconds
    return np.concatenate([[0], steps.cumsum()])


def _find_damage(container: Any, stream: Any, packets: _Packets, frame_seconds: float) -> str | None:
    stated_seconds = (container.duration or 0) / MICROSECONDS
    if container.format.name == "avi":  # FFmpeg scales a cut file's length down, but not its count of frames.
        stated_seconds = float(stream.frames * stream.time_base)
    if packets.end_seconds + max(SHORTFALL_SECONDS, 2 * frame_seconds) < stated_seconds:
        return f"it ends at {packets.end_seconds:.1f} s of its {stated_seconds:.1f} s"
    if packets.has_corrupt_frame:
        return "some of its frames are damaged"
    return None
