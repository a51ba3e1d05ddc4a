"""What a camera needs before it can draw any env. It is prepared on the CPU, whichever device draws."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
import warp as wp
from torch import Tensor

from manibench.envs.rendering.cpu import cpu_kernels
from manibench.envs.rendering.geometry import LANES, pack, scene_parts
from manibench.envs.rendering.kernels import samples, stages
from manibench.envs.scene.camera import FROM_OPENCV, Camera
from manibench.envs.scene.description import TABLE, Scene
from manibench.envs.utils.warp_runtime import start_warp, to_struct

CPU = torch.device("cpu")
_FORMATS = {"rgb": (torch.uint8, 3), "depth": (torch.int16, 1), "segmentation": (torch.int16, 1)}
_HIGH_SKY, _LOW_SKY = (168, 200, 236), (232, 239, 246)


class PreparedCamera:
    """What never moves is drawn here, once, into the `blank` images that every env's images start from."""

    def __init__(
        self, scene: Scene, camera: Camera, poses: Tensor, *, antialias: bool, unchanging: bool, sky: bool
    ) -> None:
        """`poses` is any env's `body_poses` [1, nbody, 7]. Anti-aliasing takes 2 x 2 samples of each pixel's colour.

        Unless the camera, the lights and the colours are `unchanging`, everything is drawn for each env.
        """
        start_warp()
        self._poses, self._sky = poses.to(CPU, copy=True), sky
        self._static, self.moving = (
            {name: torch.from_numpy(array) for name, array in pack(parts).items()}
            for parts in scene_parts(scene, camera, unchanging)
        )
        self._draw_backdrop(make_lens(scene, camera, antialias), _FORMATS, antialias)

    def through(self, lens: Any, kinds: Collection[str], antialias: bool) -> "PreparedCamera":
        """The same triangles through another lens, for images of these kinds."""
        other = copy.copy(self)
        other._draw_backdrop(lens, kinds, antialias)
        return other

    def _draw_backdrop(self, lens: Any, kinds: Collection[str], antialias: bool) -> None:
        side = 2 if antialias else 1
        self.lens, self.antialias, self.size = lens, antialias, (lens.height // side, lens.width // side)
        fine = {
            kind: torch.zeros(1, lens.height, lens.width, channels, dtype=dtype, device=CPU)
            for kind, (dtype, channels) in _FORMATS.items()
            if kind in kinds
        }
        if self._sky and "rgb" in kinds:
            fine["rgb"][:] = _sky(lens.height)
        keys = torch.zeros(lens.height * lens.width + LANES, dtype=torch.int64, device=CPU)
        inputs = [
            to_struct(stages.Geometry, self._static, CPU),
            lens,
            to_struct(samples.Backdrop, {"keys": torch.zeros_like(keys)}, CPU),
            to_struct(stages.Frame, {"poses": self._poses}, CPU),
            wp.zeros(1, dtype=int, device="cpu"),
            False,
            wp.from_torch(keys),
            to_struct(samples.Scratch, self.scratch(1, CPU, self._static, serial=True), CPU),
            to_struct(samples.Images, fine, CPU),
        ]
        wp.launch(cpu_kernels.draw_envs, 1, inputs, device="cpu")
        self.backdrop = {"keys": keys}
        self.blank = {kind: image[0, ::side, ::side].contiguous() for kind, image in fine.items()}
        if antialias:
            self.backdrop["colors"] = fine["rgb"].view(-1, 3)
            total = fine["rgb"].view(self.size[0], 2, self.size[1], 2, 3).sum(dim=(1, 3), dtype=torch.int16)
            self.blank["rgb"] = ((total + 2) // 4).to(torch.uint8)

    def scratch(
        self, slots: int, device: torch.device, geometry: Mapping[str, Tensor] | None = None, serial: bool = False
    ) -> dict[str, Tensor]:
        """The tensors of a `samples.Scratch` for `slots` envs at once. `serial` is for `draw_envs`."""
        geometry = geometry or self.moving
        vertices, faces, levels = (len(geometry[name]) for name in ("vertices", "faces", "levels"))
        reliefs = slots * faces if (geometry["part_relief"] >= 0).any() else 0
        samples = self.lens.height * self.lens.width
        tensors = {
            "shading": torch.empty(slots * faces, 3, dtype=torch.float32, device=device),
            "texturing": torch.empty(slots * faces if levels else 0, 3, 3, dtype=torch.float32, device=device),
            "rays": torch.empty(reliefs, 3, 3, dtype=torch.float32, device=device),
            "lamps": torch.empty(reliefs, 3, 3, dtype=torch.float32, device=device),
            "keys": torch.zeros(slots * samples + LANES, dtype=torch.int64, device=device),  # Lanes pass the end.
        }
        if not serial:
            return tensors | {
                "points": torch.empty(slots * vertices, 4, dtype=torch.float32, device=device),
                "large": torch.empty(slots * faces, dtype=torch.int32, device=device),
                "large_bounds": torch.empty(slots * faces, 4, dtype=torch.int32, device=device),
                "num_large": torch.zeros(slots, dtype=torch.int32, device=device),
            }
        lists = {"textured": faces, "drawn": 4, "changes": self.size[1]}
        return tensors | {name: torch.zeros(size, dtype=torch.int32, device=device) for name, size in lists.items()}


def _sky(height: int) -> Tensor:
    """uint8 [height, 1, 3]. It pales over the image's top third, where a view of a table has its horizon."""
    high, low = torch.tensor([_HIGH_SKY, _LOW_SKY], dtype=torch.float32, device=CPU)
    share = torch.linspace(0, 3, height, dtype=torch.float32, device=CPU).clamp(max=1)
    return torch.lerp(high, low, share[:, None, None]).round().to(torch.uint8)


def make_lens(scene: Scene, camera: Camera, antialias: bool) -> Any:
    """A `stages.Lens`."""
    parameters, samples_per_side = camera.parameters(), 2 if antialias else 1
    rotation, scale = parameters["extrinsic_cv"][:, :3], np.diag([samples_per_side, samples_per_side, 1])
    lens = stages.Lens()
    lens.projection = wp.mat33(scale @ parameters["intrinsic_cv"] @ rotation)
    lens.intrinsics = wp.mat33(scale @ parameters["intrinsic_cv"] @ FROM_OPENCV[:3, :3].T)
    lens.eye = wp.vec3(camera.pose.p)
    lens.width, lens.height = camera.width * samples_per_side, camera.height * samples_per_side
    lens.inverse_near, lens.inverse_far = 1 / camera.near, 1 / camera.far
    lens.smooth_textures = camera.mount is None or antialias
    lens.table = scene.body_names.index(TABLE) + 1 if TABLE in scene.body_names else -1
    return lens
