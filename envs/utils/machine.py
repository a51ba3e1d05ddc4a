"""How many cores this process may really use, and whether it is a fork."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from manibench.envs.utils.errors import UsageError

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The cores in the process's affinity mask, capped by its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = cgroup_values("cpu", v1=("cpu.cfs_quota_us", "cpu.cfs_period_us"), v2=("cpu.max",))
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    """For small tensor work between calls of our own thread pools.

    Even a `tanh` of 256 numbers wakes torch's threads, which then spin on the cores that the physics needs.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def check_not_forked(owner: int) -> None:
    """`owner` is the id of the process that built an env. A fork has none of its threads, and would wait for them."""
    if os.getpid() != owner:
        raise UsageError(
            "This env was made before the process forked, and its threads, workers or GPU stayed in the parent. Make "
            "the env in the child, or use num_threads=1 on mujoco_cpu."
        )


def cgroup_values(controller: str, v1: tuple[str, ...], v2: tuple[str, ...]) -> Iterator[list[int]]:
    """The numbers in the given files, for each cgroup that holds this process. A parent's limit binds its children."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            with contextlib.suppress(OSError, ValueError):  # No such file, or "max": no limit.
                texts = [(_CGROUPS / controllers / folder / name).read_text() for name in (v1 if controllers else v2)]
                yield [int(word) for text in texts for word in text.split()]
