"""PickCube-v1."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from manibench.envs.core.seeding import EpisodeRandom
from manibench.envs.scene.description import Actor, Vec3
from manibench.envs.tasks.registry import register_task
from manibench.envs.tasks.rewards import distance, nearness, replace_on_success
from manibench.envs.tasks.scripting import moves, reflexes
from manibench.envs.tasks.scripting.script import CLOSED, Move, Progress, Stage
from manibench.envs.tasks.tabletop.base import RED, TabletopTask, cube, goal_site, table_and_floor
from manibench.envs.tasks.task import Terms
from manibench.envs.world.world import World


@register_task("PickCube-v1")
@dataclass(frozen=True, kw_only=True)
class PickCube(TabletopTask):
    """Pick up a 4 cm cube and hold it at a goal.

    Reset: the cube lies within 10 cm of the origin in x and y, at any yaw. The goal is over the same square, up to
    30 cm above the cube. Sensors do not see the goal, so its position is part of every observation.

    Success: the cube is within 2.5 cm of the goal, and no joint of the arm is faster than 0.2 rad/s.

    Reward, at most 5: up to 1 for reaching the cube, 1 for grasping it, up to 1 for a grasped cube's nearness to the
    goal, and once it is there, up to 1 for keeping still. Success gives 5.
    """

    instruction = "Pick up the red cube and hold it still at the goal."
    max_episode_steps = 50
    max_reward = 5.0
    graspable = ("cube",)
    expert_steps = 80
    maniskill_names: ClassVar = {
        "cube_half_size": "half_size",
        "goal_thresh": "goal_radius",
        "cube_spawn_half_size": "spawn_corners",
        "cube_spawn_center": "spawn_corners",
        "max_goal_height": "spawn_corners",
    }

    half_size: float = 0.02
    goal_radius: float = 0.025
    spawn_corners: tuple[Vec3, Vec3] = (-0.1, -0.1, 0.02), (0.1, 0.1, 0.32)
    """Of the box that the goal is in. The cube starts on the table below it."""

    def actors(self) -> tuple[Actor, ...]:
        return *table_and_floor(), cube("cube", RED, self.half_size), goal_site(self.goal_radius)

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        self.reset_robot(world, rng)
        low, high = self.spawn_corners
        world.actor("cube").set_pose(rng.in_box((*low[:2], self.half_size), (*high[:2], self.half_size)), rng.yaw())
        world.actor("goal_site").set_pose(rng.in_box(low, high))

    def evaluate(self, world: World) -> Terms:
        placed = distance(world.actor("goal_site").p, world.actor("cube").p) <= self.goal_radius
        static, grasped = world.robot.is_static(), world.robot.is_grasping(world.actor("cube"))
        return {"success": placed & static, "is_obj_placed": placed, "is_robot_static": static, "is_grasped": grasped}

    def observe(self, world: World, info: Terms) -> Terms:
        goal = world.actor("goal_site").p
        return {"is_grasped": info["is_grasped"], "tcp_pose": world.robot.tcp.pose, "goal_pos": goal}

    def observe_state(self, world: World, info: Terms) -> Terms:
        held, goal = world.actor("cube"), world.actor("goal_site")
        return {"obj_pose": held.pose, "tcp_to_obj_pos": held.p - world.robot.tcp.p, "obj_to_goal_pos": goal.p - held.p}

    def reward_terms(self, world: World, action: Tensor | None, info: Terms) -> Terms:
        centre = world.actor("cube").p
        terms = {
            "reach": nearness(distance(centre, world.robot.tcp.p)),
            "grasp": info["is_grasped"].float(),
            "place": nearness(distance(world.actor("goal_site").p, centre)) * info["is_grasped"],
            "static": nearness(world.robot.arm_qvel.norm(dim=1)) * info["is_obj_placed"],
        }
        return replace_on_success(terms, info["success"], self.max_reward)

    def expert(self, world: World, progress: Progress) -> list[Stage]:
        robot, held = world.robot, world.actor("cube")
        carry = Move(moves.carrying(robot, held, world.actor("goal_site").p), CLOSED)
        return [
            reflexes.either(robot.is_grasping(held), carry, reflexes.take(robot, reflexes.clear_grasp(robot, held)))
        ]
