"""Chooses between the two rasterizers."""

import torch

from manibench.envs.rendering.cpu.backdrop import PreparedCamera
from manibench.envs.rendering.cpu.rasterizer import Rasterizer
from manibench.envs.rendering.gpu.rasterizer import ParallelRasterizer


def rasterizer_for(
    prepared: PreparedCamera, device: torch.device, num_threads: int | None
) -> Rasterizer | ParallelRasterizer:
    """With `num_threads=None`, the GPU's."""
    return Rasterizer(prepared, num_threads) if num_threads else ParallelRasterizer(prepared, device)
