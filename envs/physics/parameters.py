"""Gives each env its own sizes, masses and friction, without rebuilding the model."""

from collections.abc import Mapping

import torch
from torch import Tensor

from manibench.envs.physics.base import Physics
from manibench.envs.physics.surfaces import geoms_of_shape
from manibench.envs.scene.description import Actor, Scene


def per_env_fields(scene: Scene, randomized: Mapping[str, float]) -> tuple[str, ...]:
    """The model's fields that `Parameters` writes."""
    sizes = ("geom_size", "geom_pos") if scene.resizable else ()
    masses = ("body_mass", "body_inertia") if scene.resizable or "mass" in randomized else ()
    return (*sizes, *masses, *(("geom_friction",) if "friction" in randomized else ()))


class Parameters:
    def __init__(self, scene: Scene, physics: Physics) -> None:
        self._physics = physics
        self._loose = [actor for actor in scene.actors if actor.kind == "dynamic"]
        self._geoms = {
            (actor.name, index): geoms_of_shape(physics.model, actor.name, index)
            for actor in scene.resizable
            for index in _colliding(actor)
        }
        self._nominal = {name: field[0].clone() for name, field in physics.fields.items()}

    def apply(self, mask: Tensor, boxes: Mapping[str, Tensor], factors: Mapping[str, Tensor]) -> None:
        """Rewrite every env's fields, of which only those in `mask` may have changed.

        Args:
            boxes: for each resizable actor, [num_envs, shapes, 6]: each box's centre, then its half sizes.
            factors: `mass` [num_envs, dynamic actors] and `friction` [num_envs, 1], where they vary.
        """
        fields, model = self._physics.fields, self._physics.model
        if "geom_friction" in fields:
            fields["geom_friction"].copy_(self._nominal["geom_friction"] * factors["friction"][:, None])
        if "body_mass" not in fields:
            return
        for (name, index), geoms in self._geoms.items():
            for geom in geoms:
                fields["geom_pos"][:, geom], fields["geom_size"][:, geom] = boxes[name][:, index].split(3, dim=1)
        for column, actor in enumerate(self._loose):
            body = model.body(actor.name).id
            mass, inertia = self._nominal["body_mass"][body, None], self._nominal["body_inertia"][body]
            if actor.resizable:
                (index,) = _colliding(actor)
                mass, inertia = _box_inertia(boxes[actor.name][:, index, 3:], actor.shapes[index].density)
            factor = factors["mass"][:, column, None] if "mass" in factors else 1.0
            fields["body_mass"][:, body, None], fields["body_inertia"][:, body] = mass * factor, inertia * factor
        self._physics.update_constants(mask)


def _colliding(actor: Actor) -> list[int]:
    return [index for index, shape in enumerate(actor.shapes) if shape.collides]


def _box_inertia(half_size: Tensor, density: float) -> tuple[Tensor, Tensor]:
    x, y, z = half_size.unbind(1)
    mass = (8 * density * x * y * z)[:, None]
    return mass, mass / 3 * torch.stack([y * y + z * z, x * x + z * z, x * x + y * y], dim=1)
