"""What a task defines."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.robots.robot import Robot
from manibench.envs.scene.camera import Camera
from manibench.envs.scene.description import Actor, Articulation, Scene
from manibench.envs.scene.mjcf import cameras_of
from manibench.envs.tasks.scripting.script import Progress, Stage
from manibench.envs.utils.errors import check_choice
from manibench.envs.world.robot import RobotView
from manibench.envs.world.world import World

Terms = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Appearance:
    """What cameras see differently in each env, beside sizes. `Task.appearance` gives it."""

    colors: Mapping[str, Tensor] = field(default_factory=dict)
    """Linear RGB [num_envs, 3] for bodies, by their names, whose visible shapes all have one `color`."""
    ambient_light: Tensor | None = None
    """RGB [num_envs, 3]. It is usually 0.3."""
    fovs: Mapping[str, Tensor] = field(default_factory=dict)
    """Radians [num_envs] to add to sensors' fields of view, by their names."""


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """A task is batched torch code that never names a backend. Its dataclass fields are arguments of `make`."""

    version: ClassVar[int] = 1
    """Raised whenever results on the task stop being comparable."""
    instruction: ClassVar[str | None] = None
    """What to do, in plain words, for policies that take language and for their datasets."""
    max_episode_steps: ClassVar[int]
    max_reward: ClassVar[float] = 1.0
    min_reward: ClassVar[float] = 0.0
    """`normalized_dense` maps this to 0, and `max_reward` to 1."""
    sensors: ClassVar[tuple[Camera, ...]]
    """The robots' own cameras follow these."""
    render_cameras: ClassVar[tuple[Camera, ...]]
    graspable: ClassVar[tuple[str, ...]] = ()
    """The bodies that `is_grasping` is asked about. A body's name is an actor's, or ARTICULATION/LINK."""
    contact_pairs: ClassVar[tuple[tuple[str, str], ...]] = ()
    """Other pairs of bodies that `World.contact_force` is asked about."""
    variables: ClassVar[Mapping[str, int]] = {}
    """The names and sizes of what each env remembers beside its bodies. It is saved with the state."""
    expert_steps: ClassVar[int | None] = None
    """The time limit that `expert` needs, if that is longer than the task's."""
    noisy_in_physx: ClassVar[tuple[str, ...]] = ()
    """Entries of `observe_robot` and `observe` that PhysX reports wrongly in contact. Tuned networks ignore them."""
    ball_poses: ClassVar[tuple[str, ...]] = ()
    """Entries of the observation that are poses of balls. Tuned networks ignore their orientation, which has no effect
    and differs between the engines: in PhysX a ball may spin between the fingers that grip it."""
    maniskill_names: ClassVar[Mapping[str, str]] = {}
    """For attributes of ManiSkill's task, the fields that stand for them. Setting one is an error that says so."""
    refinement: ClassVar[int] = 1
    """MuJoCo's steps in each of `sim_freq`'s. It finds contacts only once shapes overlap, so a tight fit needs more."""
    nconmax: ClassVar[int] = 72
    njmax: ClassVar[int] = 192
    """The contacts and constraint rows that `mujoco_warp` makes room for in each env. On a GPU, its fastest solver
    takes at most 368 rows."""

    @abstractmethod
    def robots(self) -> tuple[Robot, ...]:
        """The robots, placed in the scene."""

    @abstractmethod
    def actors(self) -> tuple[Actor, ...]:
        """The rigid bodies, in ManiSkill's order, which sets the segmentation ids."""

    def articulations(self) -> tuple[Articulation, ...]:
        """Jointed objects, such as a drawer."""
        return ()

    def cameras(self) -> tuple[Camera, ...]:
        """`sensors`. Override this where they depend on the task's fields."""
        return self.sensors

    def reconfigure(self, world: World, rng: EpisodeRandom) -> None:  # noqa: B027
        """Draw the variables that `boxes`, `frictions` and `appearance` read.

        It comes before `reset`, as often as `reconfiguration_freq` says.
        """

    def boxes(self, world: World) -> dict[str, Tensor]:
        """For each resizable body, [num_envs, shapes, 6]: the centre, then the half sizes, of the box round each shape.

        If any resizable shape has a rotated `pose`, each box ends with a wxyz quaternion, which makes 10 numbers.
        """
        return {}

    def frictions(self, world: World) -> dict[str, Tensor]:
        """For each actor whose `friction_varies`, [num_envs]."""
        return {}

    def appearance(self, world: World) -> Appearance:
        """Like `boxes` and `frictions`, it is read after a reset and after a state is set."""
        return Appearance()

    @abstractmethod
    def reset(self, world: World, rng: EpisodeRandom) -> None:
        """Place the robots and the objects. Velocities start at zero. A pose that is read here is the new one."""

    def after_step(self, world: World, rng: EpisodeRandom) -> None:  # noqa: B027
        """Set variables or move bodies, in all envs, after each step's physics and before `evaluate`."""

    @abstractmethod
    def evaluate(self, world: World) -> Terms:
        """bool `success` [num_envs], `fail` if the task can fail, and anything else for `info`."""

    @abstractmethod
    def observe(self, world: World, info: Terms) -> Terms:
        """The part of `obs["extra"]` that every observation mode has."""

    @abstractmethod
    def observe_state(self, world: World, info: Terms) -> Terms:
        """The rest of `obs["extra"]`: ground truth that a policy with cameras does not get."""

    def observe_robot(self, robot: RobotView, usual: dict[str, Any]) -> dict[str, Any]:
        """A robot's `obs["agent"]`. The usual one has `qpos`, `qvel` and, under a target mode, `controller`."""
        return usual

    def reward_terms(self, world: World, action: Tensor | None, info: Terms) -> Terms:
        """Named parts [num_envs] whose sum is the dense reward. A task without one leaves this out."""
        raise NotImplementedError

    def expert(self, world: World, progress: Progress) -> Sequence[Stage]:
        """The stages of a scripted solution, worked out afresh at each step. A task without one leaves this out."""
        raise NotImplementedError

    def variables_in_maniskill(self, start: Mapping[str, Any], seeds: Sequence[int]) -> Terms:
        """The `variables` of episodes that ManiSkill recorded without them, from their first states and their seeds."""
        return {name: torch.zeros(len(seeds), size) for name, size in self.variables.items()}

    @classmethod
    def has_dense_reward(cls) -> bool:
        return cls.reward_terms is not Task.reward_terms

    @classmethod
    def has_expert(cls) -> bool:
        return cls.expert is not Task.expert

    @classmethod
    def reconfigures(cls) -> bool:
        return cls.reconfigure is not Task.reconfigure


