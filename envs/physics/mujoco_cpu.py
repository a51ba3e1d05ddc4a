"""The CPU backend: `mujoco.batch` on a thread pool. Results do not depend on the batch size or the thread count."""

import mujoco
import mujoco.batch
import numpy as np
import torch
from torch import Tensor

from manibench.envs.errors import SimulationError
from manibench.envs.physics.base import Physics

_STAGE = mujoco.mjtStage


class MujocoCpu(Physics):
    def __init__(self, spec: mujoco.MjSpec, num_envs: int, num_threads: int) -> None:
        threads = min(num_threads, num_envs)
        self.batch = mujoco.batch.Batch(_dynamics_model(spec), num_envs, threads)
        # After a step MuJoCo's poses are one substep old, and its way to refresh them also detects collisions, which
        # costs a quarter of a control step. A second model with nothing to collide computes the poses instead.
        self._kinematics = mujoco.batch.Batch(_kinematics_model(spec), num_envs, threads)
        self._xpos, self._xquat = self._kinematics.bind("xpos"), self._kinematics.bind("xquat")
        self.qpos, self.qvel, self.ctrl, self.mocap_pos, self.mocap_quat = (
            torch.from_numpy(self.batch.bind(name)) for name in ("qpos", "qvel", "ctrl", "mocap_pos", "mocap_quat")
        )
        self.body_poses = torch.zeros(num_envs, self._xpos.shape[1], 7, dtype=torch.float32, device="cpu")

    def step(self, substeps: int) -> None:
        try:
            self.batch.step(nstep=substeps)
        except mujoco.batch.SimulationError as error:
            raise SimulationError(str(error)) from error
        self._raise_on_warnings()
        self._update_poses(None)

    def clear(self, mask: Tensor) -> None:
        self.batch.reset(np.flatnonzero(mask.numpy()), stage=_STAGE.mjSTAGE_NONE)

    def update_poses(self, mask: Tensor) -> None:
        self._update_poses(np.flatnonzero(mask.numpy()))

    def close(self) -> None:
        del self.batch, self._kinematics, self._xpos, self._xquat
        del self.qpos, self.qvel, self.ctrl, self.mocap_pos, self.mocap_quat

    def _update_poses(self, ids: np.ndarray | None) -> None:
        rows = slice(None) if ids is None else ids
        for name in ("qpos", "mocap_pos", "mocap_quat"):
            self._kinematics.bind(name)[rows] = self.batch.bind(name)[rows]
        self._kinematics.forward(ids, stage=_STAGE.mjSTAGE_POS)
        poses = self.body_poses.numpy()
        poses[rows, :, :3], poses[rows, :, 3:] = self._xpos[rows], self._xquat[rows]

    def _raise_on_warnings(self) -> None:
        """MuJoCo resets a simulation that diverges, and says so only in its warning counters."""
        counts = self.batch.warning[..., 1]
        if counts.any():
            env, kind = np.argwhere(counts)[0]
            raise SimulationError(
                f"The physics failed in env {env} ({mujoco.mjtWarning(kind).name}). Look for an extreme action or "
                "state, and reset that env before the next step."
            )


def _dynamics_model(spec: mujoco.MjSpec) -> mujoco.MjModel:
    """The model that is stepped: welded bodies are merged, which leaves the state's layout as it is."""
    spec = spec.copy()
    spec.compiler.fusestatic = True
    return spec.compile()


def _kinematics_model(spec: mujoco.MjSpec) -> mujoco.MjModel:
    spec = spec.copy()
    spec.compiler.boundmass = spec.compiler.boundinertia = 1e-3  # Objects get their mass from their geoms.
    spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONSTRAINT | mujoco.mjtDisableBit.mjDSBL_SENSOR
    for element in (*spec.actuators, *spec.geoms, *spec.meshes):
        spec.delete(element)
    return spec.compile()
