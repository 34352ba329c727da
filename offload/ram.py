"""How much RAM can be had. A container sees the whole machine's, and is killed at its cgroup's limit."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


class _CgroupVersion(NamedTuple):
    mount: str  # the folder under CGROUPS
    limit_file: str
    usage_file: str
    stat_prefix: str  # of the counts in memory.stat that include the groups below


# The key is the controller that MEMBERSHIP names: none in version 2, and "memory" in version 1.
VERSIONS = {
    "": _CgroupVersion("", "memory.max", "memory.current", ""),
    "memory": _CgroupVersion("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def capacity() -> tuple[int, int]:
    """The available bytes and the total, within the tightest limit that applies to this process."""
    machine = psutil.virtual_memory()
    available = machine.available
    total = machine.total
    for folder, version in _own_cgroups():
        with suppress(OSError, ValueError):  # It is not mounted, or its limit is "max".
            group_available, limit = _read_capacity(folder, version)
            available = min(available, group_available)
            total = min(total, limit)
    return max(0, available), total


def _own_cgroups() -> Iterator[tuple[Path, _CgroupVersion]]:
    """The folder of this process's group, and of each group above it."""
    if not MEMBERSHIP.exists():
        return
    for line in MEMBERSHIP.read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if version := VERSIONS.get(controller):
            own = Path(name.lstrip("/"))
            for group in (own, *own.parents):
                yield CGROUPS / version.mount / group, version


def _read_capacity(folder: Path, version: _CgroupVersion) -> tuple[int, int]:
    """A group's available bytes and its limit. Cached files count as used there, but are given up on demand."""
    limit = int((folder / version.limit_file).read_text())
    used = int((folder / version.usage_file).read_text())
    counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    cached = sum(int(counts.get(version.stat_prefix + name, 0)) for name in ("active_file", "inactive_file"))
    return limit - used + cached, limit
