"""PlaceSphere-v1."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.scene.description import Actor, Box, Pose, Sphere
from manibench.envs.tasks.registry import register_task
from manibench.envs.tasks.rewards import distance, nearness, replace_on_success, replace_where
from manibench.envs.tasks.scripting import moves, reflexes
from manibench.envs.tasks.scripting.script import Move, Progress, Stage
from manibench.envs.tasks.tabletop.base import BLUE, TabletopTask, base_camera, render_camera, table_and_floor
from manibench.envs.tasks.tabletop.stack_cube import stillness
from manibench.envs.tasks.task import Terms
from manibench.envs.utils import poses
from manibench.envs.world.world import World


@register_task("PlaceSphere-v1")
@dataclass(frozen=True, kw_only=True)
class PlaceSphere(TabletopTask):
    """Put a 4 cm ball in a shallow bin that just fits it, and let go.

    Reset: the ball is at x from -10 to -5 cm, and the bin at x from 0 to 10 cm. Both are within 10 cm of y = 0.

    Success: the ball is within 5 mm of its place in the bin, at rest and not grasped.

    Reward, at most 13, in stages: up to 2 for reaching the ball; from 4 to 5 for carrying it to the bin; from 6 to 12
    once it is there, mostly for letting go. Success gives 13.
    """

    instruction = "Put the blue ball in the bin and let go."
    max_episode_steps = 50
    max_reward = 13.0
    sensors = base_camera((0.3, 0.0, 0.2), (-0.1, 0.0, 0.0))
    render_cameras = render_camera((0.6, -0.2, 0.2), (0.0, 0.0, 0.2))
    graspable = ("sphere",)
    ball_poses = ("obj_pose",)
    maniskill_names: ClassVar = {
        "inner_side_half_len": "bin_half_size",
        "short_side_half_size": "wall_half_width",
        "block_half_size": "bin_half_size",
        "edge_block_half_size": "wall_half_width",
    }

    radius: float = 0.02
    bin_half_size: float = 0.025
    """To the outside of its walls."""
    wall_half_width: float = 0.0025
    tolerance: float = 0.005

    def actors(self) -> tuple[Actor, ...]:
        outer, wall = self.bin_half_size, self.wall_half_width
        side, up = outer - wall, 3 * wall
        walls = (
            Box((outer, outer, wall)),
            *(Box((wall, outer, 2 * wall), pose=Pose((x, 0.0, up))) for x in (-side, side)),
            *(Box((outer, wall, 2 * wall), pose=Pose((0.0, y, up))) for y in (-side, side)),
        )
        return *table_and_floor(), Actor("sphere", (Sphere(self.radius, color=BLUE),)), Actor("bin", walls, "kinematic")

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        self.reset_robot(world, rng)
        world.actor("sphere").set_pose(rng.in_box((-0.1, -0.1, self.radius), (-0.05, 0.1, self.radius)))
        world.actor("bin").set_pose(rng.in_box((0.0, -0.1, self.wall_half_width), (0.1, 0.1, self.wall_half_width)))

    def evaluate(self, world: World) -> Terms:
        ball = world.actor("sphere")
        offset = ball.p - self._seat(world)
        seated = (offset[:, :2].norm(dim=1) <= self.tolerance) & (offset[:, 2].abs() <= self.tolerance)
        static, grasped = ball.is_static(angular=0.5), world.robot.is_grasping(ball)
        return {
            "is_obj_grasped": grasped,
            "is_obj_on_bin": seated,
            "is_obj_static": static,
            "success": seated & static & ~grasped,
        }

    def observe(self, world: World, info: Terms) -> Terms:
        return {"is_grasped": info["is_obj_grasped"], "tcp_pose": world.robot.tcp.pose, "bin_pos": world.actor("bin").p}

    def observe_state(self, world: World, info: Terms) -> Terms:
        ball = world.actor("sphere")
        return {"obj_pose": ball.pose, "tcp_to_obj_pos": ball.p - world.robot.tcp.p}

    def reward_terms(self, world: World, action: Tensor | None, info: Terms) -> Terms:
        robot, ball, grasped = world.robot, world.actor("sphere"), info["is_obj_grasped"]
        terms = {"reach": 2 * nearness(distance(robot.tcp.p, ball.p))}
        terms = replace_where(terms, grasped, carry=4 + nearness(distance(self._seat(world), ball.p)))
        release = torch.where(grasped, robot.openness, 16.0) + stillness(ball) + robot.is_static()
        terms = replace_where(terms, info["is_obj_on_bin"], release=6 + release / 3)
        return replace_on_success(terms, info["success"], self.max_reward)

    def expert(self, world: World, progress: Progress) -> list[Stage]:
        robot, ball = world.robot, world.actor("sphere")
        seated = moves.carrying(robot, ball, self._seat(world))
        grasp = moves.pointing_down(ball.p, poses.yaw_of(robot.tool.q))
        seat = reflexes.put(robot, seated, height=0.022, within=0.003, keep_off=0.055)
        move = reflexes.either(robot.is_grasping(ball), seat, reflexes.take(robot, grasp))
        return [reflexes.either(reflexes.gap(robot, seated) < 0.004, Move(robot.tool.pose), move)]

    def _seat(self, world: World) -> Tensor:
        return world.actor("bin").p + world.constant(0.0, 0.0, self.wall_half_width + self.radius)
