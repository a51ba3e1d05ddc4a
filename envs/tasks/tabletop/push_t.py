"""PushT-v1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.robots.robot import Robot
from manibench.envs.scene.description import Actor, Box, Pose, Ring
from manibench.envs.tasks.registry import register_task
from manibench.envs.tasks.rewards import distance, nearness, replace_on_success
from manibench.envs.tasks.scripting import reflexes
from manibench.envs.tasks.scripting.planar_pushing import Outline, push_to
from manibench.envs.tasks.scripting.script import Move, Progress, Stage
from manibench.envs.tasks.tabletop.base import FACING_UP, TARGET_RED, TabletopTask, render_camera, table_and_floor
from manibench.envs.tasks.task import Terms
from manibench.envs.world.world import World

_BLOCKS = (((0.0, -0.0375), (0.1, 0.025)), ((0.0, 0.0625), (0.025, 0.075)))
"""The centre and half sizes of the T's bar, and of its stem."""
_GREY = (128 / 255, 128 / 255, 128 / 255)

# ManiSkill measures the overlap on a grid of 64 x 64 cells that spans 30 cm. The T is these columns and rows of it.
_CELLS, _CELLS_PER_METRE = 64, 64 / 0.3
_T_CELLS = [
    (x, y) for xs, ys in ((range(10, 53), range(18, 29)), (range(26, 37), range(29, 61))) for x in xs for y in ys
]
_COLUMNS, _ROWS = zip(*_T_CELLS, strict=True)
_IN_T = tuple(np.isin(np.arange(_CELLS**2), [x * _CELLS + y for x, y in _T_CELLS]).tolist())

_RIGHT_HALF = (0.1, -0.0625), (0.1, -0.0125), (0.025, -0.0125), (0.025, 0.1375)
_OUTLINE = Outline(
    (*_RIGHT_HALF, *((-x, y) for x, y in reversed(_RIGHT_HALF))), height=0.04, centre_of_mass=(0.0, 0.005), lever=0.08
)


@register_task("PushT-v1")
@dataclass(frozen=True, kw_only=True)
class PushT(TabletopTask):
    """Push a T-shaped block with a rod until it covers a grey T on the table.

    Reset: the block's centre is within 10 cm of the goal's in x, and from 10 cm below to 20 cm above it in y, at any
    yaw. The rod starts over the grey dot.

    Success: the block covers 90 % of the goal, counted on ManiSkill's grid of 4.7 mm cells.

    Reward, at most 3: up to 0.5 for the block's yaw, up to 0.5 for its position, and up to 0.05 for the rod's nearness
    to it. Success gives 3.
    """

    instruction = "Push the red T-shaped block until it covers the grey T."
    max_episode_steps = 100
    max_reward = 3.0
    render_cameras = render_camera((0.3, 0.0, 0.6), (-0.1, 0.0, 0.1))
    supported_robots = ("panda_stick",)
    expert_steps = 150
    maniskill_names: ClassVar = {
        "intersection_thresh": "coverage",
        "tee_spawnbox_xlength": "spawn_corners",
        "tee_spawnbox_ylength": "spawn_corners",
        "tee_spawnbox_xoffset": "spawn_corners",
        "tee_spawnbox_yoffset": "spawn_corners",
        "goal_offset": "goal",
        "goal_z_rot": "goal_yaw",
    }

    robot_uids: str | Sequence[str] = "panda_stick"
    goal: tuple[float, float] = (-0.156, -0.1)
    goal_yaw: float = 5 * math.pi / 3
    spawn_corners: tuple[tuple[float, float], tuple[float, float]] = (-0.1, -0.1), (0.1, 0.2)
    """Of the area that the block starts in, from the goal."""
    coverage: float = 0.9

    def robot(self) -> Robot:
        return super().robot().resting_at((0.662, 0.212, 0.086, -2.685, -0.115, 2.898, 1.673))

    def actors(self) -> tuple[Actor, ...]:
        goal = (Box((*size, 1e-4), pose=Pose((*at, 0.0)), color=_GREY, collides=False) for at, size in _BLOCKS)
        return (
            *table_and_floor(color=(1.0, 1.0, 1.0)),
            _tee(),
            Actor("goal_Tee", tuple(goal), "kinematic", Pose.from_rpy((*self.goal, 1e-3), yaw=self.goal_yaw)),
            Actor("goal_ee", (Ring(0.02, color=_GREY),), "kinematic", Pose((-0.321, 0.284, 1e-3), FACING_UP)),
        )

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        self.reset_robot(world, rng)
        low, high = ((self.goal[0] + x, self.goal[1] + y, 0.021) for x, y in self.spawn_corners)
        spot, q = rng.in_box(low, high), rng.yaw()
        world.actor("Tee").set_pose(spot, torch.where(q[:, 3:] < 0, -q, q))

    def evaluate(self, world: World) -> Terms:
        return {"success": _coverage(world, self.goal, self.goal_yaw) >= self.coverage}

    def observe_state(self, world: World, info: Terms) -> Terms:
        return {"goal_pos": world.actor("goal_Tee").p, "obj_pose": world.actor("Tee").pose}

    def reward_terms(self, world: World, action: Tensor | None, info: Terms) -> Terms:
        block = world.actor("Tee")
        terms = {
            "yaw": (((_yaw(block.q) - self.goal_yaw).cos() + 1) / 2).square() / 2,
            "position": nearness(distance(block.p[:, :2], world.actor("goal_Tee").p[:, :2])).square() / 2,
            "reach": nearness(distance(block.p, world.robot.tcp.p)).sqrt() / 20,
        }
        return replace_on_success(terms, info["success"], self.max_reward)

    def expert(self, world: World, progress: Progress) -> list[Stage]:
        push = push_to(world, world.actor("Tee"), world.actor("goal_Tee").pose, _OUTLINE)
        return [reflexes.either(self.evaluate(world)["success"], Move(world.robot.tool.pose), push)]


