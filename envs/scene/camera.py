"""Pinhole cameras with ManiSkill's conventions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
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
_SETTINGS = ("width", "height", "fov", "intrinsic", "near", "far", "pose", "shader_pack")


@dataclass(frozen=True)
class GreenScreen:
    """A photograph that a camera shows in place of the empty background, and of the bodies named in `hides`."""

    path: Path | str
    hides: tuple[str, ...] = ()


@dataclass(frozen=True)
class Camera:
    """A pinhole camera of `width` by `height` pixels, for a task's `sensors` or `render_cameras`."""

    name: str
    pose: Pose
    """In the world frame, or in that of `mount`. The camera looks along its x axis, with z up."""
    width: int
    height: int
    fov: float | None = None
    """Vertical, in radians. Give this or `intrinsic`."""
    near: float = 0.01
    far: float = 100.0
    mount: str | None = None
    """The actor, or the ROBOT/LINK, that carries the camera."""
    close_up: bool = False
    """Whether the arm passes close to the camera, or through it. It then draws meshes finer, and their insides too."""
    intrinsic: Sequence[Sequence[float]] | None = None
    """OpenCV's matrix of a calibrated camera, in pixels: ((fx, skew, cx), (0, fy, cy), (0, 0, 1))."""
    green_screen: GreenScreen | None = None

    def __post_init__(self) -> None:
        check_int(f"{self.name}'s width", self.width, 1, MAX_IMAGE_SIZE)
        check_int(f"{self.name}'s height", self.height, 1, MAX_IMAGE_SIZE)
        if self.intrinsic is None:
            check_float(f"{self.name}'s fov (radians)", self.fov, 0.0, math.pi, open_=True)
        elif self.fov is not None:
            raise UsageError(f"{self.name} has both a fov and an intrinsic matrix. Set one of them to None.")
        else:
            _check_intrinsic(f"{self.name}'s intrinsic", self.intrinsic)
        check_float(f"{self.name}'s near", self.near, 0.0, open_=True)
        check_float(f"{self.name}'s far", self.far, self.near, open_=True)

    @property
    def focal_length(self) -> float:
        """Vertical, in pixels."""
        if self.intrinsic is not None:
            return float(self.intrinsic[1][1])
        return self.height / 2 / math.tan(self.vertical_fov / 2)

    @property
    def vertical_fov(self) -> float:
        """`fov`, or that of a centred camera with the same focal length."""
        return self.fov or 2 * math.atan(self.height / 2 / self.focal_length)

    def parameters(self) -> dict[str, np.ndarray]:
        """The entries of `obs["sensor_param"][name]`, for one env of a camera that has no mount."""
        to_world, focal = self.pose.matrix() @ FROM_OPENCV, self.focal_length
        centred = [[focal, 0, self.width / 2], [0, focal, self.height / 2], [0, 0, 1]]
        return {
            "extrinsic_cv": np.linalg.inv(to_world)[:3],
            "cam2world_gl": to_world @ _FLIP_TO_OPENGL,
            "intrinsic_cv": np.array(centred if self.intrinsic is None else self.intrinsic, float),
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
            check_choice(f"{argument} key", key, (*_SETTINGS, *names))
        if settings.get("intrinsic") is not None:
            settings.setdefault("fov", None)
        settings.pop("shader_pack", None)  # There is one shader here.
        if "pose" in settings:
            settings["pose"] = _pose(f"{argument} pose", settings["pose"])
        changed = replace(camera, **settings)
        configured.append(changed if "intrinsic" in settings else _with_scaled_intrinsic(changed, camera))
    return tuple(configured)


def _with_scaled_intrinsic(resized: Camera, original: Camera) -> Camera:
    """A calibrated camera shows the same view at any size."""
    if original.intrinsic is None:
        return resized
    scales = resized.width / original.width, resized.height / original.height, 1.0
    rows = (tuple(scale * number for number in row) for scale, row in zip(scales, original.intrinsic, strict=True))
    return replace(resized, intrinsic=tuple(rows))


def _pose(what: str, value: Any) -> Pose:
    try:
        x, y, z, *q = map(float, value)
        w, i, j, k = (number / math.hypot(*q) for number in q)
    except (TypeError, ValueError, ZeroDivisionError):
        raise UsageError(f"{what} must be [x, y, z, qw, qx, qy, qz], got {value!r}.") from None
    for number in (x, y, z, w):
        check_float(what, number)
    return Pose((x, y, z), (w, i, j, k))


def _check_intrinsic(what: str, value: Any) -> None:
    try:
        (fx, skew, cx), (below, fy, cy), last = value
        is_pinhole = min(fx, fy) > 0 and (below, *last) == (0, 0, 0, 1) and math.isfinite(fx + fy + skew + cx + cy)
    except (TypeError, ValueError):
        is_pinhole = False
    if not is_pinhole:
        raise UsageError(f"{what} must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], in pixels, got {value!r}.")
