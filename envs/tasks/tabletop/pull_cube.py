"""PullCube-v1."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.scene.description import Actor
from manibench.envs.tasks.registry import register_task
from manibench.envs.tasks.rewards import distance, nearness, replace_on_success
from manibench.envs.tasks.scripting import moves
from manibench.envs.tasks.scripting.script import Progress, Stage
from manibench.envs.tasks.tabletop.base import BLUE, FACING_UP, TabletopTask, base_camera, cube, table_and_floor, target
from manibench.envs.tasks.task import Terms
from manibench.envs.world.world import World


@register_task("PullCube-v1")
@dataclass(frozen=True, kw_only=True)
class PullCube(TabletopTask):
    """Pull a 4 cm cube towards the robot, onto a target.

    Reset: the cube lies anywhere within 10 cm of the origin in x and y. The target's centre is 20 cm nearer the robot.

    Success: the cube's centre is within 10 cm of the target's, in x and y.

    Reward, at most 3: up to 1 for bringing the gripper to the cube's far side. Once it is within 1 cm of that point,
    up to 1 for the cube's nearness to the target. Success gives 3.
    """

    instruction = "Pull the blue cube onto the target."
    max_episode_steps = 50
    max_reward = 3.0
    sensors = base_camera((-0.5, 0.0, 0.25), (0.2, 0.0, -0.5))
    maniskill_names: ClassVar = {"cube_half_size": "half_size"}

    half_size: float = 0.02
    goal_radius: float = 0.1
    goal_gap: float = 0.1
    """From the cube's centre to the target's rim, at the start."""
    spawn_range: float = 0.1
    """How far from the origin, in x and in y, the cube may start."""

    def actors(self) -> tuple[Actor, ...]:
        return *table_and_floor(), cube("cube", BLUE, self.half_size), target("goal_region", self.goal_radius)

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        self.reset_robot(world, rng)
        spot = rng.in_box((-self.spawn_range, -self.spawn_range, 0.0), (self.spawn_range, self.spawn_range, 0.0))
        world.actor("cube").set_pose(spot + world.constant(0.0, 0.0, self.half_size))
        world.actor("goal_region").set_pose(
            spot + world.constant(-self.goal_gap - self.goal_radius, 0.0, 1e-3), FACING_UP
        )

    def evaluate(self, world: World) -> Terms:
        return {"success": _distance_to_goal(world) < self.goal_radius}

    def observe(self, world: World, info: Terms) -> Terms:
        return {"tcp_pose": world.robot.tcp.pose, "goal_pos": world.actor("goal_region").p}

    def observe_state(self, world: World, info: Terms) -> Terms:
        return {"obj_pose": world.actor("cube").pose}

    def reward_terms(self, world: World, action: Tensor | None, info: Terms) -> Terms:
        gap = distance(world.actor("cube").p + world.constant(self.half_size + 0.01, 0.0, 0.0), world.robot.tcp.p)
        terms = {"reach": nearness(gap), "pull": nearness(_distance_to_goal(world)) * (gap < 0.01)}
        return replace_on_success(terms, info["success"], self.max_reward)

    def expert(self, world: World, progress: Progress) -> list[Stage]:
        start = progress.held("start", world.actor("cube").p)
        return [*moves.push(world.robot, start, start - world.constant(self.goal_gap + 0.05, 0.0, 0.0), self.half_size)]


def _distance_to_goal(world: World) -> Tensor:
    return distance(world.actor("cube").p[:, :2], world.actor("goal_region").p[:, :2])
