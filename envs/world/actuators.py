"""The actuators of a robot's MJCF."""

from collections.abc import Collection

import mujoco
from torch import Tensor

from manibench.envs.physics.attachments import kept_actuators
from manibench.envs.physics.model import link_body_name
from manibench.envs.scene.description import Articulation
from manibench.envs.utils.errors import check_choice
from manibench.envs.world.access import StateAccess


class Actuators:
    """Some of a robot's actuators, in every env. A servo's control follows from positions of the joints it moves."""

    def __init__(self, world: StateAccess, articulation: Articulation, names: Collection[str]) -> None:
        kept = {actuator.name: actuator for actuator in kept_actuators(articulation)}
        self.described = [kept[check_choice(f"actuator of {articulation.name}", name, kept)] for name in names]
        model: mujoco.MjModel = world.physics.model
        ids = [model.actuator(link_body_name(articulation, name)).id for name in names]
        self._world, self._columns = world, world.columns(ids)
        arms = [[each.arms.get(joint.name, 0.0) for joint in articulation.joints] for each in self.described]
        servos = [each.servo or (0.0, 0.0) for each in self.described]
        weights = [[slope * arm for arm in row] for (slope, _), row in zip(servos, arms, strict=True)]
        self._weights = world.physics.ctrl.new_tensor(weights)
        self._offsets = world.physics.ctrl.new_tensor([offset for _, offset in servos])
        filtered = [place for place, id_ in enumerate(ids) if servos[place][0] and model.actuator_actnum[id_]]
        self._filtered = world.columns(filtered)
        self._activations = world.columns([int(model.actuator_actadr[ids[place]]) for place in filtered])

    def controls_for(self, qpos: Tensor) -> Tensor:
        """[num_envs, actuators]: what sends the servos to `qpos` [num_envs, dof], and zero for the others."""
        return (qpos[:, None] * self._weights).sum(dim=2) + self._offsets

    def send(self, controls: Tensor) -> None:
        """Set every env's `ctrl`, [num_envs, actuators]."""
        ctrl = self._world.physics.ctrl
        ctrl[:, self._columns] = controls.to(ctrl.dtype)

    def hold(self, qpos: Tensor) -> None:
        """In the envs that are being edited, aim the servos at `qpos`, with their filters settled there."""
        physics, controls = self._world.physics, self.controls_for(qpos)
        self._world.write_columns(physics.ctrl, self._columns, controls)
        self._world.write_columns(physics.act, self._activations, controls[:, self._filtered])
