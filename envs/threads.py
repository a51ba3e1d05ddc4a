"""How many cores this process may really use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores() -> int:
    """The cores in the process's affinity mask, capped by its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([cores, *cgroup_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))]))


def cgroup_quotas(membership: Path, root: Path) -> Iterator[int]:
    """The quota in cores of each cgroup, v1 or v2, that holds this process. A parent's quota binds its children."""
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max": no quota.
                quota, period = map(int, " ".join((root / controllers / folder / f).read_text() for f in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)
