"""The Franka Emika Panda, with ManiSkill's URDFs, gains, friction and action ranges."""

import functools
import math
from dataclasses import replace

from manibench.envs.robots.control_modes import JointControl, arm_control_modes
from manibench.envs.robots.robot import Gripper, Robot, with_detail, with_drives, with_grip, with_joints
from manibench.envs.scene.camera import Camera
from manibench.envs.scene.description import Articulation, Drive, Pose
from manibench.envs.scene.urdf import load_urdf
from manibench.envs.utils.assets import maniskill_asset

ARM = tuple(f"panda_joint{number}" for number in range(1, 8))
FINGERS = ("panda_finger_joint1", "panda_finger_joint2")
REST = (*(k * math.pi / 8 for k in (0, 1, 0, -5, 0, 6, 2)), 0.04, 0.04)

_GRIPPER = Gripper(FINGERS, ("panda_leftfinger", "panda_rightfinger"))
_STIFFNESS, _DAMPING, _FORCE_LIMIT = 1000.0, 100.0, 100.0
# ManiSkill gives every joint the gains above, but PhysX solves drives and contacts one after another, and a joint that
# moves little mass gives way to whatever is solved after it. The arm's shares, and the fingers' torsional patch
# (nominally 0.1 m), are fitted to ManiSkill's steps. docs/physics.md has the method.
_GAIN_SHARES = dict(zip(ARM + FINGERS, (0.5, 1.0, 1.0, 1.0, 0.6, 0.55, 0.12, 1.0, 1.0), strict=True))
_FINGER_PATCH_RADIUS = 0.02


@functools.cache
def panda() -> Robot:
    return _with_gripper(_arm("panda", "panda_v2.urdf")).resting_at(REST)


@functools.cache
def panda_wristcam() -> Robot:
    """With a RealSense camera on the hand, which starts a quarter turn further round."""
    robot = _with_gripper(_arm("panda_wristcam", "panda_v3.urdf")).resting_at((*REST[:6], -REST[6], *REST[7:]))
    return replace(robot, cameras=(Camera("hand_camera", Pose(), 128, 128, math.pi / 2, mount="camera_link"),))


@functools.cache
def panda_stick() -> Robot:
    """With a rod in place of the fingers."""
    return Robot(_arm("panda_stick", "panda_stick.urdf"), "panda_hand_tcp", arm_control_modes(ARM)).resting_at(REST[:7])


def _arm(name: str, file: str) -> Articulation:
    urdf = load_urdf(name, maniskill_asset(f"assets/robots/panda/{file}"), collision="hull", quiet=True)
    urdf = with_joints(urdf, {joint.name: replace(joint, loose_tie=True) for joint in urdf.joints if joint.mimics})
    shares = {joint.name: _GAIN_SHARES[joint.name] for joint in urdf.joints}
    return with_drives(urdf, {name: Drive(s * _STIFFNESS, s * _DAMPING, _FORCE_LIMIT) for name, s in shares.items()})


def _with_gripper(arm: Articulation) -> Robot:
    # The range reaches past closed, so that the fingers still squeeze a thin object.
    fingers = JointControl(FINGERS, action_range=(-0.01, 0.04), shared=True, name="gripper")
    arm = with_detail(arm, _GRIPPER.fingers, 2.0)
    articulation = with_grip(arm, _GRIPPER.fingers, friction=2.0, patch_radius=_FINGER_PATCH_RADIUS)
    return Robot(articulation, "panda_hand_tcp", arm_control_modes(ARM, fingers), _GRIPPER)
