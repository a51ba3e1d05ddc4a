"""TriFingerRotateCubeLevel0-v1 to TriFingerRotateCubeLevel4-v1, and the TriFingerPro that moves the cube."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from manibench.envs import tasks
from manibench.envs.tasks import (
    Actor,
    Articulation,
    Box,
    Drive,
    EpisodeRandom,
    JointControl,
    Mesh,
    Pose,
    Robot,
    RobotView,
    Terms,
    World,
    poses,
)

_FINGERS = (0, 120, 240)
_TIPS = tuple(f"finger_tip_link_{finger}" for finger in _FINGERS)
_GAIN_SHARES = {"base_to_upper": 0.53, "upper_to_middle": 0.2, "middle_to_lower": 0.45}
"""Of ManiSkill's gains. docs/physics.md says how they were fitted."""
_CUBE_FRICTION = 2.0
"""ManiSkill's is nominally 3. It was fitted with the gains."""
_TIP_FRICTION = 3.7
"""Averaged with the usual 0.3, it makes the 2 that PhysX has between a fingertip and the cube."""

_ASSETS = "assets/robots/trifinger"
_ARENA_RADIUS, _WALL_PLANKS = 0.195, 20
_WALL_PROFILE = ((_ARENA_RADIUS, 0.0), (_ARENA_RADIUS, 0.028)), ((_ARENA_RADIUS, 0.028), (0.278, 0.174))
"""The radius and height of the lower and upper edges of the wall's two bands."""
_START_HEIGHT = 0.032
"""Where ManiSkill's reward takes the cube's centre to start."""


@functools.cache
def trifinger() -> Robot:
    """The TriFingerPro, with ManiSkill's URDF, gains and action ranges. An action goes finger by finger."""
    file = tasks.maniskill_asset(f"{_ASSETS}/trifingerpro.urdf")
    hand = tasks.load_urdf("trifingerpro", file, collision="hull", quiet=True)
    hand = tasks.with_detail(hand, [link.name for link in hand.links], 2.0)
    hand = tasks.with_grip(hand, _TIPS, friction=_TIP_FRICTION, patch_radius=0.0)
    shares = {f"finger_{joint}_joint_{finger}": share for finger in _FINGERS for joint, share in _GAIN_SHARES.items()}
    hand = tasks.with_drives(hand, {name: Drive(100 * share, 10 * share, 20.0) for name, share in shares.items()})
    joints, step = tuple(shares), (-0.1, 0.1)
    modes = {
        "pd_joint_delta_pos": JointControl(joints, step, delta=True),
        "pd_joint_pos": JointControl(joints),
        "pd_joint_target_delta_pos": JointControl(joints, step, delta=True, from_target=True),
        "pd_joint_vel": JointControl(joints, (-1.0, 1.0), sets="velocity"),
        "pd_joint_pos_vel": JointControl(joints, sets="both"),
        "pd_joint_delta_pos_vel": JointControl(joints, step, delta=True, sets="both"),
    }
    return Robot(hand, control_modes={name: (replace(part, name="joint"),) for name, part in modes.items()})


