"""What the process really uses, as told by the operating system or the GPU driver rather than by our own sums."""

import re
import sys
from pathlib import Path

import psutil


def resident_set_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_resident_set_bytes() -> int:
    if sys.platform == "linux":  # getrusage would include the peak of the process that started this one
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes on macOS
