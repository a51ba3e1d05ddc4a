"""Turns a task's `Appearance` into what the cameras take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from manibench.envs.rendering.parts import AMBIENT_LIGHT, GAMMA
from manibench.envs.scene.camera import Camera
from manibench.envs.scene.description import Actor, Link
from manibench.envs.tasks.task import Appearance
from manibench.envs.utils.errors import UsageError, check_choice
from manibench.envs.world.world import World


def with_appearance(
    looks: dict[str, Tensor], appearance: Appearance, world: World, sensors: Sequence[Camera]
) -> dict[str, Tensor]:
    """The `looks` of `CameraRig.draw`. Powers and tangents are in float64, so that no bit depends on the batch."""

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(world.num_envs, *shape, dtype=torch.float32, device=world.device)

    looks = dict(looks)
    if appearance.colors:
        names, bodies = world.scene.body_names, world.scene.bodies
        tints = looks.setdefault("tints", zeros(len(bodies), 3))
        for name, color in appearance.colors.items():
            index = names.index(check_choice("body", name, names))
            own = world.constant(*(channel ** (1 / GAMMA) for channel in _only_color(name, bodies[index])))
            tints[:, index] += 255 * (color.double().pow(1 / GAMMA).float() - own)
    if appearance.ambient_light is not None:
        looks["lights"] = torch.cat([looks.get("lights", zeros(5)), appearance.ambient_light - AMBIENT_LIGHT], dim=1)
    if appearance.fovs:
        names = [camera.name for camera in sensors]
        looks["zooms"] = zeros(len(sensors)) + 1
        for name, change in appearance.fovs.items():
            index = names.index(check_choice("sensor", name, names))
            camera = sensors[index]
            focal_length = camera.height / 2 / ((camera.vertical_fov + change.double()) / 2).tan()
            looks["zooms"][:, index] = focal_length / camera.focal_length
    return looks


def _only_color(name: str, body: Link | Actor) -> tuple[float, ...]:
    colors = {tuple(shape.color) for shape in body.shapes if shape.visible}
    if len(colors) != 1:
        raise UsageError(f"`appearance` colours {name}, so its visible shapes must all have one `color`.")
    return colors.pop()
