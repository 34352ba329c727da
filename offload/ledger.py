"""Measured memory, phase by phase and over time."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from offload.meter import Meter

SAMPLE_SECONDS = 0.01
MAX_POINTS = 2000  # of the timeline, and of the spans
TIME_DIGITS = 3  # Times are kept to a millisecond.


@dataclass
class Phase:
    """All the stretches of one kind of work, taken together."""

    name: str
    seconds: float = 0.0
    peak_bytes: int = 0
    resident_bytes: int = 0  # still in use once the load or the request that it was last part of had ended
    streamed_bytes: int = 0

    @property
    def transient_bytes(self) -> int:
        return max(0, self.peak_bytes - self.resident_bytes)


class _Ticker:
    """A thread that calls a function every SAMPLE_SECONDS until it is stopped."""

    def __init__(self, tick: Callable[[], object]) -> None:
        self._tick = tick
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping.wait(SAMPLE_SECONDS):
            self._tick()


class Ledger:
    """Reads the meter as each phase ends, and with `sampling`, from a thread while it runs."""

    def __init__(self, meter: Meter, sampling: bool) -> None:
        self.meter = meter
        self.phases: dict[str, Phase] = {}
        self.timeline: list[tuple[float, int]] = []  # seconds, and the most in use since the point before
        self.spans: deque[tuple[str, float, float]] = deque(maxlen=MAX_POINTS)  # a phase's name, start and end
        self.peak_bytes = 0
        self.resident_bytes = 0
        self.streamed_bytes: Callable[[], int] = lambda: 0  # gives a running total
        self._sampling = sampling
        self._ticker: _Ticker | None = None
        self._lock = threading.Lock()
        self._origin = time.perf_counter()
        self._phase: Phase | None = None
        self._phase_began_at = 0.0
        self._streamed_before_phase = 0
        self._unsettled: set[str] = set()  # the phases that have run since the last `settle`

    def enter(self, name: str) -> None:
        """End the phase that is running, if any, and begin this one."""
        self._switch(self.phases.setdefault(name, Phase(name)))
        self._unsettled.add(name)
        if self._sampling and not self._ticker:
            self._ticker = _Ticker(self.sample)
            self._ticker.start()

    def settle(self) -> None:
        """Note that work has ended for now, so that whatever is still in use is resident."""
        if ticker := self._ticker:
            self._ticker = None
            ticker.stop()
        self._switch(None)
        self.meter.trim()
        self.resident_bytes = self.sample()
        for name in self._unsettled:
            self.phases[name].resident_bytes = self.resident_bytes
        self._unsettled.clear()

    def sample(self) -> int:
        """Record the peak since the last sample, and return the bytes that are in use now."""
        with self._lock:
            now = self._elapsed_seconds()
            peak_bytes = self.meter.recent_peak_bytes()
            self.peak_bytes = max(self.peak_bytes, peak_bytes)
            if self._phase:
                self._phase.peak_bytes = max(self._phase.peak_bytes, peak_bytes)
            self.timeline.append((round(now, TIME_DIGITS), peak_bytes))
            if len(self.timeline) > MAX_POINTS:
                self.timeline = _downsample(self.timeline, MAX_POINTS // 2)
            return self.meter.used_bytes()

    def _switch(self, phase: Phase | None) -> None:
        self.sample()
        now = self._elapsed_seconds()
        streamed_bytes = self.streamed_bytes()
        if ending := self._phase:
            ending.seconds += now - self._phase_began_at
            ending.streamed_bytes += streamed_bytes - self._streamed_before_phase
            self.spans.append((ending.name, round(self._phase_began_at, TIME_DIGITS), round(now, TIME_DIGITS)))
        self._phase = phase
        self._phase_began_at = now
        self._streamed_before_phase = streamed_bytes

    def _elapsed_seconds(self) -> float:
        return time.perf_counter() - self._origin


def _downsample(points: list[tuple[float, int]], count: int) -> list[tuple[float, int]]:
    """Keep the highest point in each of `count` equal stretches of time, so that no peak is lost."""
    last_seconds, _ = points[-1]
    stretch_seconds = (last_seconds / count) or 1.0
    highest: dict[int, tuple[float, int]] = {}
    for seconds, nbytes in points:
        stretch = int(seconds / stretch_seconds)
        if stretch not in highest or nbytes > highest[stretch][1]:
            highest[stretch] = seconds, nbytes
    return list(highest.values())
