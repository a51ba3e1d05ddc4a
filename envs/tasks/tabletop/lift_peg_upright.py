"""LiftPegUpright-v1."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.scene.description import Actor, Pose
from manibench.envs.tasks.registry import register_task
from manibench.envs.tasks.rewards import distance, nearness, replace_on_success
from manibench.envs.tasks.scripting import moves
from manibench.envs.tasks.scripting.script import CLOSED, Move, Progress, Stage
from manibench.envs.tasks.tabletop.base import BLUE, FACING_UP, TabletopTask, peg, table_and_floor
from manibench.envs.tasks.task import Terms
from manibench.envs.utils import poses
from manibench.envs.world.world import World

_LYING = Pose.from_rpy(roll=math.pi / 2).q


@register_task("LiftPegUpright-v1")
@dataclass(frozen=True, kw_only=True)
class LiftPegUpright(TabletopTask):
    """Stand a 24 cm peg on its end.

    Reset: the peg lies along x, within 10 cm of the origin.

    Success: the peg's last "XYZ" Euler angle is within 0.08 rad of a quarter turn, and its centre is within 5 mm of
    half its length above the table.

    Reward, at most 3: up to 1 for being vertical, up to 1 for the centre's height, and up to 0.2 for reaching the peg,
    or 0.2 for grasping it. Success gives 3.
    """

    instruction = "Stand the peg upright on its end."
    max_episode_steps = 50
    max_reward = 3.0
    graspable = ("peg",)
    expert_steps = 160

    peg_half_length: float = 0.12
    peg_half_width: float = 0.025
    spawn_range: float = 0.1
    """How far from the origin, in x and in y, the peg may start."""
    angle_tolerance: float = 0.08
    height_tolerance: float = 0.005

    def actors(self) -> tuple[Actor, ...]:
        return *table_and_floor(), peg(self.peg_half_length, self.peg_half_width, (176 / 255, 14 / 255, 14 / 255), BLUE)

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        self.reset_robot(world, rng)
        far, height = self.spawn_range, self.peg_half_width
        world.actor("peg").set_pose(rng.in_box((-far, -far, height), (far, far, height)), _LYING)

    def evaluate(self, world: World) -> Terms:
        bar = world.actor("peg")
        upright = (poses.last_euler_angle(bar.q).abs() - math.pi / 2).abs() < self.angle_tolerance
        return {"success": upright & ((bar.p[:, 2] - self.peg_half_length).abs() < self.height_tolerance)}

    def observe_state(self, world: World, info: Terms) -> Terms:
        return {"obj_pose": world.actor("peg").pose}

    def reward_terms(self, world: World, action: Tensor | None, info: Terms) -> Terms:
        bar = world.actor("peg")
        reach = torch.where(world.robot.is_grasping(bar), 1.0, nearness(distance(bar.p, world.robot.tcp.p)))
        terms = {
            "vertical": poses.rotate(bar.q, world.constant(1.0, 0.0, 0.0))[:, 2].abs(),
            "height": nearness((bar.p[:, 2] - self.peg_half_length).abs()),
            "reach": reach / 5,
        }
        return replace_on_success(terms, info["success"], self.max_reward)

    def expert(self, world: World, progress: Progress) -> list[Stage]:
        """It takes the near end, leaning forwards, so that it need not lean too far back once the peg stands."""
        robot, bar = world.robot, world.actor("peg")
        start = progress.held("start", bar.p)
        end = start + world.constant(0.02 - self.peg_half_length, 0.0, 0.005)
        grasp = moves.tilted(moves.pointing_down(end, torch.zeros_like(end[:, 0])), 0.55)
        standing = poses.multiply(world.constant(*FACING_UP), world.constant(*_LYING))
        spot = start * world.constant(0.0, 1.0, 0.0) + world.constant(-0.2, 0.0, self.peg_half_length + 0.001)
        return [
            *moves.pick(grasp),
            Move(moves.raised(grasp, 0.12), CLOSED, within=0.03),
            *moves.place(robot, moves.carrying(robot, bar, poses.join(spot, standing)), 0.03),
        ]
