"""The simulation as tasks see it: bodies and robots by name, as float32 tensors with one row for each env.

Setters change only the envs that are being reset, so a task writes its reset as if for the whole batch.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import mujoco
import torch
from torch import Tensor

from manibench.envs.physics.base import Physics
from manibench.envs.robots.robot import Robot
from manibench.envs.scene.description import Scene
from manibench.envs.utils.errors import UsageError, check_choice
from manibench.envs.world.bodies import ActorView, ArticulationView, BodyView
from manibench.envs.world.robot import RobotView


class World:
    def __init__(
        self,
        scene: Scene,
        robots: Sequence[Robot],
        model: mujoco.MjModel,
        physics: Physics,
        variable_sizes: Mapping[str, int],
    ) -> None:
        self.scene, self.physics = scene, physics
        self.num_envs, self.device = len(physics.qpos), physics.qpos.device
        self.robots = [RobotView(self, model, robot) for robot in robots]
        self.robot = self.robots[0]
        objects = (ArticulationView(self, model, each) for each in scene.articulations[len(robots) :])
        self.articulations: dict[str, ArticulationView] = {view.name: view for view in (*self.robots, *objects)}
        self.actors = {actor.name: ActorView(self, model, actor) for actor in scene.actors}
        self.variables = {
            name: torch.zeros(self.num_envs, size, dtype=torch.float32, device=self.device)
            for name, size in variable_sizes.items()
        }
        self._sensors = {pair: index for index, pair in enumerate(scene.contact_sensors)}
        self._constants: dict[tuple[float, ...], Tensor] = {}
        self._editing: Tensor | None = None

    def actor(self, name: str) -> ActorView:
        return self.actors.get(name) or self.actors[check_choice("actor", name, self.actors)]

    def articulation(self, name: str) -> ArticulationView:
        return self.articulations[check_choice("articulation", name, self.articulations)]

    def variable(self, name: str) -> Tensor:
        """[num_envs, size]: one of the task's `variables`."""
        return self.variables[check_choice("task variable", name, self.variables)]

    def set_variable(self, name: str, value: Tensor | Sequence[float]) -> None:
        """During a reset, for the envs that are being reset; otherwise for all."""
        with self.editing(self._editing if self._editing is not None else self.constant(1.0) > 0):
            self.write(self.variable(name), value, f"The variable {name}")

    def contact_force(self, on: BodyView, by: BodyView) -> Tensor:
        """[num_envs, 3]: the force of `by` on `on` in the last substep, in newtons and the world frame.

        As in ManiSkill, it is the sum of the normal forces. Friction is left out.
        """
        for pair, sign in (((by.name, on.name), 1), ((on.name, by.name), -1)):
            if pair in self._sensors:
                return sign * self.physics.contact_forces[:, self._sensors[pair]].float()
        raise UsageError(
            f"The force between {on.name} and {by.name} is not measured. Add the pair to the task's `contact_pairs`, "
            "or for `is_grasping`, the object to its `graspable`."
        )

    def constant(self, *values: float) -> Tensor:
        """A float32 vector on the device, made once. Do not write to it."""
        if values not in self._constants:
            self._constants[values] = torch.tensor(values, dtype=torch.float32, device=self.device)
        return self._constants[values]

    @contextlib.contextmanager
    def editing(self, mask: Tensor) -> Iterator[None]:
        """Let setters change the envs in `mask` (bool [num_envs])."""
        outer, self._editing = self._editing, mask
        try:
            yield
        finally:
            self._editing = outer

    def write(self, target: Tensor, value: Tensor | Sequence[float], what: str = "A value") -> None:
        """Copy `value` into `target` [num_envs, n] for the envs that are being edited."""
        if self._editing is None:
            raise UsageError(f"{what} can be set only during a reset.")
        value = value if isinstance(value, Tensor) else self.constant(*value)
        if value.shape not in (target.shape, target.shape[1:], (1, *target.shape[1:])):
            raise UsageError(f"{what} must have shape [num_envs, {target.shape[1]}], got {list(value.shape)}.")
        target.copy_(torch.where(self._editing[:, None], value, target))
