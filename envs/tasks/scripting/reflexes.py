"""Pieces of scripts that have one stage, and choose their move from the present state alone.

Such a script never pauses, and tries again when it drops something. A policy can also learn it, as it keeps nothing in
mind that an observation does not show. Poses are [num_envs, 7], in the world frame.
"""

import math

import torch
from torch import Tensor

from manibench.envs.tasks.scripting import moves
from manibench.envs.tasks.scripting.script import CLOSED, OPEN, Move
from manibench.envs.utils import poses
from manibench.envs.world.bodies import BodyView
from manibench.envs.world.robot import RobotView

__all__ = ["clear_grasp", "either", "funnel", "gap", "leave", "put", "take"]

_METRES_PER_RADIAN = 0.04
_FUNNEL_SLOPE = 3.0


def either(condition: Tensor, move: Move, otherwise: Move) -> Move:
    """For each env, the pose, grip and speed of `move` where `condition` holds, and elsewhere those of `otherwise`."""
    return Move(
        torch.where(condition[:, None], move.pose, otherwise.pose),
        grip=torch.where(condition, move.grip, otherwise.grip).float(),
        speed=torch.where(condition, move.speed, otherwise.speed).float(),
    )


def gap(robot: RobotView, pose: Tensor) -> Tensor:
    """How far the tool is from the pose, in metres. A radian counts as 4 cm."""
    return torch.maximum((pose[:, :3] - robot.tool.p).norm(dim=1), _turn_left(robot, pose))


def funnel(robot: RobotView, pose: Tensor, height: float, margin: float = 0.007, keep_off: float = 1.0) -> Tensor:
    """Where to aim, to come down on `pose`: up to `height` above it, and lower as the tool lines up to within `margin`.

    A tool that is too low rises before it comes nearer than `keep_off`.
    """
    offset = robot.tool.p - pose[:, :3]
    aside = offset[:, :2].norm(dim=1)
    above = (_FUNNEL_SLOPE * (torch.maximum(aside, _turn_left(robot, pose)) - margin)).clamp(0, height)
    too_low = ((above - 0.008 - offset[:, 2]) / 0.01).clamp(0, 1) * (above / 0.01).clamp(max=1)
    share_held_back = too_low * (keep_off / aside.clamp(min=1e-6)).clamp(max=1)
    aim = pose[:, :3] + torch.cat([share_held_back[:, None] * offset[:, :2], above[:, None]], dim=1)
    return poses.join(aim, pose[:, 3:])


def clear_grasp(robot: RobotView, body: BodyView, *neighbours: BodyView) -> Tensor:
    """The tool on a small body, turned only as far as it takes to keep the fingers off its neighbours.

    It does not square up to a cube. That takes time, and a camera or a small network can hardly tell a cube's yaw.
    """
    yaw = poses.yaw_of(robot.tool.q)
    for each in neighbours:
        way = (each.p - body.p)[:, :2]
        turn = moves.nearest_yaw(poses.arctan(way[:, 1], way[:, 0]), yaw, math.pi) - yaw
        harmless = 0.8 + 20 * (way.norm(dim=1) - 0.055).clamp(min=0)
        yaw = yaw + turn - turn.clamp(-harmless, harmless)
    return moves.pointing_down(body.p, yaw)


def take(robot: RobotView, grasp: Tensor, opening: float = OPEN, height: float = 0.05) -> Move:
    """Come down on the pose with the fingers open, and close them there."""
    is_closing = robot.openness < 0.85 * opening
    there = gap(robot, grasp) < torch.where(is_closing, 0.016, 0.011)
    return either(there, Move(grasp, CLOSED), Move(funnel(robot, grasp, height), opening))


def put(robot: RobotView, pose: Tensor, height: float, within: float, keep_off: float = 1.0) -> Move:
    """Carry something over the pose and down to it, and let go `within` that many metres of it."""
    aim = funnel(robot, pose, height, margin=within, keep_off=keep_off)
    return Move(aim, torch.where(gap(robot, pose) < within, OPEN, CLOSED))


def leave(robot: RobotView, pose: Tensor) -> Move:
    """Open the fingers, and only then go to the pose."""
    return either(robot.openness > 0.8, Move(pose), Move(robot.tool.pose))


def _turn_left(robot: RobotView, pose: Tensor) -> Tensor:
    """In metres. It is zero in a control mode that cannot turn the tool."""
    angle = poses.angle_of(poses.multiply(pose[:, 3:], poses.conjugate(robot.tool.q)))
    return _METRES_PER_RADIAN * angle if robot.can_turn else torch.zeros_like(angle)
