"""How much memory and how many cores a process may use. In a container that is its cgroup's limit, not the host's."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def memory_bytes() -> int:
    """The least of the machine's RAM and the limits of every cgroup that this process is under."""
    limits = [psutil.virtual_memory().total]
    for folder, version in _cgroups("memory"):
        path = folder / ("memory.max" if version == 2 else "memory.limit_in_bytes")
        with contextlib.suppress(OSError, ValueError):  # a cgroup with no limit says "max", or has no such file
            limits.append(int(path.read_text()))
    return min(limits)


def num_cores() -> int:
    """The physical cores that this process can keep busy, given its affinity and its cgroups' quotas.

    A quota is rounded down, as a cgroup that exceeds it is stopped for the rest of its period.
    """
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for folder, version in _cgroups("cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):
            quota_us, period_us = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota_us > 0:  # in version 1, -1 is no limit
                limits.append(quota_us // period_us)
    return max(1, min(limits))


def _cgroups(controller: str) -> Iterator[tuple[Path, int]]:
    """The folder and the version of each cgroup that may limit this process."""
    if not _OWN_CGROUPS.exists():
        return
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            root, version = _CGROUP_ROOT, 2
        elif controller in controllers.split(","):
            root, version = _CGROUP_ROOT / controller, 1
        else:
            continue
        # Ancestors limit it too. And a container may see its own cgroup mounted as the root, under the host's name.
        cgroup = PurePosixPath(name.lstrip("/"))
        for folder in (cgroup, *cgroup.parents):
            yield root / folder, version
