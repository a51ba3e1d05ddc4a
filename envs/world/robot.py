"""A robot as tasks see it."""

import functools
import math
from typing import TYPE_CHECKING

import mujoco
import torch
from torch import Tensor

from manibench.envs.physics.attachments import joints_with_our_drives
from manibench.envs.physics.model import PASSIVE, drive_name, step_damping
from manibench.envs.robots.robot import Gripper, Robot
from manibench.envs.utils.errors import UsageError
from manibench.envs.utils.poses import compose, invert, join
from manibench.envs.world.access import Columns, StateAccess
from manibench.envs.world.bodies import ArticulationView, BodyView, LinkView

if TYPE_CHECKING:
    from manibench.envs.world.kinematics import Chain


class Midpoint:
    """The point between two links, turned as the first one is."""

    def __init__(self, first: LinkView, second: LinkView) -> None:
        self._first, self._second = first, second

    @property
    def p(self) -> Tensor:
        return (self._first.p + self._second.p) / 2

    @property
    def pose(self) -> Tensor:
        return join(self.p, self._first.q)


class RobotView(ArticulationView):
    """A robot in every env: `world.robot`."""

    def __init__(self, world: StateAccess, model: mujoco.MjModel, robot: Robot) -> None:
        super().__init__(world, model, robot.articulation)
        self.description = robot
        self._tool = None if robot.tcp_link is None else self.link(robot.tcp_link)
        self._opposite_tip = None if robot.opposite_tip is None else self.link(robot.opposite_tip)
        self.can_turn = True
        """Whether the control mode lets an action turn the tool."""
        self.drives = [joint.drive or PASSIVE for joint in self.joints]
        ours = joints_with_our_drives(robot.articulation)
        self._dampings = [
            step_damping(drive, model.opt.timestep) if joint in ours else max(drive.damping - joint.damping, 0.0)
            for joint, drive in zip(self.joints, self.drives, strict=True)
        ]
        first = model.actuator(drive_name(robot.articulation, self.joints[0].name)).id
        self._ctrl = slice(first, first + len(self.joints))
        self.remembered_targets: list[tuple[Columns, Tensor]] = []
        """The joints whose control mode adds each action to the last target, and those targets, live."""

        gripper = self.joint_numbers(robot.gripper.joints if robot.gripper else ())
        arm = [number for number in range(len(self.joints)) if number not in gripper]
        opening = [number for number in gripper if self.joints[number].multiplier > 0]
        self.arm_dof, self._arm, self._opening = len(arm), world.columns(arm), world.columns(opening)
        self._widest = sum(limits[1] for number in opening if (limits := self.joints[number].limits))

    @property
    def tool(self) -> LinkView:
        """The link that end-effector control moves."""
        if self._tool is None:
            raise UsageError(f"{self.name} has no tool. Give its `Robot` a `tcp_link`.")
        return self._tool

    @property
    def tcp(self) -> LinkView | Midpoint:
        """The tool centre point, with `p` and `pose`."""
        return self.tool if self._opposite_tip is None else Midpoint(self.tool, self._opposite_tip)

    @property
    def target_qpos(self) -> Tensor:
        """[num_envs, dof]: where the last action sent the joints, under position control."""
        targets = self.drive_targets.to(torch.float32, copy=True)
        for columns, remembered in self.remembered_targets:  # A state restores these, and not the drives'.
            targets[:, columns] = remembered
        return targets

    @property
    def drive_targets(self) -> Tensor:
        """[num_envs, dof], to read or write in place: positions, or velocities for joints under velocity control."""
        return self._world.physics.ctrl[:, self._ctrl]

    @property
    def torques(self) -> Tensor:
        """[num_envs, dof]: what the drives exerted in the last substep, in N m, or in N for a sliding joint."""
        constant = self._world.constant
        gain = constant(*(drive.stiffness or drive.damping for drive in self.drives))
        stiffness = constant(*(drive.stiffness for drive in self.drives))
        damping = constant(*self._dampings)
        limit = constant(*(drive.force_limit for drive in self.drives))
        return (gain * self.drive_targets.float() - stiffness * self.qpos - damping * self.qvel).clamp(-limit, limit)

    @property
    def fingers(self) -> tuple[LinkView, LinkView]:
        first, second = self._gripper.fingers
        return self.link(first), self.link(second)

    @property
    def openness(self) -> Tensor:
        """[num_envs]: the gripper's joints as a share of their upper limits."""
        return self.qpos[:, self._opening].sum(dim=1) / self._widest

    @property
    def arm_qvel(self) -> Tensor:
        """`qvel` without the gripper's joints."""
        return self.qvel[:, self._arm]

    def is_static(self, threshold: float = 0.2) -> Tensor:
        """bool [num_envs]: no joint of the arm is faster than `threshold`."""
        return self.arm_qvel.abs().amax(dim=1) <= threshold

    def is_grasping(self, body: BodyView, min_force: float = 0.5, max_angle: float | None = None) -> Tensor:
        """bool [num_envs]: `body` pushes each finger open, within `max_angle` degrees, with `min_force` newtons."""
        cosine = math.cos(math.radians(self._gripper.max_angle if max_angle is None else max_angle))
        x, y, z = self._gripper.opening_axis

        def pushed(finger: LinkView, outwards: Tensor) -> Tensor:
            force = self._world.force_between(finger.name, body.name)
            strength = force.norm(dim=1)
            return (strength >= min_force) & ((finger.in_world(outwards) * force).sum(dim=1) >= cosine * strength)

        first, second = self.fingers
        return pushed(first, self._world.constant(x, y, z)) & pushed(second, self._world.constant(-x, -y, -z))

    def in_root_frame(self, pose: Tensor) -> Tensor:
        return compose(invert(self.root.pose), pose)

    @functools.cached_property
    def chain(self) -> "Chain":
        """Forward and inverse kinematics, from the root to the tool. It loads Warp."""
        from manibench.envs.world.kinematics import Chain

        return Chain(self.description.articulation, self.tool.name.removeprefix(f"{self.name}/"), self._world.device)

    @property
    def _gripper(self) -> Gripper:
        if self.description.gripper is None:
            raise UsageError(f"{self.name} has no gripper.")
        return self.description.gripper
