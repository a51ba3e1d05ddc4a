"""RotateValveLevel0-v1 to RotateValveLevel4-v1, and the D'Claw that turns the valves."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from manibench.envs import tasks
from manibench.envs.tasks import (
    Actor,
    Articulation,
    Box,
    Capsule,
    Cylinder,
    Drive,
    EpisodeRandom,
    Joint,
    JointControl,
    Link,
    Pose,
    Robot,
    RobotView,
    Terms,
    UsageError,
    World,
    poses,
)

_FINGERS = ("f1", "f2", "f3")
_GAIN_SHARES = (0.32, 0.025, 1.0)
"""Of ManiSkill's gains, from each finger's root to its tip. docs/physics.md says how they were fitted."""
_VALVE_DAMPING, _VALVE_FRICTION = 0.65, 0.035
"""ManiSkill's damping is nominally 2. These were fitted with the gains."""

VALVE, _MOST_HEADS, _LEAST_GAP = "valve_station_0", 5, math.pi / 6
_ABSENT = -1.0
"""The angle of a head that a valve does not have."""
_LYING = Pose.from_rpy(pitch=math.pi / 2).q


@functools.cache
def dclaw() -> Robot:
    """ROBEL's D'Claw, with ManiSkill's URDF, gains and action ranges."""
    file = tasks.maniskill_asset("assets/robots/dclaw/dclaw_gripper_glb.urdf")
    hand = tasks.load_urdf("dclaw", file, collision="hull", quiet=True)
    hand = tasks.with_detail(hand, [link.name for link in hand.links], 3.0)
    hand = tasks.with_grip(hand, [f"link_{finger}_3" for finger in _FINGERS], friction=1.0, patch_radius=0.0)
    shares = {f"joint_{finger}_{i}": share for i, share in enumerate(_GAIN_SHARES) for finger in _FINGERS}
    hand = tasks.with_drives(hand, {name: Drive(100 * share, 10 * share, 20.0) for name, share in shares.items()})
    joints, step = tuple(shares), (-0.1, 0.1)
    modes = {
        "pd_joint_delta_pos": JointControl(joints, step, delta=True, name="joint"),
        "pd_joint_pos": JointControl(joints, name="joint"),
        "pd_joint_target_delta_pos": JointControl(joints, step, delta=True, from_target=True, name="joint"),
    }
    return Robot(hand, control_modes={name: (part,) for name, part in modes.items()})


