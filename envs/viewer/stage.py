"""The 3D scene in the page: the rasterizer's own meshes, with an instance of each for each env."""

import io
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import trimesh
import viser
from PIL import Image
from torch import Tensor

from manibench.envs.rendering.distractors import merge_distractors
from manibench.envs.rendering.geometry import scene_parts
from manibench.envs.rendering.parts import GAMMA, Part
from manibench.envs.scene.camera import Camera, look_at
from manibench.envs.scene.description import Actor, Ground, Pose, Scene
from manibench.envs.utils import poses
from manibench.envs.viewer.moment import Moment

_USUAL_POSE = look_at((0.6, 0.7, 0.6), (0.0, 0.0, 0.35))
_FIELD_OF_VIEW = 0.8
_MOST_ENVS_IN_DETAIL = 4
_LARGEST_TEXTURE = 2048
_GAP = 0.15
"""Between two envs, as a share of an env's size."""


class Stage:
    def __init__(self, server: viser.ViserServer, scene: Scene, camera: Camera | None, first: Moment) -> None:
        """`camera` is the task's view for people."""
        self._api = server.scene
        count, frame = len(first.poses), _frame(first)
        self._parts = _parts_above_ground(scene, pixels=512 if count <= _MOST_ENVS_IN_DETAIL else 200)
        low, high = _bounds(self._parts, frame)
        self._origins = _in_rows(count, (1 + _GAP) * (high - low))
        self._meshes = [self._add(f"/parts/{number}", part, count) for number, part in enumerate(self._parts)]
        self._add_surroundings(scene)

        scenery = [isinstance(body, Actor) and body.kind == "fixed" for body in scene.bodies]
        low, high = _bounds([part for part in self._parts if not scenery[part.body - 1]], frame)
        self._labels = [
            self._api.add_label(f"/labels/{env}", "", position=(x, y, float(high[2]) + 0.1), anchor="bottom-center")
            for env, (x, y, _) in enumerate((self._origins + (low + high) / 2).tolist() if count > 1 else ())
        ]
        pose = _USUAL_POSE if camera is None or camera.mount else camera.pose
        _aim(server.initial_camera, pose, low + self._origins.amin(dim=0), high + self._origins.amax(dim=0))

    def show(self, moment: Moment) -> None:
        frame = _frame(moment)
        for part, mesh in zip(self._parts, self._meshes, strict=True):
            pose, scale = _placement(part, frame)
            mesh.batched_positions = (pose[:, :3] + self._origins).numpy()
            mesh.batched_wxyzs = pose[:, 3:].numpy()
            if part.box >= 0:
                mesh.batched_scales = scale.numpy()
            if "tints" in frame and part.texture is None:
                mesh.batched_colors = _color(part, frame["tints"][:, part.body - 1].numpy())
        for env, label in enumerate(self._labels):
            label.text = f"env {env}: success" if moment.success[env] else f"env {env}"

    def _add(self, name: str, part: Part, count: int) -> Any:
        placed: dict[str, Any] = {
            "batched_wxyzs": np.tile([1.0, 0.0, 0.0, 0.0], (count, 1)),
            "batched_positions": np.zeros((count, 3)),
            "batched_scales": np.ones((count, 3)),
            "lod": "off",
        }
        if part.texture is not None:
            return self._api.add_batched_meshes_trimesh(name, _textured(part, part.texture), **placed)
        colors = _color(part, np.zeros((count, 3)))
        return self._api.add_batched_meshes_simple(name, part.vertices, part.faces, batched_colors=colors, **placed)

    def _add_surroundings(self, scene: Scene) -> None:
        """Lights, and one floor for all the envs."""
        self._api.configure_environment_map(None)  # It washes out the colours and the shadows.
        self._api.add_light_ambient("/lights/ambient", intensity=0.7)
        self._api.add_light_directional("/lights/front", intensity=0.9, position=(2.0, 1.5, 1.0))
        for height in (a.pose.p[2] + s.pose.p[2] for a in scene.actors for s in a.shapes if isinstance(s, Ground)):
            self._api.add_grid(
                "/ground",
                position=(0, 0, height - 0.001),
                infinite_grid=True,
                fade_distance=12 * math.sqrt(len(self._origins)),
                cell_color=(225, 225, 225),
                section_color=(200, 200, 200),
                plane_color=(205, 212, 222),
                plane_opacity=0.6,
            )


