"""Controllers turn an action into the targets of a robot's drives, and wanted targets back into an action."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from manibench.envs.physics.attachments import kept_actuators
from manibench.envs.robots.control_modes import ActuatorControl, ControlMode, JointControl, ToolControl
from manibench.envs.utils import poses
from manibench.envs.utils.errors import UsageError
from manibench.envs.world.access import StateAccess
from manibench.envs.world.actuators import Actuators
from manibench.envs.world.robot import RobotView

_TOOL_TURN = -0.1
"""ManiSkill 3.0.1 scales a turn by its lower limit, so the tool turns against the action. Policies depend on it."""
_VELOCITY_LEAD = 0.05 / -math.expm1(-0.5)
"""Seconds: in one control step of ManiSkill's, a velocity moves a joint as far as a position target this far ahead."""


class Controller:
    """One robot under one control mode."""

    def __init__(self, world: StateAccess, robot: RobotView, mode: ControlMode) -> None:
        articulation = robot.description.articulation
        direct = [name for part in mode if isinstance(part, ActuatorControl) for name in part.actuators]
        if len(set(direct)) < len(direct):
            raise UsageError(f"A control mode of {robot.name} names an actuator twice: {direct}.")
        taken = {
            joint for each in Actuators(world, articulation, direct).described if each.servo for joint in each.arms
        }
        servos = [each.name for each in kept_actuators(articulation) if each.servo and each.name not in direct]
        self._servos = Actuators(world, articulation, servos) if servos else None
        named = [name for part in mode if not isinstance(part, ActuatorControl) for name in part.joints]
        driven = [joint.name for joint in robot.joints if joint.drive is not None and joint.name not in taken]
        if sorted(robot.joint_numbers(named)) != robot.joint_numbers(driven):
            raise UsageError(
                f"A control mode of {robot.name} must drive the joints {driven}, each once, got {named}. "
                "To leave a joint passive, give it no drive."
            )
        self._robot = robot
        self._parts = [_part(world, robot, control) for control in mode]
        self._sizes = [len(part.bounds) for part in self._parts]
        self.size = sum(self._sizes)
        self.layout = [(control.describe(), size) for control, size in zip(mode, self._sizes, strict=True)]
        """What each part of an action means, and how many numbers it has."""
        self.euler_columns = [
            sum(self._sizes[:index]) + 3
            for index, control in enumerate(mode)
            if isinstance(control, ToolControl) and control.rotates and not control.delta
        ]
        """The first of the three columns of each absolute orientation in an action."""
        gripper = robot.description.gripper
        self.gripper_columns = [
            sum(self._sizes[:index])
            for index, control in enumerate(mode)
            if gripper and _sets_opening(control, gripper.joints) and self._sizes[index] == 1
        ]
        """The column of an action, if there is one, in which -1 closes the gripper and 1 opens it."""
        low, high = np.array([bound for part in self._parts for bound in part.bounds], np.float32).T
        self.action_space = spaces.Box(low, high, dtype=np.float32)
        robot.can_turn = all(part.rotates for part in mode if isinstance(part, ToolControl))
        self.state: dict[str, Any] = {}
        """The remembered targets of a target mode, live, under ManiSkill's keys."""
        for part, control in zip(self._parts, mode, strict=True):
            if part.state and not isinstance(control, ActuatorControl):
                self.state |= {control.name: part.state} if control.name else part.state

    def apply(self, action: Tensor) -> None:
        """`action` is [num_envs, size]."""
        for part, piece in zip(self._parts, action.split(self._sizes, dim=1), strict=True):
            part.apply(piece)

    def hold(self) -> None:
        """Keep the robot where it is, in the envs that are being edited."""
        for part in self._parts:
            part.hold()
        if self._servos:
            self._servos.hold(self._robot.qpos)

    def drive_servos(self) -> None:
        """Hand the joints' targets to the MJCF's servos that move them. Call it before each step."""
        if self._servos:
            self._servos.send(self._servos.controls_for(self._robot.drive_targets))

    def action_for(self, targets: Tensor) -> Tensor:
        """The action that comes nearest to giving the drives these position targets [num_envs, dof]."""
        return torch.cat([part.action_for(targets[:, part.columns]) for part in self._parts], dim=1)

    def position_targets(self) -> Tensor:
        """[num_envs, dof]: the position targets that the last action amounts to."""
        targets = self._robot.qpos.clone()
        for part in self._parts:
            targets[:, part.columns] = part.position_targets()
        return targets


