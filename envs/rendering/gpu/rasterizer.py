"""Draws a camera's images on a GPU, straight into the tensors that are returned."""

import math
from collections.abc import Collection
from typing import Any

import torch
import warp as wp
from torch import Tensor

from manibench.envs.rendering.cpu.backdrop import PreparedCamera
from manibench.envs.rendering.gpu import gpu_kernels
from manibench.envs.rendering.kernels import samples, stages
from manibench.envs.utils.warp_runtime import launch, to_struct

SCRATCH_BYTES = 512 << 20
"""The most working memory for one camera. Envs that do not fit are drawn in further rounds."""


class ParallelRasterizer:
    """It also runs on the CPU device, slowly, which is how it is tested. Torch owns all of its memory."""

    def __init__(self, prepared: PreparedCamera, device: torch.device) -> None:
        self._camera, self._device = prepared, device
        self._geometry = to_struct(stages.Geometry, prepared.moving, device)
        self._backdrop = to_struct(samples.Backdrop, prepared.backdrop, device)
        self._blank = to_struct(samples.Images, {kind: image[None] for kind, image in prepared.blank.items()}, device)
        self._most_slots = max(1, SCRATCH_BYTES // sum(part.nbytes for part in prepared.scratch(1, device).values()))
        self._slots = 0
        self._all_envs = torch.ones(0, dtype=torch.bool, device=device)
        self._tiles = [math.ceil(size / gpu_kernels.TILE) for size in (prepared.lens.height, prepared.lens.width)]

    def draw(
        self,
        frame: dict[str, Tensor],
        kinds: Collection[str],
        changed: Tensor | None,
        previous: dict[str, Tensor] | None,
    ) -> dict[str, Tensor]:
        """As `Rasterizer.draw`. Nothing here waits for the device."""
        prepared, device, count = self._camera, self._device, len(frame["poses"])
        if self._slots < min(count, self._most_slots):
            self._slots = min(count, self._most_slots)
            self._scratch = to_struct(samples.Scratch, prepared.scratch(self._slots, device), device)
        if changed is None or previous is None:
            if len(self._all_envs) < count:
                self._all_envs = torch.ones(count, dtype=torch.bool, device=device)
            changed, previous = self._all_envs, {}
        images = {
            k: torch.empty(count, *prepared.blank[k].shape, dtype=prepared.blank[k].dtype, device=device) for k in kinds
        }
        sources = [self._blank, *(to_struct(samples.Images, each, device) for each in (previous, images))]
        frame_arrays, changed_array = to_struct(stages.Frame, frame, device), wp.from_torch(changed)
        for first in range(0, count, max(1, self._slots)):
            slots = min(self._slots, count - first)
            shared: list[Any] = [device, self._geometry, prepared.lens, first, changed_array, self._scratch]
            launch(gpu_kernels.project_vertices, (slots, len(prepared.moving["vertices"])), *shared, frame_arrays)
            launch(gpu_kernels.cover_triangles, (slots, len(prepared.moving["faces"])), *shared, frame_arrays)
            launch(gpu_kernels.cover_tiles, (slots, *self._tiles), *shared)
            last = [frame_arrays, self._backdrop, prepared.antialias, *sources]
            launch(gpu_kernels.resolve_pixels, (slots, *prepared.size), *shared, *last)
        return images

    def close(self) -> None:
        """There are no threads to stop."""
