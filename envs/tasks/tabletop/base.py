"""ManiSkill's table scene: a table whose top is z = 0, a floor, and a robot at the table's edge."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.robots import ROBOTS
from manibench.envs.robots.panda import REST
from manibench.envs.robots.robot import Robot
from manibench.envs.scene.camera import Camera, look_at
from manibench.envs.scene.description import TABLE, Actor, Box, Ground, Mesh, Pose, Ring, Sphere, Vec3
from manibench.envs.tasks.scripting import moves
from manibench.envs.tasks.task import Task, Terms
from manibench.envs.utils import poses
from manibench.envs.utils.assets import maniskill_asset
from manibench.envs.utils.errors import UsageError, check_choice, check_float
from manibench.envs.world.robot import RobotView
from manibench.envs.world.world import World

TABLE_HEIGHT = 0.9196429
FACING_UP = Pose.from_rpy(pitch=math.pi / 2).q
"""The rotation that lays a target flat on the table."""

RED, GREEN, BLUE = (1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (12 / 255, 42 / 255, 160 / 255)
TARGET_RED = (194 / 255, 19 / 255, 22 / 255)

_PLACEMENT_TRIES = 20


def base_camera(eye: Vec3 = (0.3, 0.0, 0.6), target: Vec3 = (-0.1, 0.0, 0.1), close_up: bool = False) -> tuple[Camera]:
    """A task's `sensors`, with ManiSkill's usual name, size and field of view."""
    return (Camera("base_camera", look_at(eye, target), 128, 128, fov=math.pi / 2, close_up=close_up),)


def render_camera(
    eye: Vec3 = (0.6, 0.7, 0.6), target: Vec3 = (0.0, 0.0, 0.35), mount: str | None = None
) -> tuple[Camera]:
    """A task's `render_cameras`."""
    return (Camera("render_camera", look_at(eye, target), 512, 512, fov=1.0, mount=mount),)


@dataclass(frozen=True, kw_only=True)
class TabletopTask(Task):
    """A task with a Panda at ManiSkill's table, and its usual cameras. Most tasks of your own start from this."""

    version = 4
    sensors = base_camera()
    render_cameras = render_camera()
    supported_robots: ClassVar[tuple[str | tuple[str, ...], ...]] = ("panda", "panda_wristcam")

    robot_uids: str | Sequence[str] = "panda"
    robot_init_qpos_noise: float = 0.02
    """Standard deviation of the arm's joints around their rest pose at a reset, in radians."""

    def __post_init__(self) -> None:
        if not self.supports(self.robot_uids):
            check_choice("robot_uids", self.robot_uids, map(str, self.supported_robots))
            raise UsageError(f"robot_uids must be one of {self.supported_robots}, got {self.robot_uids!r}.")
        check_float("robot_init_qpos_noise", self.robot_init_qpos_noise, 0.0)

    @classmethod
    def supports(cls, robot_uids: object) -> bool:
        return (tuple(robot_uids) if isinstance(robot_uids, list) else robot_uids) in cls.supported_robots

    def robots(self) -> tuple[Robot, ...]:
        return (self.robot(),)

    def robot(self) -> Robot:
        """Override this to move the robot, to change its rest pose, or to bring your own."""
        return ROBOTS[str(self.robot_uids)]().placed(Pose((-0.615, 0.0, 0.0)))

    def observe(self, world: World, info: Terms) -> Terms:
        return {"tcp_pose": world.robot.tcp.pose} if world.robot.description.tcp_link else {}

    def reset_robot(self, world: World, rng: EpisodeRandom) -> None:
        """Turning joints near their rest pose, sliding ones at it. As in ManiSkill, two robots get the same noise."""
        noise = rng.normal(max(len(robot.joints) for robot in world.robots), self.robot_init_qpos_noise)
        for robot in world.robots:
            rest = world.constant(*(joint.rest for joint in robot.joints))
            turns = world.constant(*(joint.kind == "revolute" for joint in robot.joints))
            robot.set_qpos(robot.with_ties(rest + noise[:, : len(rest)] * turns))