def _tee() -> Actor:
    """ManiSkill's has friction 3, which makes 1.65 against the table and the rod.

    Sliding on that much, a body climbs in MuJoCo. So its top and bottom have a third of the friction, and it has
    three times the weight, which takes the same force to push. Its sides keep the full friction.
    """
    shapes = []
    for (x, y), (length, width) in _BLOCKS:
        whole = Box((length, width, 0.02), pose=Pose((x, y, 0.0)), color=TARGET_RED, collides=False)
        solid = replace(whole, visible=False, collides=True)
        sides = replace(solid, half_size=(length, width, 0.018), friction=3.0, density=1000 * 0.02 / 0.018)
        shapes += [
            whole,
            sides,
            replace(solid, half_size=(length - 0.002, width - 0.002, 0.02), friction=0.8, density=0.0),
        ]
    return Actor("Tee", tuple(shapes), gravity_scale=3.0)


def _yaw(q: Tensor) -> Tensor:
    """ManiSkill's estimate, from 0 to 2 pi, which takes the block to be flat."""
    return 2 * torch.where(q[:, 3] < 0, -q[:, 0], q[:, 0]).clamp(-1, 1).acos()


def _coverage(world: World, goal: tuple[float, float], goal_yaw: float) -> Tensor:
    """The share of the goal's cells that a point of the block falls in. ManiSkill's points are half a cell off."""
    block, half = world.actor("Tee"), _CELLS / 2
    x, y = world.constant(*_COLUMNS) - half + 0.5, world.constant(*_ROWS) - half + 1.5
    turn = (_yaw(block.q) - goal_yaw)[:, None]
    offset = _CELLS_PER_METRE * (block.p[:, :2] - world.constant(*goal))
    cos, sin = math.cos(goal_yaw), math.sin(goal_yaw)
    across, up = half + cos * offset[:, :1] + sin * offset[:, 1:], half + cos * offset[:, 1:] - sin * offset[:, :1]
    columns = (turn.cos() * x).sub_(turn.sin() * y).add_(across).clamp_(0, _CELLS - 1).floor_()
    rows = (turn.sin() * x).add_(turn.cos() * y).add_(up).clamp_(0, _CELLS - 1).floor_()
    cells = rows.add_(columns, alpha=_CELLS).nan_to_num_().long()
    hit = torch.zeros(world.num_envs, _CELLS**2, dtype=torch.uint8, device=world.device).scatter_(1, cells, 1)
    return hit.mul_(world.constant(*_IN_T).byte()).sum(dim=1, dtype=torch.int16) / len(_T_CELLS)
