"""ManiSkill's table scene: a table whose top is z = 0, a floor, and a robot at the table's edge."""

import math
from dataclasses import dataclass
from typing import ClassVar

from manibench.envs.errors import check_choice, check_float
from manibench.envs.files import maniskill_asset
from manibench.envs.robots import ROBOTS
from manibench.envs.robots.robot import Robot
from manibench.envs.scene import Actor, Box, Ground, Mesh, Pose, Ring
from manibench.envs.seeding import EpisodeRandom
from manibench.envs.tasks.task import Task
from manibench.envs.world import World

TABLE_HEIGHT = 0.9196429
FACING_UP = Pose.from_rpy(pitch=math.pi / 2).q
"""The rotation that lays a target flat on the table."""


@dataclass(frozen=True, kw_only=True)
class TabletopTask(Task):
    supported_robots: ClassVar[tuple[str, ...]] = ("panda",)

    robot_uids: str = "panda"
    robot_init_qpos_noise: float = 0.02
    """Standard deviation of the arm's joints around their rest pose at a reset, in radians."""

    def __post_init__(self) -> None:
        check_choice("robot_uids", self.robot_uids, self.supported_robots)
        check_float("robot_init_qpos_noise", self.robot_init_qpos_noise, 0.0)

    def robot(self) -> Robot:
        return ROBOTS[self.robot_uids]().placed(Pose((-0.615, 0.0, 0.0)))

    def reset_robot(self, world: World, rng: EpisodeRandom) -> None:
        """The arm near its rest pose, the gripper fully open."""
        joints = world.robot.joints
        noise = rng.normal(len(joints), self.robot_init_qpos_noise)
        is_arm = world.constant(*(joint.kind == "revolute" for joint in joints))
        world.robot.set_qpos(world.constant(*(joint.rest for joint in joints)) + noise * is_arm)


def table_and_floor() -> tuple[Actor, Actor]:
    block = Box((1.209, 0.6045, TABLE_HEIGHT / 2), pose=Pose((0.0, 0.0, TABLE_HEIGHT / 2)), visible=False)
    model = maniskill_asset("utils/scene_builder/table/assets/table.glb")
    wood = Mesh(model, (1.75, 1.75, 1.75), pose=Pose.from_rpy(yaw=math.pi / 2), collides=False)
    grid = maniskill_asset("utils/building/assets/grid_texture.png")
    floor = Ground(grid, half_size=50.0, tile=4.0, pose=Pose((0.0, 0.0, -TABLE_HEIGHT)))
    return (
        Actor("table-workspace", (block, wood), "fixed", Pose.from_rpy((-0.12, 0.0, -TABLE_HEIGHT), yaw=math.pi / 2)),
        Actor("ground", (floor,), "fixed", in_state_dict=False),
    )


def target(name: str, radius: float) -> Actor:
    """A marker of five red and white rings, which nothing collides with."""
    red, white = (194 / 255, 19 / 255, 22 / 255), (1.0, 1.0, 1.0)
    rings = (Ring(radius * (i + 1) / 5, radius * i / 5, color=white if i % 2 else red) for i in range(5))
    return Actor(name, tuple(rings), "kinematic")
