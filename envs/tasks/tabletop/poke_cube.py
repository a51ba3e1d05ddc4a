"""PokeCube-v1."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.scene.description import Actor
from manibench.envs.tasks.registry import register_task
from manibench.envs.tasks.rewards import distance, nearness, replace_on_success, replace_where
from manibench.envs.tasks.scripting import moves, reflexes
from manibench.envs.tasks.scripting.script import CLOSED, Move, Progress, Stage
from manibench.envs.tasks.tabletop.base import (
    BLUE,
    FACING_UP,
    RED,
    TabletopTask,
    cube,
    peg,
    render_camera,
    table_and_floor,
    target,
)
from manibench.envs.tasks.task import Terms
from manibench.envs.utils import poses
from manibench.envs.world.world import World


@register_task("PokeCube-v1")
@dataclass(frozen=True, kw_only=True)
class PokeCube(TabletopTask):
    """Use a 24 cm peg to push a 4 cm cube onto a target.

    Reset: the peg lies along x, within 10 cm of the origin. The cube is 10 cm beyond its head, within 10 cm of y = 0,
    and turned by up to 30 degrees. The target's centre is 10 cm beyond the cube.

    Success: the cube is within 5 cm of the target's centre, and no joint of the arm is faster than 0.2 rad/s.

    Reward, at most 10, in stages: up to 2 for reaching the peg; from 4 to 6 for bringing the grasped peg square up to
    the cube; from 7 to 8 for pushing it to the target. There, up to 1 more for keeping still. Success gives 10.

    As in ManiSkill, the observation's `goal_pos` is the peg's position, and the peg's head is taken to be along the
    world's x axis.
    """

    instruction = "Pick up the peg and use it to push the red cube onto the target."
    max_episode_steps = 50
    max_reward = 10.0
    render_cameras = render_camera(target=(0.2, 0.2, 0.35))
    graspable = ("peg",)
    expert_steps = 70
    maniskill_names: ClassVar = {"cube_half_size": "half_size"}

    half_size: float = 0.02
    peg_half_length: float = 0.12
    peg_half_width: float = 0.025
    goal_radius: float = 0.05
    spawn_range: float = 0.1
    """How far from the origin, in x and in y, the peg may start."""

    def actors(self) -> tuple[Actor, ...]:
        stick = peg(self.peg_half_length, self.peg_half_width, BLUE, BLUE)
        return *table_and_floor(), cube("cube", RED, self.half_size), stick, target("goal_region", self.goal_radius)

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        self.reset_robot(world, rng)
        x, peg_y, cube_y = rng.uniform(3, -self.spawn_range, self.spawn_range).unbind(1)
        zero, reach = torch.zeros_like(x), self.peg_half_length + 0.1
        world.actor("peg").set_pose(torch.stack([x, peg_y, zero + self.peg_half_width], dim=1))
        spot = torch.stack([x + reach, cube_y, zero], dim=1)
        world.actor("cube").set_pose(
            spot + world.constant(0.0, 0.0, self.half_size), rng.yaw(-math.pi / 6, math.pi / 6)
        )
        world.actor("goal_region").set_pose(spot + world.constant(0.05 + self.goal_radius, 0.0, 1e-3), FACING_UP)

    def evaluate(self, world: World) -> Terms:
        poked, stick = world.actor("cube"), world.actor("peg")
        placed = distance(poked.p[:, :2], world.actor("goal_region").p[:, :2]) < self.goal_radius
        angle = (poses.last_euler_angle(stick.q) - poses.last_euler_angle(poked.q)).abs()
        gap = distance(self._head(world)[:, :2], poked.p[:, :2])
        return {
            "success": placed & world.robot.is_static(),
            "is_cube_placed": placed,
            "is_peg_cube_fit": (angle < 0.05) & (gap <= self.half_size + 0.005),
            "is_peg_grasped": world.robot.is_grasping(stick),
            "angle_diff": angle,
            "head_to_cube_dist": gap,
        }

    def observe_state(self, world: World, info: Terms) -> Terms:
        poked, stick = world.actor("cube"), world.actor("peg")
        return {
            "cube_pose": poked.pose,
            "peg_pose": stick.pose,
            "goal_pos": stick.p,
            "tcp_to_peg_pos": stick.p - world.robot.tcp.p,
            "peg_to_cube_pos": poked.p - stick.p,
            "cube_to_goal_pos": world.actor("goal_region").p - poked.p,
            "peghead_to_cube_pos": self._head(world) - poked.p,
        }

    def reward_terms(self, world: World, action: Tensor | None, info: Terms) -> Terms:
        gap = distance(world.robot.tcp.p, world.actor("peg").p)
        holding = info["is_peg_grasped"] & (gap < 0.01)
        aim = 4 + nearness(info["head_to_cube_dist"]) + nearness(info["angle_diff"])
        poke = 7 + nearness(distance(world.actor("goal_region").p, world.actor("cube").p))
        terms = replace_where({"reach": 2 * nearness(gap)}, holding, aim=aim)
        terms = replace_where(terms, holding & info["is_peg_cube_fit"], poke=poke)
        terms["static"] = nearness(world.robot.arm_qvel.norm(dim=1)) * info["is_cube_placed"]
        return replace_on_success(terms, info["success"], self.max_reward)

    def expert(self, world: World, progress: Progress) -> list[Stage]:
        robot, stick, goal = world.robot, world.actor("peg"), world.actor("goal_region").p
        grasp = moves.pointing_down(stick.p - world.constant(0.03, 0.0, 0.0), poses.yaw_of(stick.q))
        # The peg's head stays short of the cube until it is in line with it.
        off_line = (stick.p - goal)[:, 1].abs()
        head_short_by = 0.055 + (8 * (off_line - 0.012)).clamp(0, 0.09)
        centre = goal + world.constant(-self.peg_half_length, 0.0, self.peg_half_width + 0.002)
        centre = centre - head_short_by[:, None] * world.constant(1.0, 0.0, 0.0)
        poke = Move(moves.carrying(robot, stick, poses.join(centre, world.constant(1.0, 0.0, 0.0, 0.0))), CLOSED)
        return [reflexes.either(robot.is_grasping(stick), poke, reflexes.take(robot, grasp))]

    def _head(self, world: World) -> Tensor:
        return world.actor("peg").p + world.constant(self.peg_half_length, 0.0, 0.0)
