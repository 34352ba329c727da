"""How much RAM can be had. A container sees the whole machine's, and is killed at its cgroup's limit."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller that /proc names: the mount, the limit, the usage, and the prefix of the totals in memory.stat.
VERSIONS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def capacity() -> tuple[int, int]:
    """Available and total bytes."""
    machine = psutil.virtual_memory()
    available, total = zip((machine.available, machine.total), *_cgroup_capacities(), strict=True)
    return max(0, min(available)), min(total)


def _cgroup_capacities() -> Iterator[tuple[int, int]]:
    """Of our own group and each above it. Cached files count as used there, but are given up on demand."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in VERSIONS:
            continue
        mount, limit_file, usage_file, prefix = VERSIONS[controller]
        own = Path(name.lstrip("/"))
        for group in (CGROUPS / mount / folder for folder in (own, *own.parents)):
            with suppress(OSError, ValueError):  # not mounted, or "max"
                limit, used = (int((group / file).read_text()) for file in (limit_file, usage_file))
                counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cached = sum(int(counts.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
                yield limit - used + cached, limit
