"""StackPyramid-v1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.scene.description import Actor
from manibench.envs.tasks.registry import register_task
from manibench.envs.tasks.scripting import moves
from manibench.envs.tasks.scripting.script import CLOSED, Move, Progress, Stage
from manibench.envs.tasks.tabletop.base import GREEN, RED, TabletopTask, base_camera, cube, scatter, table_and_floor
from manibench.envs.tasks.task import Terms
from manibench.envs.utils import poses
from manibench.envs.world.bodies import ActorView
from manibench.envs.world.world import World

SIZE = 0.04
_CUBES = ("cubeA", "cubeB", "cubeC")


@register_task("StackPyramid-v1")
@dataclass(frozen=True, kw_only=True)
class StackPyramid(TabletopTask):
    """Put a red and a green 4 cm cube side by side, and a blue one on top of both.

    Reset: all three lie within 10 cm of x = 0 and 20 cm of y = 0, at any yaw and clear of each other.

    Success: every two cubes are within 6.2 cm of each other in x and y, the blue one is over 2 cm above or below the
    others, and the red and the blue are at rest and not grasped.

    Reward: sparse only.
    """

    max_episode_steps = 250
    sensors = base_camera((0.3, 0.0, 0.4), (-0.05, 0.0, 0.1))
    graspable = ("cubeA", "cubeC")
    nconmax, njmax = 96, 368

    robot_uids: str | Sequence[str] = "panda_wristcam"

    def actors(self) -> tuple[Actor, ...]:
        return *table_and_floor(), *map(cube, _CUBES, (RED, GREEN, (0.0, 0.0, 1.0)))

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        self.reset_robot(world, rng)
        spots = scatter(rng, 3, (-0.1, -0.2, SIZE / 2), (0.1, 0.2, SIZE / 2), apart=math.sqrt(2) * SIZE)
        for name, spot in zip(_CUBES, spots, strict=True):
            world.actor(name).set_pose(spot, rng.yaw())

    def evaluate(self, world: World) -> Terms:
        red, green, blue = map(world.actor, _CUBES)
        offsets = torch.stack([red.p - green.p, green.p - blue.p, red.p - blue.p])
        close = (offsets[:, :, :2].norm(dim=2) <= math.sqrt(2) * SIZE + 0.005).all(dim=0)
        on_top = (offsets[1:, :, 2].abs() > SIZE / 2).all(dim=0)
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
        """The red cube goes to the side of the green one that is farthest from the blue."""
        robot, (red, green, blue) = world.robot, map(world.actor, _CUBES)
        away = green.p - blue.p
        side = progress.held("side", moves.nearest_yaw(poses.yaw_of(green.q), poses.arctan(away[:, 1], away[:, 0])))
        beside = green.p + poses.rotate(poses.from_yaw(side), world.constant(SIZE + 0.004, 0.0, 0.001))
        turn = progress.held("turn", moves.nearest_yaw(side, poses.yaw_of(robot.tool.q), math.pi), since=3)
        next_to = moves.pointing_down(robot.tool.p + beside - red.p, turn)
        on_top = moves.carrying(robot, blue, moves.raised((red.p + green.p) / 2, SIZE + 0.001))

        def fetch(body: ActorView, first_stage: int, *others: ActorView) -> list[Move]:
            yaw = progress.held(f"{body.name} yaw", moves.grasp_yaw(robot, body, *others), first_stage)
            grasp = moves.pointing_down(body.p, yaw)
            lifted = moves.raised(progress.held(body.name, grasp, first_stage + 2), SIZE + 0.02)
            return [*moves.pick(grasp, 0.8), Move(lifted, CLOSED, within=0.015)]

        clear = moves.raised(progress.held("released", robot.tool.pose, since=7), 0.06)
        return [
            *fetch(red, 0, green, blue),
            *moves.place(robot, next_to, SIZE + 0.015, 0.8),
            Move(clear, 0.8, within=0.015),
            *fetch(blue, 8, red, green),
            *moves.place(robot, on_top, 0.015),
        ]