@tasks.register_task("TriFingerRotateCubeLevel0-v1")
@dataclass(frozen=True, kw_only=True)
class TriFingerRotateCubeLevel0(tasks.TabletopTask):
    """Move a 6.5 cm cube to a goal on the floor of a round arena, with three fingers that hang above it.

    Reset: the cube is in the middle. The goal is within 13.9 cm of it, turned as the cube is. Sensors do not see it.

    Success: the cube is within 2 cm and 0.1 rad of the goal.

    Reward, from -15 to 15: up to 5 for the fingertips' nearness to the cube; 5 times the gain in its nearness to the
    goal, and 25 times that in height; and -5 for each radian that it is off. Success gives 15.
    """

    instruction = "Move the cube to the goal without turning it."
    version = 2
    max_episode_steps = 250
    min_reward, max_reward = -15.0, 15.0
    sensors = tasks.base_camera((0.7, 0.0, 0.7), (0.0, 0.0, 0.0))
    render_cameras = tasks.render_camera((0.7, 0.0, 0.7), (0.0, 0.0, 0.0))
    supported_robots = ("trifingerpro",)
    noisy_in_physx = ("qvel", "tip_velocities")
    maniskill_names: ClassVar = {
        "size": "half_size",
        "cube_half_size": "half_size",
        "min_height": "goal_heights",
        "max_height": "goal_heights",
        "max_com_distance_to_center": "goal_range",
        "difficulty_level": "another task id",
    }

    robot_uids: str | Sequence[str] = "trifingerpro"
    half_size: float = 0.0325
    goal_radius: float = 0.02
    angle_tolerance: float = 0.1
    goal_range: float = _ARENA_RADIUS - 0.0325 * math.sqrt(3)
    """How far from the middle the goal may be."""
    goal_heights: tuple[float, float] = (0.0325, 0.0325)
    goal_turns: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """The most that the goal's "XYZ" Euler angles may be, in whole turns."""

    def robot(self) -> Robot:
        return trifinger().placed(Pose((0.0, 0.0, self.half_size + 0.022)))

    def actors(self) -> tuple[Actor, ...]:
        wall = Mesh(tasks.maniskill_asset(f"{_ASSETS}/robot_properties_fingers/meshes/high_table_boundary.stl"))
        size = (self.half_size,) * 3
        goal = Box(size, color=(12 / 255, 160 / 255, 42 / 255), collides=False)
        return (
            tasks.floor(),
            Actor(
                "table2",
                (replace(wall, collides=False, painted=True, detail=2.0), *_planks()),
                "fixed",
                in_state_dict=False,
            ),
            Actor("cube", (Box(size, color=(169 / 255, 42 / 255, 12 / 255), friction=_CUBE_FRICTION),)),
            Actor("cube_goal", (goal,), "kinematic", hidden=True),
        )

    def articulations(self) -> tuple[Articulation, ...]:
        """The ground hides the table and bears the cube. In ManiSkill the two are level, and flicker."""
        table = tasks.load_urdf("table", tasks.maniskill_asset(f"{_ASSETS}/table_without_border.urdf"), quiet=True)
        base, top = table.links
        top = replace(top, pose=Pose((0.0, 0.0, -0.001)), shapes=tuple(s for s in top.shapes if s.visible))
        return (replace(table, links=(base, top), after="ground"),)

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        self.reset_robot(world, rng)
        world.actor("cube").set_pose((0.0, 0.0, self.half_size + 0.005))
        radius = self.goal_range * rng.uniform(1).sqrt()
        spot = poses.rotate(rng.yaw(), radius * world.constant(1.0, 0.0, 0.0))
        height = rng.uniform(1, *self.goal_heights) * world.constant(0.0, 0.0, 1.0)
        angles = rng.uniform(3, 0.0, 2 * math.pi) * world.constant(*self.goal_turns)
        world.actor("cube_goal").set_pose(spot + height, poses.from_euler(angles.double()).float())

    def evaluate(self, world: World) -> Terms:
        is_near = tasks.distance(world.actor("cube").p, world.actor("cube_goal").p) < self.goal_radius
        return {"success": is_near & (_angle_to_goal(world) < self.angle_tolerance)}

    def observe_robot(self, robot: RobotView, usual: dict[str, Any]) -> dict[str, Any]:
        """As in ManiSkill, the three fingers' x come first, then their y, and so on."""
        tips = [robot.link(name) for name in _TIPS]
        return usual | {
            "tip_poses": torch.stack([tip.pose for tip in tips], dim=2).flatten(1),
            "tip_velocities": torch.stack([tip.linear_velocity for tip in tips], dim=2).flatten(1),
        }

    def observe(self, world: World, info: Terms) -> Terms:
        return {"goal_pos": world.actor("cube_goal").p, "goal_q": world.actor("cube_goal").q}

    def observe_state(self, world: World, info: Terms) -> Terms:
        return {"obj_p": world.actor("cube").p, "obj_q": world.actor("cube").q}

    def reward_terms(self, world: World, action: Tensor | None, info: Terms) -> Terms:
        cube, goal = world.actor("cube").p, world.actor("cube_goal").p
        reach = sum(tasks.nearness(tasks.distance(world.robot.link(name).p, cube)) for name in _TIPS)
        now, at_first = cube - goal, world.constant(0.0, 0.0, _START_HEIGHT) - goal
        terms = {
            "reach": 5 / 3 * torch.as_tensor(reach),
            "place": 5 * (tasks.nearness(now.norm(dim=1)) - tasks.nearness(at_first.norm(dim=1))),
            "lift": 25 * (tasks.nearness(now[:, 2].abs()) - tasks.nearness(at_first[:, 2].abs())),
            "turn": -5 * _angle_to_goal(world),
        }
        total = torch.stack([*terms.values()], dim=1).sum(dim=1)
        terms["clipped"] = total.clamp(self.min_reward, self.max_reward) - total
        return tasks.replace_on_success(terms, info["success"], self.max_reward)


