"""The shadows of the slanting light, which is the one that casts them in ManiSkill.

Either rasterizer draws three images: the picture, the picture without that light, and a shadow map, which is the depth
that a camera sees from the light. Each pixel is then a blend of the two pictures, by how much of it the map hides.

As in ManiSkill, the map holds the faces that are turned away from the light, so a lit face never shades itself.
"""

import math
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import warp as wp
from torch import Tensor

from manibench.envs.rendering.cpu.backdrop import PreparedCamera, make_lens
from manibench.envs.rendering.devices import rasterizer_for
from manibench.envs.rendering.kernels import samples, shadow_kernels, stages
from manibench.envs.rendering.parts import SLANTING_LIGHT, shape_parts
from manibench.envs.scene.camera import Camera, look_at
from manibench.envs.scene.description import Actor, Ground, Scene
from manibench.envs.utils.poses import compose
from manibench.envs.utils.warp_runtime import launch, to_struct

_SENSOR_BLUR, _VIEW_BLUR = 5 * 10 / 2048, 0.009
"""The width of a shadow's edge, in metres. A sensor's is ManiSkill's, and a view for people has a sharper one."""
_VIEW_DIMMING = 0.35
"""A view's `Lens.relief_dimming`. The table shines as a metal does, so true shadows show on it from one side only."""
_TEXELS_IN_A_BLUR = 3
"""As in `shadow_kernels.share_in_front`."""
_DISTANCE = 200.0
"""Of the light's camera, in metres. Its rays are nearly parallel, and a float still resolves a millimetre."""
_HALF_DEPTH = 16.0
"""Of the space that it sees, in metres. The whole fits an int16 of millimetres."""
_REACH, _MOST_RADIUS = 1.3, 5.0
"""In metres: how far things move from where the scene puts them, and the half-width of ManiSkill's map."""
_BYTES_FOR_A_THREAD, _MOST_BYTES = 16 << 20, 256 << 20
"""Of the maps that are held at once."""


class ShadowRasterizer:
    """Draws as the rasterizers do, with three of them."""

    def __init__(
        self, scene: Scene, camera: Camera, prepared: PreparedCamera, device: torch.device, num_threads: int | None
    ) -> None:
        is_view = prepared.antialias
        light = _light_camera(scene, _VIEW_BLUR if is_view else _SENSOR_BLUR)
        self._lens, self._light = prepared.lens, _light_lens(scene, light)
        without_light = make_lens(scene, camera, prepared.antialias)
        without_light.shaded = True
        without_light.relief_dimming = _VIEW_DIMMING if is_view else 0.0
        self._lit = rasterizer_for(prepared, device, num_threads)
        self._shaded = rasterizer_for(
            prepared.through(without_light, ("rgb",), prepared.antialias), device, num_threads
        )
        self._maps = rasterizer_for(prepared.through(self._light, ("depth",), antialias=False), device, num_threads)
        self._light_pose = torch.tensor((*light.pose.p, *light.pose.q), dtype=torch.float32, device=device)
        self._direction = torch.tensor(SLANTING_LIGHT, dtype=torch.float32, device=device)
        self._device, self._threads = device, num_threads or 1
        self._pool = ThreadPoolExecutor(self._threads, thread_name_prefix="manibench-shadows")
        room = min(num_threads * _BYTES_FOR_A_THREAD, _MOST_BYTES) if num_threads else _MOST_BYTES
        self._at_once = math.ceil(room / (2 * light.width * light.height))
        self._whole_rows = num_threads is not None
        if num_threads:  # Or else each thread's first launch would load it.
            wp.load_module(shadow_kernels, "cpu", block_dim=1)

    def draw(
        self,
        frame: dict[str, Tensor],
        kinds: Collection[str],
        changed: Tensor | None,
        previous: dict[str, Tensor] | None,
    ) -> dict[str, Tensor]:
        """As `Rasterizer.draw`. `kinds` has rgb."""
        images = self._lit.draw(frame, {*kinds, "depth"}, changed, previous)
        for start in range(0, len(frame["poses"]), self._at_once):
            envs = slice(start, start + self._at_once)
            part, pictures = ({name: rows[envs] for name, rows in each.items()} for each in (frame, images))
            self._add_shadows(part, pictures, None if changed is None or previous is None else changed[envs])
        return {kind: images[kind] for kind in kinds}

    def close(self) -> None:
        self._pool.shutdown()
        for rasterizer in (self._lit, self._shaded, self._maps):
            rasterizer.close()

    def _add_shadows(self, frame: dict[str, Tensor], images: dict[str, Tensor], changed: Tensor | None) -> None:
        device, light_frame = self._device, self._light_frame(frame)
        shaded = self._shaded.draw(frame, ("rgb",), changed, {})
        maps = self._maps.draw(light_frame, ("depth",), changed, {})["depth"]
        inputs = [
            self._lens,
            to_struct(stages.Frame, frame, device),
            self._light,
            to_struct(stages.Frame, light_frame, device),
            None if changed is None else wp.from_torch(changed),
            wp.from_torch(maps.view(-1)),
            to_struct(samples.Images, shaded, device),
            to_struct(samples.Images, images, device),
        ]
        count, height, width, _ = images["rgb"].shape
        span, rows_each = width if self._whole_rows else 1, math.ceil(height / self._threads)

        def darken(first_row: int) -> None:
            shape = count, min(rows_each, height - first_row), width // span
            launch(shadow_kernels.darken, shape, device, *inputs, first_row, span)

        helpers = [self._pool.submit(darken, row) for row in range(rows_each, height, rows_each)]
        try:
            darken(0)
        finally:
            for helper in helpers:
                helper.result()

    def _light_frame(self, frame: dict[str, Tensor]) -> dict[str, Tensor]:
        """The scene, and if each env has a light of its own, the light's camera turned about the origin to follow."""
        found = {name: rows for name, rows in frame.items() if name in ("poses", "boxes")}
        if "lights" in frame:
            usual = self._direction.expand(len(frame["lights"]), 3)
            halfway = _unit(usual + _unit(usual + frame["lights"][:, :3]))
            turn = [torch.zeros_like(usual), (usual * halfway).sum(1, keepdim=True), torch.linalg.cross(usual, halfway)]
            found["cameras"] = compose(torch.cat(turn, dim=1), self._light_pose)
        return found


