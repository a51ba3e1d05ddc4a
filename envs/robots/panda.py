"""The Franka Emika Panda, with ManiSkill's URDF, gains, friction and action ranges."""

import functools
import math
from dataclasses import replace

from manibench.envs.files import maniskill_asset
from manibench.envs.robots.controllers import JointControl
from manibench.envs.robots.robot import Robot
from manibench.envs.robots.urdf import load_urdf
from manibench.envs.scene import Drive, Link

ARM = tuple(f"panda_joint{number}" for number in range(1, 8))
FINGERS = ("panda_finger_joint1", "panda_finger_joint2")

_REST = dict(zip(ARM + FINGERS, (*(k * math.pi / 8 for k in (0, 1, 0, -5, 0, 6, 2)), 0.04, 0.04), strict=True))

_STIFFNESS, _DAMPING, _FORCE_LIMIT = 1000.0, 100.0, 100.0
# ManiSkill gives every joint the gains above, but PhysX solves drives and contacts one after another, and a joint that
# moves little mass gives way to whatever is solved after it. These shares, and the fingers' torsional patch (nominally
# 0.1 m), are fitted to ManiSkill's steps. docs/physics.md has the method.
_GAIN_SHARES = dict(zip(ARM + FINGERS, (0.5, 1.0, 1.0, 1.0, 0.6, 0.55, 0.12, 0.3, 0.3), strict=True))
_FINGER_PATCH_RADIUS = 0.02


@functools.cache
def panda() -> Robot:
    urdf = load_urdf("panda", maniskill_asset("assets/robots/panda/panda_v2.urdf"))
    # The range reaches past closed, so that the fingers still squeeze a thin object.
    gripper = JointControl(FINGERS, action_range=(-0.01, 0.04), shared=True)
    return Robot(
        articulation=replace(urdf, links=tuple(_equip(link) for link in urdf.links)),
        tcp_link="panda_hand_tcp",
        control_modes={
            "pd_joint_delta_pos": (JointControl(ARM, action_range=(-0.1, 0.1), delta=True), gripper),
            "pd_joint_pos": (JointControl(ARM), gripper),
        },
    )


def _equip(link: Link) -> Link:
    if link.joint is None:
        return link
    share = _GAIN_SHARES[link.joint.name]
    drive = Drive(share * _STIFFNESS, share * _DAMPING, _FORCE_LIMIT)
    shapes = link.shapes
    if link.joint.name in FINGERS:
        shapes = tuple(replace(shape, friction=2.0, patch_radius=_FINGER_PATCH_RADIUS) for shape in shapes)
    return replace(link, joint=replace(link.joint, drive=drive, rest=_REST[link.joint.name]), shapes=shapes)
