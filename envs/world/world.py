"""The simulation as tasks see it: bodies and robots by name, as float32 tensors with one row for each env.

Setters change only the envs that are being reset, so a task writes its reset as if for the whole batch.
"""

from collections.abc import Mapping, Sequence

import mujoco
import torch
from torch import Tensor

from manibench.envs.physics.base import Physics
from manibench.envs.robots.robot import Robot
from manibench.envs.scene.description import Scene
from manibench.envs.utils.errors import check_choice
from manibench.envs.world.access import StateAccess
from manibench.envs.world.bodies import ActorView, ArticulationView, BodyView
from manibench.envs.world.robot import RobotView


class World(StateAccess):
    """What a task's methods are given: its `actor`s, `robot`s, `articulation`s and `variable`s, for all envs."""

    def __init__(
        self,
        scene: Scene,
        robots: Sequence[Robot],
        model: mujoco.MjModel,
        physics: Physics,
        variable_sizes: Mapping[str, int],
    ) -> None:
        super().__init__(scene, physics)
        self.robots = [RobotView(self, model, robot) for robot in robots]
        self.robot = self.robots[0]
        objects = (ArticulationView(self, model, each) for each in scene.articulations[len(robots) :])
        self.articulations: dict[str, ArticulationView] = {view.name: view for view in (*self.robots, *objects)}
        self.actors = {actor.name: ActorView(self, model, actor) for actor in scene.actors}
        self.variables = {
            name: torch.zeros(self.num_envs, size, dtype=torch.float32, device=self.device)
            for name, size in variable_sizes.items()
        }

    def actor(self, name: str) -> ActorView:
        return self.actors.get(name) or self.actors[check_choice("actor", name, self.actors)]

    def articulation(self, name: str) -> ArticulationView:
        return self.articulations[check_choice("articulation", name, self.articulations)]

    def variable(self, name: str) -> Tensor:
        """[num_envs, size]: one of the task's `variables`."""
        return self.variables[check_choice("task variable", name, self.variables)]

    def set_variable(self, name: str, value: Tensor | Sequence[float]) -> None:
        """During a reset, for the envs that are being reset; otherwise, as in `after_step`, for all."""
        with self.editing(self._editing if self._editing is not None else self.constant(1.0) > 0):
            self.write(self.variable(name), value, f"The variable {name}")

    def contact_force(self, on: BodyView, by: BodyView) -> Tensor:
        """[num_envs, 3]: the force of `by` on `on` in the last substep, in newtons and the world frame.

        As in ManiSkill, it is the sum of the normal forces. Friction is left out.
        """
        return self.force_between(on.name, by.name)