def named_robots(task: Task) -> list[Robot]:
    """The task's robots, with ManiSkill's numbered names if there are several, and with their cameras' full names."""
    robots, named = task.robots(), []
    for index, robot in enumerate(robots):
        name, prefix = robot.articulation.name, ""
        if len(robots) > 1:
            name, prefix = f"{name}-agent-{index}", f"{name}-{index}-"
        own = {camera.name: camera for camera in (*cameras_of(robot.articulation), *robot.cameras)}
        cameras = tuple(replace(c, name=prefix + c.name, mount=f"{name}/{c.mount}") for c in own.values())
        named.append(replace(robot, articulation=replace(robot.articulation, name=name), cameras=cameras))
    return named


def all_sensors(task: Task) -> tuple[Camera, ...]:
    on_objects = (
        replace(camera, name=f"{each.name}-{camera.name}", mount=f"{each.name}/{camera.mount}")
        for each in task.articulations()
        for camera in cameras_of(each)
    )
    return (*task.cameras(), *(camera for robot in named_robots(task) for camera in robot.cameras), *on_objects)


def assemble(task: Task, control_mode: str) -> tuple[Scene, list[Robot]]:
    robots = [robot.under(control_mode) for robot in named_robots(task)]
    scene = Scene((*(robot.articulation for robot in robots), *task.articulations()), tuple(task.actors()))
    fingers = [f"{r.articulation.name}/{link}" for r in robots if r.gripper for link in r.gripper.fingers]
    pairs = (*((body, finger) for body in task.graspable for finger in fingers), *task.contact_pairs)
    for name in (*task.graspable, *(name for pair in pairs for name in pair)):
        check_choice("body", name, scene.body_names)
    return replace(scene, contact_sensors=pairs), robots