class _Part:
    bounds: list[tuple[float, float]]

    def __init__(self, world: StateAccess, robot: RobotView, joints: Sequence[str]) -> None:
        self._world, self._robot = world, robot
        self.columns = world.columns(robot.joint_numbers(joints))
        self.state: dict[str, Tensor] = {}

    def position_targets(self) -> Tensor:
        return self._targets.float()

    @property
    def _qpos(self) -> Tensor:
        return self._robot.qpos[:, self.columns]

    @property
    def _targets(self) -> Tensor:
        return self._robot.drive_targets[:, self.columns]

    def _aim(self, targets: Tensor) -> None:
        drives = self._robot.drive_targets
        drives[:, self.columns] = targets.to(drives.dtype)

    def _aim_edited_envs(self, targets: Tensor) -> None:
        self._world.write_columns(self._robot.drive_targets, self.columns, targets)


class _JointPart(_Part):
    def __init__(self, world: StateAccess, robot: RobotView, control: JointControl) -> None:
        joints = [robot.joints[number] for number in robot.joint_numbers(control.joints)]
        if control.shared:  # The action is about the first joint, so that must not be one that follows another.
            joints.sort(key=lambda joint: joint.mimics is not None)
        super().__init__(world, robot, [joint.name for joint in joints])
        self._control, self._count = control, 1 if control.shared else len(joints)
        limits = [joint.limits or (-math.inf, math.inf) for joint in joints]
        self.bounds = [(-1.0, 1.0)] * self._count if control.action_range else limits[: self._count]
        self.bounds += [(-1.0, 1.0)] * self._count * (control.sets == "both")
        low, high = (np.atleast_1d(end) for end in control.action_range or (-1.0, 1.0))
        self._scale, self._offset = world.constant(*(high - low) / 2), world.constant(*(high + low) / 2)
        # A velocity target v pulls as a position target that is v d / k further on does.
        drives = [joint.drive for joint in joints if joint.drive] if control.sets == "both" else []
        self._lead = world.constant(*(drive.damping / drive.stiffness for drive in drives))
        self._ties = None
        if control.shared and any((joint.multiplier, joint.offset) != (1, 0) for joint in joints):
            is_position = not control.delta and control.sets != "velocity"
            offsets = (joint.offset if is_position else 0.0 for joint in joints)
            self._ties = world.constant(*(joint.multiplier for joint in joints)), world.constant(*offsets)
        if control.from_target:
            self.state["target_qpos"] = torch.zeros_like(self._qpos, memory_format=torch.contiguous_format)
            robot.remembered_targets.append((self.columns, self.state["target_qpos"]))

    def apply(self, action: Tensor) -> None:
        control = self._control
        action = action.clamp(-1, 1) if control.action_range else action
        targets = self._scale * action[:, : self._count] + self._offset
        if self._ties is not None:
            multipliers, offsets = self._ties
            targets = multipliers * targets + offsets
        if control.delta:
            targets = targets + self.state.get("target_qpos", self._qpos)
        if control.from_target:
            self.state["target_qpos"].copy_(targets)
        self._aim(targets + self._lead * action[:, self._count :] if control.sets == "both" else targets)

    def hold(self) -> None:
        self._aim_edited_envs(torch.zeros_like(self._qpos) if self._control.sets == "velocity" else self._qpos)
        for target in self.state.values():
            self._world.write(target, self._qpos)

    def action_for(self, targets: Tensor) -> Tensor:
        control = self._control
        if control.sets == "velocity":
            targets = (targets - self._qpos) / _VELOCITY_LEAD
        elif control.delta:
            targets = targets - self.state.get("target_qpos", self._qpos)
        action = (targets[:, : self._count] - self._offset) / self._scale
        if control.action_range:
            action = _within_unit_box(action)
        return torch.cat([action, torch.zeros_like(action)], dim=1) if control.sets == "both" else action

    def position_targets(self) -> Tensor:
        targets = super().position_targets()
        return self._qpos + _VELOCITY_LEAD * targets if self._control.sets == "velocity" else targets


