"""All the cameras of an env."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from manibench.envs.scene.camera import Camera, moving_parameters
from manibench.envs.scene.description import Scene
from manibench.envs.utils.errors import check_choice
from manibench.envs.utils.poses import compose

if TYPE_CHECKING:
    from manibench.envs.rendering.cpu.rasterizer import Rasterizer
    from manibench.envs.rendering.gpu.rasterizer import ParallelRasterizer

LIGHTING_VERSION = 2
"""Raised whenever the same scene gives other colours."""

CameraImages = dict[str, dict[str, Tensor]]
"""Camera name, then kind of image, then [num_envs, height, width, channels]."""
Looks = Mapping[str, Tensor]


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
        self._poses = {
            c.name: torch.tensor((*c.pose.p, *c.pose.q), dtype=torch.float32, device=device) for c in cameras
        }
        names = scene.body_names
        self._mounts = {
            c.name: 1 + names.index(check_choice(f"mount of {c.name}", c.mount, names)) for c in cameras if c.mount
        }

    def parameters(self, poses: Tensor, looks: Looks) -> CameraImages:
        """`obs["sensor_param"]`"""
        parameters = {}
        for name, matrices in self._parameters.items():
            parameters[name] = {key: matrix.repeat(len(poses), 1, 1) for key, matrix in matrices.items()}
            if (pose := self._moving_pose(name, poses, looks)) is not None:
                parameters[name] |= moving_parameters(pose)
        return parameters

    def draw(
        self,
        poses: Tensor,
        looks: Looks,
        kinds: Collection[str],
        names: Collection[str] | None = None,
        changed: Tensor | None = None,
        previous: CameraImages | None = None,
    ) -> CameraImages:
        """Images of the envs whose `body_poses` are given, from the cameras in `names` (by default all).

        `looks` has the same keys in every call, each with a row for each env:
            boxes: [envs, boxes, 6], the centre and half sizes of each shape of the resizable actors.
            tints: [envs, bodies, 3], added to each body's sRGB colour.
            lights: [envs, 5], added to the slanting light's direction, and the relative changes in the ambient and in
                the distant lights.
            shifts: [envs, cameras, 7], a pose in each camera's own frame.
        """
        images = {}
        for name in (name for name in self.cameras if names is None or name in names):
            frame = {key: value for key, value in looks.items() if key != "shifts"} | {"poses": poses}
            if (pose := self._moving_pose(name, poses, looks)) is not None:
                frame["cameras"] = pose
            images[name] = self._rasterizer(name, frame).draw(
                frame, kinds, changed, previous[name] if previous else None
            )
        return images

    def close(self) -> None:
        while self._rasterizers:
            self._rasterizers.popitem()[1].close()

    def _moving_pose(self, name: str, poses: Tensor, looks: Looks) -> Tensor | None:
        """The camera's pose [envs, 7] in the world, unless it is the same in every env."""
        pose = self._poses[name]
        if name in self._mounts:
            pose = compose(poses[:, self._mounts[name]], pose)
        if "shifts" in looks:
            pose = compose(pose, looks["shifts"][:, list(self.cameras).index(name)])
        return pose if pose.ndim == 2 else None

    def _rasterizer(self, name: str, frame: Looks) -> "Rasterizer | ParallelRasterizer":
        if name not in self._rasterizers:
            from manibench.envs.rendering.cpu.backdrop import PreparedCamera
            from manibench.envs.rendering.cpu.rasterizer import Rasterizer
            from manibench.envs.rendering.gpu.rasterizer import ParallelRasterizer

            unchanging, threads = frame.keys() <= {"poses", "boxes"}, self._num_threads
            prepared = PreparedCamera(self._scene, self.cameras[name], frame["poses"][:1], self._antialias, unchanging)
            self._rasterizers[name] = (
                Rasterizer(prepared, threads) if threads else ParallelRasterizer(prepared, self._device)
            )
        return self._rasterizers[name]
