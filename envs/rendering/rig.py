"""All the cameras of an env."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from manibench.envs.rendering.distractors import merge_distractors
from manibench.envs.rendering.green_screen import Backgrounds
from manibench.envs.rendering.parts import AMBIENT_LIGHT, GAMMA
from manibench.envs.rendering.points import CameraImages, pixel_positions
from manibench.envs.scene.camera import Camera, moving_parameters
from manibench.envs.scene.description import Scene
from manibench.envs.utils.errors import check_choice
from manibench.envs.utils.poses import compose

if TYPE_CHECKING:
    from manibench.envs.rendering.cpu.rasterizer import Rasterizer
    from manibench.envs.rendering.gpu.rasterizer import ParallelRasterizer
    from manibench.envs.rendering.shadows import ShadowRasterizer

LIGHTING_VERSION = 2
"""Raised whenever the same scene gives other colours."""


Looks = Mapping[str, Tensor]
OF_EACH_CAMERA = ("shifts", "zooms")
"""The looks that have an entry for each of the rig's cameras."""


class CameraRig:
    """Cameras that share a quality. Nothing is loaded or compiled until one of them is first drawn."""

    def __init__(
        self,
        scene: Scene,
        cameras: Sequence[Camera],
        device: torch.device,
        *,
        antialias: bool,
        num_threads: int | None,
        shadows: bool = False,
        sky: bool = False,
    ) -> None:
        """With `num_threads=None`, the images are drawn the GPU's way. Without a `sky`, empty space is black."""
        self.cameras = {camera.name: camera for camera in cameras}
        self._scene, self._device, self._antialias, self._num_threads = scene, device, antialias, num_threads
        self._shadows, self._sky = shadows, sky
        self._rasterizers: dict[tuple[str, bool, bool], Rasterizer | ParallelRasterizer | ShadowRasterizer] = {}
        self._backgrounds = Backgrounds(scene, cameras, device)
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
            if "zooms" in looks:
                parameters[name]["intrinsic_cv"][:, :2, :2] *= self._of_camera(name, looks["zooms"])[:, None, None]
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
            boxes: [envs, boxes, 6 or 10], the resizable bodies' `Task.boxes`.
            tints: [envs, bodies, 3], added to each body's sRGB colour.
            lights: [envs, 5 or 8], added to the slanting light's direction; the relative changes in the ambient and in
                the distant lights; and then what is added to the ambient light's red, green and blue.
            shifts: [envs, cameras, 7], a pose in each camera's own frame.
            zooms: [envs, cameras], the factor on each camera's focal length.
            patterns: [envs, 15], what is painted on the table, as `kernels/patterns.py` reads it.
            distractors: [envs, n, 13], the poses, half sizes and sRGB colours of those that `with_distractors` added.
        """
        images = {}
        for name in (name for name in self.cameras if names is None or name in names):
            frame = self._frame(name, poses, looks)
            has_background = "rgb" in kinds and name in self._backgrounds
            needs = {"depth": "position" in kinds, "segmentation": has_background}
            drawn = [kind for kind in ("rgb", "depth", "segmentation") if kind in kinds or needs.get(kind)]
            reusable = previous[name] if previous and previous[name].keys() >= set(drawn) else None
            shadows = self._shadows and "rgb" in kinds
            found = self._rasterizer(name, frame, shadows).draw(frame, drawn, changed, reusable) if drawn else {}
            if has_background:
                found["rgb"] = self._backgrounds.behind(name, found["rgb"], found["segmentation"])
            if "position" in kinds:
                intrinsics = self.parameters(poses, looks)[name]["intrinsic_cv"]
                found["position"] = pixel_positions(found["depth"], intrinsics).to(torch.int16)
            if "albedo" in kinds:
                found["albedo"] = self._albedo(name, frame)
            images[name] = {kind: found[kind] for kind in kinds}
        return images

    def close(self) -> None:
        while self._rasterizers:
            self._rasterizers.popitem()[1].close()

    def _frame(self, name: str, poses: Tensor, looks: Looks) -> dict[str, Tensor]:
        """The tensors of a `stages.Frame`."""
        frame = {key: value for key, value in looks.items() if key not in OF_EACH_CAMERA} | {"poses": poses}
        if (pose := self._moving_pose(name, poses, looks)) is not None:
            frame["cameras"] = pose
        if "zooms" in looks:
            pose = frame.get("cameras", self._poses[name].expand(len(poses), 7))
            frame["cameras"] = torch.cat([pose, self._of_camera(name, looks["zooms"])[:, None]], dim=1)
        return merge_distractors(frame) if "distractors" in frame else frame

    def _albedo(self, name: str, frame: dict[str, Tensor]) -> Tensor:
        """The surfaces' own colours, in linear RGB: a second picture, under a full ambient light and no other."""
        lights = frame["poses"].new_zeros(len(frame["poses"]), 5)
        lights[:, 3], lights[:, 4] = 1 / AMBIENT_LIGHT - 1, -1
        frame = frame | {"lights": lights}
        shown = self._rasterizer(name, frame, shadows=False).draw(frame, ("rgb",), None, None)["rgb"]
        shades = torch.arange(256, dtype=torch.float32, device=self._device) / 255
        return (255 * shades**GAMMA).round().to(torch.uint8)[shown.int()]

    def _of_camera(self, name: str, rows: Tensor) -> Tensor:
        return rows[:, list(self.cameras).index(name)]

    def _moving_pose(self, name: str, poses: Tensor, looks: Looks) -> Tensor | None:
        """The camera's pose [envs, 7] in the world, unless it is the same in every env."""
        pose = self._poses[name]
        if name in self._mounts:
            pose = compose(poses[:, self._mounts[name]], pose)
        if "shifts" in looks:
            pose = compose(pose, self._of_camera(name, looks["shifts"]))
        return pose if pose.ndim == 2 else None

    def _rasterizer(
        self, name: str, frame: Looks, shadows: bool
    ) -> "Rasterizer | ParallelRasterizer | ShadowRasterizer":
        unchanging = frame.keys() <= {"poses", "boxes"}
        if (key := (name, unchanging, shadows)) not in self._rasterizers:
            from manibench.envs.rendering.cpu.backdrop import PreparedCamera
            from manibench.envs.rendering.devices import rasterizer_for
            from manibench.envs.rendering.shadows import ShadowRasterizer

            scene, camera, poses = self._scene, self.cameras[name], frame["poses"][:1]
            prepared = PreparedCamera(
                scene, camera, poses, antialias=self._antialias, unchanging=unchanging, sky=self._sky
            )
            self._rasterizers[key] = (
                ShadowRasterizer(scene, camera, prepared, self._device, self._num_threads)
                if shadows
                else rasterizer_for(prepared, self._device, self._num_threads)
            )
        return self._rasterizers[key]
