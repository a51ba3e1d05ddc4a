"""RollBall-v1."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.robots.robot import Robot
from manibench.envs.scene.description import Actor, Pose, Sphere
from manibench.envs.tasks.registry import register_task
from manibench.envs.tasks.rewards import distance, nearness, replace_on_success, replace_where
from manibench.envs.tasks.scripting import moves
from manibench.envs.tasks.scripting.script import Progress, Stage
from manibench.envs.tasks.tabletop.base import (
    FACING_UP,
    TabletopTask,
    base_camera,
    render_camera,
    table_and_floor,
    target,
)
from manibench.envs.tasks.task import Terms
from manibench.envs.world.world import World


@register_task("RollBall-v1")
@dataclass(frozen=True, kw_only=True)
class RollBall(TabletopTask):
    """Roll a 7 cm ball across the table, to a target that is out of reach.

    Reset: the robot stands at y = 1 m. The ball is at y from 0.5 to 0.7 m, and the target at y from -0.9 to -0.7 m.
    Both have x from -0.4 to 0.2 m.

    Success: the ball is within 10 cm of the target's centre, in x and y.

    Reward, at most 30: up to 1 for bringing the gripper 5 cm behind the ball. Once it has come within 4 cm of that
    point, for the rest of the episode, 1 and up to 20 more for the ball's nearness to the target. Success gives 30.
    """

    instruction = "Roll the blue ball to the target."
    max_episode_steps = 80
    max_reward = 30.0
    ball_poses = ("ball_pose",)
    sensors = base_camera((-0.1, 0.9, 0.3), (0.0, 0.0, 0.0))
    render_cameras = render_camera((-0.6, 1.3, 0.8), (0.0, 0.13, 0.0))
    variables: ClassVar = {"reached_status": 1}
    expert_steps = 200

    ball_radius: float = 0.035
    goal_radius: float = 0.1
    spawn_corners: tuple[tuple[float, float], tuple[float, float]] = (-0.4, 0.5), (0.2, 0.7)
    goal_corners: tuple[tuple[float, float], tuple[float, float]] = (-0.4, -0.9), (0.2, -0.7)
    """Of the areas that the ball and the target start in."""

    def robot(self) -> Robot:
        return super().robot().placed(Pose((-0.1, 1.0, 0.0), (0.7071, 0.0, 0.0, -0.7072)))

    def actors(self) -> tuple[Actor, ...]:
        ball = Actor("ball", (Sphere(self.ball_radius, color=(0.0, 0.2, 0.8)),))
        return *table_and_floor(), ball, target("goal_region", self.goal_radius)

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        self.reset_robot(world, rng)
        world.actor("ball").set_pose(rng.in_box(*((*xy, self.ball_radius) for xy in self.spawn_corners)))
        world.actor("goal_region").set_pose(rng.in_box(*((*xy, 1e-3) for xy in self.goal_corners)), FACING_UP)
        world.set_variable("reached_status", (0.0,))

    def after_step(self, world: World, rng: EpisodeRandom) -> None:
        world.set_variable("reached_status", self._approach(world)[1][:, None].float())

    def evaluate(self, world: World) -> Terms:
        return {"success": _distance_to_goal(world) < self.goal_radius}

    def observe_state(self, world: World, info: Terms) -> Terms:
        ball, goal = world.actor("ball"), world.actor("goal_region").p
        return {
            "goal_pos": goal,
            "ball_pose": ball.pose,
            "ball_vel": ball.linear_velocity,
            "tcp_to_ball_pos": ball.p - world.robot.tcp.p,
            "ball_to_goal_pos": goal - ball.p,
        }

    def reward_terms(self, world: World, action: Tensor | None, info: Terms) -> Terms:
        gap, reached = self._approach(world)
        roll = 1 + 20 * nearness(_distance_to_goal(world), 1.0)
        terms = replace_where({"reach": nearness(gap, 2.0)}, reached, roll=roll)
        return replace_on_success(terms, info["success"], self.max_reward)

    def expert(self, world: World, progress: Progress) -> list[Stage]:
        """The wrist adds speed. PhysX puts a ball to sleep if it leaves the fingers at under about 0.22 m/s."""
        start = progress.held("start", world.actor("ball").p)
        along = torch.nn.functional.normalize(world.actor("goal_region").p - start)
        *approach, stroke = moves.push(world.robot, start, start + 0.2 * along, self.ball_radius, speed=1.0)
        return [*approach, replace(stroke, pose=moves.tilted(stroke.pose, 0.6))]

    def _approach(self, world: World) -> tuple[Tensor, Tensor]:
        """The gripper's distance from the point behind the ball, and whether it is or has been there."""
        ball = world.actor("ball").p
        backwards = torch.nn.functional.normalize(ball - world.actor("goal_region").p)
        gap = distance(ball + backwards * (self.ball_radius + 0.05), world.robot.tcp.p)
        return gap, (world.variable("reached_status")[:, 0] > 0) | (gap < 0.04)


def _distance_to_goal(world: World) -> Tensor:
    return distance(world.actor("ball").p[:, :2], world.actor("goal_region").p[:, :2])
