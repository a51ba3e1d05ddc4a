"""The drives' force limits, under the armature that makes the drives implicit.

A saturated drive should accelerate only its links, but here it accelerates the armature too. So its limit is raised.
A joint that is blocked does not accelerate, and would press with the whole raised force. So before each control step,
a drive that is still saturated gets its nominal limit, plus the force that the armature takes at that moment.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import mujoco
import numpy as np

from manibench.envs.scene.description import Drive

_NOMINAL = "nominal_force_limits"
_MOST_GAIN_FROM_FREE_JOINTS = 2.4
"""At rest, the Panda's joints 1 and 3 can turn against each other and move almost no mass, which would give them 14 and
19 times their force. This cap is fitted to PhysX's motion under end-effector control."""


def raise_force_limits(
    spec: mujoco.MjSpec, model: mujoco.MjModel, rest: mujoco.MjData, drives: Mapping[str, Drive]
) -> None:
    """Multiply each limit by the joint's inertia with armature over that without, in the rest pose.

    `model` is `spec` compiled, and `drives` are by the name of their joint and actuator.
    """
    inertia = np.empty((model.nv, model.nv))
    mujoco.mj_fullM(model, rest, inertia)
    bare = inertia - np.diag(model.dof_armature)
    others_free = np.linalg.inv(bare).diagonal() / np.linalg.inv(inertia).diagonal()
    others_locked = inertia.diagonal() / bare.diagonal()
    ratios = np.minimum(others_free, _MOST_GAIN_FROM_FREE_JOINTS * others_locked)
    nominal = np.zeros(model.nu)
    for name, drive in drives.items():
        limit = min(drive.force_limit * ratios[model.joint(name).dofadr[0]], drive.stall_force)
        if math.isfinite(limit):
            spec.actuator(name).forcerange = (-limit, limit)
        if limit > drive.force_limit:
            nominal[model.actuator(name).id] = drive.force_limit
    if nominal.any():
        spec.add_numeric(name=_NOMINAL, data=nominal, size=model.nu)


@dataclass(frozen=True)
class RaisedDrives:
    """The drives whose limits `raise_force_limits` raised. Each array has a row for each."""

    actuators: np.ndarray
    positions: np.ndarray
    """Indices into `qpos`."""
    dofs: np.ndarray
    gains: np.ndarray
    """[drives, 3]. The force before its limit is these times the target, the position and the velocity."""
    armature: np.ndarray
    nominal: np.ndarray
    raised: np.ndarray

    @classmethod
    def of(cls, model: mujoco.MjModel) -> "RaisedDrives":
        has_any = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_NUMERIC, _NOMINAL) >= 0
        nominal = model.numeric(_NOMINAL).data if has_any else np.zeros(0)
        actuators = np.flatnonzero(nominal)
        joints = model.actuator_trnid[actuators, 0]
        dofs = model.jnt_dofadr[joints]
        return cls(
            actuators=actuators,
            positions=model.jnt_qposadr[joints],
            dofs=dofs,
            gains=servo_gains(model, actuators),
            armature=model.dof_armature[dofs],
            nominal=nominal[actuators],
            raised=model.actuator_forcerange[actuators, 1],
        )

    def force_ranges(self, ctrl: np.ndarray, qpos: np.ndarray, qvel: np.ndarray, qacc: np.ndarray) -> np.ndarray:
        """[num_envs, drives, 2], from the state in which the last control step ended."""
        on_target, on_position, on_velocity = self.gains.T
        force = on_target * ctrl[:, self.actuators] + on_position * qpos[:, self.positions]
        force += on_velocity * qvel[:, self.dofs]
        lowered = np.minimum(self.raised, self.nominal + self.armature * abs(qacc[:, self.dofs]))
        backwards = np.where(force < -self.nominal, lowered, self.raised)
        forwards = np.where(force > self.nominal, lowered, self.raised)
        return np.stack([-backwards, forwards], axis=2)


def servo_gains(model: mujoco.MjModel, actuators: np.ndarray) -> np.ndarray:
    """[actuators, 3]: each one's force for a unit of its target, of its joint's position, and of its velocity."""
    return np.column_stack([model.actuator_gainprm[actuators, 0], model.actuator_biasprm[actuators, 1:3]])
