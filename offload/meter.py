"""What the process really uses, as told by the operating system or the GPU driver rather than by our own sums."""

import re
import sys
from pathlib import Path
from typing import Protocol

import psutil

from offload import heap, ram

AMPLE_SPARE_BYTES = 2 << 30  # With this much of the budget unused, memory is not tight: it is several transients.


class Meter(Protocol):
    source: str  # who measures: rss, nvml or allocator
    earlier_peak_bytes: int  # the most that the process had used before the meter was made, or 0 if that is not known

    def capacity(self) -> tuple[int, int]:
        """The bytes that this process could have, counting those that it has, and the device's total."""

    def used_bytes(self) -> int: ...

    def recent_peak_bytes(self) -> int:
        """The most in use since the last call, as far as can be told."""

    def hold(self, budget_bytes: int) -> None:
        """Make the allocator keep to a budget, given what lies outside it by now."""

    def trim(self) -> None:
        """Give freed memory back to the system."""

    def close(self) -> None: ...


class RssMeter:
    source = "rss"

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._high_water = self._high_water_bytes()
        self.earlier_peak_bytes = self._high_water

    def capacity(self) -> tuple[int, int]:
        available, total = ram.capacity()
        return min(available + self.used_bytes(), total), total

    def used_bytes(self) -> int:
        return int(self._process.memory_info().rss)

    def recent_peak_bytes(self) -> int:
        """It is exact whenever it is a new record. Linux could reset the record, but `time` would under-report."""
        former_record = self._high_water
        self._high_water = self._high_water_bytes()
        if self._high_water > former_record:
            return max(self.used_bytes(), self._high_water)
        return self.used_bytes()

    def hold(self, budget_bytes: int) -> None:
        # Nothing can cap a resident set, short of killing the process.
        spare_bytes = budget_bytes - self.used_bytes()
        heap.keep_small(tight=spare_bytes < AMPLE_SPARE_BYTES)

    def trim(self) -> None:
        heap.trim()

    def close(self) -> None:
        heap.trim()

    def _high_water_bytes(self) -> int:
        if sys.platform == "linux":  # getrusage would include the peak of the process that started this one.
            match = re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
            return int(match[1]) * 1024 if match else 0  # It is in KiB, and some sandboxes leave it out.
        if sys.platform == "win32":
            return int(self._process.memory_info().peak_wset)
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS gives it in bytes.