@dataclass(frozen=True, kw_only=True)
class TwoArmTask(TabletopTask):
    """Two Pandas that face each other along y, 1.5 m apart. The left one, at negative y, is the first."""

    supported_robots = (("panda_wristcam", "panda_wristcam"), ("panda", "panda"))
    nconmax, njmax = 128, 368

    robot_uids: str | Sequence[str] = ("panda_wristcam", "panda_wristcam")

    def robots(self) -> tuple[Robot, ...]:
        arm = ROBOTS[self.robot_uids[0]]().resting_at(REST)
        return tuple(arm.placed(Pose.from_rpy((0.0, 0.75 * side, 0.0), yaw=-side * math.pi / 2)) for side in (-1, 1))

    def observe(self, world: World, info: Terms) -> Terms:
        return {"left_arm_tcp": world.robots[0].tcp.pose, "right_arm_tcp": world.robots[1].tcp.pose}


def leaning(arm: RobotView, point: Tensor) -> Tensor:
    """For the experts of a `TwoArmTask`: the tool at a point, leaning towards the other arm.

    Leaning lengthens the reach, and keeps the two hands apart.
    """
    return moves.tilted(moves.pointing_down(point, poses.yaw_of(arm.root.q)), 0.45)


def table_and_floor(color: Vec3 | None = None) -> tuple[Actor, Actor]:
    """The table is wooden, or plain in `color`."""
    block = Box((1.209, 0.6045, TABLE_HEIGHT / 2), pose=Pose((0.0, 0.0, TABLE_HEIGHT / 2)), visible=False)
    model = maniskill_asset("utils/scene_builder/table/assets/table.glb")
    turned, paint = Pose.from_rpy(yaw=math.pi / 2), color or (1.0, 1.0, 1.0)
    wood = Mesh(
        model, (1.75, 1.75, 1.75), painted=color is not None, color=paint, pose=turned, collides=False, relief=True
    )
    table = Actor(TABLE, (block, wood), "fixed", Pose.from_rpy((-0.12, 0.0, -TABLE_HEIGHT), yaw=math.pi / 2))
    return table, floor(-TABLE_HEIGHT)


def floor(height: float = 0.0) -> Actor:
    """ManiSkill's tiled ground."""
    grid = maniskill_asset("utils/building/assets/grid_texture.png")
    tiles = Ground(grid, half_size=50.0, tile=4.0, pose=Pose((0.0, 0.0, height)))
    return Actor("ground", (tiles,), "fixed", in_state_dict=False)


def target(name: str, radius: float) -> Actor:
    """A marker of five red and white rings, which nothing collides with."""
    rings = (
        Ring(radius * (i + 1) / 5, radius * i / 5, color=(1.0, 1.0, 1.0) if i % 2 else TARGET_RED) for i in range(5)
    )
    return Actor(name, tuple(rings), "kinematic")


def goal_site(radius: float) -> Actor:
    """A green ball that marks a goal in videos. Sensors do not see it."""
    return Actor("goal_site", (Sphere(radius, color=GREEN, collides=False),), "kinematic", hidden=True)


def cube(name: str, color: Vec3, half_size: float = 0.02) -> Actor:
    return Actor(name, (Box((half_size, half_size, half_size), color=color),), pose=Pose((0.0, 0.0, half_size)))


def peg(half_length: float, half_width: float, tail: Vec3, head: Vec3, resizable: bool = False) -> Actor:
    """A bar along x whose halves have these colours. Its shapes are the whole, the tail and the head."""
    half = (half_length / 2, half_width, half_width)
    halves = (
        Box(half, pose=Pose((s * half[0], 0.0, 0.0)), color=c, collides=False) for s, c in ((-1, tail), (1, head))
    )
    return Actor("peg", (Box((half_length, half_width, half_width), visible=False), *halves), resizable=resizable)


def scatter(rng: EpisodeRandom, count: int, low: Vec3, high: Vec3, apart: float) -> list[Tensor]:
    """Points [num_envs, 3] between two corners, each drawn again until it is over `apart` from the earlier ones."""
    points = [rng.in_box(low, high)]
    for _ in range(count - 1):
        shares = rng.uniform(3 * _PLACEMENT_TRIES).unflatten(1, (-1, 3)).unbind(2)
        tries = torch.stack([a + (b - a) * share for share, a, b in zip(shares, low, high, strict=True)], dim=2)
        clear = (torch.stack(points)[:, :, None] - tries).norm(dim=3).amin(dim=0) > apart
        points.append(tries.take_along_dim(clear.byte().argmax(dim=1)[:, None, None], dim=1)[:, 0])
    return points