def _unit(vectors: Tensor) -> Tensor:
    return vectors / (vectors * vectors).sum(1, keepdim=True).sqrt().clamp(min=1e-9)


def _light_camera(scene: Scene, blur: float) -> Camera:
    radius = min(_radius(scene), _MOST_RADIUS)
    size = math.ceil(2 * radius * _TEXELS_IN_A_BLUR / blur)
    x, y, z = (_DISTANCE * each for each in SLANTING_LIGHT)
    pose, fov = look_at((x, y, z), (0.0, 0.0, 0.0)), 2 * math.atan(radius / _DISTANCE)
    return Camera("light", pose, size, size, fov, near=_DISTANCE - _HALF_DEPTH, far=_DISTANCE + _HALF_DEPTH)


def _radius(scene: Scene) -> float:
    """Of a ball around the origin that holds whatever casts a shadow."""
    radius = _REACH
    for member in scene.members:
        if not isinstance(member, Actor) or member.kind != "fixed":
            radius = max(radius, math.hypot(*member.pose.p) + _REACH)
            continue
        matrix = member.pose.matrix()
        solids = (shape for shape in member.shapes if shape.visible and not isinstance(shape, Ground))
        for part in (part for shape in solids for part in shape_parts(shape, 0.0)):
            radius = max(radius, np.linalg.norm(part.vertices @ matrix[:3, :3].T + matrix[:3, 3], axis=1).max())
    return float(radius)


def _light_lens(scene: Scene, camera: Camera) -> Any:
    """Its image is mirrored, which swaps the faces that are drawn for those that are culled.

    Its depths count from the far plane, so they are negative, and the 0 of an empty texel is behind everything.
    """
    lens = make_lens(scene, camera, antialias=False)
    mirror = wp.mat33(-1.0, 0.0, float(camera.width), 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)
    lens.projection, lens.intrinsics = mirror @ lens.projection, mirror @ lens.intrinsics
    lens.depth_origin, lens.inverse_middle = 1000 * camera.far, 1 / _DISTANCE
    return lens
