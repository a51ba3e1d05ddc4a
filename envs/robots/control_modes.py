"""What an action means. docs/environments.md has the table of ManiSkill's modes."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class JointControl:
    """One part of an action, which sets the targets of some joints."""

    joints: tuple[str, ...]
    action_range: tuple[float, float] | tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """Actions are clipped to [-1, 1] and stretched to this range, for all joints or for each. With None they are
    used as they are."""
    delta: bool = False
    """The target is relative to where the joint is now."""
    shared: bool = False
    """One number drives all the joints. One that mimics another gets it with its multiplier and offset."""
    from_target: bool = False
    """A delta is relative to the previous target."""
    sets: Literal["position", "velocity", "both"] = "position"
    """With "both", the positions are followed by velocities of up to 1 rad/s."""
    name: str | None = "arm"
    """Its key in the `controller` part of states and observations."""

    def describe(self) -> str:
        """What its numbers mean."""
        what = {"position": "position", "velocity": "velocity", "both": "position, then velocity,"}[self.sets]
        joints = " and ".join(self.joints) if len(self.joints) < 3 else f"{self.joints[0]} to {self.joints[-1]}"
        return f"{'change in ' if self.delta else ''}{what} of {joints}{', together' if self.shared else ''}"


@dataclass(frozen=True)
class ToolControl:
    """One part of an action, which moves the tool in the robot's base frame, by inverse kinematics."""

    joints: tuple[str, ...]
    """All the joints between the base and the tool."""
    rotates: bool = True
    """Three "XYZ" Euler angles follow the position. Without them the tool keeps its orientation."""
    delta: bool = True
    """Actions are clipped, and move the tool by up to `step` along each axis and 0.1 rad in all."""
    from_target: bool = False
    name: str | None = "arm"
    step: float = 0.1
    """Metres."""
    nearest: bool = False
    """Where the arm cannot reach a pose, it comes as near as it can, above all in position, and does not hold still.
    An arm with fewer than six joints needs this."""

    def describe(self) -> str:
        """What its numbers mean."""
        return f"{'change in ' if self.delta else ''}the tool's x, y, z{', then Euler angles' if self.rotates else ''}"


@dataclass(frozen=True)
class ActuatorControl:
    """One part of an action, which is MuJoCo's `ctrl` for some of an MJCF's actuators, of any kind."""

    actuators: tuple[str, ...]
    normalized: bool = True
    """Actions in [-1, 1] are stretched to each `ctrlrange`. With False they are in the file's own units."""

    def describe(self) -> str:
        """What its numbers mean."""
        names = self.actuators
        return f"control of {' and '.join(names) if len(names) < 3 else f'{names[0]} to {names[-1]}'}"


ControlMode = tuple[JointControl | ToolControl | ActuatorControl, ...]
"""The parts of an action, in order."""


def arm_control_modes(arm: tuple[str, ...], *others: JointControl | ActuatorControl) -> dict[str, ControlMode]:
    """The eleven modes of ManiSkill's Panda, for any arm. Each action ends with `others`, such as a gripper."""
    step = (-0.1, 0.1)
    parts: dict[str, JointControl | ToolControl] = {
        "pd_joint_delta_pos": JointControl(arm, step, delta=True),
        "pd_joint_pos": JointControl(arm),
        "pd_ee_delta_pos": ToolControl(arm, rotates=False),
        "pd_ee_delta_pose": ToolControl(arm),
        "pd_ee_pose": ToolControl(arm, delta=False),
        "pd_joint_target_delta_pos": JointControl(arm, step, delta=True, from_target=True),
        "pd_ee_target_delta_pos": ToolControl(arm, rotates=False, from_target=True),
        "pd_ee_target_delta_pose": ToolControl(arm, from_target=True),
        "pd_joint_vel": JointControl(arm, (-1.0, 1.0), sets="velocity"),
        "pd_joint_pos_vel": JointControl(arm, sets="both"),
        "pd_joint_delta_pos_vel": JointControl(arm, step, delta=True, sets="both"),
    }
    return {name: (part, *others) for name, part in parts.items()}