def _parts_above_ground(scene: Scene, pixels: int) -> list[Part]:
    """In the detail that a camera of this size would draw."""
    actors = (replace(a, shapes=tuple(s for s in a.shapes if not isinstance(s, Ground))) for a in scene.actors)
    camera = Camera("page", _USUAL_POSE, pixels, pixels, _FIELD_OF_VIEW)
    return scene_parts(replace(scene, actors=tuple(actors)), camera, unchanging=False)[1]


def _bounds(parts: list[Part], frame: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The lowest and the highest corner of the box round these parts, in the first env."""
    points = []
    for part in parts:
        pose, scale = _placement(part, frame)
        points.append(poses.to_world(pose[:1], scale[:1] * pose.new_tensor(part.vertices)))
    low, high = torch.cat(points or [frame["poses"][0, :, :3]]).aminmax(dim=0)
    return low, high


def _aim(view: Any, pose: Pose, low: Tensor, high: Tensor) -> None:
    """Look at the whole of a box, from the side that a camera at `pose` is on, and from a little above."""
    heading = math.atan2(*pose.matrix()[1::-1, 0])
    backwards = np.array([-math.cos(heading), -math.sin(heading), 0.55])
    view.look_at = centre = ((low + high) / 2).numpy()
    view.position = centre + 0.62 * float((high - low).norm()) / math.tan(_FIELD_OF_VIEW / 2) * backwards
    view.fov = _FIELD_OF_VIEW


def _frame(moment: Moment) -> dict[str, Tensor]:
    frame = {name: rows.cpu() for name, rows in moment.looks.items()} | {"poses": moment.poses.cpu()}
    return merge_distractors(frame) if "distractors" in frame else frame


def _placement(part: Part, frame: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The part's pose [envs, 7] and its scale [envs, 3]."""
    pose = frame["poses"][:, part.body]
    if part.box < 0:
        return pose, torch.ones_like(pose[:, :3])
    box = frame["boxes"][:, part.box]
    turn = box[:, 6:] if box.shape[1] > 6 else box.new_tensor([1.0, 0.0, 0.0, 0.0])
    return poses.compose(pose, poses.join(box[:, :3], turn)), box[:, 3:6]


def _color(part: Part, tints: np.ndarray) -> np.ndarray:
    """Bytes [envs, 3]. Tints are added in sRGB, but viser takes an instance's colour to be linear."""
    srgb = (part.color ** (1 / GAMMA) + tints / 255).clip(0, 1)
    return np.rint(255 * srgb**GAMMA).astype(np.uint8)


def _in_rows(count: int, spacing: Tensor) -> Tensor:
    """Origins [count, 3] on a grid that is about square, around the world's."""
    columns = math.ceil(math.sqrt(count))
    cells = torch.tensor([(env % columns, env // columns, 0.0) for env in range(count)], dtype=torch.float32)
    return (cells - cells.amax(dim=0) / 2) * spacing


def _textured(part: Part, texture: np.ndarray) -> trimesh.Trimesh:
    """The texture is a JPEG, which is quick to send through a tunnel."""
    image, jpeg = Image.fromarray(texture), io.BytesIO()
    image.thumbnail((_LARGEST_TEXTURE, _LARGEST_TEXTURE))
    image.save(jpeg, "JPEG", quality=95)
    material = trimesh.visual.material.PBRMaterial(
        baseColorTexture=Image.open(jpeg), metallicFactor=0.0, roughnessFactor=0.8
    )
    visual = trimesh.visual.TextureVisuals(part.uvs, material)
    return trimesh.Trimesh(part.vertices, part.faces, vertex_normals=part.normals, visual=visual, process=False)
