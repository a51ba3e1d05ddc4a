"""StackCube-v1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.scene.description import Actor
from manibench.envs.tasks.registry import register_task
from manibench.envs.tasks.rewards import distance, nearness, replace_on_success, replace_where
from manibench.envs.tasks.scripting import moves, reflexes
from manibench.envs.tasks.scripting.script import Move, Progress, Stage
from manibench.envs.tasks.tabletop.base import GREEN, RED, TabletopTask, cube, scatter, table_and_floor
from manibench.envs.tasks.task import Terms
from manibench.envs.world.bodies import ActorView
from manibench.envs.world.world import World


@register_task("StackCube-v1")
@dataclass(frozen=True, kw_only=True)
class StackCube(TabletopTask):
    """Put a red 4 cm cube on a green one, and let go.

    Reset: both lie in a 20 x 40 cm area whose centre is within 10 cm of the origin, at any yaw and clear of each other.

    Success: the red cube is on the green one, at rest and not grasped.

    Reward, at most 8, in stages: up to 2 for reaching the red cube; from 4 to 5 for carrying it to its place; from 6
    to 7 once it is there, for opening the gripper and for the cube's stillness. Success gives 8.
    """

    instruction = "Stack the red cube on the green cube and let go."
    max_episode_steps = 50
    max_reward = 8.0
    graspable = ("cubeA",)
    expert_steps = 70
    maniskill_names: ClassVar = {"cube_half_size": "half_size"}

    robot_uids: str | Sequence[str] = "panda_wristcam"
    half_size: float = 0.02
    spawn_corners: tuple[tuple[float, float], tuple[float, float]] = (-0.1, -0.2), (0.1, 0.2)
    """Of the area that the cubes start in, from its centre."""

    def actors(self) -> tuple[Actor, ...]:
        return *table_and_floor(), cube("cubeA", RED, self.half_size), cube("cubeB", GREEN, self.half_size)

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        self.reset_robot(world, rng)
        centre = rng.in_box((-0.1, -0.1, self.half_size), (0.1, 0.1, self.half_size))
        low, high = ((x, y, 0.0) for x, y in self.spawn_corners)
        spots = scatter(rng, 2, low, high, apart=math.sqrt(2) * 2 * self.half_size + 0.002)
        for name, spot in zip(("cubeA", "cubeB"), spots, strict=True):
            world.actor(name).set_pose(centre + spot, rng.yaw())

    def evaluate(self, world: World) -> Terms:
        top = world.actor("cubeA")
        grasped, stacked = world.robot.is_grasping(top), is_stacked(top, world.actor("cubeB"), self.half_size)
        static = top.is_static(angular=0.5)
        return {
            "is_cubeA_grasped": grasped,
            "is_cubeA_on_cubeB": stacked,
            "is_cubeA_static": static,
            "success": stacked & static & ~grasped,
        }

    def observe_state(self, world: World, info: Terms) -> Terms:
        top, bottom, tcp = world.actor("cubeA"), world.actor("cubeB"), world.robot.tcp.p
        return {
            "cubeA_pose": top.pose,
            "cubeB_pose": bottom.pose,
            "tcp_to_cubeA_pos": top.p - tcp,
            "tcp_to_cubeB_pos": bottom.p - tcp,
            "cubeA_to_cubeB_pos": bottom.p - top.p,
        }

    def reward_terms(self, world: World, action: Tensor | None, info: Terms) -> Terms:
        top, grasped = world.actor("cubeA"), info["is_cubeA_grasped"]
        goal = world.actor("cubeB").p + world.constant(0.0, 0.0, 2 * self.half_size)
        terms = {"reach": 2 * nearness(distance(world.robot.tcp.p, top.p))}
        terms = replace_where(terms, grasped, carry=4 + nearness(distance(goal, top.p)))
        released = torch.where(grasped, world.robot.openness, 1.0)
        terms = replace_where(terms, info["is_cubeA_on_cubeB"], release=6 + (released + stillness(top)) / 2)
        return replace_on_success(terms, info["success"], self.max_reward)

    def expert(self, world: World, progress: Progress) -> list[Stage]:
        robot, top, bottom = world.robot, world.actor("cubeA"), world.actor("cubeB")
        grasp = reflexes.clear_grasp(robot, top, bottom)
        stacked = moves.carrying(robot, top, moves.raised(bottom.p, 2 * self.half_size))
        stack = reflexes.put(robot, stacked, height=0.018, within=0.008, keep_off=0.075)
        move = reflexes.either(robot.is_grasping(top), stack, reflexes.take(robot, grasp))
        is_done = is_stacked(top, bottom, self.half_size) & (reflexes.gap(robot, stacked) < 0.015)
        return [reflexes.either(is_done, Move(robot.tool.pose), move)]


def is_stacked(top: ActorView, bottom: ActorView, half_size: float) -> Tensor:
    offset, size = top.p - bottom.p, 2 * half_size
    return (offset[:, :2].norm(dim=1) <= size / math.sqrt(2) + 0.005) & ((offset[:, 2] - size).abs() <= 0.005)


def stillness(actor: ActorView) -> Tensor:
    return nearness(10 * actor.linear_velocity.norm(dim=1) + actor.angular_velocity.norm(dim=1), 1.0)
