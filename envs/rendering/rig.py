"""All the cameras of an env."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from manibench.envs.rendering.camera import Camera
from manibench.envs.scene import Scene

if TYPE_CHECKING:
    from manibench.envs.rendering.parallel_rasterizer import ParallelRasterizer
    from manibench.envs.rendering.rasterizer import Rasterizer

CameraImages = dict[str, dict[str, Tensor]]
"""Camera name, then kind of image, then [num_envs, height, width, channels]."""


class CameraRig:
    """Cameras that share a quality. Nothing is loaded or compiled until one of them is first drawn."""

    def __init__(
        self, scene: Scene, cameras: Sequence[Camera], device: torch.device, *, antialias: bool, num_threads: int | None
    ) -> None:
        """With `num_threads=None`, the images are drawn the GPU's way."""
        self.cameras = {camera.name: camera for camera in cameras}
        self._scene, self._device, self._antialias, self._num_threads = scene, device, antialias, num_threads
        self._rasterizers: dict[str, Rasterizer | ParallelRasterizer] = {}
        self._parameters = {
            name: {key: torch.from_numpy(m).to(device, torch.float32) for key, m in camera.parameters().items()}
            for name, camera in self.cameras.items()
        }

    def parameters(self, num_envs: int) -> CameraImages:
        """`obs["sensor_param"]`"""
        return {name: {k: m.repeat(num_envs, 1, 1) for k, m in each.items()} for name, each in self._parameters.items()}

    def draw(
        self,
        poses: Tensor,
        kinds: Collection[str],
        names: Collection[str] | None = None,
        changed: Tensor | None = None,
        previous: CameraImages | None = None,
    ) -> CameraImages:
        """Images of the envs whose `body_poses` are given, from the cameras in `names` (by default all)."""
        return {
            name: self._rasterizer(name, poses).draw(poses, kinds, changed, previous[name] if previous else None)
            for name in self.cameras
            if names is None or name in names
        }

    def close(self) -> None:
        while self._rasterizers:
            self._rasterizers.popitem()[1].close()

    def _rasterizer(self, name: str, poses: Tensor) -> "Rasterizer | ParallelRasterizer":
        if name not in self._rasterizers:
            from manibench.envs.rendering.parallel_rasterizer import ParallelRasterizer
            from manibench.envs.rendering.rasterizer import Rasterizer
            from manibench.envs.rendering.view import View

            view, threads = View(self._scene, self.cameras[name], poses[:1], self._antialias), self._num_threads
            self._rasterizers[name] = Rasterizer(view, threads) if threads else ParallelRasterizer(view, self._device)
        return self._rasterizers[name]