@tasks.register_task("TriFingerRotateCubeLevel1-v1")
@dataclass(frozen=True, kw_only=True)
class TriFingerRotateCubeLevel1(TriFingerRotateCubeLevel0):
    """Move and turn the cube to a goal on the arena's floor.

    Reset: as in level 0, with the goal at any yaw.

    Success: as in level 0.

    Reward: as in level 0.
    """

    instruction = "Move the cube to the goal and turn it to match."

    goal_turns: tuple[float, float, float] = (0.0, 0.0, 1.0)


@tasks.register_task("TriFingerRotateCubeLevel2-v1")
@dataclass(frozen=True, kw_only=True)
class TriFingerRotateCubeLevel2(TriFingerRotateCubeLevel0):
    """Lift the cube by 5 cm, without turning it.

    Reset: the cube is in the middle, and the goal is always 5 cm above it.

    Success: as in level 0.

    Reward: as in level 0.
    """

    instruction = "Lift the cube straight up to the goal without turning it."

    goal_range: float = 0.0
    goal_heights: tuple[float, float] = (0.0825, 0.0825)


@tasks.register_task("TriFingerRotateCubeLevel3-v1")
@dataclass(frozen=True, kw_only=True)
class TriFingerRotateCubeLevel3(TriFingerRotateCubeLevel0):
    """Carry the cube to a goal in the air, without turning it.

    Reset: as in level 0, with the goal's centre up to 10 cm above the floor.

    Success: as in level 0.

    Reward: as in level 0.
    """

    instruction = "Carry the cube to the goal in the air without turning it."

    goal_heights: tuple[float, float] = (0.0325, 0.1)


@tasks.register_task("TriFingerRotateCubeLevel4-v1")
@dataclass(frozen=True, kw_only=True)
class TriFingerRotateCubeLevel4(TriFingerRotateCubeLevel0):
    """Carry the cube to any pose in the air.

    Reset: as in level 0, with the goal's centre from 5.6 to 10 cm above the floor, and turned any way.

    Success: as in level 0.

    Reward: as in level 0.
    """

    instruction = "Carry the cube to the goal in the air and turn it to match."

    goal_heights: tuple[float, float] = (0.0325 * math.sqrt(3), 0.1)
    goal_turns: tuple[float, float, float] = (1.0, 1.0, 1.0)


def _planks() -> Iterator[Box]:
    """What the wall collides as: its mesh is hollow, and its inside is within 2 mm of these boxes' faces."""
    half_angle, half_thickness = math.pi / _WALL_PLANKS, 0.01
    inset = (1 + math.cos(half_angle)) / 2
    for (low_radius, low), (high_radius, high) in _WALL_PROFILE:
        lean = math.atan2(high_radius - low_radius, high - low)
        radius = inset * (low_radius + high_radius) / 2 + half_thickness * math.cos(lean)
        height = (low + high) / 2 - half_thickness * math.sin(lean)
        size = half_thickness, high_radius * math.tan(half_angle), (high - low) / math.cos(lean) / 2
        for yaw in (2 * half_angle * index for index in range(_WALL_PLANKS)):
            centre = radius * math.cos(yaw), radius * math.sin(yaw), height
            yield Box(size, pose=Pose.from_rpy(centre, 0.0, lean, yaw), visible=False)


def _angle_to_goal(world: World) -> Tensor:
    return poses.angle_of(poses.multiply(poses.conjugate(world.actor("cube_goal").q), world.actor("cube").q))
