"""Gives each env its own sizes, masses and friction, without rebuilding the model."""

from collections.abc import Mapping

import torch
from torch import Tensor

from manibench.envs.physics.base import Physics
from manibench.envs.physics.surfaces import against_usual_surface, geoms_of_shape
from manibench.envs.scene.description import Actor, Capsule, Link, Scene, Shape


def per_env_fields(scene: Scene, randomized: Mapping[str, float]) -> tuple[str, ...]:
    """The model's fields that `Parameters` writes."""
    fields = ["geom_size", "geom_pos"] if scene.resizable else []
    if scene.turns_shapes:
        fields.append("geom_quat")
    if scene.resizable or "mass" in randomized:
        fields += ["body_mass", "body_inertia"]
    if "friction" in randomized or any(actor.friction_varies for actor in scene.actors):
        fields.append("geom_friction")
    return tuple(fields)


class Parameters:
    def __init__(self, scene: Scene, physics: Physics) -> None:
        self._physics = physics
        self._loose = [actor for actor in scene.actors if actor.kind == "dynamic"]
        self._resized = [
            (name, index, body.shapes[index], geoms_of_shape(physics.model, name, index))
            for name, body in scene.resizable.items()
            for index in _colliding(body)
        ]
        self._slippery = [
            (actor.name, geoms_of_shape(physics.model, actor.name, index)[0])
            for actor in scene.actors
            for index in (_colliding(actor) if actor.friction_varies else ())
        ]
        self._nominal = {name: field[0].clone() for name, field in physics.fields.items()}

    def apply(
        self, mask: Tensor, boxes: Mapping[str, Tensor], frictions: Mapping[str, Tensor], factors: Mapping[str, Tensor]
    ) -> None:
        """Rewrite every env's fields, of which only those in `mask` may have changed.

        Args:
            boxes: as `Task.boxes` gives them.
            frictions: as `Task.frictions` gives them.
            factors: `mass` [num_envs, dynamic actors] and `friction` [num_envs, 1], where they vary.
        """
        fields, model = self._physics.fields, self._physics.model
        if "geom_friction" in fields:
            fields["geom_friction"].copy_(self._nominal["geom_friction"])
            for name, geom in self._slippery:
                fields["geom_friction"][:, geom, 0] = against_usual_surface(frictions[name])
            if "friction" in factors:
                fields["geom_friction"].mul_(factors["friction"][:, None])
        if "body_mass" not in fields:
            return
        for name, index, shape, geoms in self._resized:
            box, nominal_sizes = boxes[name][:, index], self._nominal["geom_size"]
            for geom in geoms:
                inset = nominal_sizes[geoms[0]] - nominal_sizes[geom]  # A guard is smaller than the shape.
                fields["geom_pos"][:, geom] = box[:, :3]
                fields["geom_size"][:, geom] = _geom_size(shape, box[:, 3:6]) - inset
                if "geom_quat" in fields:
                    fields["geom_quat"][:, geom] = box[:, 6:]
        for column, actor in enumerate(self._loose):
            body = model.body(actor.name).id
            mass, inertia = self._nominal["body_mass"][body, None], self._nominal["body_inertia"][body]
            if actor.resizable:
                (index,) = _colliding(actor)
                mass, inertia = _box_inertia(boxes[actor.name][:, index, 3:6], actor.shapes[index].density)
            factor = factors["mass"][:, column, None] if "mass" in factors else 1.0
            fields["body_mass"][:, body, None], fields["body_inertia"][:, body] = mass * factor, inertia * factor
        self._physics.update_constants(mask)


def _colliding(body: Actor | Link) -> list[int]:
    return [index for index, shape in enumerate(body.shapes) if shape.collides]


def _geom_size(shape: Shape, half_size: Tensor) -> Tensor:
    if not isinstance(shape, Capsule):
        return half_size
    radius, _, half_length = half_size.unbind(1)
    return torch.stack([radius, half_length - radius, torch.zeros_like(radius)], dim=1)


def _box_inertia(half_size: Tensor, density: float) -> tuple[Tensor, Tensor]:
    x, y, z = half_size.unbind(1)
    mass = (8 * density * x * y * z)[:, None]
    return mass, mass / 3 * torch.stack([y * y + z * z, x * x + z * z, x * x + y * y], dim=1)