@tasks.register_task("RotateValveLevel0-v1")
@dataclass(frozen=True, kw_only=True)
class RotateValveLevel0(tasks.TabletopTask):
    """Turn a valve with three heads by a quarter, with a D'Claw hand that hangs above it.

    Reset: the valve stands within 2 cm of the origin in x and y, at any angle. The fingers start spread.

    Success: the valve has turned by more than a quarter, clockwise from above.

    Reward, at most 6: up to 1 for keeping the fingertips over the heads' ends, from -4 to 4 for the valve's speed, and
    1 for each whole turn, up to one.
    """

    instruction = "Turn the valve clockwise by a quarter turn."
    version = 2
    max_episode_steps = 80
    max_reward = 6.0
    sensors = tasks.base_camera((0.3, 0.0, 0.3), (-0.1, 0.0, 0.05))
    render_cameras = tasks.render_camera((0.2, 0.4, 0.4), (0.0, 0.0, 0.1))
    supported_robots = ("dclaw",)
    variables: ClassVar = {
        "rotate_direction": 1,
        "rest_qpos": 1,
        "head_angles": _MOST_HEADS,
        "head_length": 1,
        "head_radius": 1,
    }
    noisy_in_physx = ("qvel", "valve_qvel")
    maniskill_names: ClassVar = {"valve_init_pos_noise": "spawn_range", "difficulty_level": "another task id"}

    robot_uids: str | Sequence[str] = "dclaw"
    success_threshold: float = math.pi / 2
    """Radians."""
    spawn_range: float = 0.02
    head_counts: tuple[int, int] = (3, 3)
    """The fewest and the most."""
    uneven_heads: bool = False
    head_length: float = 0.061706
    head_radius: float = 0.0195
    size_noise: float = 0.0
    """The standard deviation of the heads' length and radius, as a share of them."""
    either_direction: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.head_counts[0] <= self.head_counts[1] <= _MOST_HEADS:
            raise UsageError(f"head_counts must be two numbers from 1 to {_MOST_HEADS}, got {self.head_counts}.")

    def robot(self) -> Robot:
        return dclaw().placed(Pose((0.0, 0.0, 0.28), (0.0, 0.0, -1.0, 0.0))).resting_at((0.7, -0.7, -0.7, *[0.0] * 6))

    def actors(self) -> tuple[Actor, ...]:
        return tasks.table_and_floor()

    def articulations(self) -> tuple[Articulation, ...]:
        """The heads are where a valve with the most of them has them, until `boxes` gives each env its own."""
        count, heads = self.head_counts[1], []
        for index in range(count):
            angle, middle = 2 * math.pi * index / count, self.head_length / 2
            pose = Pose.from_rpy((middle * math.cos(angle), middle * math.sin(angle), 0.0), 0.0, math.pi / 2, angle)
            color = (1.0, 1.0, 1.0) if index else (1.0, 0.0, 0.0)
            heads.append(Capsule(self.head_radius, middle, pose=pose, color=color, friction=0.8))
        stand = Box((0.02, 0.02, 0.015), pose=Pose((0.0, 0.0, 0.015))), Cylinder(0.007, 0.015, pose=Pose((0, 0, 0.046)))
        axle = Joint("valve_joint", "revolute", (0.0, 0.0, -1.0), damping=_VALVE_DAMPING, friction=_VALVE_FRICTION)
        wheel = Link("valve", "mount", Pose((0.0, 0.0, 0.069854)), axle, shapes=tuple(heads), resizable=self._varies)
        return (Articulation(VALVE, (Link("mount", shapes=stand), wheel), kind="kinematic", after="ground"),)

    def reconfigure(self, world: World, rng: EpisodeRandom) -> None:
        fewest, most = self.head_counts
        count, index = fewest + rng.integers(most - fewest + 1)[:, None], world.constant(*range(_MOST_HEADS))
        angles = 2 * math.pi * index / count
        if self.uneven_heads:  # Random points on what is left of the circle once the least gaps are set aside.
            shares = torch.where(index < count, rng.uniform(_MOST_HEADS), 1.0).sort(dim=1).values
            angles = shares * (2 * math.pi - count * _LEAST_GAP) + index * _LEAST_GAP
        scales = (1 + rng.normal(2, self.size_noise)).clamp(min=0.1)
        world.set_variable("head_angles", torch.where(index < count, angles, _ABSENT))
        world.set_variable("head_length", self.head_length * scales[:, :1])
        world.set_variable("head_radius", self.head_radius * scales[:, 1:])

    def boxes(self, world: World) -> dict[str, Tensor]:
        """An absent head is a speck inside the others."""
        angles = world.variable("head_angles")[:, : self.head_counts[1]]
        size = torch.where(angles == _ABSENT, 0.01, 1.0).float()
        middle, radius = size * world.variable("head_length") / 2, size * world.variable("head_radius")
        turn = poses.from_yaw(angles.double()).float()
        centre = poses.rotate(turn, middle[..., None] * world.constant(1.0, 0.0, 0.0))
        half_sizes = torch.stack([radius, radius, middle + radius], dim=2)
        return {f"{VALVE}/valve": torch.cat([centre, half_sizes, poses.multiply(turn, world.constant(*_LYING))], 2)}

    def reset(self, world: World, rng: EpisodeRandom) -> None:
        self.reset_robot(world, rng)
        valve, far = world.articulation(VALVE), self.spawn_range
        valve.root.set_pose(rng.in_box((-far, -far, 0.0), (far, far, 0.0)), rng.yaw(math.pi / 6, 5 * math.pi / 6))
        valve.set_qpos(rng.uniform(1, -math.pi, math.pi))
        world.set_variable("rest_qpos", valve.qpos)
        world.set_variable("rotate_direction", 1 - 2 * rng.integers(2 if self.either_direction else 1)[:, None])

    def variables_in_maniskill(self, start: Mapping[str, Any], seeds: Sequence[int]) -> Terms:
        if self.uneven_heads:
            raise UsageError("it does not say what shape its valves have. Replay it with --sim_backend physx_cpu.")
        angles = [0.0, 2 * math.pi / 3, 4 * math.pi / 3, _ABSENT, _ABSENT]
        same = {"rotate_direction": [1.0], "head_angles": angles}
        same |= {"head_length": [self.head_length], "head_radius": [self.head_radius]}
        variables = {name: torch.tensor(row).expand(len(seeds), -1) for name, row in same.items()}
        return variables | {"rest_qpos": start["articulations"][VALVE][:, 13:14]}

    def evaluate(self, world: World) -> Terms:
        rotation = (_angle(world) - world.variable("rest_qpos"))[:, 0]
        return {"success": rotation * _direction(world) > self.success_threshold, "valve_rotation": rotation}

    def observe_robot(self, robot: RobotView, usual: dict[str, Any]) -> dict[str, Any]:
        return usual | {"tip_poses": torch.cat([robot.link(f"link_{finger}_head").pose for finger in _FINGERS], dim=1)}

    def observe(self, world: World, info: Terms) -> Terms:
        angle = _angle(world)
        return {
            "rotate_dir": _direction(world),
            "valve_qpos": angle,
            "valve_qvel": world.articulation(VALVE).qvel,
            "valve_x": angle[:, 0].double().cos().float(),
            "valve_y": angle[:, 0].double().sin().float(),
        }

    def observe_state(self, world: World, info: Terms) -> Terms:
        return {"valve_pose": world.articulation(VALVE).root.pose}

    def reward_terms(self, world: World, action: Tensor | None, info: Terms) -> Terms:
        valve = world.articulation(VALVE)
        tips = torch.stack([world.robot.link(f"link_{finger}_head").p for finger in _FINGERS], dim=1)
        from_axle = (tips - valve.root.p[:, None])[:, :, :2].norm(dim=2)
        return {
            "reach": tasks.nearness((from_axle - (world.variable("head_length") - 0.01)).norm(dim=1), 10.0),
            "speed": 4 * torch.tanh(5 * valve.qvel[:, 0] * _direction(world)),
            "turned": (info["valve_rotation"] / (2 * math.pi)).clamp(-1, 1),
        }

    @property
    def _varies(self) -> bool:
        return self.head_counts[0] != self.head_counts[1] or self.uneven_heads or self.size_noise > 0


