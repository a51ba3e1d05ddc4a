"""Refuses work that cannot fit in memory, before it is begun."""

import os
import sys
from collections.abc import Iterator, Mapping

import psutil
import torch

from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.machine import cgroup_values

_NEGLIGIBLE = 16 << 20


def check_fits(needs: Mapping[str, float], device: torch.device | None, advice: str) -> None:
    """`needs` has the bytes that are about to be allocated, by what they are for. None is main memory."""
    total = sum(needs.values())
    if total > _NEGLIGIBLE and total > (free := available_memory(device)):
        parts = ", ".join(f"{size / 1e9:,.1f} GB for {what}" for what, size in needs.items() if size > total / 20)
        where = f" on {device}" if device is not None and device.type != "cpu" else ""
        raise UsageError(f"This needs about {parts}, and {max(0, free) / 1e9:,.1f} GB is free{where}. {advice}")


def available_memory(device: torch.device | None = None) -> int:
    """Free bytes on a GPU; or in main memory, within the limits of a container, of Slurm and of `ulimit`."""
    if device is not None and device.type == "cuda":
        held_for_reuse = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + held_for_reuse
    used = psutil.Process().memory_info()
    room = [psutil.virtual_memory().available, *(limit - used.rss for limit in _limits_on_resident_memory())]
    if sys.platform == "linux" and (address_space := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        room.append(address_space - used.vms)
    return min(room)


def _limits_on_resident_memory() -> Iterator[int]:
    for (limit,) in cgroup_values("memory", v1=("memory.limit_in_bytes",), v2=("memory.max",)):
        yield limit
    # Without cgroups, Slurm watches a job and kills it. Its sizes are in MiB, and 0 means the whole node.
    per_node, per_cpu, cpus = (
        int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if mebibytes := per_node or per_cpu * cpus:
        yield mebibytes << 20
