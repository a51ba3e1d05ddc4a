"""What a task defines, and the registry of tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from manibench.envs.gym_ids import register_with_gymnasium
from manibench.envs.rendering.camera import Camera
from manibench.envs.robots.robot import Robot
from manibench.envs.scene import Actor
from manibench.envs.seeding import EpisodeRandom
from manibench.envs.world import World

Terms = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """A task is batched torch code that never names a backend. Its dataclass fields are arguments of `make`."""

    version: ClassVar[int] = 1
    """Raised whenever results on the task stop being comparable."""
    max_episode_steps: ClassVar[int]
    max_reward: ClassVar[float]
    """What `normalized_dense` divides by."""
    nconmax: ClassVar[int] = 48
    njmax: ClassVar[int] = 192
    """The contacts and constraint rows that `mujoco_warp` makes room for in each env."""
    sensors: ClassVar[tuple[Camera, ...]]
    render_cameras: ClassVar[tuple[Camera, ...]]

    @abstractmethod
    def robot(self) -> Robot:
        """The robot, placed in the scene."""

    @abstractmethod
    def actors(self) -> tuple[Actor, ...]:
        """Everything else, in ManiSkill's order, which sets the segmentation ids."""

    @abstractmethod
    def reset(self, world: World, rng: EpisodeRandom) -> None:
        """Place the robot and the actors. Velocities start at zero."""

    @abstractmethod
    def evaluate(self, world: World) -> Terms:
        """`success`, and anything else for `info`, each [num_envs]."""

    @abstractmethod
    def observe(self, world: World, info: Terms) -> Terms:
        """The part of `obs["extra"]` that every observation mode has."""

    @abstractmethod
    def observe_state(self, world: World, info: Terms) -> Terms:
        """The rest of `obs["extra"]`: ground truth that a policy with cameras does not get."""

    @abstractmethod
    def reward_terms(self, world: World, action: Tensor | None, info: Terms) -> Terms:
        """Named parts [num_envs] whose sum is the dense reward."""


def replace_on_success(terms: Terms, success: Tensor, reward: float) -> Terms:
    """Terms that add up to exactly `reward` wherever the task is solved."""
    return {name: torch.where(success, 0.0, term) for name, term in terms.items()} | {
        "success": reward * success.float()
    }


TASKS: dict[str, type[Task]] = {}

TaskType = TypeVar("TaskType", bound=type[Task])


def register_task(env_id: str) -> Callable[[TaskType], TaskType]:
    """Make a task available to `make(env_id)` and to `gymnasium.make("manibench/" + env_id)`."""

    def register(task: TaskType) -> TaskType:
        TASKS[env_id] = task
        register_with_gymnasium(env_id)
        return task

    return register
