"""The SO-100, a small arm with five joints and one moving jaw, with ManiSkill's URDF, gains and action ranges."""

import functools
import math
from dataclasses import replace

from manibench.envs.robots.control_modes import JointControl, ToolControl
from manibench.envs.robots.robot import Gripper, Robot, with_detail, with_drives, with_grip
from manibench.envs.scene.description import Drive
from manibench.envs.scene.urdf import load_urdf
from manibench.envs.utils.assets import maniskill_asset

_GRIPPER = Gripper(("gripper",), ("Fixed_Jaw", "Moving_Jaw"), max_angle=110.0)
_GAIN_SHARES = (0.1, 0.1, 0.1, 0.03, 0.02, 0.05)
"""Of ManiSkill's gains, as for the Panda. docs/physics.md has the reason."""
_REAL_ELBOW_OFFSET = 6.8
"""Degrees that a calibrated arm's elbow reads at the URDF's zero, as ManiSkill's driver of the real arm has it."""


@functools.cache
def so100() -> Robot:
    urdf = load_urdf("so100", maniskill_asset("assets/robots/so100/so100.urdf"), collision="hull", quiet=True)
    urdf = replace(with_detail(urdf, [link.name for link in urdf.links], 2.5), contact_depth=0.0002)
    joints = tuple(joint.name for joint in urdf.joints)
    shares = zip(joints, _GAIN_SHARES, strict=True)
    drives = {name: Drive(1000 * share, 100 * share, force_limit=100.0, stall_force=20.0) for name, share in shares}
    steps = ((-0.05,) * 5 + (-0.2,), (0.05,) * 5 + (0.2,))
    tool = ToolControl(joints[:5], step=0.02, nearest=True)
    jaw = JointControl(joints[5:], (-0.2, 0.2), delta=True, name="gripper")
    return Robot(
        with_grip(with_drives(urdf, drives), _GRIPPER.fingers, friction=2.0, patch_radius=0.02),
        tcp_link="Fixed_Jaw_tip",
        control_modes={
            "pd_joint_delta_pos": (JointControl(joints, steps, delta=True),),
            "pd_joint_pos": (JointControl(joints),),
            "pd_joint_target_delta_pos": (JointControl(joints, steps, delta=True, from_target=True, name=None),),
            "pd_ee_delta_pos": (replace(tool, rotates=False), jaw),
            "pd_ee_delta_pose": (tool, jaw),
        },
        gripper=_GRIPPER,
        opposite_tip="Moving_Jaw_tip",
    ).resting_at((0.0, 0.0, 0.0, math.pi / 2, math.pi / 2, 0.0))


def real_arm_units() -> tuple[list[float], list[float]]:
    """Scales and offsets from the joints' radians to what LeRobot's real arm reads.

    That is degrees from the middle of each joint's range, and for the jaw 0 (closed) to 100 (open).
    """
    limits = so100().articulation.joints[-1].limits
    assert limits is not None
    closed, opened = limits
    per_radian = 100 / (opened - closed)
    return [*[math.degrees(1)] * 5, per_radian], [0.0, 0.0, _REAL_ELBOW_OFFSET, 0.0, 0.0, -closed * per_radian]
