"""PlugCharger-v1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.robots.panda import REST
from manibench.envs.robots.robot import Robot
from manibench.envs.scene.description import Actor, Box, Pose, Vec3
from manibench.envs.tasks.registry import register_task
from manibench.envs.tasks.rewards import distance
from manibench.envs.tasks.scripting import moves, reflexes
from manibench.envs.tasks.scripting.script import CLOSED, Move, Progress, Stage
from manibench.envs.tasks.tabletop.base import TabletopTask, render_camera, table_and_floor
from manibench.envs.tasks.task import Terms
from manibench.envs.utils import poses
from manibench.envs.world.world import World

_WHITE, _GOLD = (1.0, 1.0, 1.0), ((219 / 255) ** 2.2, (181 / 255) ** 2.2, (57 / 255) ** 2.2)


@register_task("PlugCharger-v1")
@dataclass(frozen=True, kw_only=True)
class PlugCharger(TabletopTask):
    """Pick up a charger and plug it into a socket whose slots leave 0.5 mm on each side.

    Reset: the charger lies at x from -10 to -2.6 cm and within 20 cm of y = 0, turned by up to 60 degrees. The socket
    hangs 10 cm up, at x from 1 to 10 cm and within 10 cm of y = 0, facing the robot to within 22.5 degrees.

    Success: the charger is within 5 mm and 0.2 rad of being plugged in.

    Reward: sparse only.
    """

    instruction = "Pick up the charger and plug it into the socket."
    max_episode_steps = 200
    render_cameras = render_camera((0.3, 0.4, 0.1), (0.0, 0.0, 0.0), mount="receptacle")
    supported_robots = ("panda_wristcam",)
    nconmax, njmax = 128, 368
    maniskill_names: ClassVar = {
        "_base_size": "body",
        "_peg_size": "prong",
        "_peg_gap": "prong_offset",
        "_clearance": "clearance",
        "_receptacle_size": "socket",
    }

    robot_uids: str | Sequence[str] = "panda_wristcam"
    body: Vec3 = (0.02, 0.015, 0.012)
    prong: Vec3 = (0.008, 0.00075, 0.0032)
    socket: Vec3 = (0.01, 0.05, 0.05)
    """These three are half sizes."""
    prong_offset: float = 0.007
    clearance: float = 0.0005
    tolerance: float = 0.005
    angle_tolerance: float = 0.2

    def robot(self) -> Robot:
        return super().robot().resting_at(REST)

    def actors(self) -> tuple[Actor, ...]:
        prongs = [
            replace(_block(self.prong, self.prong[0], side * self.prong_offset), metallic=1.0) for side in (1, -1)
        ]
        charger = Actor("charger", (*prongs, _block(self.body, -self.body[0])))
        depth, outer, _ = self.socket
        slot_y, slot_z = self.prong[1] + self.clearance, self.prong[2] + self.clearance
        side_y, side_z = (outer - slot_y - self.prong_offset) / 2, (outer - slot_z) / 2
        gold = Box((depth, slot_y, slot_z), color=_GOLD, metallic=1.0, collides=False)
        socket = (
            *(_block((depth, outer, side_z), -depth, z=side * (outer - side_z)) for side in (1, -1)),
            *(_block((depth, side_y, outer), -depth, side * (outer - side_y)) for side in (1, -1)),
            _block((depth, self.prong_offset - slot_y, slot_z), -depth),
            *(replace(gold, pose=Pose((-depth, side * (self.prong_offset / 2 + slot_y), 0.0))) for side in (-1, 1)),
        )
        return *table_and_floor(), charger, Actor("receptacle", socket, "kinematic", clearance=self.clearance)

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        self.reset_robot(world, rng)
        spot = rng.in_box((-0.1, -0.2, self.body[2]), (-0.01 - 2 * self.prong[0], 0.2, self.body[2]))
        world.actor("charger").set_pose(spot, rng.yaw(-math.pi / 3, math.pi / 3))
        spot = rng.in_box((0.01, -0.1, 0.1), (0.1, 0.1, 0.1))
        world.actor("receptacle").set_pose(spot, rng.yaw(7 * math.pi / 8, 9 * math.pi / 8))

    def evaluate(self, world: World) -> Terms:
        charger, goal = world.actor("charger"), _goal(world)
        gap = distance(goal[:, :3], charger.p)
        angle = poses.angle_of(poses.multiply(poses.conjugate(goal[:, 3:]), charger.q))
        success = (gap <= self.tolerance) & (angle <= self.angle_tolerance)
        return {"obj_to_goal_dist": gap, "obj_to_goal_angle": angle, "success": success}

    def observe_state(self, world: World, info: Terms) -> Terms:
        charger, socket = world.actor("charger").pose, world.actor("receptacle").pose
        return {"charger_pose": charger, "receptacle_pose": socket, "goal_pose": _goal(world)}

    def expert(self, world: World, progress: Progress) -> list[Stage]:
        """The hand leans away from the socket, to keep its camera clear."""
        robot, charger, goal = world.robot, world.actor("charger"), _goal(world)
        spot = poses.to_world(charger.pose, world.constant(-0.025, 0.0, 0.003))
        grasp = moves.tilted(moves.pointing_down(spot, poses.yaw_of(charger.q)), 0.6)

        # The prongs stay short of the socket by more the further they are off its slots. Once in, they go on.
        along = world.constant(1.0, 0.0, 0.0)
        tips = poses.to_local(goal, poses.to_world(charger.pose, 2 * self.prong[0] * along))
        off_slots = tips[:, 1:].abs().amax(dim=1)
        at_the_face = (3 * (0.0012 - off_slots)).clamp(-0.025, 0.002)
        depth = torch.where((tips[:, 0] > 0.001) & (off_slots < 0.003), tips[:, 0] + 0.006, at_the_face)
        spot = poses.to_world(goal, (depth - 2 * self.prong[0]).clamp(max=0)[:, None] * along)
        plug = Move(moves.carrying(robot, charger, poses.join(spot, goal[:, 3:])), CLOSED)
        holding = (robot.openness < 0.5) & (reflexes.gap(robot, grasp) < 0.03)
        return [reflexes.either(holding, plug, reflexes.take(robot, grasp, height=0.03))]


def _block(half_size: Vec3, x: float, y: float = 0.0, z: float = 0.0) -> Box:
    return Box(half_size, pose=Pose((x, y, z)), color=_WHITE)


def _goal(world: World) -> Tensor:
    return poses.compose(world.actor("receptacle").pose, world.constant(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0))
