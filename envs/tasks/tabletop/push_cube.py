"""PushCube-v1."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.scene.description import Actor
from manibench.envs.tasks.registry import register_task
from manibench.envs.tasks.rewards import distance, nearness, replace_on_success
from manibench.envs.tasks.scripting import moves
from manibench.envs.tasks.scripting.script import Progress, Stage
from manibench.envs.tasks.tabletop.base import BLUE, FACING_UP, TabletopTask, cube, table_and_floor, target
from manibench.envs.tasks.task import Terms
from manibench.envs.world.world import World


@register_task("PushCube-v1")
@dataclass(frozen=True, kw_only=True)
class PushCube(TabletopTask):
    """Push a 4 cm cube onto a target.

    Reset: the cube lies anywhere within 10 cm of the origin in x and y. The target's centre is 20 cm further along x.

    Success: the cube's centre is within 10 cm of the target's, and the cube is not lifted by 5 mm or more.

    Reward, at most 4: up to 1 for bringing the gripper behind the cube. Once it is within 1 cm of that point, up to 1
    for the cube's nearness to the target, and as much again for keeping it on the table. Success gives 4.
    """

    instruction = "Push the blue cube onto the target."
    max_episode_steps = 50
    max_reward = 4.0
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
        spot = torch.nn.functional.pad(rng.uniform(2, -self.spawn_range, self.spawn_range), (0, 1))
        world.actor("cube").set_pose(spot + world.constant(0.0, 0.0, self.half_size))
        world.actor("goal_region").set_pose(
            spot + world.constant(self.goal_gap + self.goal_radius, 0.0, 1e-3), FACING_UP
        )

    def evaluate(self, world: World) -> Terms:
        on_table = world.actor("cube").p[:, 2] < self.half_size + 5e-3
        return {"success": (_distance_to_goal(world) < self.goal_radius) & on_table}

    def observe_state(self, world: World, info: Terms) -> Terms:
        return {"goal_pos": world.actor("goal_region").p, "obj_pose": world.actor("cube").pose}

    def reward_terms(self, world: World, action: Tensor | None, info: Terms) -> Terms:
        centre = world.actor("cube").p
        gap = distance(centre - world.constant(self.half_size + 0.005, 0.0, 0.0), world.robot.tcp.p)
        push = nearness(_distance_to_goal(world)) * (gap < 0.01)
        terms = {
            "reach": nearness(gap),
            "push": push,
            "on_table": push * nearness((centre[:, 2] - self.half_size).abs()),
        }
        return replace_on_success(terms, info["success"], self.max_reward)

    def expert(self, world: World, progress: Progress) -> list[Stage]:
        start = progress.held("start", world.actor("cube").p)
        return [*moves.push(world.robot, start, start + world.constant(self.goal_gap + 0.05, 0.0, 0.0), self.half_size)]


def _distance_to_goal(world: World) -> Tensor:
    return distance(world.actor("cube").p[:, :2], world.actor("goal_region").p[:, :2])
