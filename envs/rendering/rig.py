"""All the cameras of an env."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from manibench.envs.rendering.camera import Camera
from manibench.envs.scene import Scene

if TYPE_CHECKING:
    from manibench.envs.rendering.rasterizer import Rasterizer

CameraImages = dict[str, dict[str, Tensor]]
"""Camera name, then kind of image, then [num_envs, height, width, channels]."""


class CameraRig:
    """Cameras that share a quality. Nothing is loaded or compiled until one of them is first drawn."""

    def __init__(self, scene: Scene, cameras: Sequence[Camera], *, antialias: bool, num_threads: int) -> None:
        self.cameras = {camera.name: camera for camera in cameras}
        self._scene, self._antialias, self._num_threads = scene, antialias, num_threads
        self._rasterizers: dict[str, Rasterizer] = {}
        self._pool = ThreadPoolExecutor(num_threads, thread_name_prefix="manibench-render")
        self._parameters = {
            name: {key: torch.from_numpy(matrix).float() for key, matrix in camera.parameters().items()}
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
            name: self._rasterizer(name, poses).draw(
                poses, kinds, self._pool, changed, previous[name] if previous else None
            )
            for name in self.cameras
            if names is None or name in names
        }

    def close(self) -> None:
        self._pool.shutdown()
        self._rasterizers.clear()

    def _rasterizer(self, name: str, poses: Tensor) -> "Rasterizer":
        if name not in self._rasterizers:
            from manibench.envs.rendering.rasterizer import Rasterizer

            self._rasterizers[name] = Rasterizer(
                self._scene, self.cameras[name], poses[:1], antialias=self._antialias, num_threads=self._num_threads
            )
        return self._rasterizers[name]
