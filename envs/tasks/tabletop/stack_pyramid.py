"""StackPyramid-v1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.scene.description import Actor
from manibench.envs.tasks.registry import register_task
from manibench.envs.tasks.scripting import moves, reflexes
from manibench.envs.tasks.scripting.script import Move, Progress, Stage
from manibench.envs.tasks.tabletop.base import GREEN, RED, TabletopTask, base_camera, cube, scatter, table_and_floor
from manibench.envs.tasks.task import Terms
from manibench.envs.utils import poses
from manibench.envs.world.world import World

_CUBES = {"cubeA": RED, "cubeB": GREEN, "cubeC": (0.0, 0.0, 1.0)}


@register_task("StackPyramid-v1")
@dataclass(frozen=True, kw_only=True)
class StackPyramid(TabletopTask):
    """Put a red and a green 4 cm cube side by side, and a blue one on top of both.

    Reset: all three lie within 10 cm of x = 0 and 20 cm of y = 0, at any yaw and clear of each other.

    Success: every two cubes are within 6.2 cm of each other in x and y, the blue one is over 2 cm above or below the
    others, and the red and the blue are at rest and not grasped.

    Reward: sparse only.
    """

    instruction = "Put the red cube next to the green cube, and stack the blue cube on top of both."
    max_episode_steps = 250
    sensors = base_camera((0.3, 0.0, 0.4), (-0.05, 0.0, 0.1))
    graspable = ("cubeA", "cubeC")
    nconmax, njmax = 128, 368
    maniskill_names: ClassVar = {"cube_half_size": "half_size"}

    robot_uids: str | Sequence[str] = "panda_wristcam"
    half_size: float = 0.02
    spawn_corners: tuple[tuple[float, float], tuple[float, float]] = (-0.1, -0.2), (0.1, 0.2)
    """Of the area that the cubes start in."""

    def actors(self) -> tuple[Actor, ...]:
        return *table_and_floor(), *(cube(name, color, self.half_size) for name, color in _CUBES.items())

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        self.reset_robot(world, rng)
        low, high = ((x, y, self.half_size) for x, y in self.spawn_corners)
        spots = scatter(rng, 3, low, high, apart=math.sqrt(2) * 2 * self.half_size)
        for name, spot in zip(_CUBES, spots, strict=True):
            world.actor(name).set_pose(spot, rng.yaw())

    def evaluate(self, world: World) -> Terms:
        red, green, blue = map(world.actor, _CUBES)
        offsets = torch.stack([red.p - green.p, green.p - blue.p, red.p - blue.p])
        close = (offsets[:, :, :2].norm(dim=2) <= math.sqrt(2) * 2 * self.half_size + 0.005).all(dim=0)
        on_top = (offsets[1:, :, 2].abs() > self.half_size).all(dim=0)
        red_left, blue_left = (each.is_static(angular=0.5) & ~world.robot.is_grasping(each) for each in (red, blue))
        return {"success": close & on_top & red_left & blue_left}

    def observe_state(self, world: World, info: Terms) -> Terms:
        cubes, tcp = {name: world.actor(name) for name in _CUBES}, world.robot.tcp.p
        pairs = (("cubeA", "cubeB"), ("cubeB", "cubeC"), ("cubeA", "cubeC"))
        return (
            {f"{name}_pose": each.pose for name, each in cubes.items()}
            | {f"tcp_to_{name}_pos": each.p - tcp for name, each in cubes.items()}
            | {f"{first}_to_{second}_pos": cubes[second].p - cubes[first].p for first, second in pairs}
        )

    def expert(self, world: World, progress: Progress) -> list[Stage]:
        """The red cube goes in front of the green one or behind it, away from the blue, which then goes on top."""
        robot, (red, green, blue) = world.robot, map(world.actor, _CUBES)
        heading = poses.rotate(poses.from_yaw(poses.yaw_of(robot.tool.q)), world.constant(1.0, 0.0, 0.0))
        from_blue = green.p - blue.p
        preferred = torch.where(from_blue.norm(dim=1, keepdim=True) < 0.12, from_blue, red.p - green.p)
        side = torch.where((preferred * heading).sum(dim=1, keepdim=True) > 0, heading, -heading)
        beside = moves.carrying(robot, red, green.p + 0.052 * side)
        take_red = reflexes.take(robot, reflexes.clear_grasp(robot, red, green, blue), height=0.06)
        first = reflexes.either(robot.is_grasping(red), reflexes.put(robot, beside, 0.055, within=0.008), take_red)

        on_top = moves.carrying(robot, blue, moves.raised((red.p + green.p) / 2, 2 * self.half_size))
        take_blue = reflexes.take(robot, reflexes.clear_grasp(robot, blue, red, green), height=0.06)
        second = reflexes.either(robot.is_grasping(blue), reflexes.put(robot, on_top, 0.02, within=0.006), take_blue)
        second = reflexes.either(reflexes.gap(robot, on_top) < 0.01, Move(robot.tool.pose), second)
        has_base = ((red.p - green.p).norm(dim=1) < 0.06) & (red.p[:, 2] < 0.028)
        return [reflexes.either(has_base, second, first)]
