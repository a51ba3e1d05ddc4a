"""`EpisodeRandom` for a GPU, where each of its forty small operations would be a launch."""

import torch
import warp as wp
from torch import Tensor

from manibench.envs.core import seeding_kernels
from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.utils.warp_runtime import launch


class FusedEpisodeRandom(EpisodeRandom):
    """The same numbers, from one kernel. `mujoco_cpu` does without, as loading Warp would add a second to its start."""

    def _draw(self, first: int, size: int) -> Tensor:
        units = self._seeds.new_empty(len(self._seeds), size, dtype=torch.float64)
        if size:
            arguments = wp.from_torch(self._seeds), wp.from_torch(self._episodes), first, wp.from_torch(units)
            launch(seeding_kernels.draw_units, tuple(units.shape), units.device, *arguments)
        return units
