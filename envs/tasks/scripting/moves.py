"""Pieces of scripts. Poses are [num_envs, 7], in the world frame."""

import math

import torch
from torch import Tensor

from manibench.envs.tasks.scripting.script import CLOSED, OPEN, Move
from manibench.envs.utils import poses
from manibench.envs.world.bodies import BodyView
from manibench.envs.world.robot import RobotView

__all__ = ["carrying", "grasp_yaw", "nearest_yaw", "pick", "place", "pointing_down", "push", "raised", "tilted"]


def pointing_down(p: Tensor, yaw: Tensor) -> Tensor:
    """A Panda's tool at `p`, with its x axis along `yaw` [num_envs]. The fingers close across that heading."""
    zero = torch.zeros_like(yaw)
    return poses.join(p, torch.stack([zero, (yaw / 2).cos(), (yaw / 2).sin(), zero], dim=1))


def tilted(pose: Tensor, angle: float) -> Tensor:
    """Turned about the line between the fingers, so that the tool points towards its x axis."""
    turn = torch.zeros_like(pose[:, 3:])
    turn[:, 0], turn[:, 2] = math.cos(angle / 2), math.sin(angle / 2)
    return poses.join(pose[:, :3], poses.multiply(pose[:, 3:], turn))


def raised(pose: Tensor, height: float | Tensor) -> Tensor:
    """Also for points [num_envs, 3]."""
    higher = pose.clone()
    higher[:, 2] += height
    return higher


def nearest_yaw(yaw: Tensor, near: Tensor, period: float = math.pi / 2) -> Tensor:
    """Of the angles `yaw` plus whole periods, the nearest to `near`."""
    return yaw - period * ((yaw - near) / period).round()


def grasp_yaw(robot: RobotView, cube: BodyView, *neighbours: BodyView) -> Tensor:
    """Square to the cube with the least turning, unless a finger would then land on a neighbour."""
    now = poses.yaw_of(robot.tool.q)
    yaw = nearest_yaw(poses.yaw_of(cube.q), now)
    other = nearest_yaw(yaw + math.pi / 2, now, math.pi)

    def room(angle: Tensor) -> Tensor:
        finger = 0.05 * torch.stack([-angle.sin(), angle.cos()], dim=1)
        gaps = [((each.p - cube.p)[:, :2] + side * finger).norm(dim=1) for each in neighbours for side in (1, -1)]
        return torch.stack(gaps).amin(dim=0).clamp(max=0.05)

    return torch.where(room(other) > room(yaw), other, yaw) if neighbours else yaw


def carrying(robot: RobotView, body: BodyView, goal: Tensor) -> Tensor:
    """The tool's pose that puts the body it holds at the pose `goal`, or at a point without turning it."""
    if goal.shape[1] == 3:
        return poses.join(robot.tool.p + goal - body.p, robot.tool.q)
    return poses.compose(goal, poses.compose(poses.invert(body.pose), robot.tool.pose))


def pick(grasp: Tensor, opening: float = OPEN, height: float = 0.06) -> list[Move]:
    """Three stages: over the pose, down to it, and closing."""
    return [
        Move(raised(grasp, height), opening, within=0.012),
        Move(grasp, opening, patience=30),
        Move(grasp, CLOSED, within=math.inf, wait=4),
    ]


def place(robot: RobotView, pose: Tensor, height: float = 0.04, opening: float = OPEN) -> list[Move]:
    """Three stages: over the pose, down to it, and letting go."""
    return [
        Move(raised(pose, height), CLOSED, within=0.008),
        Move(pose, CLOSED, within=0.002, patience=15, speed=0.3),
        Move(robot.tool.pose, opening, wait=4),
    ]


def push(robot: RobotView, start: Tensor, goal: Tensor, radius: float, speed: float = 0.3) -> list[Move]:
    """Three stages that push what lies at the point `start`, and is `radius` wide, to `goal` with closed fingers."""
    way = torch.nn.functional.pad((goal - start)[:, :2], (0, 1))
    along = way / way.norm(dim=1, keepdim=True)
    yaw = nearest_yaw(poses.arctan(way[:, 1], way[:, 0]), poses.yaw_of(robot.tool.q), math.pi)
    behind = start - along * (radius + 0.03)
    return [
        Move(pointing_down(raised(behind, radius + 0.03), yaw), CLOSED, within=0.015),
        Move(pointing_down(behind, yaw), CLOSED, within=0.003, patience=30),
        Move(pointing_down(start + way - along * (radius + 0.01), yaw), CLOSED, speed=speed),
    ]
