"""PickCubeSO100-v1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from manibench.envs.robots.robot import Robot
from manibench.envs.scene.description import Pose, Vec3
from manibench.envs.tasks.registry import register_task
from manibench.envs.tasks.scripting import moves
from manibench.envs.tasks.scripting.script import Move, Progress, Stage
from manibench.envs.tasks.tabletop.base import base_camera, render_camera
from manibench.envs.tasks.tabletop.pick_cube import PickCube
from manibench.envs.utils import poses
from manibench.envs.world.world import World

_GRIP_FORCE = 3.0
"""Newtons. In PhysX a hard squeeze drags the arm off course, or spits the cube out."""


@register_task("PickCubeSO100-v1")
@dataclass(frozen=True, kw_only=True)
class PickCubeSO100(PickCube):
    """PickCube for the small SO-100 arm: pick up a 2.5 cm cube and hold it at a goal.

    Reset: the cube lies within 5 cm of (-0.46, 0) in x and y, at any yaw. The goal is over the same square, up to 8 cm
    above the cube.

    Success: the cube is within 1.56 cm of the goal, and no joint of the arm is faster than 0.2 rad/s.

    Reward: as in PickCube.
    """

    sensors = base_camera((-0.27, 0.0, 0.4), (-0.56, 0.0, -0.25))
    render_cameras = render_camera((-0.1, 0.3, 0.4), (-0.46, 0.0, 0.1))
    supported_robots = ("so100",)
    expert_steps = 200

    robot_uids: str | Sequence[str] = "so100"
    half_size: float = 0.0125
    goal_radius: float = 0.015625
    spawn_corners: tuple[Vec3, Vec3] = (-0.51, -0.05, 0.0125), (-0.41, 0.05, 0.0925)

    def robot(self) -> Robot:
        return super().robot().placed(Pose.from_rpy((-0.725, 0.0, 0.0), yaw=math.pi / 2))

    def expert(self, world: World, progress: Progress) -> list[Stage]:
        """The tool is the fixed jaw's tip. It comes down beside the cube, and the other jaw presses the cube on it."""
        robot, held = world.robot, world.actor("cube")
        heading = poses.from_yaw(moves.grasp_yaw(robot, held))
        beside = held.p + poses.rotate(heading, world.constant(self.half_size + 0.004, 0.0, 0.0))
        grasp = poses.join(beside, poses.multiply(heading, world.constant(*Pose.from_rpy(roll=math.pi / 2).q)))
        grasp = progress.held("grasp", grasp, since=1)
        force = world.contact_force(robot.fingers[1], held).norm(dim=1)
        squeeze = torch.where(force > 0.1, 0.002 * (1 - force / _GRIP_FORCE).clamp(min=-2), 0.012)
        now = (robot.openness + 1) / 2  # The jaw's range is as far below zero as above.
        grip = torch.where(now > 0.16, 0.13, now - squeeze)
        at_goal = poses.join(moves.carrying(robot, held, world.actor("goal_site").p)[:, :3], grasp[:, 3:])
        return [
            Move(moves.raised(grasp, 0.035), 0.3, within=0.006),
            Move(grasp, 0.3, within=0.002, patience=30),
            Move(grasp, grip, until=robot.is_grasping(held), patience=40),
            Move(at_goal, grip),
        ]