class _ToolPart(_Part):
    def __init__(self, world: StateAccess, robot: RobotView, control: ToolControl) -> None:
        super().__init__(world, robot, control.joints)
        self._control = control
        if robot.chain.joint_names != list(control.joints):
            raise UsageError(f"End-effector control of {robot.name} must drive the joints {robot.chain.joint_names}.")
        position, angle = ((-1.0, 1.0),) * 2 if control.delta else ((-2.0, 2.0), (-2 * math.pi, 2 * math.pi))
        self.bounds = [position] * 3 + [angle] * 3 * control.rotates
        if control.from_target:
            self.state["target_pose"] = torch.zeros(world.num_envs, 7, dtype=torch.float32, device=world.device)

    def apply(self, action: Tensor) -> None:
        if self._control.delta:
            p, q = self._reference().split([3, 4], dim=1)
            if self._control.rotates:
                turn = action[:, 3:] / action[:, 3:].norm(dim=1, keepdim=True).clamp(min=1)
                q = poses.multiply(poses.from_euler(_TOOL_TURN * turn), q)
            goal = poses.join(p + self._control.step * action[:, :3].clamp(-1, 1), q)
        else:
            goal = poses.join(action[:, :3], poses.from_euler(action[:, 3:]))
        for target in self.state.values():
            target.copy_(goal)
        self._aim(self._robot.chain.solve(self._qpos, goal, nearest=self._control.nearest))

    def hold(self) -> None:
        self._aim_edited_envs(self._qpos)
        for target in self.state.values():
            self._world.write(target, self._robot.in_root_frame(self._robot.tool.pose))

    def action_for(self, targets: Tensor) -> Tensor:
        goal = self._robot.chain.forward(targets)
        if not self._control.delta:
            return torch.cat([goal[:, :3], poses.to_euler(goal[:, 3:])], dim=1)
        reference = self._reference()
        action = _within_unit_box((goal[:, :3] - reference[:, :3]) / self._control.step)
        if not self._control.rotates:
            return action
        turn = poses.to_euler(poses.multiply(goal[:, 3:], poses.conjugate(reference[:, 3:]))) / _TOOL_TURN
        return torch.cat([action, turn / turn.norm(dim=1, keepdim=True).clamp(min=1)], dim=1)

    def _reference(self) -> Tensor:
        """What a delta is added to."""
        return self.state["target_pose"] if self.state else self._robot.chain.forward(self._qpos)


class _ActuatorPart(_Part):
    def __init__(self, world: StateAccess, robot: RobotView, control: ActuatorControl) -> None:
        super().__init__(world, robot, [joint.name for joint in robot.joints])
        self._actuators = Actuators(world, robot.description.articulation, control.actuators)
        self.bounds = [actuator.control_range for actuator in self._actuators.described]
        self._normalized = control.normalized
        if control.normalized:
            low, high = np.array(self.bounds).T
            if unlimited := [name for name, end in zip(control.actuators, high, strict=True) if math.isinf(end)]:
                raise UsageError(f"{unlimited} have no ctrlrange to normalize to. Give them one, or normalized=False.")
            self._scale, self._offset = world.constant(*(high - low) / 2), world.constant(*(high + low) / 2)
            self.bounds = [(-1.0, 1.0)] * len(low)

    def apply(self, action: Tensor) -> None:
        self._actuators.send(self._scale * action.clamp(-1, 1) + self._offset if self._normalized else action)

    def hold(self) -> None:
        self._actuators.hold(self._qpos)

    def action_for(self, targets: Tensor) -> Tensor:
        if others := [actuator.name for actuator in self._actuators.described if not actuator.servo]:
            raise UsageError(f"{others} are not position servos on joints, so no action stands for joint positions.")
        controls = self._actuators.controls_for(targets).float()
        return ((controls - self._offset) / self._scale).clamp(-1, 1) if self._normalized else controls

    def position_targets(self) -> Tensor:
        raise UsageError("Actions under an `ActuatorControl` cannot be converted to another control mode.")


def _sets_opening(control: JointControl | ToolControl | ActuatorControl, gripper_joints: tuple[str, ...]) -> bool:
    if not isinstance(control, JointControl) or control.delta or control.sets != "position":
        return False
    return control.action_range is not None and set(control.joints) <= set(gripper_joints)


def _part(
    world: StateAccess, robot: RobotView, control: JointControl | ToolControl | ActuatorControl
) -> _JointPart | _ToolPart | _ActuatorPart:
    if isinstance(control, ActuatorControl):
        return _ActuatorPart(world, robot, control)
    return _JointPart(world, robot, control) if isinstance(control, JointControl) else _ToolPart(world, robot, control)


def _within_unit_box(action: Tensor) -> Tensor:
    """Scaled down as a whole, which keeps the direction of the motion."""
    return action / action.abs().amax(dim=1, keepdim=True).clamp(min=1)
