"""Measured memory, phase by phase and over time."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from offload.meter import Meter

SAMPLE_SECONDS = 0.01
MAX_POINTS = 2000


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


class Ledger:
    """Reads the meter as each phase ends, and with `sampling`, from a thread while it runs."""

    def __init__(self, meter: Meter, sampling: bool) -> None:
        self.meter, self._sampling = meter, sampling
        self.phases: dict[str, Phase] = {}
        self.timeline: list[tuple[float, int]] = []  # seconds, and the most in use since the point before
        self.spans: deque[tuple[str, float, float]] = deque(maxlen=MAX_POINTS)
        self.peak_bytes = self.resident_bytes = 0
        self.streamed_bytes: Callable[[], int] = lambda: 0  # a running total
        self._origin, self._lock = time.perf_counter(), threading.Lock()
        self._phase: Phase | None = None
        self._began_at, self._streamed_before = 0.0, 0
        self._unsettled: set[str] = set()
        self._sampler: tuple[threading.Thread, threading.Event] | None = None

    def enter(self, name: str) -> None:
        """End the phase that is running, if any, and begin this one."""
        self._switch(self.phases.setdefault(name, Phase(name)))
        self._unsettled.add(name)
        if self._sampling and not self._sampler:
            stop = threading.Event()
            self._sampler = threading.Thread(target=self._sample_until, args=[stop], daemon=True), stop
            self._sampler[0].start()

    def settle(self) -> None:
        """Work has ended for now, so whatever is still in use is resident."""
        if self._sampler:
            (thread, stop), self._sampler = self._sampler, None
            stop.set()
            thread.join()
        self._switch(None)
        self.meter.trim()
        self.resident_bytes = self.sample()
        while self._unsettled:
            self.phases[self._unsettled.pop()].resident_bytes = self.resident_bytes

    def sample(self) -> int:
        with self._lock:
            now, nbytes = time.perf_counter() - self._origin, self.meter.recent_peak_bytes()
            self.peak_bytes = max(self.peak_bytes, nbytes)
            if self._phase:
                self._phase.peak_bytes = max(self._phase.peak_bytes, nbytes)
            self.timeline.append((round(now, 3), nbytes))
            if len(self.timeline) > MAX_POINTS:
                self.timeline = _thinned(self.timeline, MAX_POINTS // 2)
            return self.meter.used_bytes()

    def _switch(self, phase: Phase | None) -> None:
        self.sample()
        now, streamed = time.perf_counter() - self._origin, self.streamed_bytes()
        if ending := self._phase:
            ending.seconds += now - self._began_at
            ending.streamed_bytes += streamed - self._streamed_before
            self.spans.append((ending.name, round(self._began_at, 3), round(now, 3)))
        self._phase, self._began_at, self._streamed_before = phase, now, streamed

    def _sample_until(self, stop: threading.Event) -> None:
        while not stop.wait(SAMPLE_SECONDS):
            self.sample()


def _thinned(points: list[tuple[float, int]], count: int) -> list[tuple[float, int]]:
    """The highest point in each of `count` equal stretches of time, so that no peak is lost."""
    stretch = points[-1][0] / count or 1.0
    highest: dict[int, tuple[float, int]] = {}
    for point in points:
        number = int(point[0] / stretch)
        highest[number] = max(highest.get(number, point), point, key=lambda point: point[1])
    return list(highest.values())
