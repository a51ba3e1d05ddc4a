"""TwoRobotPickCube-v1."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.scene.description import Actor, Vec3
from manibench.envs.tasks.registry import register_task
from manibench.envs.tasks.rewards import distance, nearness, replace_on_success, replace_where
from manibench.envs.tasks.scripting import moves, reflexes
from manibench.envs.tasks.scripting.script import CLOSED, Move, Progress, Stage
from manibench.envs.tasks.tabletop.base import (
    RED,
    TwoArmTask,
    base_camera,
    cube,
    goal_site,
    leaning,
    render_camera,
    table_and_floor,
)
from manibench.envs.tasks.task import Terms
from manibench.envs.world.world import World


@register_task("TwoRobotPickCube-v1")
@dataclass(frozen=True, kw_only=True)
class TwoRobotPickCube(TwoArmTask):
    """Two arms bring a 4 cm cube to a goal. Only the left one can reach the cube, and only the right one the goal.

    Reset: the cube is within 5 cm of (0, -0.15) in x and y, at any yaw. The goal is within 5 cm of (0, 0.15), up to
    30 cm above the cube.

    Success: the cube is within 2.5 cm of the goal, and no joint of the right arm is faster than 0.2 rad/s.

    Reward, at most 21, in stages: up to 1 while the left arm brings the cube across; from 2 to 7 while the right arm
    reaches it and the left withdraws; from 8 to 11 once the right arm grasps it, and from 12 to 18 within 25 cm of the
    goal; from 19 to 20 at the goal, for keeping still. Success gives 21.
    """

    instruction = "Pass the red cube from the left arm to the right arm, and hold it still at the goal."
    max_episode_steps = 100
    max_reward = 21.0
    sensors = base_camera((1.0, 0.0, 0.75), (0.0, 0.0, 0.25))
    render_cameras = render_camera((1.4, 0.8, 0.75), (0.0, 0.1, 0.1))
    graspable = ("cube",)
    variables: ClassVar = {"left_init_qpos": 9}
    maniskill_names: ClassVar = {"cube_half_size": "half_size", "goal_thresh": "goal_radius"}

    half_size: float = 0.02
    goal_radius: float = 0.025
    goal_corners: tuple[Vec3, Vec3] = (-0.05, 0.1, 0.02), (0.05, 0.2, 0.32)
    """Of the box that the goal is in."""

    def actors(self) -> tuple[Actor, ...]:
        return *table_and_floor(), cube("cube", RED, self.half_size), goal_site(self.goal_radius)

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        self.reset_robot(world, rng)
        world.set_variable("left_init_qpos", world.robots[0].qpos)
        world.actor("cube").set_pose(rng.in_box((-0.05, -0.2, self.half_size), (0.05, -0.1, self.half_size)), rng.yaw())
        world.actor("goal_site").set_pose(rng.in_box(*self.goal_corners))

    def variables_in_maniskill(self, start: Mapping[str, Any], seeds: Sequence[int]) -> Terms:
        return {"left_init_qpos": start["articulations"][f"{self.robot_uids[0]}-agent-0"][:, 13:22]}

    def evaluate(self, world: World) -> Terms:
        placed = distance(world.actor("goal_site").p, world.actor("cube").p) <= self.goal_radius
        static = world.robots[1].is_static()
        return {"success": placed & static, "is_obj_placed": placed, "is_right_arm_static": static}

    def observe_state(self, world: World, info: Terms) -> Terms:
        (left, right), held = world.robots, world.actor("cube")
        return {
            "cube_pose": held.pose,
            "left_arm_tcp_to_cube_pos": held.p - left.tcp.p,
            "right_arm_tcp_to_cube_pos": held.p - right.tcp.p,
            "cube_to_goal_pos": world.actor("goal_site").p - held.p,
        }

    def reward_terms(self, world: World, action: Tensor | None, info: Terms) -> Terms:
        (left, right), held = world.robots, world.actor("cube")
        across = nearness((0.05 - held.p[:, 1]).clamp(min=0))
        terms = {"bring": (nearness(distance(held.p, left.tcp.p)) + across) / 2}

        first, second = (finger.p for finger in right.fingers)
        fingers = nearness((first - second)[:, 2].abs()) + nearness((distance(first, second) - 0.07).abs())
        take = 2 + nearness(distance(held.p, right.tcp.p)) + fingers / 2 + nearness((left.tcp.p[:, 1] + 0.2).abs())
        terms = replace_where(terms, held.p[:, 1] >= 0, take=take)

        gap = distance(world.actor("goal_site").p, right.tcp.p)
        carry = 2 * nearness(gap) + nearness(distance(left.qpos, world.variable("left_init_qpos")), 1.0)
        terms = replace_where(terms, right.is_grasping(held), carry=torch.where(gap < 0.25, 12 + 2 * carry, 8 + carry))

        still = nearness(left.arm_qvel.norm(dim=1)) + nearness(right.arm_qvel.norm(dim=1))
        terms = replace_where(terms, info["is_obj_placed"], static=19 + still / 2)
        return replace_on_success(terms, info["success"], self.max_reward)

    def expert(self, world: World, progress: Progress) -> list[Stage]:
        """The left arm slides the cube to the middle and draws back. The right one waits nearby, and then takes it."""
        (left, right), held = world.robots, world.actor("cube")
        middle = left.tool.p - held.p + world.constant(0.0, 0.015, 0.022)
        bring = reflexes.either(
            left.is_grasping(held), Move(leaning(left, middle), CLOSED), reflexes.take(left, leaning(left, held.p))
        )
        withdraw = reflexes.leave(left, leaning(left, world.constant(0.0, -0.22, 0.13)))
        carry = Move(moves.carrying(right, held, world.actor("goal_site").p), CLOSED)
        carry = reflexes.either(right.is_grasping(held), carry, reflexes.take(right, leaning(right, held.p)))
        wait = Move(leaning(right, world.constant(0.0, 0.09, 0.07)))

        delivered = held.p[:, 1] > torch.where(left.is_grasping(held), -0.015, -0.035)
        is_clear = left.tool.p[:, 1] < held.p[:, 1] - 0.02
        return [(reflexes.either(delivered, withdraw, bring), reflexes.either(delivered & is_clear, carry, wait))]
