"""Which simulator runs, and where."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Backend:
    name: str
    """`mujoco_cpu`, `mujoco_warp`, `physx_cpu` or `physx_cuda`."""
    device: torch.device