@tasks.register_task("RotateValveLevel1-v1")
@dataclass(frozen=True, kw_only=True)
class RotateValveLevel1(RotateValveLevel0):
    """Turn a valve with three, four or five heads by a half.

    Reset: as in level 0. ManiSkill gives env i the valve number i % 3; here the seed chooses it.

    Success: the valve has turned by more than a half, clockwise from above.

    Reward: as in level 0.
    """

    instruction = "Turn the valve clockwise by half a turn."
    max_episode_steps = 150

    success_threshold: float = math.pi
    head_counts: tuple[int, int] = (3, 5)


@tasks.register_task("RotateValveLevel2-v1")
@dataclass(frozen=True, kw_only=True)
class RotateValveLevel2(RotateValveLevel1):
    """Turn a valve with unevenly spaced heads by a half.

    Reset: as in level 0, with three to five heads at any angles that are 30 degrees or more apart.

    Success: as in level 1.

    Reward: as in level 0.
    """

    uneven_heads: bool = True


@tasks.register_task("RotateValveLevel3-v1")
@dataclass(frozen=True, kw_only=True)
class RotateValveLevel3(RotateValveLevel2):
    """Turn a valve of any size, with unevenly spaced heads, by a half.

    Reset: as in level 2. The heads' length and radius each vary with a standard deviation of 10 %.

    Success: as in level 1.

    Reward: as in level 0.
    """

    size_noise: float = 0.1


@tasks.register_task("RotateValveLevel4-v1")
@dataclass(frozen=True, kw_only=True)
class RotateValveLevel4(RotateValveLevel3):
    """Turn a valve of any size and shape by a whole turn, in the direction that is asked for.

    Reset: as in level 3, with either direction.

    Success: the valve's angle has changed by more than a whole turn in that direction. As in PhysX, the angle jumps to
    the other end once it is a whole turn from zero. So in half of the episodes, those that start on the goal's side of
    zero, no turning succeeds.

    Reward: as in level 0. Its last term is for turning clockwise, whatever the direction.
    """

    instruction = "Turn the valve by a whole turn in the given direction."
    max_episode_steps = 300

    success_threshold: float = 2 * math.pi
    either_direction: bool = True


def _angle(world: World) -> Tensor:
    """[num_envs, 1], from -2 pi to 2 pi, as PhysX reports a joint without limits."""
    angle = world.articulation(VALVE).qpos
    return angle - 4 * math.pi * (angle / (4 * math.pi)).round()


def _direction(world: World) -> Tensor:
    return world.variable("rotate_direction")[:, 0]
