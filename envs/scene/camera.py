"""Pinhole cameras with ManiSkill's conventions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manibench.envs.scene.description import Pose, Vec3
from manibench.envs.utils.errors import UsageError, check_choice, check_float, check_int, check_mapping
from manibench.envs.utils.poses import rotate

MAX_IMAGE_SIZE = 4096

FROM_OPENCV = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
_FLIP_TO_OPENGL = np.diag([1, -1, -1, 1])


@dataclass(frozen=True)
class Camera:
    """A pinhole camera of `width` by `height` pixels, for a task's `sensors` or `render_cameras`."""

    name: str
    pose: Pose
    """In the world frame, or in that of `mount`. The camera looks along its x axis, with z up."""
    width: int
    height: int
    fov: float
    """Vertical, in radians."""
    near: float = 0.01
    far: float = 100.0
    mount: str | None = None
    """The actor, or the ROBOT/LINK, that carries the camera."""
    close_up: bool = False
    """Whether the arm passes close to the camera, or through it. It then draws meshes finer, and their insides too."""

    def __post_init__(self) -> None:
        check_int(f"{self.name}'s width", self.width, 1, MAX_IMAGE_SIZE)
        check_int(f"{self.name}'s height", self.height, 1, MAX_IMAGE_SIZE)
        check_float(f"{self.name}'s fov (radians)", self.fov, 0.0, math.pi, open_=True)
        check_float(f"{self.name}'s near", self.near, 0.0, open_=True)
        check_float(f"{self.name}'s far", self.far, self.near, open_=True)

    @property
    def focal_length(self) -> float:
        """In pixels."""
        return self.height / 2 / math.tan(self.fov / 2)

    def parameters(self) -> dict[str, np.ndarray]:
        """The entries of `obs["sensor_param"][name]`, for one env of a camera that has no mount."""
        to_world, focal = self.pose.matrix() @ FROM_OPENCV, self.focal_length
        return {
            "extrinsic_cv": np.linalg.inv(to_world)[:3],
            "cam2world_gl": to_world @ _FLIP_TO_OPENGL,
            "intrinsic_cv": np.array([[focal, 0, self.width / 2], [0, focal, self.height / 2], [0, 0, 1]]),
        }


def moving_parameters(pose: Tensor) -> dict[str, Tensor]:
    """The entries of `Camera.parameters` that depend on the pose, for poses [num_envs, 7]."""
    p, axes = pose[:, :3], torch.eye(3, dtype=pose.dtype, device=pose.device)
    forward, left, up = rotate(pose[:, None, 3:], axes).unbind(1)
    rows = torch.stack([-left, -up, forward], dim=1)
    to_world = torch.nn.functional.pad(torch.stack([-left, up, -forward, p], dim=2), (0, 0, 0, 1))
    to_world[:, 3, 3] = 1
    return {"extrinsic_cv": torch.cat([rows, -(rows * p[:, None]).sum(2, keepdim=True)], 2), "cam2world_gl": to_world}


def look_at(eye: Vec3, target: Vec3) -> Pose:
    """The pose of an upright camera at `eye` that has `target` in the middle of its image."""
    forward = np.subtract(target, eye) / math.dist(target, eye)
    left = np.cross((0.0, 0.0, 1.0), forward)
    left = left if left.any() else np.array([0.0, 1.0, 0.0])  # Straight down or up.
    left /= np.linalg.norm(left)
    return Pose.from_matrix(eye, np.stack([forward, left, np.cross(forward, left)], axis=1))


def configure_cameras(argument: str, cameras: Sequence[Camera], configs: Any) -> tuple[Camera, ...]:
    """Apply ManiSkill's `sensor_configs`: settings for all cameras, then settings under a camera's name."""
    configs = check_mapping(argument, {} if configs is None else configs)
    names = [camera.name for camera in cameras]
    for_all = {key: value for key, value in configs.items() if key not in names}
    configured = []
    for camera in cameras:
        settings = for_all | check_mapping(f"{argument}[{camera.name!r}]", configs.get(camera.name, {}))
        for key in settings:
            check_choice(
                f"{argument} key", key, ("width", "height", "fov", "near", "far", "pose", "shader_pack", *names)
            )
        settings.pop("shader_pack", None)  # There is one shader here.
        if "pose" in settings:
            settings["pose"] = _pose(f"{argument} pose", settings["pose"])
        configured.append(replace(camera, **settings))
    return tuple(configured)


def _pose(what: str, value: Any) -> Pose:
    try:
        x, y, z, *q = map(float, value)
        w, i, j, k = (number / math.hypot(*q) for number in q)
    except (TypeError, ValueError, ZeroDivisionError):
        raise UsageError(f"{what} must be [x, y, z, qw, qx, qy, qz], got {value!r}.") from None
    for number in (x, y, z, w):
        check_float(what, number)
    return Pose((x, y, z), (w, i, j, k))
