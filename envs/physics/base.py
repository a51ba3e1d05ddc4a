"""What a physics backend provides."""

import enum
from abc import ABC, abstractmethod

import mujoco
import numpy as np
from torch import Tensor

from manibench.envs.utils.errors import SimulationError


class Fault(enum.IntFlag):
    BAD_ACTION = 1
    DIVERGED = 2
    CONTACTS_FULL = 4
    CONSTRAINTS_FULL = 8
    SENSOR_FULL = 16
    ARENA_FULL = 32


RECOVERABLE = int(Fault.DIVERGED | Fault.CONSTRAINTS_FULL | Fault.SENSOR_FULL | Fault.ARENA_FULL)
"""The faults that spoil only their own env, which a reset then mends."""

_ADVICE = {
    Fault.BAD_ACTION: "its action held NaN or infinity",
    Fault.DIVERGED: "the simulation diverged; look for an extreme action or state, and reset that env",
    Fault.CONSTRAINTS_FULL: "there were more constraint rows than room for them; raise sim_config's njmax",
    Fault.SENSOR_FULL: "two bodies touched in more places than their contact sensor can read; give them fewer shapes",
    Fault.ARENA_FULL: "its contacts did not fit in MuJoCo's arena of memory; raise sim_config's arena_mb",
}


def raise_faults(faults: np.ndarray) -> None:
    """`faults` is [num_envs]."""
    if (faults & int(Fault.CONTACTS_FULL)).any():
        raise SimulationError(
            "A step failed, as the envs together had more contacts than their shared pool has room for; raise "
            "sim_config's nconmax."
        )
    if faults.any():
        raise SimulationError(f"A step failed in {describe_first_fault(faults)}.")


def describe_first_fault(faults: np.ndarray) -> str:
    env = int(faults.nonzero()[0][0])
    return f"env {env}: {'. Also, '.join(_ADVICE[fault] for fault in Fault(int(faults[env])))}"


class Physics(ABC):
    """Many copies of one MuJoCo model.

    The state tensors are live views in MuJoCo's layout and the backend's float type: write them in place. Envs are
    selected by masks, never by index lists, so that a GPU backend does not have to wait for the host.
    """

    qpos: Tensor
    """[num_envs, nq]"""
    qvel: Tensor
    """[num_envs, nv]"""
    ctrl: Tensor
    """[num_envs, nu], the drives' targets, and the controls of an MJCF's actuators."""
    act: Tensor
    """[num_envs, na], the activations of an MJCF's actuators."""
    warmstart: Tensor
    """[num_envs, nv], the solver's first guess. An exact continuation needs it."""
    mocap_pos: Tensor
    """[num_envs, nmocap, 3]"""
    mocap_quat: Tensor
    """[num_envs, nmocap, 4]"""
    body_poses: Tensor
    """float32 [num_envs, nbody, 7], position and wxyz quaternion. Read only; `step` and `update_poses` refresh it."""
    contact_forces: Tensor
    """[num_envs, sensors, 3], in newtons and the world frame: what each `Scene.contact_sensors` pair's first body
    exerted on its second in the last substep. Friction is left out, as it is from the forces that PhysX reports."""
    model: mujoco.MjModel
    fields: dict[str, Tensor]
    """The fields of `model` that were asked to differ between envs, each [num_envs, ...]. Write them in place, and
    call `update_constants`."""
    faults: Tensor
    """int32 [num_envs]. A step adds `Fault` flags here, and whoever reads them clears them."""

    @abstractmethod
    def limit_drives(self) -> None:
        """Set the drives' force limits for the next step. Call it while `ctrl` is still that of the last one."""

    @abstractmethod
    def advance(self) -> None:
        """The library's own share of `step`, which is the benchmark's baseline."""

    @abstractmethod
    def step(self) -> None:
        """Advance every env by one control step, then refresh the poses, forces and faults."""

    @abstractmethod
    def remember(self) -> None:
        """Keep a copy of all that setting `ctrl` and a step can change."""

    @abstractmethod
    def undo_failures(self) -> None:
        """Put the envs that have a `RECOVERABLE` fault back as they were at `remember`. Their faults stay."""

    @abstractmethod
    def clear(self, mask: Tensor) -> None:
        """Put the envs in `mask` (bool [num_envs]) in the model's default state, with no memory of the solver's."""

    @abstractmethod
    def update_poses(self, mask: Tensor) -> None:
        """Refresh `body_poses` after the state of the envs in `mask` was written."""

    @abstractmethod
    def update_constants(self, mask: Tensor) -> None:
        """Recompute what MuJoCo derives from masses and sizes, after the envs in `mask` got new `fields`."""

    @abstractmethod
    def close(self) -> None:
        """Release threads and memory."""
