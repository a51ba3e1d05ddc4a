"""TwoRobotStackCube-v1."""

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
    GREEN,
    TwoArmTask,
    cube,
    leaning,
    render_camera,
    table_and_floor,
    target,
)
from manibench.envs.tasks.tabletop.stack_cube import is_stacked
from manibench.envs.tasks.task import Terms
from manibench.envs.world.world import World


@register_task("TwoRobotStackCube-v1")
@dataclass(frozen=True, kw_only=True)
class TwoRobotStackCube(TwoArmTask):
    """The right arm brings a green 4 cm cube to a target, and the left arm puts a blue one on top.

    Reset: the blue cube is within 5 cm of (0, -0.15) in x and y, and the green one within 5 cm of (0, 0.15), at any
    yaw. The target is at y = -0.1 m, within 5 cm of x = 0.

    Success: the green cube is within 6 cm of the target's centre, the blue one is on it, and neither is grasped.

    Reward, at most 10, in stages: up to 0.5 for reaching the cubes; from 2.5 to 3 with the blue one grasped, for
    bringing the green one to the target; from 4 to 7 once it is there, for stacking and for the right arm's
    withdrawal; from 8 to 9 for letting go. Success gives 10.
    """

    instruction = "Put the green cube on the target, stack the blue cube on it and let go."
    max_episode_steps = 100
    max_reward = 10.0
    render_cameras = render_camera((0.6, 0.2, 0.4), (-0.1, 0.0, 0.1))
    graspable = ("cubeA", "cubeB")
    maniskill_names: ClassVar = {"cube_half_size": "half_size"}

    half_size: float = 0.02
    goal_radius: float = 0.06

    def actors(self) -> tuple[Actor, ...]:
        cubes = cube("cubeA", BLUE, self.half_size), cube("cubeB", GREEN, self.half_size)
        return *table_and_floor(), *cubes, target("goal_region", self.goal_radius)

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        self.reset_robot(world, rng)
        world.actor("cubeA").set_pose(
            rng.in_box((-0.05, -0.2, self.half_size), (0.05, -0.1, self.half_size)), rng.yaw()
        )
        world.actor("cubeB").set_pose(rng.in_box((-0.05, 0.1, self.half_size), (0.05, 0.2, self.half_size)), rng.yaw())
        world.actor("goal_region").set_pose(rng.in_box((-0.05, -0.1, 1e-3), (0.05, -0.1, 1e-3)), FACING_UP)

    def evaluate(self, world: World) -> Terms:
        (left, right), top, bottom = world.robots, world.actor("cubeA"), world.actor("cubeB")
        top_held, bottom_held = left.is_grasping(top), right.is_grasping(bottom)
        stacked, placed = is_stacked(top, bottom, self.half_size), _distance_to_goal(world) < self.goal_radius
        return {
            "is_cubeA_grasped": top_held,
            "is_cubeB_grasped": bottom_held,
            "is_cubeA_on_cubeB": stacked,
            "cubeB_placed": placed,
            "success": stacked & placed & ~top_held & ~bottom_held,
        }

    def observe_state(self, world: World, info: Terms) -> Terms:
        (left, right), top, bottom = world.robots, world.actor("cubeA"), world.actor("cubeB")
        return {
            "goal_region_pos": world.actor("goal_region").p,
            "cubeA_pose": top.pose,
            "cubeB_pose": bottom.pose,
            "left_arm_tcp_to_cubeA_pos": top.p - left.tcp.p,
            "right_arm_tcp_to_cubeB_pos": bottom.p - right.tcp.p,
            "cubeA_to_cubeB_pos": bottom.p - top.p,
        }

    def reward_terms(self, world: World, action: Tensor | None, info: Terms) -> Terms:
        (left, right), top, bottom = world.robots, world.actor("cubeA").p, world.actor("cubeB").p
        top_held, placed = info["is_cubeA_grasped"], info["cubeB_placed"]
        behind = bottom + world.constant(0.0, self.half_size + 0.005, 0.0)
        terms = {"reach": (nearness(distance(left.tcp.p, top)) + nearness(distance(right.tcp.p, behind))) / 4}
        terms = replace_where(terms, top_held, bring=2.5 + nearness(_distance_to_goal(world)) / 2)
        stack = 2 * nearness(distance(bottom + world.constant(0.0, 0.0, 2 * self.half_size), top))
        terms = replace_where(terms, top_held & placed, stack=4 + stack + nearness((right.tcp.p[:, 1] - 0.2).abs()))
        released = torch.where(top_held, left.openness, 1.0) + torch.where(
            info["is_cubeB_grasped"], right.openness, 1.0
        )
        terms = replace_where(terms, info["is_cubeA_on_cubeB"] & placed, release=8 + released / 2)
        return replace_on_success(terms, info["success"], self.max_reward)

    def expert(self, world: World, progress: Progress) -> list[Stage]:
        """The left arm holds its cube aside until the right one has delivered the other and drawn back."""
        (left, right), top, bottom = world.robots, world.actor("cubeA"), world.actor("cubeB")
        spot = right.tool.p - bottom.p + world.actor("goal_region").p + world.constant(0.0, 0.02, self.half_size)
        deliver = Move(leaning(right, spot), CLOSED)
        deliver = reflexes.either(right.is_grasping(bottom), deliver, reflexes.take(right, leaning(right, bottom.p)))
        withdraw = reflexes.leave(right, leaning(right, world.constant(0.0, 0.15, 0.12)))
        delivered = _distance_to_goal(world) < self.goal_radius - torch.where(right.is_grasping(bottom), 0.012, 0.002)

        stacked = moves.carrying(left, top, moves.raised(bottom.p, 2 * self.half_size))
        stack = reflexes.put(left, stacked, height=0.018, within=0.008, keep_off=0.075)
        wait = Move(moves.carrying(left, top, world.actor("goal_region").p + world.constant(0.0, -0.05, 0.075)), CLOSED)
        is_clear = delivered & (right.tool.p[:, 1] > bottom.p[:, 1] + 0.03)
        move = reflexes.either(
            left.is_grasping(top), reflexes.either(is_clear, stack, wait), reflexes.take(left, leaning(left, top.p))
        )
        move = reflexes.either(
            is_stacked(top, bottom, self.half_size) & (reflexes.gap(left, stacked) < 0.015), Move(left.tool.pose), move
        )
        return [(move, reflexes.either(delivered, withdraw, deliver))]


def _distance_to_goal(world: World) -> Tensor:
    return distance(world.actor("cubeB").p[:, :2], world.actor("goal_region").p[:, :2])
