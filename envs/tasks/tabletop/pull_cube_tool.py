"""PullCubeTool-v1."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.scene.description import Actor, Box, Pose
from manibench.envs.tasks.registry import register_task
from manibench.envs.tasks.rewards import distance, nearness
from manibench.envs.tasks.scripting import moves, reflexes
from manibench.envs.tasks.scripting.script import CLOSED, Move, Progress, Stage
from manibench.envs.tasks.tabletop.base import BLUE, RED, TabletopTask, base_camera, cube, table_and_floor
from manibench.envs.tasks.task import Terms
from manibench.envs.utils import poses
from manibench.envs.world.world import World


@register_task("PullCubeTool-v1")
@dataclass(frozen=True, kw_only=True)
class PullCubeTool(TabletopTask):
    """Use an L-shaped tool to pull in a 4 cm cube that is out of reach.

    Reset: the tool's handle starts at x and y from -30 to -10 cm, and points along x. The cube is at x from 5 to
    25 cm and y from -25 to 5 cm, turned by up to 30 degrees.

    Success: the cube is within 60 cm of the robot's base, in x and y.

    Reward, divided by 5 when normalised: up to 2 for reaching the handle and 2 for grasping it; then up to 1.5 for
    bringing the hook behind the cube, and up to 3 for pulling. A cube pushed past x = 0.5 m costs 2. Success adds 5.

    ManiSkill averages `cube_progress` and `cube_distance` over the batch. Here each env has its own.
    """

    instruction = "Pick up the L-shaped tool and use it to pull the blue cube close."
    max_episode_steps = 100
    max_reward = 5.0
    sensors = base_camera((0.3, 0.0, 0.5))
    graspable = ("l_shape_tool",)
    expert_steps = 130
    maniskill_names: ClassVar = {
        "cube_half_size": "half_size",
        "cube_size": "half_size",
        "width": "tool_half_width",
        "height": "tool_half_width",
        "goal_radius": "goal_distance",
        "arm_reach": "spawn_corners",
    }

    half_size: float = 0.02
    handle_length: float = 0.2
    hook_length: float = 0.05
    """Along the handle."""
    tool_half_width: float = 0.025
    spawn_corners: tuple[tuple[float, float], tuple[float, float]] = (0.05, -0.25), (0.25, 0.05)
    """Of the area that the cube starts in."""
    goal_distance: float = 0.6
    """From the robot's base."""

    def actors(self) -> tuple[Actor, ...]:
        half_width, middle, half_hook = self.tool_half_width, self.handle_length / 2, self.hook_length / 2
        metal: dict[str, Any] = {"color": RED, "metallic": 1.0}
        handle = Box((middle, half_width, half_width), pose=Pose((middle, 0.0, 0.0)), density=500.0, **metal)
        corner = Pose((round(self.handle_length - half_hook, 9), 2 * half_width, 0.0))
        hook = Box((half_hook, 2 * half_width, half_width), pose=corner, **metal)
        return *table_and_floor(), cube("cube", BLUE, self.half_size), Actor("l_shape_tool", (handle, hook))

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        self.reset_robot(world, rng)
        height = self.tool_half_width
        world.actor("l_shape_tool").set_pose(rng.in_box((-0.3, -0.3, height), (-0.1, -0.1, height)))
        low, high = ((*corner, self.half_size + 0.005) for corner in self.spawn_corners)
        world.actor("cube").set_pose(rng.in_box(low, high), rng.yaw(-math.pi / 6, math.pi / 6))

    def evaluate(self, world: World) -> Terms:
        centre, base = world.actor("cube").p, world.robot.root.p
        success = distance(centre[:, :2], base[:, :2]) < self.goal_distance
        gap = distance(centre, base + world.constant(0.035, 0, 0))
        reward = torch.stack([*self.reward_terms(world, None, {"success": success}).values()], dim=1).sum(dim=1)
        outcomes = dict.fromkeys(("success", "success_once", "success_at_end"), success)
        return outcomes | {
            "cube_progress": nearness(gap, 3.0),
            "cube_distance": gap,
            "reward": reward / self.max_reward,
        }

    def observe_state(self, world: World, info: Terms) -> Terms:
        return {"cube_pose": world.actor("cube").pose, "tool_pose": world.actor("l_shape_tool").pose}

    def reward_terms(self, world: World, action: Tensor | None, info: Terms) -> Terms:
        robot, tool, centre = world.robot, world.actor("l_shape_tool"), world.actor("cube").p
        grasped = robot.is_grasping(tool, max_angle=20)
        hook_gap = distance(tool.p, centre - world.constant(self.hook_length + self.half_size, 0.067, 0.0))
        home = robot.root.p + world.constant(0.05, 0.0, 0.0)
        progress = 1 - distance(centre, home) / distance(world.constant(0.45, 0.0, 0.01), home)
        return {
            "reach": 2 * nearness(distance(robot.tcp.p, tool.p + world.constant(0.02, 0.0, 0.0))),
            "grasp": 2 * grasped.float(),
            "hook": 1.5 * nearness(hook_gap, 3.0) * grasped,
            "pull": 3 * progress * ((hook_gap < 0.05) & grasped),
            "pushed_away": -2 * (centre[:, 0] > 0.5).float(),
            "success": 5 * info["success"].float(),
        }

    def expert(self, world: World, progress: Progress) -> list[Stage]:
        """It leans away from its base, which lengthens its reach, and pulls straight towards it."""
        robot, tool, centre = world.robot, world.actor("l_shape_tool"), world.actor("cube").p

        def bearing(point: Tensor) -> Tensor:
            way = point - robot.root.p
            return poses.arctan(way[:, 1], way[:, 0])

        handle = poses.to_world(tool.pose, world.constant(0.088, 0.0, 0.008))
        grasp = moves.tilted(moves.pointing_down(handle, bearing(handle)), 0.3)
        frame = poses.join(centre, poses.from_yaw(bearing(centre)))

        def tool_at(x: float) -> Tensor:
            return moves.carrying(
                robot, tool, poses.compose(frame, world.constant(x, -0.062, 0.008, 1.0, 0.0, 0.0, 0.0))
            )

        in_hook = poses.to_local(tool.pose, centre)
        off_centre = (in_hook - world.constant(0.1125, 0.065, 0.0)).abs()
        caught = (off_centre < world.constant(0.0325, 0.03, 0.025)).all(dim=1)
        reach = Move(reflexes.funnel(robot, tool_at(-0.117), height=0.06, margin=0.018, keep_off=0.2), CLOSED)
        use = reflexes.either(caught, Move(tool_at(-0.2), CLOSED), reach)
        return [reflexes.either(robot.is_grasping(tool), use, reflexes.take(robot, grasp))]
